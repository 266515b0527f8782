"""The posterior against float64 formulas and known shifts, on twelve states and three actions."""

import adaptive_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_transfer import Spec, Transitions, ops
from jaxrl_transfer.learners.adaptive import pricing
from jaxrl_transfer.ops import dirichlet as posterior
from jaxrl_transfer.ops.counts import Counts
from jaxrl_transfer.ops.device.edges import DenseEdges, SparseEdges
from jaxrl_transfer.ops.mixture import effects, hypotheses
from jaxrl_transfer.ops.mixture.tuning import Tuning

S, A, H = 12, 3, 6
STATE, ACTION = np.indices((S, A))
VALUES = np.linspace(3, -1, S) ** 2
OUTCOME_VALUES = np.append(VALUES, 0)
STAY = np.eye(S + 1)[STATE]


def model_of(counts, rewards=0.0, variance=0.0, dense=True):
    """From counts [D, S, A, S + 1], whose last outcome is termination."""
    counts = np.asarray(counts, np.int32)
    moves = counts[..., :S].transpose(0, 3, 2, 1).reshape(len(counts), 1, S, A * S)
    edges = DenseEdges((1, S, A))
    if not dense:
        successor, pair = np.indices((S, A * S), np.int32).reshape(2, 1, -1)
        edges = SparseEdges((1, S, A), pair, successor, np.array([S * A * S], np.int32))
    visits = counts.sum(-1, dtype=np.int32)[:, None]
    moments = (
        np.float32(np.broadcast_to(x, counts.shape[:3])[:, None] * (visits > 0))
        for x in (rewards, variance)
    )
    moves = moves.reshape(len(counts), *edges.shape)
    return ops.EmpiricalModel(edges, moves, counts[:, None, ..., S], visits, *moments)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_task(rng):
    """One that never ends."""
    probability = rng.dirichlet(np.full(S, 0.15), (S, A))
    return np.pad(probability, [(0, 0), (0, 0), (0, 1)]), rng.random((S, A))


@pytest.fixture
def task(rng):
    return random_task(rng)


@jax.jit
def _summary(model):
    mixture = ops.Mixture.of(model, Spec(H, A, S))
    dynamics, rewards = mixture.mean()
    return {
        "mixture": mixture,
        "changed": mixture.changed[:, 0],
        "alone": mixture.changed_alone[:, 0],
        "shift": mixture.reward_shift[:, 0],
        "next_value": dynamics.expect(0, jnp.asarray(VALUES)).T,
        "reward": rewards[0],
        "plan": mixture.plan(H),
    }


def summary(*counts, **options):
    return jax.tree.map(np.asarray, _summary(model_of(*counts, **options)))


@jax.jit
def interval(mixture):
    """Of always taking action 0, from state 0."""
    return mixture.value_interval(jax.random.key(0), jnp.zeros((H, S), int), jnp.eye(S)[0])


@pytest.mark.parametrize(("target", "source"), [(1, 1), (7, 30), (50, 10**7), (10**4, 10**4)])
def test_evidence_is_the_dirichlet_multinomial(rng, task, target, source):
    data, known = rng.multinomial(target, task[0]), rng.multinomial(source, task[0])
    mixture = summary([data, known])["mixture"]
    mass = float(mixture.prior.concentration)
    near = Tuning().near * mass * (known > 0) / (known > 0).sum(-1, keepdims=True)
    exact = np.array(
        [
            stats.dirichlet_multinomial.logpmf(data, mass / (S + 1) + prior, target)
            for prior in (known, near, 0 * known)
        ]
    )
    got = oracle.table(mixture.outcome_evidence[0], S)
    np.testing.assert_allclose(got[:2] - got[2], exact[:2] - exact[2], atol=0.05)


def test_weighing_an_episodes_rows_equals_weighing_all_counts(rng, task):
    counts = [rng.multinomial(n, task[0]) for n in (2, 30)]
    mixture = summary(counts, task[1])["mixture"]
    rows = Transitions.empty(Spec(H, A, S), (H,)).replace(
        obs=np.array([0, 0, 0, 4, 7, 1]),
        next_obs=np.array([0, 0, 4, 7, 1, 1]),
        terminated=np.arange(H) == 4,
        weight=np.int32(np.arange(H) < 5),
    )

    @jax.jit
    def both(mixture):
        new, mass = mixture.after(rows), mixture.prior.concentration
        return new.outcome_evidence, hypotheses.outcome_evidence(new.model, mass, new.prior.near)

    np.testing.assert_allclose(*(x[0, :2] - x[0, 2] for x in both(mixture)), atol=0.02)


def test_effects_are_those_of_a_dense_gaussian_regression(rng):
    labels, traits = rng.normal(size=(3, S * A)), rng.normal(size=(effects.TRAITS, S * A))
    noise, weight = rng.uniform(0.1, 1, (2, S * A))
    variances = rng.uniform(0.1, 1, effects.GROUPS + 2)

    @jax.jit
    def fit():
        features = effects.design(effects.smooth_basis(None, S), traits, A)
        first = effects.Effects.unfitted(3, S * A, A, 1.0).replace(variances=jnp.array(variances))
        return features, first.improved(features, labels, noise, weight, 0.1, 0.5)

    features, got = fit()
    features, group = np.float64(features).reshape(-1, S * A), effects._action_factors(A)[2]
    kernels = [x.T @ x for x in (features[group == g] for g in range(effects.GROUPS))]
    kernels.append(STATE.T.ravel()[:, None] == STATE.T.ravel())
    exact = oracle.regression(np.array(kernels), variances, labels, noise, weight, 0.1, 0.5)
    for ours, theirs in zip((got.mean, got.variance, got.variances), exact, strict=True):
        np.testing.assert_allclose(ours, theirs, 0.01, 0.003)


def test_the_mean_and_the_priced_plan_follow_their_equations(rng, task, monkeypatch):
    probability, reward = task
    target = np.where(STATE[..., None] < 2, random_task(rng)[0], probability)
    counts = [rng.multinomial(rng.integers(9, size=(S, A)), target)]
    counts.append(rng.multinomial(40, probability))
    means = np.stack([reward + 0.2 * ACTION + rng.normal(0, 0.05, (S, A)), reward])
    got = summary(counts, means, 0.01)
    mixture = got["mixture"]
    monkeypatch.setattr(pricing, "uniforms", lambda key, shape: lambda step: 0.5)
    exact, prior = oracle.Posterior(mixture, np.array(counts)), mixture.prior
    rewards = prior.level + prior.spread * exact.rewards(exact.weights)
    np.testing.assert_allclose(got["reward"], rewards, atol=1e-4)
    np.testing.assert_allclose(got["next_value"], exact.following(exact.weights, VALUES), atol=1e-3)
    plan = jax.jit(pricing.priced_plan)(jax.random.key(0), mixture, Spec(H, A, S), 12, 0.2, 10.0)
    np.testing.assert_allclose(plan.q, exact.priced_q(H, 12, 0.2, 10.0), atol=0.01)


def test_a_sale_shifts_the_reward_and_the_move_alike(rng):
    """Each item that is sold pays 1, so what is booked and what leaves the stock must agree."""

    def shop(demand, visits):
        sold = np.minimum(STATE[..., None], np.arange(S))
        weight = stats.poisson.pmf(np.arange(S), demand * (1 + ACTION[..., None] / 2))
        drawn = rng.multinomial(visits, weight / weight.sum(-1, keepdims=True))
        share = drawn / np.maximum(visits, 1)[..., None]
        mean = (share * sold).sum(-1)
        counts = (drawn[..., None] * np.eye(S + 1)[STATE[..., None] - sold]).sum(2)
        return counts, mean, (share * (sold - mean[..., None]) ** 2).sum(-1)

    tried = (STATE + ACTION) % 3 > 0
    counts, means, variances = map(np.array, zip(shop(1, 5 * tried), shop(3, 200), strict=True))
    got = summary(counts, means, variances)
    left = jax.jit(lambda x: x.mean().dynamics.expect(0, jnp.arange(S, dtype=float)).T)
    assert np.abs(got["reward"] + left(got["mixture"]) - STATE).mean() < 0.1
    assert (means[1] - got["reward"])[6:][~tried[6:]].min() > 1


@pytest.mark.parametrize("visits", [1, 20])
def test_one_wild_reward_spoils_only_its_own_pair(rng, task, visits):
    probability, reward = task
    spoilt = (STATE == 3) & (ACTION == 1)
    counts = [rng.multinomial(n, probability) for n in (np.where(spoilt, visits, 8), 200)]

    def plan(wild):
        means = np.stack([reward + 0.5 + spoilt * wild / visits, reward])
        variances = np.stack([spoilt * wild**2 * (visits - 1) / visits**2, 0 * reward])
        return summary(counts, means, variances)["plan"]

    wild, mild = plan(-9999.0), plan(-40.0)
    assert (wild.policy[:, 3] != 1).all()
    np.testing.assert_allclose(wild.q[:, ~spoilt], mild.q[:, ~spoilt], atol=0.05)
    np.testing.assert_allclose(wild.q[-1, ~spoilt], reward[~spoilt] + 0.5, atol=0.1)


def test_a_rare_payment_that_several_pairs_show_is_no_outlier(rng):
    paid = np.stack([rng.binomial(100, 0.02, (S, A)) / 100, rng.binomial(200, 0.005, (S, A)) / 200])
    got = summary([100 * STAY, 200 * STAY], 100 * paid, 100**2 * paid * (1 - paid))
    assert got["reward"].mean() == pytest.approx(100 * paid[0].mean(), rel=0.3)


def test_a_drawn_backup_has_the_moments_of_a_full_dirichlet(rng, task):
    counts = rng.multinomial(np.arange(S * A).reshape(S, A) // 4, task[0])
    model, landing = model_of([counts], dense=False), rng.dirichlet(np.ones(S + 1))

    def backup(key):
        dynamics = posterior.sample_dynamics(key, Counts.of(model), 2.0, jnp.asarray(landing))
        return dynamics.expect(0, jnp.asarray(VALUES)).T

    drawn = jax.jit(lambda: jax.lax.map(backup, jax.random.split(jax.random.key(0), 5000)))()
    exact = [stats.dirichlet(row + 2 * landing) for row in counts.reshape(S * A, -1)]
    drawn = np.asarray(drawn).reshape(-1, S * A)
    np.testing.assert_allclose(drawn.mean(0), [x.mean() @ OUTCOME_VALUES for x in exact], atol=0.08)
    variance = [OUTCOME_VALUES @ x.cov() @ OUTCOME_VALUES for x in exact]
    np.testing.assert_allclose(drawn.var(0), variance, rtol=0.2)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-4, 0), (1000, -2000), (1, 1000)])
def test_it_finds_changed_transitions_and_rewards_in_any_units(rng, task, scale, offset):
    probability, reward = (np.copy(table) for table in task)
    probability[1, 0] = np.eye(S + 1)[probability[1, 0, :S].argmin()]
    reward[3, 1] += 0.3
    counts = [rng.multinomial(60, probability), rng.multinomial(1000, task[0])]
    got = summary(counts, scale * np.stack([reward, task[1]]) + offset)
    for name in ("changed", "alone"):
        assert np.argwhere(got[name][0] > 0.95).tolist() == [[1, 0], [3, 1]]
    np.testing.assert_allclose((got["reward"] - offset) / scale, reward, atol=0.01)


@pytest.mark.parametrize(
    ("shift", "error", "alone"),
    [
        (lambda reward: -30 + 0 * reward, 0.08, 0.15),
        (lambda reward: np.array([0.5, 0, -1])[ACTION], 0.08, 0.15),
        # The whole label is fitted, so the moves' noise blurs a shift that few pairs share.
        (lambda reward: np.random.default_rng(1).normal(size=S)[STATE], 0.13, 0.15),
        (lambda reward: np.sin(STATE / 3), 0.11, 0.15),
        # The target's rewards hardly differ, so a pair drawn afresh would look much the same.
        (lambda reward: -0.7 * reward, 0.08, 0.25),
    ],
    ids=["common", "by action", "by state", "smooth", "proportional"],
)
def test_a_shared_shift_moves_the_pairs_that_were_not_tried(rng, task, shift, error, alone):
    probability, reward = task
    tried = (STATE + ACTION) % 5 != 2
    counts = [rng.multinomial(4 * tried, probability), rng.multinomial(200, probability)]
    got = summary(counts, np.stack([reward + shift(reward), reward]))
    np.testing.assert_allclose(got["reward"], reward + shift(reward), atol=error)
    np.testing.assert_allclose(got["shift"][0], shift(reward), atol=error)
    assert got["changed"][0][np.abs(shift(reward)) > 0.4].min() > 0.95
    assert got["alone"].mean() < alone


def test_copies_of_a_source_that_often_fails_are_not_taken_to_fail_apart(rng, task):
    probability, reward = task
    tried, changed = STATE < 9, rng.random((S, A)) < 0.5
    target = np.where(changed[..., None], random_task(rng)[0], probability)
    counts = [rng.multinomial(40 * tried, target), rng.multinomial(200, probability)]
    means = np.stack([np.where(changed, rng.random((S, A)), reward), reward])
    chances = []
    for sets in ([0, 1], [0, 1, 1, 1]):
        mixture = summary(np.array(counts)[sets], means[sets])["mixture"]
        new = jax.jit(lambda x: x.components().weights[0])(mixture)
        chances.append(np.reshape(new, (A, S)).T[~tried].mean())
    assert 0.3 < chances[0] < 0.7 and chances[1] > 0.7 * chances[0]


def test_draws_of_a_common_shift_hold_the_truth_and_narrow_with_visits(rng, task):
    probability, reward = task

    def draws(visits):
        counts = [rng.multinomial(n, probability) for n in (visits, 200)]
        means = np.stack([reward + 2 + rng.normal(0, visits**-0.5, (S, A)), reward])
        mixture = summary(counts, means, np.array([1 - 1 / visits, 0])[:, None, None])["mixture"]
        keys = jax.random.split(jax.random.key(0), 200)
        return np.mean(
            jax.jit(jax.vmap(lambda m, k: m.sample_reward_shift(k), (None, 0)))(mixture, keys),
            (1, 2, 3, 4),
        )

    for visits in (4, 64):
        sample, error = draws(visits), (visits * S * A) ** -0.5
        assert abs(sample.mean() - 2) < 3 * error and 0.5 * error < sample.std() < 3 * error


def test_the_posterior_is_the_same_in_64_bits(rng, task):
    model = model_of([rng.multinomial(n, task[0]) for n in (5, 50)], task[1])
    with jax.enable_x64():
        wide = _summary(model)["plan"].q
    np.testing.assert_allclose(wide, _summary(model)["plan"].q, atol=0.01)


def test_a_shift_levels_off_beyond_the_pairs_that_show_it(rng, task):
    probability, reward = task
    counts = [rng.multinomial(20 * (STATE < 6), probability), rng.multinomial(200, probability)]
    got = summary(counts, np.stack([reward + STATE.clip(0, 6), reward]))
    assert got["shift"].max() < 5.5


def test_a_shared_shift_in_the_moves_reaches_the_pairs_that_were_not_tried(rng):
    def walk(drift):
        weight = np.exp(-((np.arange(S) - (STATE / 2 + ACTION + drift)[..., None]) ** 2) / 4)
        return np.pad(weight / weight.sum(-1, keepdims=True), [(0, 0), (0, 0), (0, 1)])

    tried = (STATE + ACTION) % 4 != 2
    counts = [rng.multinomial(30 * tried, walk(1)), rng.multinomial(500, walk(3))]
    got = summary(counts, VALUES[STATE])["next_value"]
    stale, error = (
        np.abs(x - walk(1) @ OUTCOME_VALUES)[~tried] for x in (walk(3) @ OUTCOME_VALUES, got)
    )
    assert error.mean() < 0.3 * stale.mean()


def test_rare_payments_stay_rare(rng):
    rate = rng.binomial(100, 0.005, (2, S, A)) / 100
    got = summary([100 * STAY] * 2, rate, rate * (1 - rate))
    assert rate.mean(0).max() >= 0.015 and got["reward"].max() < 0.009
    assert got["changed"].max() < 0.95


def test_two_rows_do_not_overrule_a_source_that_they_fit():
    """One pair wins 80 games in 100, and then one game in two."""
    game = (STATE == 1) & (ACTION == 0)
    played = ((STATE < 2) & (ACTION == 0))[..., None] * np.eye(S + 1)[np.where(game, S, 1)]
    rate = game * np.array([0.5, 0.8])[:, None, None]
    assert summary([2 * played, 100 * played], rate, rate * (1 - rate))["reward"][1, 0] > 0.65


def test_a_prize_out_of_reach_adds_nothing():
    ring = np.eye(S + 1)[np.where(STATE < S - 1, (STATE + ACTION) % (S - 1), STATE)]
    got = summary([2 * ring] * 2, np.where(STATE < S - 1, -1, 1000))
    np.testing.assert_allclose(got["plan"].values[0, 0], -H, atol=0.1)
    np.testing.assert_allclose(interval(got["mixture"]), -H, atol=2)


def test_it_never_recommends_an_untried_action(rng, task):
    counts = rng.multinomial(20, task[0])
    counts[2, ::2] = 0
    assert (summary([counts, counts], np.where(STATE == 2, -50, 1))["plan"].policy[:, 2] == 1).all()


def test_sources_that_hold_are_unchanged_and_pool_their_counts(rng, task):
    probability, reward = task
    right = [rng.multinomial(30, probability) for _ in range(8)]
    counts = [rng.multinomial(5, probability), *right, rng.multinomial(500, probability[::-1])]
    got = summary(counts, np.stack([reward] * 9 + [1 - reward]), dense=False)
    assert got["changed"][:8].mean() < 0.2 and got["changed"][8].mean() > 0.9
    truth = probability @ OUTCOME_VALUES
    alone = np.abs(right[0] @ OUTCOME_VALUES / 30 - truth).mean()
    assert np.abs(got["next_value"] - truth).mean() < 0.6 * alone


def test_the_value_interval_covers_the_truth_nine_times_in_ten(rng):
    covered = []
    for _ in range(60):
        (target, reward), (source, _) = random_task(rng), random_task(rng)
        source = np.where(rng.random((S, A, 1)) < 0.3, source, target)
        values = np.zeros(S)
        for _ in range(H):
            values = reward[:, 0] + target[:, 0, :S] @ values
        counts = [rng.multinomial(8, target), rng.multinomial(100, source)]
        means = np.stack([reward + rng.normal(0, 0.1, (S, A)), reward - 2])
        low, high = interval(summary(counts, means, np.array([0.07, 0])[:, None, None])["mixture"])
        covered.append(low <= values[0] <= high)
    assert 0.78 <= np.mean(covered) <= 0.99


def test_pooled_counts_are_those_of_the_merged_rows():
    spec = Spec(1, 1, 1)
    rows = Transitions.empty(spec, (2, 1)).replace(
        reward=jnp.array([[1.0], [4.0]]), weight=jnp.array([[2], [8]])
    )
    pool = jax.jit(lambda w: Counts.pooled(ops.EmpiricalModel.create(spec, rows), w))
    counts = pool(jnp.array([1, 1, 0.5]))
    got = counts.visits, counts.moves, counts.reward, counts.reward_variance
    np.testing.assert_allclose(np.ravel(got), [6, 6, 3, 2], rtol=1e-6)
