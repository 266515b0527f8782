"""`shift`, `fit` and `evaluate` on vector states, against a simulation of the true task."""

import numpy as np
import pandas as pd
import pytest

from jaxrl_transfer import Agent, UserError, offline
from jaxrl_transfer.offline.present import findings_page as page
from jaxrl_transfer.offline.present import picture, wording

H = 10
ROLES = {"state": ["heat", "load"], "action": "valve", "episode": "batch"}


def play(rule, episodes, power, rent=0.0, seed=0):
    """A valve moves the heat by `power` either way. Heat away from 20 costs; load only drifts."""
    rng, parts = np.random.default_rng(seed), []
    state = rng.normal([20, 5], [3, 1], (episodes, 2))
    for _ in range(H + 1):
        valve = rule(state, rng)
        reward = -((state[:, 0] - 20) ** 2) / 4 - rent + rng.normal(0, 0.1, episodes)
        columns = {"heat": state[:, 0], "load": state[:, 1], "valve": valve, "reward": reward}
        parts.append(pd.DataFrame(columns).assign(batch=range(episodes)))
        state = state + rng.normal(0, 0.2, state.shape)
        state[:, 0] += np.where(valve == "open", power, -power)
    parts[-1] = parts[-1].assign(valve=None, reward=None)
    return pd.concat(parts)


def toss(state, rng):
    return rng.choice(["open", "shut"], len(state))


def worth(rule):
    return play(rule, 2000, -1, 5)["reward"].sum() / 2000


OLD, NEW = play(toss, 100, 1), play(toss, 20, -1, 5, seed=1)


def test_shift_finds_the_reversed_valve_and_the_rent():
    table = offline.shift(OLD, NEW, columns=ROLES)
    by_quantity = table.set_index(["quantity", "action"])
    np.testing.assert_allclose(by_quantity.loc["step in heat", "shift"], [-2, 2], atol=0.15)
    np.testing.assert_allclose(by_quantity.loc["reward", "shift"], -5, atol=0.3)
    assert ((table["verdict"] == "changed") == (table["quantity"] != "step in load")).all()
    assert table.attrs["shared"][0].startswith("Every reward fell by")
    assert b"step in heat" in page.page_bytes(wording.of_shift(table), picture.of_shift(table), [])


def test_shift_finds_a_limit_that_has_moved():
    def log(limit, seed):
        rng = np.random.default_rng(seed)
        state, action = rng.uniform(-1, 1, 1000), rng.integers(2, size=1000)
        after = state + 0.2 * (2 * action - 1) + rng.normal(0, 0.01, 1000)
        columns = {"state_0": state, "action": action, "reward": 1.0, "next_state_0": after}
        return pd.DataFrame(columns).assign(terminated=np.abs(after - limit) > 0.6)

    for limit, verdict in ((0, "same"), (0.3, "changed")):
        table = offline.shift(log(0, 0), log(limit, 1)).set_index("quantity")
        assert table.loc["chance of ending", "verdict"].tolist() == [verdict] * 2
        assert "changed" not in table.drop("chance of ending")["verdict"].tolist()


def test_fit_and_evaluate_hold_the_true_values(tmp_path):
    def thermostat(state, rng):
        return np.where(state[:, 0] > 20, "open", "shut")

    found, best, now = offline.fit(OLD, NEW, H, columns=ROLES), worth(thermostat), worth(toss)
    clear = found.policy.query("abs(heat - 20) > 1 and step < @H - 1")  # the last moves nothing
    assert (clear["action"] == thermostat(clear[["heat"]].to_numpy(), None)).mean() > 0.95
    assert found.interval[0] < best < found.interval[1]
    assert found.gain_interval[0] < best - now < found.gain_interval[1]
    assert found.value == pytest.approx(best, abs=(best - now) / 4)
    findings = wording.of_fit(found, "current practice")
    assert b"over current practice" in page.page_bytes(
        findings, picture.of_fit(found, "current practice"), []
    )
    found.agent().save(tmp_path / "agent")
    assert Agent.load(tmp_path / "agent").recommend([24.0, 5.0]) == "open"

    table = pd.DataFrame({"heat": [19.0, 21], "load": 5, "valve": ["shut", "open"]})
    valued = offline.evaluate(table, OLD, NEW, H, columns=ROLES)
    assert valued.interval[0] < best < valued.interval[1] and valued.no_data < 0.05
    runaway = offline.evaluate(
        table.assign(valve="open"), OLD, NEW, H, start=(12, 5), columns=ROLES
    )
    assert runaway.no_data > 0.5
    with pytest.raises(UserError, match="no log has 'half'"):
        offline.evaluate(table.assign(valve="half"), OLD, NEW, H, columns=ROLES)
