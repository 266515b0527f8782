"""Puddle world, actions on a grid, and source data that a learner collects."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxrl_transfer as jt
from jaxrl_transfer import testing
from jaxrl_transfer.core.space import Space

KEY = jax.random.key(0)


@pytest.mark.parametrize(("discount", "optimum"), [(0.99, -18.15), (1.0, -19.51)])
def test_puddle_worlds_optimum_by_dynamic_programming(discount, optimum):
    env, _ = jt.make_task("puddle-world", step_noise=0, reward_noise=0).build(KEY)
    cell, pad = 0.05, 40
    grid = np.mgrid[0:10:201j, 0:10:201j].reshape(2, -1).T
    step = jax.vmap(jax.vmap(env.step, (None, 0, None, None)), (None, None, 0, None))
    # Steps from the middle of the square are not clipped, so they give each action's direction.
    _, reached, reward, _ = jax.tree.map(np.asarray, jax.jit(step)(KEY, grid, np.arange(4), 0))
    direction = np.sign(reached[:, len(grid) // 2] - 5)
    aim = grid + direction[:, None] / (1 + 5 * (-1 - reward[..., None]) / 100)
    np.testing.assert_allclose(reached, aim.clip(0, 10), atol=1e-5)
    goes_on = np.hypot(*(grid - (5, 10)).T) >= 2**0.5
    values = np.zeros(len(grid))
    for _ in range(50):
        later = np.pad((values * goes_on).reshape(201, 201), pad, "edge")
        later = ndimage.gaussian_filter(later, 0.2 / cell, mode="nearest")
        expected = ndimage.map_coordinates(later, aim.T / cell + pad, order=1).T
        values = (reward + discount * expected).max(0)
    assert values[0] == pytest.approx(optimum, abs=0.1)


def test_puddle_worlds_noise_and_goals():
    env, sources = jt.make_task("puddle-world").build(KEY)
    step = jax.vmap(env.step, (0, None, None, None))
    _, reached, reward, ended = jax.jit(step)(jax.random.split(KEY, 4000), np.array([5, 7.7]), 1, 0)
    np.testing.assert_allclose([*reached.std(0), reward.std()], [0.2, 0.2, 0.1], rtol=0.05)
    assert 0 < ended.mean() < 1
    np.testing.assert_array_equal(ended, np.hypot(*(reached - np.array([5, 10])).T) < 2**0.5)
    assert sources.goal.tolist() == [[5, 10], [5, 10], [7, 10]]


def test_action_grid():
    grid = Space.grid([-1, 0], [1, 2], 2)
    assert [grid.decode(code).tolist() for code in range(4)] == [[-1, 0], [-1, 2], [1, 0], [1, 2]]
    for arguments, message in (
        ((0, 1, 1), "at least 2"),
        ((0, np.inf, 3), "finite bounds"),
        ((np.zeros(17), 1, 3), "more than 1,024"),
    ):
        with pytest.raises(jt.UserError, match=message):
            Space.grid(*arguments)


def test_pendulums_levels_are_its_torques():
    pytest.importorskip("gymnax")
    env = jt.make_task("gymnax", id="Pendulum-v1", horizon=5, action_levels=5).target

    @jax.jit
    @jax.vmap
    def speed(action):
        return env.step(KEY, env.reset(KEY)[0], action, 0)[1][2]

    assert env.spec.num_actions == 5
    np.testing.assert_allclose(np.diff(speed(np.arange(5))), 3 * 0.05, atol=1e-5)
    with pytest.raises(jt.UserError, match="has discrete actions"):
        jt.make_task("gymnax", id="CartPole-v1", horizon=5, action_levels=3)


def test_a_learner_collects_better_episodes_than_chance():
    task = testing.tiny_task()
    source = jt.make_source("learner", learner={"name": "psrl"}, episodes=12).load(task)
    rows = jax.jit(source.collect)(KEY, task.sources)
    assert rows.weight.shape == (1, 12 * 5)
    # The best policy wins the prize in 97% of episodes, and random actions in about 25%.
    assert (rows.weight * rows.terminated).sum() >= 6
    with pytest.raises(jt.UserError, match="learner"):
        jt.make_source("learner", learner="residul", episodes=1)
