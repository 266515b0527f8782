"""`shift`, `fit` and `evaluate` on finite states, as functions and as commands."""

import html
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from jaxrl_transfer import Agent, UserError, offline
from jaxrl_transfer.cli import main
from jaxrl_transfer.offline.present import picture

COLUMNS = ["state", "action", "reward", "next_state", "terminated"]
H = 10


def log(*groups):
    """Each group is a count and a row."""
    return pd.DataFrame([row for count, *row in groups for _ in range(count)], columns=COLUMNS)


def sites(rng, means, rows, deviation=3.0):
    """Each of four states stays as it is, and pays `means` [S, A] with noise."""
    state, action = (
        np.indices((4, 2)).reshape(2, -1).repeat(np.broadcast_to(rows, (4, 2)).ravel(), 1)
    )
    reward = np.broadcast_to(means, (4, 2))[state, action] + deviation * rng.normal(size=len(state))
    names = np.array(list("abcd"))[state]
    return pd.DataFrame({"state": names, "action": action, "reward": reward, "next_state": names})


@pytest.fixture(autouse=True)
def no_cache_in_home(monkeypatch):
    monkeypatch.setattr("jaxrl_transfer.core.runtime.cache_compiled_programs", lambda: None)


OLD = log(
    (200, "home", "bridge", -1, "town", False),
    (200, "home", "ferry", -3, "town", False),
    (200, "town", "ferry", 10, "sold", True),
)
NEW = log((60, "home", "bridge", -1, "sunk", True), (60, "town", "ferry", 10, "sold", True))
TRIED = pd.concat([NEW, OLD[200:260]])


def test_shift_tells_changed_from_same_from_unknown():
    table = offline.shift(OLD, NEW)
    shown = ["state", "action", "source_count", "target_count", "distance", "p_changed", "verdict"]
    assert table.columns[:7].tolist() == shown
    assert table[[*shown[:4], "verdict"]].values.tolist() == [
        ["home", "bridge", 200, 60, "changed"],
        ["home", "ferry", 200, 0, "unsure"],
        ["town", "bridge", 0, 0, "unsure"],
        ["town", "ferry", 200, 60, "same"],
    ]
    np.testing.assert_array_equal(table["distance"], [1, np.nan, np.nan, 0])
    pd.testing.assert_frame_equal(offline.shift(OLD[::-1], NEW[::-1]), table)


def test_shift_sees_a_new_reward_and_a_new_ending():
    cheaper = offline.shift(OLD, NEW.replace(10, 4)).iloc[-1]
    assert cheaper[["verdict", "distance", "target_reward"]].tolist() == ["changed", 0, 4]
    elsewhere = offline.shift(OLD, NEW.replace("sold", "sunk")).iloc[-1]
    assert elsewhere[["verdict", "distance"]].tolist() == ["changed", 1]


def test_shift_sees_a_change_that_is_spread_over_many_outcomes():
    old = log(*((8, "a", "go", 0, x, True) for x in "bcde"))
    new = log(*((3, "a", "go", 0, x, True) for x in "fghi"))
    assert offline.shift(old, new)["verdict"].tolist() == ["changed"]


def failures(rate, rows, seed):
    counts = np.random.default_rng(seed).binomial(rows, rate, 6)
    pairs = [(state, action) for state in "abc" for action in range(2)]
    table = [(*x, 0, x[0], False, rows - n) for x, n in zip(pairs, counts, strict=True)]
    table += [(*x, 0, "failed", True, n) for x, n in zip(pairs, counts, strict=True)]
    return pd.DataFrame(table, columns=[*COLUMNS, "count"])


def test_same_means_that_a_doubled_failure_rate_is_ruled_out():
    old = failures(0.01, 20_000, 0)
    for rows in (300, 1500):
        doubled = offline.shift(old, failures(0.02, rows, 1))
        assert "same" not in set(doubled["verdict"])
    assert "The chance of ending in 'failed' rose from" in doubled.attrs["shared"][0]
    assert set(offline.shift(old, failures(0.01, 300, 1))["verdict"]) == {"unsure"}
    steady = offline.shift(old, failures(0.01, 20_000, 1))
    assert set(steady["verdict"]) == {"same"} and not steady.attrs["shared"]


@pytest.mark.parametrize("offset", [0, -1000])
def test_a_failure_that_shows_only_in_the_reward_counts_too(offset):
    def failing(failures, rows):
        table = sites(np.random.default_rng(0), 0, rows, deviation=0)
        return table.assign(reward=offset - 100 * (np.arange(len(table)) % rows < failures))

    for old, new in (((5, 500), (4, 200)), ((50, 5000), (10, 500))):
        assert "same" not in set(offline.shift(failing(*old), failing(*new))["verdict"])
    assert set(offline.shift(failing(200, 20_000), failing(200, 20_000))["verdict"]) == {"same"}


def test_a_shift_is_shared_however_few_and_unlike_the_pairs():
    rng, means = np.random.default_rng(0), -np.array([[1, 2], [6, 9], [0, 18], [3, 3]]) * 100
    old, new = (sites(rng, means - rise, 300, 20) for rise in (0, 30))
    (found,) = offline.shift(old, new).attrs["shared"]
    middle, low, high = map(float, re.findall(r"(?:by|:|to) ([\d.]+)", found))
    assert found.startswith("Every reward fell") and 27 < low < 30 < high < 33 and low < middle


def test_a_misspelt_policy_is_refused():
    log = pd.DataFrame({"state": ["Gut", "Müde"], "action": ["Fahren", "Wartung"], "reward": 1})
    log["next_state"] = ["Müde", "Gut"]
    for wrong, right in (("Muede", "Müde"), ("Wartng", "Wartung")):
        with pytest.raises(UserError, match=f"'{wrong}' may be the logs' '{right}'"):
            offline.evaluate(log[["state", "action"]].replace(right, wrong), log, log, 3)
    unreached = [f"Depot {number}" for number in range(30)]
    policy = pd.DataFrame({"state": [*unreached, "Gut", "Müde", "müde"], "action": "Fahren"})
    with pytest.raises(UserError, match="'müde' may be the logs' 'Müde'"):
        offline.evaluate(policy, log, log, 3)


def test_shift_leads_with_what_moved_in_common_from_each_source():
    rng, means = np.random.default_rng(0), np.array([100, 90]) + 5 * np.arange(4)[:, None]
    sources = [sites(rng, means + x, 200, 0.1) for x in (30, 0, np.array([0, -8]))]
    table = offline.shift(sources, sites(rng, means, 100, 0.1))
    first, second = table.attrs["shared"]
    assert first.startswith("Since source 1: Every reward fell by 30")
    assert second.startswith("Since source 3: Rewards of action '1' rose by ")
    assert float(second.split()[9]) == pytest.approx(8, abs=0.3)
    assert (table["verdict"] == "changed").groupby(table["source"]).sum().tolist() == [8, 0, 4]


def test_fit_rests_only_on_what_the_target_has_tried():
    found = offline.fit(OLD, NEW, H, start="home")
    assert found.policy.columns.tolist() == ["step", "state", "action", "value", "has_data"]
    first = found.policy[found.policy["step"] == 0].set_index("state")
    assert first.loc[["home", "town"], "action"].tolist() == ["bridge", "ferry"]
    assert first["has_data"].to_dict() == {"home": True, "sold": False, "sunk": False, "town": True}
    assert first.loc["sold", "value"] == 0 and found.value == pytest.approx(first["value"]["home"])
    # The ferry from home may still be better, but the target has never tried it.
    assert found.more_data.iloc[0][["state", "action"]].tolist() == ["home", "ferry"]
    assert found.source_only == found.no_data == 0 and not found.shows_gain

    tried = offline.fit(OLD, TRIED, H, start="home")
    assert tried.value == pytest.approx(7, abs=0.3) and tried.interval[0] <= 7 <= tried.interval[1]
    # Half of the target's rows at home take the bridge, which is worth -1.
    assert tried.gain == pytest.approx(4, abs=0.3) and 2 < tried.gain_interval[0] < 4
    assert tried.changes.iloc[0][["state", "now", "action"]].tolist() == ["home", "bridge", "ferry"]
    assert tried.changes["gain"].sum() == pytest.approx(tried.gain, abs=0.2)


def test_an_action_is_not_preferred_because_its_data_is_stale():
    rng, rows = np.random.default_rng(0), np.full((4, 2), 20)
    rows[0, 1] = 0
    found = offline.fit(sites(rng, [100, 90], 200), sites(rng, [70, 60], rows), H, start="a")
    assert set(found.policy["action"]) == {0} and found.value == pytest.approx(700, abs=20)


def test_a_lucky_action_is_not_valued_on_its_luck():
    """Every action pays 0 on average, so any value above that is optimism."""
    rng = np.random.default_rng(0)
    runs = [offline.fit(sites(rng, 0, 3), sites(rng, 0, 10), H, start="a") for _ in range(30)]
    noise = H * 3 / np.sqrt(10)
    assert np.mean([x.value for x in runs]) < 0.25 * noise  # the best mean is 0.56 of it
    assert np.mean([x.interval[0] <= 0 <= x.interval[1] for x in runs]) >= 0.9
    assert np.mean([x.shows_gain for x in runs]) <= 0.1


def test_one_lucky_row_is_not_chased():
    def clicks(shown, clicked):
        rows = [(s, a, 0, s, shown[a] - clicked[a]) for s in "abcd" for a in (0, 1)]
        rows += [(s, a, 1, s, clicked[a]) for s in "abcd" for a in (0, 1)]
        return pd.DataFrame(rows, columns=[*COLUMNS[:4], "count"])

    new = clicks([200, 1], [2, 0])
    new.loc[1, "reward"] = 1
    found = offline.fit(
        clicks([2000, 2000], [20, 16]), new, H, start="a", columns={"weight": "count"}
    )
    assert set(found.policy.query("state == 'a'")["action"]) == {0}
    assert found.value == pytest.approx(0.01 * H, rel=0.5)


def test_an_interval_stays_within_what_an_episode_can_pay():
    rows = [(s, a, -1, "abc"[(i + a) % 3], False) for i, s in enumerate("abc") for a in range(2)]
    ring = log(*((2, *row) for row in rows), (2, "d", 0, 1000, "d", False))
    found = offline.fit(ring, ring, H, start="a")
    assert found.value == pytest.approx(-H, abs=1) and -H <= found.interval[0] <= found.value


def test_a_state_where_episodes_always_stop_is_an_ending():
    rows = []
    for game in range(100):
        won = game % 5 > 0
        rows += [(game, "start", "open", 0, "middle")]
        rows += [(game, "middle", "strike", 1 * won, "won" if won else "lost")]
    games = pd.DataFrame(rows, columns=["episode", *COLUMNS[:4]])
    assert offline.fit(games, games, H).value == pytest.approx(0.8, abs=0.02)
    for few in offline.fit(games, games[:4], H), offline.fit(games[:4], games[:4], H):
        assert not len(few.dead_ends) and 0 <= few.interval[0] < few.interval[1] <= 1


def test_fit_prefers_a_tried_loss_to_an_untried_action_and_marks_dead_ends():
    old = log((100, "a", "pay", -50, "b", False), (100, "b", "earn", 1, "c", False))
    found = offline.fit([old], log((1, "a", "pay", -50, "d", False)), H)
    policy = found.policy.set_index("state")
    assert set(policy.loc["a", "action"]) == {"pay"}
    assert not policy.loc[["c", "d"], "has_data"].any()
    assert found.dead_ends.to_dict() == {"c": 100, "d": 1}
    assert found.value is None and found.interval is None and len(found.values) == 4


def test_fit_starts_where_the_targets_episodes_do():
    found = offline.fit(OLD, NEW[30:].assign(episode=range(90)), H)
    values = found.values.set_index("state")["value"]
    assert found.value == pytest.approx((values["home"] + 2 * values["town"]) / 3, rel=1e-5)


@pytest.fixture(scope="module")
def known():
    """A task as a table of probabilities, with its arrays."""
    rng = np.random.default_rng(1)
    moves, pays = rng.dirichlet(np.ones(4), (4, 2)), 50 + rng.normal(size=(4, 2))
    state, action, after = np.indices(moves.shape).reshape(3, -1)
    names = np.array(list("abcd"))
    table = {"state": names[state], "action": action, "reward": pays[state, action]}
    table |= {"next_state": names[after], "probability": moves.ravel()}
    return pd.DataFrame(table), moves, pays


def test_evaluate_equals_exact_values_of_a_random_policy_that_changes_by_step(known):
    table, moves, pays = known
    chances = np.random.default_rng(2).dirichlet(np.ones(2), (H, 4))
    step, state, action = np.indices(chances.shape).reshape(3, -1)
    policy = pd.DataFrame({"step": step, "state": np.array(list("abcd"))[state], "action": action})
    baseline = pd.DataFrame({"state": list("abcd"), "action": 1})
    found = offline.evaluate(
        policy.assign(probability=chances.ravel()), table, table, H, start="b", baseline=baseline
    )
    own, other = np.zeros((2, 4))
    for h in reversed(range(H)):
        own, other = (chances[h] * (pays + moves @ own)).sum(1), (pays + moves @ other)[:, 1]
    assert (found.value, found.gain) == pytest.approx((own[1], own[1] - other[1]), abs=0.01)
    assert found.interval[0] - 0.01 < own[1] < found.interval[1] + 0.01 < own[1] + 0.1


def test_a_discount_gives_one_action_for_each_state(known):
    table, moves, pays = known
    values = np.zeros(4)
    for _ in range(300):
        values = (q := pays + 0.9 * moves @ values).max(1)
    found = offline.fit(table, table, discount=0.9)
    assert found.policy["action"].tolist() == q.argmax(1).tolist()
    np.testing.assert_allclose(
        [*found.policy["value"], found.value], [*values, values.mean()], 1e-4
    )
    again = offline.evaluate(found.policy, table, table, discount=0.9)
    assert again.value == pytest.approx(found.value)


def test_evaluate_says_what_rests_on_no_data():
    policy = pd.DataFrame({"state": ["town", "elsewhere"], "action": "bridge"})
    found = offline.evaluate(policy, OLD, TRIED, H, start="town")
    assert found.no_data > 0.5 and found.support.iloc[0].tolist()[:4] == ["town", "bridge", 0, 0]
    known = offline.evaluate(policy.assign(action="ferry"), OLD, TRIED, H, start="home")
    assert known.no_data == 0 and known.unlisted == pytest.approx(2 / 3, abs=0.03)
    assert known.gain_interval == pytest.approx((0, 0), abs=0.15)
    assert np.ptp(known.interval) < np.ptp(found.interval)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"state": ["home", "home"], "action": ["ferry", "bridge"]}, "'home' has several actions"),
        ({"state": ["home"], "action": "ferry", "probability": 0.5}, "add up to 0.5"),
        ({"state": ["home"], "action": "ferry", "step": H + 1}, "past the horizon"),
        ({"state": ["home", "Town"], "action": "ferry"}, "'Town' may be the logs' 'town'"),
        ({"state": ["home"], "action": "Ferry"}, r"'Ferry' \(in the policy\)"),
        ({"state": [7], "action": "ferry"}, "none of its states is in a log"),
        ({"place": [7], "action": "ferry"}, "no column 'state'. Its columns are: 'place'"),
    ],
)
def test_a_policy_that_cannot_be_followed_is_refused(rows, message):
    with pytest.raises(UserError, match=message):
        offline.evaluate(pd.DataFrame(rows), OLD, NEW, H)


def test_practice_that_depends_on_the_step_is_valued_as_it_was():
    step, rng = np.tile(np.arange(4), 50), np.random.default_rng(0)
    rows = pd.DataFrame({"episode": np.arange(200) // 4, "step": step, "state": 0, "next_state": 0})
    rows = rows.assign(action=1 * (step == 3), reward=5 * (step == 3) + rng.normal(0, 0.1, 200))
    assert offline.fit([], rows, 4).baseline == pytest.approx(rows["reward"].sum() / 50, abs=0.01)


def test_a_short_target_is_served_by_the_right_one_of_many_sources():
    rng, means = np.random.default_rng(0), np.array([[0, 1], [9, 8], [-5, -4], [4, 3]])
    sources = [sites(rng, means, 400), *(sites(rng, -means, 20) for _ in range(60))]
    found = offline.fit(sources, sites(rng, means, 12), 1)
    assert found.policy["action"].tolist() == means.argmax(1).tolist()


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        (NEW.replace("town", "Town"), {}, r"'Town' \(.*row 60 .*one state spelled two ways"),
        (NEW.assign(action=0), {}, "no action in common"),
        (NEW.drop(columns="terminated"), {}, "terminates at 'sold'.* no column 'terminated'"),
        (NEW, {"start": "hme"}, "'hme' is in no log"),
        (NEW, {"horizon": 0}, "horizon must be a whole number from 1"),
        (NEW, {"horizon": 10**30}, "horizon must be a whole number from 1"),
        (NEW, {"discount": 0.9}, "either --horizon or"),
        (NEW, {"horizon": None, "discount": 1}, "discount must be from 0 to 0.999"),
        (NEW, {"by_step": True}, "needs a column 'step'"),
        (pd.concat([NEW] * 25).assign(next_state=range(3000)), {"horizon": 10_000}, "limit"),
    ],
)
def test_fit_refuses_logs_that_do_not_go_together(new, options, message):
    with pytest.raises(UserError, match=message):
        offline.fit(OLD, new, **{"horizon": H, **options})


def test_exact_names_keeps_lookalikes_apart():
    new = NEW.replace("sunk", "Sold")
    assert offline.shift(OLD, new, exact_names=True)["verdict"][0] == "changed"


NAMES = {"home": "=1+1", "town": r"$\bad$ [/b]", "ferry": "<b>"}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OLD.replace(NAMES).to_csv("old.csv", index=False)
    new = TRIED.replace(NAMES).assign(note=0).rename(columns={"reward": "Net, EUR"})
    new.to_csv("new.csv", index=False, sep=";", encoding="utf-16")
    return tmp_path


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([*arguments, "--column", "reward=Net, EUR"])
    return stop.value.code


LOGS = "--source", "old.csv", "--target", "new.csv", "--horizon", str(H), "--start", "=1+1"


def test_commands_write_the_users_names_as_text_and_replace_only_their_own_files(files, capsys):
    assert command("shift", "old.csv", "new.csv", "--out", ".") == 0
    assert command("fit", *LOGS, "--out", ".") == 0
    assert command("evaluate", "policy.csv", *LOGS, "--out", ".") == 0
    printed = capsys.readouterr().out
    assert "1 changed, 2 same, 1 unsure" in printed and "ignored columns 'note'" in printed
    assert "\nGain over current practice: " in printed
    for name in ("shift", "policy", "changes", "values", "support"):
        assert "'=1+1," in (files / f"{name}.csv").read_text()
    assert (files / "shift.png").read_bytes().startswith(b"\x89PNG")
    for name in ("shift", "fit", "evaluate"):
        page = (files / f"{name}.html").read_text("utf-8")
        assert "<b>" not in page and page.count("src=") == page.count('src="data:image/png') > 0
    assert html.escape("<b>") in page
    fitted, valued = (json.loads((files / f"{x}.json").read_text()) for x in ("fit", "evaluate"))
    assert fitted["value"] == pytest.approx(valued["value"], rel=1e-4) == pytest.approx(7, abs=0.3)
    assert Agent.load(files / "agent.safetensors").recommend("=1+1") == "<b>"

    (files / "values.csv").write_text("my notes")
    assert (
        command("fit", *LOGS, "--out", ".") == 2 and "values.csv exists" in capsys.readouterr().err
    )
    assert (files / "values.csv").read_text() == "my notes"
    assert command("shift", "old.csv", "gone.csv", "--out", "new") == 2
    assert not (files / "new").exists()


def test_a_log_is_refused_before_jax_is_loaded(files):
    script = "import sys; from jaxrl_transfer.cli import main\ntry: main(sys.argv[1:])\n"
    script += "finally: print('jax' in sys.modules)"
    arguments = [sys.executable, "-c", script, "shift", "old.csv", "new.csv", "--out", "."]
    ran = subprocess.run(arguments, capture_output=True, text=True)
    assert ran.stdout.split()[-1] == "False" and "--column reward=NAME" in ran.stderr


def test_the_picture_of_a_large_table_shows_the_changed_states():
    table = pd.DataFrame({"state": range(500), "action": 0, "source_count": 9, "target_count": 9})
    table = table.assign(
        distance=0.0, p_changed=0.0, verdict="same", source_reward=0, target_reward=0
    )
    table.loc[321, ["p_changed", "verdict"]] = 1.0, "changed"
    labels = [x.get_text() for x in picture.shift_figure(table).axes[0].get_yticklabels()]
    assert "321" in labels and len(labels) == picture.STATES_DRAWN
