"""`fit`, `evaluate` and `shift` on simulated problems whose true values are known."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxrl_transfer import Agent, offline
from jaxrl_transfer.core import storage
from jaxrl_transfer.offline.present import wording

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from decisions.tuning import PROBLEMS


def fitted(name, seed=0, size=2, **options):
    problem = PROBLEMS[name]
    old, new = problem.log(0, problem.sizes[0], seed), problem.log(1, problem.sizes[size], seed)
    return offline.fit(old, new, problem.horizon, columns={"state": problem.columns}, **options)


@pytest.mark.parametrize("name", ["collections", "harvest", "credit", "boost"])
def test_the_policy_gains_most_of_the_room_and_says_how_much(name):
    problem, found = PROBLEMS[name], fitted(name)
    places = pd.Index(problem.actions).get_indexer
    now = problem.value()
    gain = problem.value(lambda states, step: places(found.recommend(states, step))) - now
    assert gain > 0.75 * (problem.value(problem.good) - now)
    assert found.gain_interval[0] < gain < found.gain_interval[1] and found.warning is None


def test_the_saved_agent_recommends_the_policy_that_was_valued_and_learns_on(tmp_path):
    problem, found = PROBLEMS["ward"], fitted("ward", size=1)
    found.agent().save(tmp_path / "agent")
    agent, fresh = Agent.load(tmp_path / "agent"), problem.log(1, 40, 9)
    for step in (0, problem.horizon - 1):
        states = fresh[list(problem.columns)][:60]
        own = [agent.recommend(state, step) for state in states.to_dict("records")]
        assert own == found.recommend(states[states.columns[::-1]], step).tolist()
    before = agent.diagnostics["rows_fitted"]
    agent.observe_log(fresh, {"state": problem.columns})
    assert agent.diagnostics["rows_fitted"] == before + len(fresh)


def offers(rows, seed, chances=(1 / 3,) * 3, north=5.0, third=3.0):
    """A call gains 5, or `north` in the north. A gift gains `third`."""
    rng = np.random.default_rng(seed)
    region, spend = rng.choice(list("NSEW"), rows), rng.lognormal(3, 0.5, rows)
    action = rng.choice(["none", "call", "gift"], rows, p=chances)
    lift = (action == "call") * np.where(region == "N", north, 5) + (action == "gift") * third
    reward = spend + lift + rng.normal(0, 2, rows)
    return pd.DataFrame({"region": region, "spend": spend, "action": action, "reward": reward})


ROLES = {"state": ["region", "spend"]}
OLD, NEW = offers(3000, 0), offers(1500, 1, north=-2)


def test_a_change_and_the_policy_are_told_in_the_columns_own_terms():
    found = offline.fit(OLD, NEW, 1, columns=ROLES)
    change = found.changed[0]
    assert change.startswith("Where region is 'N', rewards of action 'call' fell by ")
    assert found.rule[["where", "action"]].sort_values("action").values.tolist() == [
        ["region is not N", "call"],
        ["region is N", "gift"],
    ]
    assert found.rule_keeps > 0.95 and found.notes[0].startswith("Read 3,000 rows")
    unseen = pd.DataFrame({"spend": [1e4, 0.01, 20], "region": ["N", "S", "Mars"]}, index=[7, 8, 9])
    assert found.recommend(unseen).to_dict() == {7: "gift", 8: "call", 9: "call"}


def test_an_action_that_the_target_never_tries_is_never_recommended():
    new = offers(600, 1, (0.5, 0.5, 0))
    found = offline.fit(offers(3000, 0, third=20), new, 1, columns=ROLES)
    assert set(found.recommend(new)) == {"call"} and found.untried == ["gift"]
    gifts = offline.evaluate(lambda x, step: ["gift"] * len(x), OLD, new, 1, columns=ROLES)
    assert gifts.source_only > 0.9 and "partly a guess" in gifts.warning


def test_units_offsets_and_a_constant_column_change_nothing():
    def changed(log):
        return log.assign(spend=1e6 + 1e3 * log["spend"], reward=log["reward"] / 1e4 - 50, shop="a")

    plain = offline.fit(OLD, NEW, 1, columns=ROLES)
    other = offline.fit(changed(OLD), changed(NEW), 1, columns={"state": ["shop", *ROLES["state"]]})
    np.testing.assert_allclose(np.multiply(other.gain_interval, 1e4), plain.gain_interval, 1e-3)


def test_a_log_of_costs_is_answered_in_costs():
    old, new = (x.assign(cost=100 - x["reward"]).drop(columns="reward") for x in (OLD, NEW))
    found = offline.fit(old, new, 1, columns=ROLES)
    saving, cost, *_ = wording.of_fit(found, "current practice").sentences
    assert saving.startswith("Saving over current practice: 2") and "Estimated cost: 7" in cost
    assert (
        "costs of action 'call' rose by" in found.changed[0] and found.policy["cost"].median() > 70
    )


def test_a_value_does_not_jump_when_one_row_of_a_policy_is_edited():
    policy = offline.fit(OLD, NEW, 1, columns=ROLES).policy[["region", "spend", "action"]]
    edited = policy.assign(action=["none", *policy["action"][1:]])
    values = [offline.evaluate(x, OLD, NEW, 1, columns=ROLES).value for x in (policy, edited)]
    assert values[0] == pytest.approx(values[1], abs=0.05)


def test_a_logged_propensity_undoes_a_hidden_choice():
    """Coupons cost 1 and do nothing, but go mostly to keen buyers, who pay 10 more."""
    rng = np.random.default_rng(0)
    keen = rng.random(20_000) < 0.3
    chance = np.where(keen, 0.8, 0.1)
    sent = rng.random(20_000) < chance
    log = pd.DataFrame({"state": "all", "action": 1 * sent, "reward": 10 * keen - sent})
    found = offline.fit([], log.assign(propensity=np.where(sent, chance, 1 - chance)), 1)
    assert found.policy["action"].tolist() == [0]
    assert found.gain_interval[0] < sent.mean() < found.gain_interval[1] < 0.6


def test_a_value_of_practice_that_the_log_contradicts_is_the_first_thing_said():
    """A hidden kind of customer sets how long an episode is and what it pays."""
    rows = [(x, 0, "new", "go", 0, "old", False) for x in range(400)]
    rows += [(x, 1, "old", "go", 10, "old", x % 2 == 0) for x in range(400)]
    rows += [(x, h, "old", "go", 10, "old", False) for x in range(1, 400, 2) for h in range(2, 9)]
    log = pd.DataFrame(
        rows, columns=["episode", "step", "state", "action", "reward", "next_state", "terminated"]
    )
    log.loc[log["step"] > 6, "reward"] = 60
    found = offline.fit([], log, 9)
    assert found.mismatch[1] == pytest.approx(log["reward"].sum() / 400)
    assert wording.of_fit(found, "current practice").sentences[0].startswith("Do not rely")


@pytest.mark.parametrize("rows", [2, 300])
def test_a_target_may_be_one_run_of_any_length(rows):
    def run(rows, rent):
        rng = np.random.default_rng(rows)
        table = {"episode": 1, "state": rng.normal(size=rows), "action": np.arange(rows) % 2}
        return pd.DataFrame(table).assign(reward=rng.normal(size=rows) - rent)

    table = offline.shift(run(900, 0), run(rows, 2), columns={"ending": "truncated"}).query(
        "quantity == 'reward'"
    )
    assert ("changed" in set(table["verdict"])) == (rows > 2)


def test_an_agent_keeps_its_rows_unweighted_since_each_refit_weights_them(tmp_path):
    fitted("collections", size=1).agent().save(tmp_path / "agent")
    stored = storage.load(tmp_path / "agent")[0]
    for log in ("rows[0]", "rows[1]"):
        np.testing.assert_allclose(stored[f"{log}.weight"], stored[f"{log}.count"])


def test_an_agent_knows_states_that_are_true_or_false():
    log = pd.DataFrame({"state": [True, False] * 40, "action": ["a", "a", "b", "b"] * 20})
    log["reward"] = log["state"] == (log["action"] == "a")
    agent = offline.fit([], log, 1).agent()
    assert [agent.recommend(state) for state in (True, False)] == ["a", "b"]


def test_two_logs_of_one_system_seldom_differ():
    def buys(rows, seed):
        rng = np.random.default_rng(seed)
        table = {
            "state": rng.integers(400, size=rows).astype(str),
            "action": rng.integers(2, size=rows),
        }
        return pd.DataFrame(table).assign(
            state="s" + pd.Series(table["state"]), reward=50 * (rng.random(rows) < 0.2)
        )

    tables = [offline.shift(buys(2400, seed), buys(400, 99 - seed)) for seed in range(10)]
    tables += [offline.shift(offers(900, x), offers(200, 99 - x), columns=ROLES) for x in range(20)]
    assert sum(bool(table.attrs["shared"]) for table in tables) <= 3
