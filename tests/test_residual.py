"""`residual` and its model, against systems whose equations are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import testing
from jaxrl_transfer.core.data import Spec, Transitions, stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.core.stages import driven
from jaxrl_transfer.learners.residual.floor import NEWEST, RULE, Floor
from jaxrl_transfer.learners.residual.policy import Actor, advantages
from jaxrl_transfer.learners.residual.reservoir import Reservoir, Rows
from jaxrl_transfer.learners.residual.state import ResidualState
from jaxrl_transfer.ops.scaling import Scaling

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


@pytest.fixture(scope="module")
def correct():
    """Gives the corrected model of a target's rows."""
    settings = jt.make_learner("residual", hidden=[32, 32], draws=2, landmarks=16, memory=1024)
    with driven(print):
        state = ResidualState.create(KEY, settings, SPEC, 1, None)
        state = state.with_logs(KEY, stack([log(1000, 1, 0)])).in_units_of_its_rows()
        state = state.with_baseline(KEY, 6000)

    @driven(print)
    def corrected(rows, refits=1):
        refitted = state.with_real(KEY, rows, 0)[0]
        for number in range(refits):
            refitted = refitted.with_baseline(jax.random.key(number), 600)
        return refitted.corrected(None)[0].model

    return corrected


@jax.jit
def predictions(model, x, action):
    """The next states, the chance of an ending, and the reward [N, 2] without and with one."""
    obs, rows = x * UNIT + ORIGIN, Transitions.empty(SPEC, (len(x),))
    rows = rows.replace(obs=obs, action=rows.action + action, weight=rows.weight + 1)
    rows = Rows.of(SPEC, rows, jnp.zeros(0))
    member, reached = jax.tree.map(lambda x: x[0], model.members), model.reached(rows).mean(0)
    odds, reward = model.judged(member, rows, reached)
    added = model.added_reward(member, rows._replace(reward=reward[:, 0]), reached)
    return (reached - ORIGIN) / UNIT, jax.nn.sigmoid(odds), reward.at[:, 0].add(added)


GRID = np.mgrid[-1.5:1.5:7j, -0.8:0.8:5j].reshape(2, -1).T


@pytest.mark.parametrize("motor", [1, -1, 0.4])
def test_twelve_rows_find_a_changed_motor(correct, motor):
    model = correct(log(12, motor, 1))
    for action in (0, 1):
        reached, _, reward = predictions(model, GRID, action)
        np.testing.assert_allclose(reached, moved(GRID, action, motor), atol=0.02)
        np.testing.assert_allclose(reward[:, 0], -1000 - GRID[:, 1] ** 2, atol=0.1)
    prize = predictions(model, np.resize([1.75, 0.8], GRID.shape), 1)[2][0, 1]
    assert prize == pytest.approx(50 - 1000 - 0.64, abs=0.5)


def test_one_wild_row_bends_nothing(correct):
    rows = log(40, -1, 1)
    rows.next_obs[3] += 3 * UNIT
    rows.reward[5] -= 500
    reached, _, reward = predictions(correct(rows), GRID, 1)
    np.testing.assert_allclose(reached, moved(GRID, 1, -1), atol=0.02)
    np.testing.assert_allclose(reward[:, 0], -1000 - GRID[:, 1] ** 2, atol=0.1)


def test_the_target_moves_a_goal(correct):
    places = np.resize([[0.5, 0.8], [0.98, 0.8], [1.78, 0.8]], GRID.shape)
    for rows, expected in ((log(0, 1, 1), [0, 0, 1]), (log(1000, 1, 1, 1), [0, 1, 1])):
        model = correct(rows, refits=5)  # as if the rows came in five episodes
        np.testing.assert_allclose(predictions(model, places, 1)[1][:3], expected, atol=0.2)


def test_a_full_reservoir_keeps_rare_endings_and_the_right_totals():
    count = 20_000
    rows = Transitions.empty(SPEC, (count,)).replace(
        weight=np.full(count, 2), terminated=np.arange(count) % 2000 == 0, step=np.ones(count)
    )
    rows = Rows.of(SPEC, rows, jnp.zeros(0))
    kept = jax.jit(lambda: Reservoir.create(SPEC, 1024, 0).add(KEY, rows).sample())()
    assert kept.weight[kept.terminated].tolist() == [2] * 10
    assert kept.weight.sum() == pytest.approx(2 * count, rel=0.1)


def test_episodes_are_found_where_a_log_has_no_steps():
    obs = np.array([0, 1, 2, 7, 8, 9.0])[:, None] * np.ones(2)
    rows = Transitions.empty(SPEC, (6,)).replace(
        obs=obs, next_obs=obs + 1, reward=2.0 ** np.arange(6), weight=np.ones(6), step=None
    )
    rows = Rows.of(SPEC, rows.replace(terminated=np.arange(6) == 4), jnp.zeros(0))
    assert rows.first.tolist() == [1, 0, 0, 1, 0, 1]
    assert rows.earned.tolist() == [7, 7, 7, 24, 24, 32]


def test_advantages_stop_at_an_ending():
    found = advantages(jnp.array([[1.0], [2], [4]]), jnp.array([[0.5], [0], [0.5]]))
    np.testing.assert_allclose(found[:, 0], [1 + 0.95 * 0.5 * 2, 2, 4], 1e-6)


def test_an_actor_in_other_units_is_the_same_function():
    actor = Actor.create(KEY, (8,), Scaling(jnp.array([1.0, -2]), jnp.array([4.0, 0.25])), 3)
    actor = actor.replace(params=jax.tree.map(lambda x: x + 0.3, actor.params))
    other = actor.rescaled(Scaling(jnp.array([0.0, 1]), jnp.array([1.0, 9])))
    np.testing.assert_allclose(other(GRID), actor(GRID), atol=1e-5)
    assert np.ptp(actor(GRID)) > 0.1


class Story:
    """A floor whose policies are numbers: 0 is the rule, and plans count from 1."""

    def __init__(self, rule):
        self.floor, self.rule, self.plans = Floor.create(0).with_rule(0, jnp.float32(rule)), rule, 0

    def plan(self, promise):
        self.plans += 1
        self.floor = self.floor.with_plan(self.plans, self.rule, promise)

    def play(self, earned, slot=None):
        slot = self.floor.playing if slot is None else slot
        self.floor = self.floor.credited(slot, earned, 0.0, jnp.bool_(True))
        return int(self.floor[slot].actor)

    @property
    def recommended(self):
        return int(self.floor[self.floor.recommended].actor)


def test_the_floor_keeps_the_rule_against_plans_that_only_promise():
    story = Story(rule=260)
    story.play(260, RULE)
    for _ in range(8):
        story.plan(300)
        played = story.play(260 if story.floor.playing == RULE else 80)
        assert story.recommended == 0
    assert played > 0  # and it goes on trying them


def test_the_floor_takes_a_better_plan_and_forgives_one_unlucky_episode():
    story = Story(rule=10)
    story.play(10, RULE)
    story.plan(350)
    assert (story.recommended, story.play(340)) == (1, 1)
    story.plan(340)
    story.play(80, NEWEST)
    assert story.recommended == 1
    story.plan(340)
    assert (story.play(-500), story.recommended) == (1, 1)
    for _ in range(2):  # it is heard again, and this time the bad returns stay
        story.plan(340)
        story.play(-500, story.floor.recommended)
    assert story.recommended == 2


@pytest.mark.slow
def test_a_crash_does_not_pay_because_its_last_state_jumps():
    """A touchdown stops the lander, and pays 100 if it was soft, or else -100."""

    def episode(policy, rng):
        height, speed, rows = rng.uniform(0.5, 1), 0.0, []
        while height > 0 and len(rows) < 100:
            before, action = [height, speed], policy([height, speed])
            speed += 0.03 * (2 * action - 1) + 0.003 * rng.normal()
            height += 0.1 * speed
            paid = -0.1 if height > 0 else 100 if speed > -0.2 else -100
            rows.append((before, action, paid, [height, speed * (height > 0)], height <= 0))
        return rows

    def logged(number):
        def policy(x):
            is_random = rng.random() < number / 100
            return int(rng.random() < 0.2 if is_random else x[1] < -0.1 - 0.5 * x[0])

        return [(number, *row) for row in episode(policy, rng)]

    rng, columns = np.random.default_rng(0), "episode state action reward next_state terminated"
    rows = pd.DataFrame([row for x in range(100) for row in logged(x)], columns=columns.split())
    agent = jt.Agent(horizon=100, obs_shape=(2,), actions=2, logs=[rows])
    for _ in range(2):
        states, actions, paid, after, ended = zip(*episode(agent.recommend, rng), strict=True)
        agent.observe_episode([*states, after[-1]], actions, paid, bool(ended[-1]))
    assert sum(episode(agent.recommend, rng)[-1][2] == 100 for _ in range(20)) >= 18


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
        ({"transfer": "randomised"}, SPEC, "needs a simulator"),
    ):
        with pytest.raises(jt.UserError, match=message):
            jt.make_learner("residual", **settings).init(KEY, spec, Transitions.empty(spec, (0, 0)))
