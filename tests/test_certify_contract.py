import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import testing
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError


@pytest.fixture(scope="module")
def trial():
    return testing.Trial(jt.make_learner("certify", separation=0.5))


@pytest.mark.parametrize("check", testing.CHECKS)
def test_contract(trial, check):
    check(trial)


def test_it_certifies_and_then_stays_as_it_is(trial):
    progress, scores = trial.play(100_000)
    assert scores["certified"] and scores["episodes_used"] == progress.played < 20_000
    assert scores["lower"] <= scores["value"] <= scores["optimal_value"] <= scores["upper"]
    state = jax.tree.map(np.asarray, progress.state)
    key, rows = trial.episode(state, np.int32(1))
    after = trial.update(key, state, rows.replace(weight=0 * rows.weight))
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_a_run_that_meets_a_reward_outside_the_bounds_fails(trial):
    task = trial.run.task
    task = task.replace(target=task.target.replace(reward=2 * task.target.reward))
    _, scores = trial.play(100_000, trial.run.replace(task=task))
    assert scores["failed"] and not scores["certified"]


def test_it_needs_reward_bounds():
    spec = Spec(2, 2, 2)
    with pytest.raises(UserError, match="Set reward_bounds"):
        jt.make_learner("certify").init(None, spec, Transitions.empty(spec, (0, 0)))
    with pytest.raises(UserError, match="least, greatest"):
        jt.make_learner("certify", reward_bounds=[1, 0])
    learner = jt.make_learner("certify", reward_bounds=[0, 0.3])
    learner.check_rewards(spec, [0, 0.1 + 0.2], "a.csv")
    with pytest.raises(UserError, match=r"a.csv has a reward of 0.31, outside .* \(0.0, 0.3\)"):
        learner.check_rewards(spec, [0, 0.31], "a.csv")


def test_an_agent_names_the_reward_that_it_refuses():
    task = {"horizon": 2, "states": 2, "actions": 2, "reward_bounds": (0, 1)}
    with pytest.raises(UserError, match=r"reward of 1\.5, outside reward_bounds"):
        jt.Agent("certify", **task).observe_episode([0, 1], [0], [1.5])
    # Merged, these rows would have a mean and a variance that the bounds allow.
    log = pd.DataFrame({"state": 0, "action": 0, "reward": [0.5] * 99 + [1.1], "next_state": 1})
    with pytest.raises(UserError, match=r"reward of 1\.1, outside reward_bounds"):
        jt.Agent(jt.make_learner("certify", separation=0.5), logs=[log], **task)


def test_a_newly_allowed_action_withdraws_the_certificate():
    learner = jt.make_learner("certify")
    spec = Spec(1, 2, 1, reward_bounds=np.array([0.0, 1.0]), allowed=np.array([[True, False]]))
    state = jax.jit(learner.init)(jax.random.key(0), spec, Transitions.empty(spec, (0, 0)))
    state = state.replace(certificate=state.certificate.replace(upper=0.05))
    assert learner.stopped(state)
    state = state.replace(spec=spec.replace(allowed=np.ones((1, 2), bool)))
    assert not learner.stopped(state) and learner.diagnostics(None, state)["upper"] >= 1
