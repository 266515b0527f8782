"""The forms that only an accelerator runs, run here beside the CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import ops, testing
from jaxrl_transfer.core.runtime import traced_for
from jaxrl_transfer.loop.run import Run
from jaxrl_transfer.ops.device.lanes import lane_entry, segment_sum


def on_both(function, *arguments):
    def on(platform):
        with traced_for(platform):
            return jax.jit(function)(*arguments)

    return on("cpu"), on("cuda")


def assert_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), first, second)


@pytest.mark.parametrize("dense", [True, False])
def test_counting_and_planning_on_few_or_many_successors(dense):
    spec, rng = jt.Spec(3, 2, 9), np.random.default_rng(0)
    shape = 3, 150  # lanes, and more rows than one block
    obs = rng.integers(9, size=shape, dtype=np.int32)
    rows = jt.Transitions.empty(spec, shape).replace(
        obs=obs,
        action=rng.integers(2, size=shape, dtype=np.int32),
        next_obs=(obs + rng.integers([[1], [4], [9]], size=shape, dtype=np.int32)) % 9,
        reward=rng.random(shape),
        terminated=rng.random(shape) < 0.1,
        weight=rng.integers(3, size=shape, dtype=np.int32),
    )

    def values(rows, one_by_one):
        model = ops.EmpiricalModel.create(spec, dense=dense)
        model = model.add_episode(rows) if one_by_one else model.add_rows(rows)
        q = model.narrowed(lambda m: ops.backward_induction(m.estimate(), m.reward[0], 3).q)
        return q, model.visits, model.reward_variance

    cpu, accelerator = on_both(jax.vmap(lambda rows: values(rows, True)), rows)
    assert_close(cpu, accelerator)
    assert_close(cpu, jax.jit(jax.vmap(lambda rows: values(rows, False)))(rows))


def test_sums_by_segment_are_precise_at_any_scale_and_in_any_order():
    rng = np.random.default_rng(0)
    segment = rng.integers(1, 8, size=300, dtype=np.int32)  # 0 is empty, and 7 is out of range
    terms = np.float32(rng.normal(size=300) * 1e5 ** (segment - 3.0))
    total = jax.value_and_grad(lambda x: segment_sum(x, segment, 7)[3])
    with traced_for("cuda"):
        got, backwards = (segment_sum(terms[::n], segment[::n], 7) for n in (1, -1))
        slope, broken = total(terms)[1], total(np.float32(terms + np.nan))[0]
    np.testing.assert_allclose(got, np.bincount(segment, terms)[:7], 1e-5)
    assert got.tolist() == backwards.tolist()
    assert slope.tolist() == (segment == 3).tolist() and np.isnan(broken)


def test_a_plan_on_narrow_lists_sees_the_edges_of_every_source():
    task, source = jt.make_task("trap-grid"), jt.make_source("every-pair", samples=200)
    learner = jt.make_learner("adaptive")
    state = jax.jit(lambda run: run.start(1024).state)(Run(learner, task, source, 0))
    traps = state.model.edges.pairs[1] * np.arange(4) + 6  # which the source walks through
    model = state.model.replace(
        moves=state.model.moves.at[0, 0, 6, traps].set(9),
        visits=state.model.visits.at[0, 0, 6].set(9),
    )

    def plan(model):
        layout = jnp.int32(model.moves.shape[2])
        return state.posterior.replace(model=model).plan(20).q, layout

    dense, narrow = on_both(lambda model: model.narrowed(plan), model)
    assert (dense[1], narrow[1]) == (17, 5)
    assert_close(dense[0], narrow[0])


def test_hysrl_changes_phase_at_the_same_episode_in_each_lane():
    learner = jt.make_learner("hysrl")
    task, source = testing.tiny_task(), jt.make_source("uniform", episodes=50)

    def curves(scale):
        lane = learner.replace(identification_scale=scale)
        return jt.run(lane, task, source, episodes=600, checkpoints=7)[1]

    cpu, accelerator = on_both(jax.vmap(curves), jnp.array([1e-6, 5e-7, 2e-6]))
    assert len(np.unique(cpu["identification_episodes"][:, -1])) > 1
    assert (cpu["phase"][:, -1] == 2).all()
    assert_close(cpu, accelerator)


def test_each_lane_reads_its_own_table_under_nested_vmaps():
    tables, index = jnp.arange(24).reshape(2, 3, 4), jnp.array([[3, 0, 1], [2, 2, 9]])
    got = jax.vmap(jax.vmap(lane_entry))(tables, index)
    assert got.tolist() == [[3, 4, 9], [14, 18, 23]]
    assert jax.vmap(lane_entry, (0, None))(tables[0], jnp.int32(1)).tolist() == [1, 5, 9]


def test_gradients_of_the_bounds_match_finite_differences_where_moves_are_certain():
    with jax.enable_x64():
        moves, counts = jnp.stack([jnp.eye(2)] * 2), jnp.full((2, 2), 1e6)

        def bounds(rewards, scale):
            found = ops.value_bounds(moves, rewards, counts, horizon=3, scale=scale)
            w = ops.uncertainty(moves, counts, 3, scale=scale).start_w
            error = ops.identification_error(w, jnp.array([1.0, 0.0]))
            return found.start_gap[0] + found.q_upper.sum() + found.q_lower.sum() + error

        rewards, bounds = jnp.array([[0.2, 0.5], [0.7, 0.1]]), jax.jit(bounds)
        by_reward, by_scale = jax.grad(bounds, (0, 1))(rewards, 0.5)
        step = 1e-6 * jnp.array([[1.0, -2.0], [0.5, 3.0]])
        change = bounds(rewards + step, 0.5 + 1e-6) - bounds(rewards - step, 0.5 - 1e-6)
        np.testing.assert_allclose((by_reward * step).sum() + by_scale * 1e-6, change / 2, 1e-4)


@pytest.mark.parametrize("shared", [False, True])
def test_large_tables_in_a_batch_give_the_same_plans_and_slopes(shared):
    rng = np.random.default_rng(0)
    moves = np.float32(rng.dirichlet(np.ones(130), (2, 130, 2)))
    rewards = np.float32(rng.random((2, 130, 2)))

    def total(moves, rewards):
        return ops.backward_induction(moves, rewards, 3).values[0].sum()

    axes, moves = ((None, 0), moves[0]) if shared else ((0, 0), moves)
    for function in (total, jax.grad(total, 1)):
        assert_close(*on_both(jax.vmap(function, axes), moves, rewards))
