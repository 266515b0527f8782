"""The three RWT learners against a slow transcription of the paper, and on bad input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rwt_oracle as oracle
from rwt_oracle import ACTIONS, HORIZON, SETTINGS, SPEC, STATES

from jaxrl_transfer import Spec, Transitions, UserError, make_learner, make_task
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.learners.rwt import kernel_forms
from jaxrl_transfer.learners.rwt.memory import Memory
from jaxrl_transfer.learners.rwt.ratios import LearnedRatio, refit_ratios

KEY = jax.random.key(0)
SOURCES, EPISODES = oracle.random_rows(1, (2, 24)), oracle.random_rows(2, (6, HORIZON))
PLANE = Spec(HORIZON, ACTIONS, obs_shape=(2,), capacity=128)
ALLOWED = np.array([[1, 1], [0, 1], [1, 0], [1, 1], [0, 1]], bool)


def flat(rows):
    return jax.tree.map(np.ravel, rows)


def trained(learner, spec, sources, episodes, more=None):
    state = learner.init(KEY, spec, sources)
    state = state if more is None else learner.add_sources(state, more)
    episodes = episodes.replace(ratio=None)
    return jax.lax.scan(lambda now, rows: (learner.update(KEY, now, rows), None), state, episodes)[
        0
    ]


def as_vectors(rows):
    return rows.replace(obs=SPEC.features[rows.obs], next_obs=SPEC.features[rows.next_obs])


@jax.jit
def optimistic_q(learner, spec, sources, episodes, more=None):
    """[H, A, S], less each step's constant."""
    state = trained(learner, spec, sources, episodes, more)
    points = state.form.embed(jnp.arange(STATES) if spec.num_states else SPEC.features)

    def q(h):
        return state.form.predict(state.coefficients[h], points) + learner.bonus(state, h, points)

    return jax.lax.map(q, jnp.arange(HORIZON)), learner.diagnostics(KEY, state)


def counted_sources():
    ratios = [oracle.count_ratio(oracle.select(SOURCES, m), flat(EPISODES), 10) for m in (0, 1)]
    return flat(SOURCES).replace(ratio=np.concatenate(ratios))


def assert_same_up_to_a_constant(q, expected):
    q, expected = (x - x.mean((1, 2), keepdims=True) for x in (np.asarray(q), expected))
    np.testing.assert_allclose(q, expected, atol=2e-3)


def test_the_default_fit_is_one_centred_regression_with_a_ratio_for_each_source():
    learner, spec = make_learner("rwt-kernel", **SETTINGS), SPEC.replace(allowed=ALLOWED)
    q, diagnostics = optimistic_q(learner, spec, SOURCES, EPISODES)
    source, target = counted_sources(), flat(EPISODES)
    expected = oracle.backward_sweep(oracle.joint, source, target, False, True, ALLOWED)
    assert_same_up_to_a_constant(q, expected)

    source, target = (oracle.select(rows, rows.weight > 0) for rows in (source, target))
    pairs = (target.obs[:, None] == source.obs) & (target.action[:, None] == source.action)
    made = (pairs & (target.next_obs[:, None] == source.next_obs)).any(1)
    grams = [oracle.KERNEL(oracle.FEATURES[source.obs[source.action == a]]) for a in (0, 1)]
    spectrum = np.concatenate([np.linalg.eigvalsh(gram) for gram in grams])
    for name, value in {
        "source_coverage": pairs.any(1).mean(),
        "missing_mass": 1 - made[pairs.any(1)].mean(),
        "effective_sample_size": source.ratio.sum() ** 2 / (source.ratio**2).sum(),
        "effective_dimension": (spectrum / (spectrum + oracle.RIDGE)).sum(),
    }.items():
        assert diagnostics[name] == pytest.approx(value, rel=1e-3), name


@pytest.mark.parametrize(
    ("form", "fit", "stages"),
    [
        ("table", "two-stage", "apart"),
        ("dual", "two-stage", "shared"),
        ("dual", "joint", "apart"),
        ("features", "two-stage", "apart"),
        ("features", "joint", "shared"),
    ],
)
def test_each_form_runs_algorithm_1_with_a_source_that_grows(form, fit, stages, monkeypatch):
    monkeypatch.setattr(kernel_forms, "BLOCK", 50)  # two blocks of the 128 slots hold rows
    settings = {"form": form, "fit": fit, "stages": stages, "ratio": "known", "centre": False}
    learner = make_learner("rwt-kernel", landmarks=STATES, **settings, **SETTINGS)
    rows = oracle.select(SOURCES, np.s_[:, :15]), EPISODES, oracle.select(SOURCES, np.s_[:, 15:])
    arguments = (SPEC, *rows) if form == "table" else (PLANE, *map(as_vectors, rows))
    q, _ = optimistic_q(learner, *arguments)
    regress = oracle.joint if fit == "joint" else oracle.two_stage
    expected = oracle.backward_sweep(
        regress, flat(SOURCES), flat(EPISODES), stages == "apart", False
    )
    np.testing.assert_allclose(q, expected, atol=3e-3)


@pytest.mark.parametrize("transfer", ["pooled", "none"])
def test_baselines_are_one_regression_on_unaligned_data(transfer):
    learner = make_learner("rwt-kernel", transfer=transfer, **SETTINGS)
    source = flat(SOURCES.replace(weight=SOURCES.weight * (transfer == "pooled")))
    expected = oracle.backward_sweep(
        oracle.pooled, source.replace(ratio=1), flat(EPISODES), False, True
    )
    q, _ = optimistic_q(learner, SPEC, SOURCES.replace(step=None), EPISODES)
    assert_same_up_to_a_constant(q, expected)


RIDGES = {name: SETTINGS[name] for name in ("ridge", "correction_ridge", "discount")}


@jax.jit
def tabular_q(learner, sources):
    return trained(learner, SPEC.replace(allowed=ALLOWED), sources, EPISODES).params["q"].mT


def test_the_tabular_sweep_is_the_one_hot_closed_form():
    q = tabular_q(make_learner("rwt-tabular", standardise_rewards=False, **RIDGES), SOURCES)
    expected = oracle.backward_sweep(
        oracle.one_hot, counted_sources(), flat(EPISODES), False, True, ALLOWED
    )
    assert_same_up_to_a_constant(q, expected)


def test_uneven_sources_give_a_rough_baseline_that_target_data_still_corrects():
    """The target pays 0. Sources pay 1 and -1, and take turns to cover a state 9 times in 10."""
    spec, states = Spec(1, 1, 6, capacity=64), np.arange(6, dtype="i")
    rows = Transitions.empty(spec, (6,)).replace(obs=states, next_obs=states)
    share = np.where(states % 2, 9, 1)
    sources = stack(
        [
            rows.replace(weight=np.int32(100 * visits), reward=rows.reward + pays)
            for visits, pays in ((share, 1), (10 - share, -1))
        ]
    )
    episodes = jax.tree.map(lambda x: x[:, None], rows.replace(weight=np.full(6, 99, "i")))
    learner = make_learner("rwt-tabular", ratio="one", standardise_rewards=False)
    mix = (2 * share - 10) / 10
    for seen, left in (0, mix), (1, mix / 100):
        rows = episodes.replace(weight=seen * episodes.weight)
        q = jax.jit(trained)(learner, spec, sources, rows).params["q"]
        np.testing.assert_allclose(q.ravel(), left, rtol=2e-3)


@pytest.fixture(scope="module")
def dqn_batch():
    learner = make_learner("rwt-dqn", ratio="known", batch_size=64, updates=1, learning_rate=0.1)
    learner = learner.replace(standardise_rewards=False)

    @jax.jit
    def parts():
        state = trained(
            learner, PLANE, as_vectors(SOURCES.replace(step=None)), as_vectors(EPISODES)
        )
        rows, *rest = jax.tree.map(lambda x: x[0], learner.batches(KEY, state))
        stage_two = rows.replace(weight=rows.weight * (jnp.arange(64) >= 32))
        gradients = {
            fit: jax.grad(learner.replace(fit=fit).loss)(state.params, state, stage_two, *rest)
            for fit in ("joint", "two-stage")
        }
        return rows, rest[1], gradients

    return jax.device_get(parts())


def test_stage_two_has_no_gradient_for_the_baseline_unless_the_fit_is_joint(dqn_batch):
    assert all(leaf.any() for leaf in jax.tree.leaves(dqn_batch[2]["joint"]))
    gradient = dqn_batch[2]["two-stage"]
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient["baseline"]))
    assert all(leaf.any() for leaf in jax.tree.leaves(gradient["correction"]))


def test_batches_are_half_source_and_last_labels_are_rewards(dqn_batch):
    rows, labels, _ = dqn_batch
    assert np.isin(rows.reward[:32], SOURCES.reward[SOURCES.weight > 0]).all()
    assert np.isin(rows.reward[32:], EPISODES.reward[EPISODES.weight > 0]).all()
    ended = (rows.step == HORIZON - 1) | (rows.terminated & (rows.ratio == 1))
    np.testing.assert_array_equal(np.isclose(labels, rows.reward), ended)


def first_batches(sources=SOURCES, capacity=128, **settings):
    """Rows, next values and labels, from a network whose values differ by state."""
    module = nn.Dense(ACTIONS)
    learner = make_learner("rwt-dqn", network=module, source_rounds=0, batch_size=8, **settings)

    @jax.jit
    def batches(sources):
        state = learner.init(KEY, PLANE.replace(capacity=capacity), sources)
        episode = as_vectors(oracle.select(EPISODES, 0)).replace(weight=np.full(3, 7, "i"))
        return learner.batches(KEY, learner.observe(KEY, state, episode)[0])

    return jax.device_get(batches(as_vectors(sources)))


def test_labels_have_no_units_and_are_the_same_when_each_row_is_labelled_once():
    settings = {"transfer": "source", "step_input": False}
    rows, next_value, labels = first_batches(**settings)
    other = first_batches(SOURCES.replace(reward=1e4 * SOURCES.reward), 512, **settings)
    np.testing.assert_allclose(labels, other[2], atol=1e-4)
    assert (rows.weight == 1).all() and rows.terminated.any()

    seen = oracle.select(SOURCES, SOURCES.weight > 0)
    forgone = 100 * seen.reward.mean()  # what going on for ever would pay, at a discount of 0.99
    unit = np.sqrt(seen.reward.var() + seen.terminated.mean() * forgone**2)
    np.testing.assert_allclose(next_value[rows.terminated], -forgone / unit, rtol=1e-3)


def test_fine_tuning_reads_only_the_target_and_darc_adds_the_log_ratio_to_source_rewards():
    assert (first_batches(transfer="fine-tune")[0].weight == 7).all()
    sources = SOURCES.replace(reward=0 * SOURCES.reward)
    rows, next_value, labels = first_batches(sources, transfer="darc", ratio="known")
    assert (rows.weight == 1).all() and rows.ratio.std() > 0.1
    np.testing.assert_allclose(labels, np.log(rows.ratio) + 0.99 * next_value, atol=1e-5)


def test_memory_follows_the_total_rows_however_many_sources_hold_them():
    def size(sources):
        memory = jax.eval_shape(lambda: Memory.create(PLANE, sources, with_ratio=True))
        return sum(leaf.size for leaf in jax.tree.leaves(memory))

    assert size(100) - size(1) == 99


def test_draws_follow_merged_rows_weights():
    rows = oracle.select(SOURCES, np.s_[:1, :3])
    rows = rows.replace(obs=np.array([[0, 1, 2]], "i"), weight=np.array([[1, 0, 3]], "i"))

    @jax.jit
    def drawn():
        memory = Memory.create(SPEC, 1).add_sources(rows)
        return memory.read(*memory.draw(jnp.arange(8, dtype=jnp.uint32), True)).obs

    np.testing.assert_array_equal(np.bincount(drawn()), [2, 0, 6])


@pytest.mark.parametrize("spec", [SPEC, PLANE])
def test_rows_that_do_not_fit_are_counted(spec):
    learner, rows = make_learner("rwt-dqn", ratio="one"), flat(SOURCES)
    used = jax.jit(lambda *given: learner.shared_fields(*given)["memory"].size)(
        spec.replace(capacity=4),
        jax.tree.map(lambda x: x[None], rows if spec.num_states else as_vectors(rows)),
    )
    distinct = np.unique(
        np.stack([rows.obs, rows.action, rows.next_obs])[:, rows.weight > 0], axis=1
    )
    assert used == (distinct.shape[1] if spec.num_states else rows.weight.sum())


@pytest.mark.parametrize("method", ["ulsif", "kliep", "classifier"])
def test_learned_ratios_converge_although_the_policies_differ(method):
    rng, wind, size = np.random.default_rng(0), np.array([0.5, -0.3]), 4000
    spec = Spec(size, 2, obs_shape=(2,), capacity=2 * size)

    def rows(centre, spread, rightward, wind):
        obs, action = rng.normal(centre, spread, (size, 2)), (rng.random(size) < rightward) * 1
        surprise = wind + rng.normal(size=(size, 2))
        fields = {"obs": obs, "action": action, "next_obs": obs + action[:, None] + surprise}
        return Transitions.empty(spec, (size,)).replace(
            weight=np.ones(size, "i"), **fields
        ), surprise

    (source, surprise), (target, _) = rows(0, 3, 0.5, wind), rows(1, 2, 0.7, 0)
    truth = np.exp(wind @ wind / 2 - surprise @ wind)

    @jax.jit
    def estimate(seen):
        memory = Memory.create(spec, 1, with_ratio=True).add_sources(stack([source]))
        memory, _ = memory.add_episode(target.replace(weight=(jnp.arange(size) < seen) * 1))
        bits = rng.integers(2**32, size=(3, 1024), dtype=np.uint32)
        ratios = stack([LearnedRatio.one(method, spec)])
        return refit_ratios(ratios, bits, spec, memory, 10.0)[1][0, :size]

    none, few, many = (np.abs(estimate(seen) - truth).mean() for seen in (0, 30, size))
    assert none == pytest.approx(np.abs(1 - truth).mean(), rel=1e-4)
    assert many < few and many < 0.4 * none


class TestRefusals:
    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"ridge": 0}, "ridge must be above 0"),
            ({"correction_ridge": -1}, "correction_ridge must be above 0"),
            ({"lemma": {}}, "two-stage"),
            ({"kernel": {"function": "os.system"}}, "given from Python"),
            ({"kernel": []}, "at least one term"),
            ({"kernel": {"length": 0}}, "length must be above 0"),
            ({"kernel": {"kind": "one-hot", "length": 1}}, "has no length"),
        ],
    )
    def test_settings(self, settings, message):
        with pytest.raises(UserError, match=message):
            make_learner("rwt-kernel", **settings)

    def test_a_dqn_with_no_horizon_needs_a_discount(self):
        with pytest.raises(UserError, match="lower the discount"):
            make_learner("rwt-dqn", step_input=False, discount=1)

    bare, stepless = SPEC.replace(features=None), SOURCES.replace(step=None)

    @pytest.mark.parametrize(
        ("settings", "spec", "sources", "message"),
        [
            ({"ratio": "known"}, SPEC, SOURCES.replace(ratio=None), "no known density ratio"),
            ({"ratio": "known"}, SPEC, None, "needs source data"),
            ({"ratio": "counts"}, PLANE, as_vectors(SOURCES), "finite set of states"),
            ({"ratio": "kliep"}, bare, SOURCES, "needs states with features"),
            ({"kernel": {"length": 1}}, bare, None, "needs states with features"),
            ({"kernel": {"length": [1, 2, 3]}}, SPEC, None, "3 lengths for 2 coordinates"),
            ({"stages": "apart"}, SPEC, stepless, "gives each step"),
            ({"stages": "shared"}, SPEC.replace(by_stage=True), None, "differs by stage"),
            ({"form": "dual"}, PLANE.replace(capacity=8192), None, "up to 5,792 rows"),
            ({"kernel": {"kind": "one-hot"}}, PLANE, None, "one-hot"),
            ({"ratio": "ulsif"}, SPEC.replace(by_stage=True), SOURCES, "differs by stage"),
            ({"form": "table"}, PLANE, None, "table form"),
            ({}, PLANE.replace(capacity=2**23), None, "feature form holds up to"),
        ],
    )
    def test_tasks_and_data(self, settings, spec, sources, message):
        sources = sources or Transitions.empty(spec, (0, 0))
        with pytest.raises(UserError, match=message):
            jax.eval_shape(make_learner("rwt-kernel", **settings).init, KEY, spec, sources)


class TestTasks:
    def build(self, name, **settings):
        return jax.device_get(jax.jit(make_task(name, **settings).build)(KEY))

    def test_reward_grid_is_appendix_d(self):
        target, sources = self.build("reward-grid", sigma=[1.0, 3.0])
        cells, acted_in = target.features, target.features.sum(1) < 8
        assert acted_in.sum() == 330 and cells.max() == 8 and not cells[target.start == 1].any()
        moves = cells[target.successor[0, acted_in, :, 0]] - cells[acted_in, None]
        assert (moves == np.eye(4)).all()
        assert target.reward.std() == pytest.approx(1, rel=0.06)
        shifts = (sources.reward - target.reward).reshape(2, -1)
        np.testing.assert_allclose(shifts.std(1), [1, 3], rtol=0.06)

    def test_smooth_grid_has_the_stated_slips_and_length_scales(self):
        target, sources = self.build("smooth-grid", size=96, shift_length=3.0)
        np.testing.assert_allclose(
            target.probability[0, 100, 1], [0.025, 0.925, 0.025, 0.025], 1e-5
        )
        np.testing.assert_allclose(sources.probability[0, 0, 100, 1], [0.1, 0.7, 0.1, 0.1], 1e-5)
        np.testing.assert_array_equal(target.successor[0, 0, 0], [0, 1, 96, 0])
        for table, length, scale in (target.reward, 1, 1), (sources.reward - target.reward, 3, 2):
            field = table[..., 0].reshape(96, 96, 4) / scale
            assert (field**2).mean() == pytest.approx(1, abs=0.15)
            assert (field[length:] * field[:-length]).mean() == pytest.approx(
                np.exp(-0.5), abs=0.12
            )

    def test_windy_planes_rewards_in_a_large_batch(self):
        """JAX 0.10.2 compiles these sums wrongly once there are many."""
        plane = jax.tree.map(lambda x: np.asarray(x)[0], self.build("windy-plane")[1])
        points = np.random.default_rng(0).uniform(-1, 1, (960, 2)).astype(np.float32)
        got = jax.jit(jax.vmap(lambda surface, x: surface(x), (None, 0)))(plane.shift, points)
        angles = np.einsum("awd,nd->naw", plane.shift.frequency, points) + plane.shift.phase
        np.testing.assert_allclose(got, 2 * (2 / 32) ** 0.5 * np.cos(angles).sum(-1), atol=1e-4)

    def test_windy_planes_ratio_turns_source_steps_into_target_steps(self):
        target, sources = self.build("windy-plane")
        target, source = jax.tree.map(jnp.asarray, (target, jax.tree.map(lambda x: x[0], sources)))
        start, action, h = jnp.array([0.3, -0.2]), 1, 0

        def step(key):
            end = source.step(key, start, action, h)[1]
            densities = [env.log_density(start, action, end, h) for env in (target, source)]
            return end - start, jnp.exp(densities[0] - densities[1])

        steps, ratio = jax.device_get(jax.jit(jax.vmap(step))(jax.random.split(KEY, 20_000)))
        np.testing.assert_allclose(steps.mean(0), [0.06, 0.16], atol=0.004)
        np.testing.assert_allclose(ratio @ steps / len(steps), [0, 0.2], atol=0.006)
