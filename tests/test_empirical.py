import jax
import numpy as np
import pytest

from jaxrl_transfer import Spec, Transitions, UserError, ops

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
    stages = len(model.visits[0])
    pair = rows.step % stages, rows.obs, rows.action
    moves, (n, total, squares) = np.zeros((stages, S, A, S)), np.zeros((3, stages, S, A))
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
    estimate, values = model.estimate(data_set), np.arange(1.0, S + 1) ** 2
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


def test_a_list_that_is_too_short_says_how_much_it_needs():
    rows = random_rows(0, (1, 60))
    moved = (rows.weight > 0) & ~rows.terminated
    edges = set(zip(rows.obs[moved], rows.action[moved], rows.next_obs[moved], strict=True))
    assert create(Spec(H, A, S, capacity=4), rows, False).slots_used == len(edges)


def test_large_tasks_take_memory_by_capacity():
    model = jax.eval_shape(ops.EmpiricalModel.create, Spec(H, 4, 20_000))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) < 400_000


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
