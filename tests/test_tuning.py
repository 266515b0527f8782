"""[tune]: settings are chosen on other seeds, and only the chosen ones are reported."""

import jax.numpy as jnp
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer.report import page
from jaxrl_transfer.sweep import api
from jaxrl_transfer.sweep.plugins import Classes


class Guess(jt.Learner):
    """Always takes one action."""

    action: int = jt.setting(0, doc="That action.")

    def init(self, key, spec, sources):
        return jnp.zeros(())

    def act(self, key, state, obs, h):
        return self.action

    def update(self, key, state, episode):
        return state

    def recommend(self, state):
        return lambda obs, h: jnp.int32(self.action)


class Bandit(jt.Task):
    pays: tuple[float, float, float] = jt.setting((0, 1, 0), doc="Each action's reward.")

    def build(self, key):
        return jt.TabularMDP.create(1, 0, 1.0, jnp.array(self.pays)[None, :, None], [1]), None


CLASSES = Classes({"guess": Guess}, {"bandit": Bandit})
# Summed as they are, the large case would choose action 0. Action 3 does not exist, and fails.
PAYS = {"large": [1000, 900, 0], "small": [0, 1, 0.2], "tiny": [0, 0.01, 0.002]}
CONFIG = {
    "seeds": 2,
    "episodes": 3,
    "cases": {name: {"task": {"name": "bandit", "pays": pays}} for name, pays in PAYS.items()},
    "learners": {"guess": {}, "narrow": {"name": "guess"}, "untuned": {"name": "guess"}},
    "tune": {"seeds": 3, "learners": {"guess": {"action": [0, 1, 2, 3]}, "narrow.action": [1, 2]}},
}


def test_each_learners_best_over_all_cases_is_reported_and_resumed(tmp_path):
    with api.prepared(CONFIG, tmp_path, classes=CLASSES) as planned:
        planned.run()
    results = jt.load_results(tmp_path)
    tuned = results.description["tuning"]["learners"]
    assert [(x["trials"], *x["winner"].values(), x["at_edge"]) for x in tuned.values()] == [
        (4, 1, []),
        (2, 1, ["learners.narrow.action"]),
    ]
    assert results.summary["value"][:6].tolist() == [900, 900, 1000, 1, 1, 0]
    assert set(results.curves["seed"]) == {0, 1} and results.trials["seed"].min() > 1
    assert len(results.trials) == 3 * 6 * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "write_report", lambda *arguments: None)
        with api.prepared(CONFIG, tmp_path, classes=CLASSES) as planned:
            planned.run()
    assert planned.computed_episodes == 0


def test_a_key_is_tuned_or_on_the_grid_or_set():
    with pytest.raises(jt.UserError, match="both tuned and on the grid"):
        api.prepared(CONFIG, None, {"grid.learners.guess.action": [0]}, CLASSES).__enter__()
    with api.prepared(CONFIG, None, {"learners.guess.action": 2}, CLASSES) as planned:
        assert planned.tuning.labels == ["narrow"]
