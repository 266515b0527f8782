"""`residual` and its model, against systems whose equations are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import testing
from jaxrl_transfer.core.data import Spec, Transitions, stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.learners.residual.reservoir import Reservoir
from jaxrl_transfer.learners.residual.world import Frame, World

OPTIMISED = True
KEY = jax.random.key(0)
SPEC = Spec(50, 2, obs_shape=(2,))
UNIT, ORIGIN = np.array([1e3, 1e-3]), np.array([2e4, 0.0])


def moved(x, action, motor):
    """A cart on a hill, in plain units [N, 2]. Action 1 pushes right."""
    return x + np.c_[0.2 * x[:, 1], 0.1 * (motor * (2 * action - 1) - np.sin(2 * x[:, 0]))]


def log(count, motor, seed, goal=1.8):
    """Rows in awkward units, with a wall on the left, a prize on the right, and NaN padding."""
    rng = np.random.default_rng(seed)
    x, action = rng.uniform([-2, -1], [goal, 1], (1000, 2)), rng.integers(2, size=1000)
    after = moved(x, action, motor) + rng.normal(0, 0.002, x.shape)
    after[after[:, 0] < -2] = -2, 0
    ended, used = after[:, 0] > goal, np.arange(1000) < count
    reward = np.where(used, 50 * ended - 1000 - x[:, 1] ** 2, np.nan)
    obs, next_obs = x * UNIT + ORIGIN, after * UNIT + ORIGIN
    return Transitions(obs, action, reward, next_obs, ended, None, used.astype(int), 0 * x[:, 0])


@jax.jit
def fitted(rows, baselines):
    data = Reservoir.create(SPEC, 1024).add(KEY, SPEC, rows)
    # The source's frame, since a few target rows have little spread of their own.
    frame = Frame.of(Reservoir.create(SPEC, 1024).add(KEY, SPEC, log(1000, 1, 0)).sample()[0])
    return World.create(frame, 2, 32, 8, baselines).fit(KEY, data, frame)


@pytest.fixture(scope="module")
def correct():
    """Gives the corrected model of a target's rows. One program fits it and the baseline."""

    @jax.jit
    def nothing(rows):
        frame = Frame.of(Reservoir.create(SPEC, 1024).add(KEY, SPEC, rows).sample()[0])
        return stack([World.create(frame, 2, 32, 8)])

    empty = nothing(log(1000, 1, 0))
    source = fitted(log(1000, 1, 0), empty).replace(baselines=None)
    regression = empty.regression.replace(
        **{name: getattr(source.regression, name)[None] for name in ("lengths", "landmarks")},
        weights=source.regression.weights[None],
        gains=source.regression.gains[None, ..., -1:],
        noise=source.regression.noise[None],
    )
    baselines = stack([source]).replace(regression=regression)
    return lambda rows: fitted(rows, baselines)


@jax.jit
def predictions(world, x):
    points = (x * UNIT + ORIGIN).T
    chance = world.ending_chance(points, jnp.zeros(len(x), int), points)
    return world.predict(points)[0], chance, world.ending_reward()[0]


GRID = np.mgrid[-1.5:1.5:7j, -0.8:0.8:5j].reshape(2, -1).T


@pytest.mark.parametrize("motor", [1, -1, 0.4])
def test_twelve_rows_find_a_changed_motor(correct, motor):
    outputs, _, prize = predictions(correct(log(12, motor, 1)), GRID)
    for action in (0, 1):
        change = np.asarray(outputs[action, :2]).T / UNIT
        np.testing.assert_allclose(change, moved(GRID, action, motor) - GRID, atol=0.02)
        np.testing.assert_allclose(outputs[action, 2], -1000 - GRID[:, 1] ** 2, atol=0.1)
    assert prize == pytest.approx(50, abs=0.5)


def test_a_wall_is_found_and_is_not_taken_for_noise(correct):
    world = correct(log(1000, 1, 1))
    assert world.frame.least[0] == -2 * UNIT[0] + ORIGIN[0]
    assert world.frame.greatest[0] > 3 * UNIT[0] + ORIGIN[0]
    # The true noise is 0.002. The speed lost at the wall, spread over all rows, would be near 0.1.
    assert (world.noise[:2] / UNIT > 0.001).all() and (world.noise[:2] / UNIT < 0.01).all()


def test_steps_that_a_wall_cut_short_are_not_taken_for_weak_moves(correct):
    rows = log(1000, 1, 1)
    stuck = np.arange(1000) >= 100
    x = np.c_[np.full(1000, -2.0), np.linspace(-1, -0.3, 1000)]
    after = np.maximum(moved(x, rows.action, 1), [-2, -9])
    rows = rows.replace(
        obs=np.where(stuck[:, None], x * UNIT + ORIGIN, rows.obs),
        next_obs=np.where(stuck[:, None], after * UNIT + ORIGIN, rows.next_obs),
        reward=np.where(stuck, -1000 - x[:, 1] ** 2, rows.reward),
        terminated=rows.terminated & ~stuck,
    )
    near = np.resize([[-1.8, -0.8], [-1.7, -0.5]], GRID.shape)
    step = predictions(correct(rows), near)[0][0, 0] / UNIT[0]
    np.testing.assert_allclose(step, 0.2 * near[:, 1], atol=0.015)


def test_the_target_moves_a_goal_and_none_appears_far_from_the_data(correct):
    places = np.resize([[0.7, 0.8], [1.15, 0.8], [1.95, 0.8], [-9, 0], [0, -9]], GRID.shape)
    for rows, expected in ((log(0, 1, 1), [0, 0, 1, 0, 0]), (log(1000, 1, 1, 1), [0, 1, 1, 0, 0])):
        np.testing.assert_allclose(predictions(correct(rows), places)[1][:5], expected, atol=0.2)


def test_a_full_reservoir_keeps_rare_endings_and_the_right_totals():
    count = 20_000
    rows = Transitions.empty(SPEC, (count,)).replace(
        weight=np.full(count, 2), terminated=np.arange(count) % 2000 == 0
    )
    fill = jax.jit(lambda: Reservoir.create(SPEC, 1024).add(KEY, SPEC, rows).sample())
    kept, chance = jax.tree.map(np.asarray, fill())
    assert kept.weight[kept.terminated].tolist() == [2] * 10
    assert kept.weight.sum() == pytest.approx(2 * count, rel=0.1)
    assert chance == pytest.approx(1024 / count, rel=0.1)


@pytest.fixture(scope="module")
def trial():
    """The contract's corridor, where the way back is barred. Each further program costs much."""
    base, allowed = testing.tiny_task(), jnp.array([[1, 1], [0, 1], [1, 1]], bool)
    task = FixedTask(
        base.target.replace(allowed=allowed), base.sources.replace(allowed=allowed[None])
    )
    learner = jt.make_learner("residual", landmarks=8, hidden=[16], memory=256, draws=4)
    return testing.Trial(learner, task, episodes=10, unit_episodes=10)


# Units take a program of their own and 256 runs, and the model's tests above are in awkward ones.
SLOW = {testing.units_do_not_matter: pytest.mark.slow}


@pytest.mark.parametrize("check", [pytest.param(x, marks=SLOW.get(x, ())) for x in testing.CHECKS])
def test_residual_contract(trial, check):
    check(trial)


def test_refusals():
    for settings, spec, message in (
        ({}, Spec(5, 2, num_states=3), "features"),
        ({}, SPEC.replace(by_stage=True), "differs by stage"),
        ({}, Spec(5, 2, obs_shape=(84, 84)), "at most 128 numbers, not 7,056"),
        ({"transfer": "source"}, SPEC, "needs source data"),
    ):
        with pytest.raises(jt.UserError, match=message):
            jt.make_learner("residual", **settings).init(KEY, spec, Transitions.empty(spec, (0, 0)))
