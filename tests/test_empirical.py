import jax
import numpy as np
import pytest

from jaxrl_transfer import Spec, Transitions, UserError, ops
from jaxrl_transfer.core.runtime import traced_for

H, S, A = 3, 6, 2
create = jax.jit(ops.EmpiricalModel.create, static_argnames="dense")
add_episode, add_rows = (
    jax.jit(ops.EmpiricalModel.add_episode),
    jax.jit(ops.EmpiricalModel.add_rows),
)


def random_rows(seed, shape):
    rng = np.random.default_rng(seed)
    return Transitions(
        obs=rng.integers(S, size=shape, dtype=np.int32),
        action=rng.integers(A, size=shape, dtype=np.int32),
        reward=rng.normal(20, 1, shape),
        next_obs=rng.integers(S, size=shape, dtype=np.int32),
        terminated=rng.random(shape) < 0.2,
        step=rng.integers(H, size=shape, dtype=np.int32),
        weight=rng.integers(4, size=shape, dtype=np.int32),
        reward_variance=rng.random(shape),
    )


def assert_holds(model, data_set, logs):
    rows = jax.tree.map(lambda *x: np.concatenate(x), *logs)
    stages, states, _ = model.visits[0].shape
    pair = rows.step % stages, rows.obs, rows.action
    moves, (n, total, squares) = (
        np.zeros((stages, states, A, states)),
        np.zeros((3, stages, states, A)),
    )
    np.add.at(moves, (*pair, rows.next_obs), rows.weight * ~rows.terminated)
    for sums, term in (
        (n, 1),
        (total, rows.reward),
        (squares, rows.reward**2 + rows.reward_variance),
    ):
        np.add.at(sums, pair, rows.weight * term)
    np.testing.assert_array_equal(model.visits[data_set], n)
    n = np.maximum(n, 1)
    np.testing.assert_allclose(model.reward[data_set], total / n, atol=1e-4)
    np.testing.assert_allclose(
        model.reward_variance[data_set], squares / n - (total / n) ** 2, atol=1e-3
    )
    estimate, values = model.estimate(data_set), np.arange(1.0, states + 1) ** 2
    for h in range(stages):
        expected = moves[h] @ values / n[h]
        np.testing.assert_allclose(estimate.expect(h, jax.numpy.asarray(values)).T, expected, 1e-5)
    np.testing.assert_allclose(estimate.ended, 1 - moves.sum(-1) / n, atol=1e-6)


@pytest.mark.parametrize(
    ("dense", "by_stage"), [(True, False), (True, True), (False, False), (False, True)]
)
def test_counts_and_moments_match_numpy(dense, by_stage):
    sources, first, second = random_rows(0, (2, 25)), random_rows(1, 30), random_rows(2, 30)
    model = create(Spec(H, A, S, by_stage=by_stage), sources, dense)
    model = add_rows(add_episode(model, first), second)
    assert_holds(model, 0, [first, second])
    assert_holds(model, 2, [jax.tree.map(lambda x: x[1], sources)])


def test_slots_that_are_too_few_say_how_many_are_needed():
    rows = random_rows(0, (1, 200))
    needed = create(Spec(H, A, S, capacity=4), rows, False).slots_used
    model = create(Spec(H, A, S, capacity=int(needed)), rows, False)
    assert needed == model.slots_used > 4
    assert_holds(model, 1, [jax.tree.map(lambda x: x[0], rows)])


@pytest.mark.parametrize("by_stage", [False, True])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_slots_hold_pairs_of_few_and_of_many_successors(by_stage, platform):
    def rows_of(seed, shape):  # state 0 leads anywhere, and the others to as many as their number
        rows = random_rows(seed, shape)
        reach = np.where(rows.obs > 0, rows.obs, 80)
        return rows.replace(next_obs=np.int32(np.random.default_rng(seed).integers(reach)))

    sources, logs = rows_of(0, (2, 150)), [rows_of(seed, 60) for seed in range(1, 5)]
    logs.append(rows_of(5, 300))
    with traced_for(platform):
        model = create(Spec(H, A, 80, by_stage=by_stage), sources)
        for log in logs:
            before = model.slots_used
            model = (add_episode if len(log.obs) == 60 else add_rows)(model, log)
            assert before <= model.slots_used <= before + len(log.obs)
        assert_holds(model, 0, logs)
        assert_holds(model, 2, [jax.tree.map(lambda x: x[1], sources)])
    edges = model.edges
    filled = np.asarray(edges.filled)
    stage = np.indices(edges.shape)[0]
    listed = set(
        zip(
            stage[filled],
            *(np.asarray(x)[filled] for x in (edges.pair, edges.successor)),
            strict=True,
        )
    )
    assert len(listed) == filled.sum() == (model.moves.sum(0) > 0).sum()
    assert edges.extra.size.min() > 0


def test_large_tasks_take_a_few_numbers_a_pair():
    model = jax.eval_shape(ops.EmpiricalModel.create, Spec(H, 4, 20_000))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) < 20 * 4 * 20_000


def test_counts_and_means_stay_exact_past_float32():
    count = 300_000
    rows = Transitions.empty(Spec(H, A, S), (count,))
    rows = rows.replace(weight=rows.weight + 99, reward=rows.reward + 0.1)
    model = add_rows(create(Spec(H, A, S)), rows)
    model = add_episode(model, jax.tree.map(lambda x: x[:1], rows.replace(weight=rows.weight - 98)))
    assert model.visits.sum() == 99 * count + 1
    assert model.reward[0, 0, 0, 0] == pytest.approx(0.1, rel=1e-5)


def test_a_fit_by_stage_refuses_rows_without_steps():
    with pytest.raises(UserError, match="step"):
        create(Spec(H, A, S, by_stage=True), random_rows(0, (1, 5)).replace(step=None))
