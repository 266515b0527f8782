"""`adaptive` and its baselines: the contract, and what each does with a source."""

import jax
import numpy as np
import pytest

from jaxrl_transfer import UserError, make_learner, make_source, make_task, run, testing
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.ops.mixture.tuning import Tuning


def corridor(source_pays=1.0, target_pays=1.0, offset=0.0):
    """The contract's task, so that its programs serve again, with a chosen prize at the end."""
    base = testing.tiny_task().target

    def paying(prize):
        reward = np.where(base.terminated, prize, base.reward) + offset
        return base.replace(reward=np.float32(reward), reward_bounds=base.reward_bounds + offset)

    return FixedTask(paying(target_pays), stack([paying(source_pays)]))


@pytest.fixture(scope="module")
def trials():
    return {name: testing.Trial(make_learner(name)) for name in ("adaptive", "psrl", "ucbvi")}


def outcome(trial, task, episodes=200, **settings):
    """Mean regret and final gap over some seeds, and the last seed's state."""
    lane = trial.run.replace(task=task, learner=trial.run.learner.replace(**settings))
    runs = [trial.play(episodes, lane.replace(seed=seed)) for seed in range(64)]
    regret, gap = (np.mean([scores[name] for _, scores in runs]) for name in ("regret", "gap"))
    return regret, gap, runs[-1][0].state


@pytest.mark.parametrize("check", testing.CHECKS)
@pytest.mark.parametrize("name", ["adaptive", "psrl", "ucbvi"])
def test_contract(trials, name, check):
    check(trials[name])


def test_adaptive_gains_from_a_right_source(trials):
    regret, gap, state = outcome(trials["adaptive"], corridor())
    assert regret < 0.6 * outcome(trials["psrl"], corridor())[0] and gap < 0.01
    assert state.posterior.novel.max() < 0.95


@pytest.mark.parametrize(("source_pays", "target_pays"), [(1.0, 0.0), (0.0, 1.0)])
def test_adaptive_finds_a_change_for_the_worse_or_the_better(trials, source_pays, target_pays):
    task = corridor(source_pays, target_pays)
    regret, gap, state = outcome(trials["adaptive"], task)
    assert regret < 1.1 * outcome(trials["psrl"], task)[0] and gap < 0.01
    assert np.argwhere(state.posterior.novel[0] > 0.95).tolist() == [[2, 1]]


@pytest.mark.parametrize("name", ["adaptive", "psrl", "ucbvi"])
def test_negative_rewards_make_it_hurry_to_the_end(trials, name):
    assert outcome(trials[name], corridor(0.0, 0.0, offset=-5.0))[1] < 0.05


@pytest.mark.parametrize("name", ["psrl", "ucbvi"])
def test_source_weight_decides_how_far_a_baseline_trusts(trials, name):
    right, wrong = (outcome(trials[name], corridor(pays))[0] for pays in (1.0, -1.0))
    assert right == wrong
    assert outcome(trials[name], corridor(), source_weight=1.0)[0] < right
    assert outcome(trials[name], corridor(-1.0), source_weight=1.0)[0] > 2 * wrong


def test_source_policy_never_learns():
    trial = testing.Trial(make_learner("source-policy"))
    for check in (testing.state_keeps_its_shape, testing.seeds_differ, testing.solves_the_task):
        check(trial)
    regret, gap, _ = outcome(trial, corridor(source_pays=0.0))
    assert gap > 0.5 and regret == pytest.approx(200 * gap, rel=0.01)
    with pytest.raises(UserError, match="needs source data"):
        run(trial.run.learner, testing.tiny_task(), episodes=1)


def test_adaptive_without_transfer_ignores_its_source(trials):
    right, wrong = (outcome(trials["adaptive"], corridor(pays), transfer=False) for pays in (1, -1))
    assert right[0] == wrong[0] and not right[2].model.visits[1].any()


def test_a_way_up_is_found_whether_the_source_denies_it_or_says_nothing():
    """Staying at the chain's start costs 1,980."""
    source = make_source("every-pair", samples=200)
    trial = testing.Trial(make_learner("adaptive"), make_task("chain"), source)
    for transfer in (True, False):
        assert outcome(trial, trial.run.task, 500, transfer=transfer)[0] < 80


def test_it_has_at_most_fifteen_tuned_constants():
    assert len(jax.tree.leaves(Tuning())) + len(["optimism", "patience"]) <= 15
