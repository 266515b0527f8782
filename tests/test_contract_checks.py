"""The contract's checks can fail: each is shown a learner with the fault that it looks for."""

from unittest import SkipTest

import jax.numpy as jnp
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import testing


class Counting(jt.Learner):
    """Greedy in the mean reward plus a bonus, on counts that are sparse on a wide task."""

    bonus: float = 0.5

    def init(self, key, spec, sources):
        return jt.ops.EmpiricalModel.create(spec, sources)

    def act(self, key, model, obs, h):
        return (model.reward[0, 0, obs] + self.bonus / (1 + model.visits[0, 0, obs])).argmax()

    def update(self, key, model, episode):
        return model.add_episode(episode)

    def recommend(self, model):
        return lambda obs, h: model.reward[0, 0, obs].argmax()

    def diagnostics(self, key, model):
        return {"moves": model.moves.sum()}

    def slots_used(self, model):
        return model.slots_used


def test_the_capacity_check_fills_the_storage_of_a_learner_that_counts():
    class AveragesOverEmptySlots(Counting):
        def update(self, key, model, episode):
            paid = episode.reward + 100 * model.moves.mean()
            return model.add_episode(episode.replace(reward=paid))

        def diagnostics(self, key, model):
            return {"paid": model.reward.sum()}

    class HidesItsNeed(Counting):
        def slots_used(self, model):
            return None if model.slots_used is None else model.slots_used // 2

    testing.more_capacity_changes_nothing(testing.Trial(Counting()))
    for learner, score in (AveragesOverEmptySlots(), "paid"), (HidesItsNeed(), "moves"):
        with pytest.raises(AssertionError, match=score):
            testing.more_capacity_changes_nothing(testing.Trial(learner))


def test_the_retrace_check_finds_a_setting_that_is_static_for_nothing():
    class Recompiles(Counting):
        bonus: float = jt.setting(0.5, doc="Only ever added.", static=True)

    class Branches(Recompiles):
        def act(self, key, model, obs, h):
            return super().act(key, model, obs, h) if self.bonus > 0 else 0

    testing.changed_leaf_does_not_retrace(testing.Trial(Branches()))
    with pytest.raises(AssertionError, match="bonus changes no shape or code path"):
        testing.changed_leaf_does_not_retrace(testing.Trial(Recompiles()))


def test_the_units_check_finds_a_threshold_in_the_rewards_units():
    class Boasts(Counting):
        is_unit_free = True

        def act(self, key, model, obs, h):
            return (model.reward.max() > 0.01).astype(int)

    with pytest.raises(AssertionError, match="units="):
        testing.units_do_not_matter(testing.Trial(Boasts(), seeds=4))


@pytest.mark.parametrize(
    "check", [testing.more_capacity_changes_nothing, testing.units_do_not_matter]
)
def test_a_check_that_does_not_apply_skips_and_the_later_ones_still_run(check, monkeypatch):
    class Idle(jt.Learner):
        def init(self, key, spec, sources):
            return jnp.zeros(())

    with pytest.raises(SkipTest):
        check(testing.Trial(Idle()))
    reached = []
    monkeypatch.setattr(testing, "CHECKS", (check, reached.append))
    try:
        testing.check_learner(Idle())
    except SkipTest:  # which pytest would take for this test's own
        pytest.fail("check_learner let a skip out")
    assert reached
