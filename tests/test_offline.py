"""`shift` and `fit`, as functions and as commands."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

from jaxrl_transfer import UserError, make_source, make_task, offline
from jaxrl_transfer.cli import main
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.offline import picture

COLUMNS = ["state", "action", "reward", "next_state", "terminated"]


def log(*groups):
    """Each group is a count and a row. All the logs here have 4 states, so they share programs."""
    return pd.DataFrame([row for count, *row in groups for _ in range(count)], columns=COLUMNS)


@pytest.fixture(autouse=True)
def no_cache_in_home(monkeypatch):
    monkeypatch.setattr("jaxrl_transfer.core.runtime.cache_compiled_programs", lambda: None)


def test_shift_finds_the_trap_grids_changed_pairs_and_no_others():
    task = make_task("trap-grid")
    target, _ = task.build(jax.random.key(0))
    old, new = (
        offline.collect_logs(FixedTask(target, sources), make_source("every-pair", samples=n), n)[0]
        for sources, n in ((task.build(jax.random.key(0))[1], 1000), (stack([target]), 50))
    )
    table = offline.shift(old, new)
    changed = table[table["verdict"] == "changed"]
    # Every action of the three traps, but for the one that already ran into a wall.
    expected = [(state, action) for state in (6, 9, 11) for action in range(4)]
    expected.remove((11, 1))
    assert list(zip(changed["state"], changed["action"], strict=True)) == expected

    old, new = (x.groupby(["state", "action"])["next_state"].value_counts(True) for x in (old, new))
    distance = old.sub(new, fill_value=0).abs().groupby(["state", "action"]).sum() / 2
    np.testing.assert_allclose(table["distance"], distance, atol=1e-5)


OLD = log(
    (200, "home", "bridge", -1, "town", False),
    (200, "home", "ferry", -3, "town", False),
    (200, "town", "ferry", 10, "sold", True),
)
NEW = log((60, "home", "bridge", -1, "sunk", True), (60, "town", "ferry", 10, "sold", True))


def test_shift_tells_changed_from_same_from_unknown():
    table = offline.shift(OLD, NEW)
    assert table.columns[:7].tolist() == (
        ["state", "action", "source_count", "target_count", "distance", "p_changed", "verdict"]
    )
    assert table[
        ["state", "action", "source_count", "target_count", "verdict"]
    ].values.tolist() == [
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


@pytest.mark.parametrize("rows", [5, 50, 500])
def test_shift_never_calls_a_moderate_change_the_same(rows):
    """Of 200 pairs with rare large losses, 20 reweight their outcomes and 20 pay slightly more."""
    rng = np.random.default_rng(rows)

    def draw(rows, moved):
        state = np.arange(200).repeat(rows)
        edges = np.where((moved & (state < 20))[:, None], [0.1, 0.95], [0.5, 0.95])
        after = (rng.random((len(state), 1)) > edges).sum(1)
        reward = np.where(state < 40, 0.01 * (moved & (state >= 20)), -100 * (after == 2))
        return pd.DataFrame({"state": state, "action": 0, "reward": reward, "next_state": after})

    verdict = offline.shift(draw(500, False), draw(rows, True))["verdict"]
    assert (verdict[:40] != "same").all() and (verdict[40:] != "changed").all()
    assert (verdict[20 * (rows < 500) : 40] == "changed").all()
    assert ((verdict[40:] == "same").mean() > 0.5) == (rows > 5)


def test_fit_takes_each_pair_from_the_log_that_knows_it():
    found = offline.fit(OLD, NEW, 2, start="home")
    assert found.policy.columns.tolist() == ["step", "state", "action", "value", "has_data"]
    first = found.policy[found.policy["step"] == 0].set_index("state")
    assert first.loc[["home", "town"], "action"].tolist() == ["ferry", "ferry"]
    assert first["has_data"].to_dict() == {"home": True, "sold": False, "sunk": False, "town": True}
    assert first.loc["sold", "value"] == 0 and found.value == pytest.approx(first["value"]["home"])
    assert found.interval[0] < found.value < found.interval[1]
    # The plan rests on a ferry that the target has never tried.
    assert ["home", "ferry"] in found.more_data[["state", "action"]][:2].values.tolist()

    tried = offline.fit(OLD, pd.concat([NEW, OLD[200:300]]), 2, start="home")
    assert tried.value == pytest.approx(7, abs=0.3) and tried.interval[0] <= 7 <= tried.interval[1]
    assert np.ptp(tried.interval) < np.ptp(found.interval)


def test_fit_prefers_a_tried_loss_to_an_untried_action_and_marks_dead_ends():
    old = log((100, "a", "pay", -50, "b", False), (100, "b", "earn", 1, "c", False))
    found = offline.fit([old], log((1, "a", "pay", -50, "d", False)), 2)
    policy = found.policy.set_index("state")
    assert policy.loc["a", "action"].tolist() == ["pay", "pay"]
    assert not policy.loc[["c", "d"], "has_data"].any()
    assert found.dead_ends.to_dict() == {"c": 100, "d": 1}
    assert found.value is None and found.interval is None and len(found.values) == 4


def test_fit_starts_where_the_targets_episodes_do():
    found = offline.fit(OLD, NEW[30:].assign(episode=range(90)), 2)
    values = found.values.set_index("state")["value"]
    assert found.value == pytest.approx((values["home"] + 2 * values["town"]) / 3)


def test_fit_by_step_keeps_the_steps_apart():
    early = log((50, 0, "x", 1, 0, False), (50, 0, "y", 0, 0, False)).assign(step=0)
    both = pd.concat([early, early.assign(step=1, reward=1 - early["reward"])])
    assert offline.fit(both, both, 2, by_step=True).policy["action"].tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        (NEW.replace("town", "Town"), {}, r"'Town' \(.*row 60 .*one state spelled two ways"),
        (NEW.assign(action=0), {}, "no action in common"),
        (NEW.drop(columns="terminated"), {}, "terminates at 'sold'.* no column 'terminated'"),
        (NEW.assign(state=[[0.0]] * 120, next_state=[[1.0]] * 120), {}, "vector states"),
        (NEW, {"start": "hme"}, "'hme' is in no log"),
        (NEW, {"horizon": 0}, "horizon must be at least 1"),
        (NEW, {"by_step": True}, "needs a column 'step'"),
        (pd.concat([NEW] * 25).assign(next_state=range(3000)), {"horizon": 10_000}, "limit"),
    ],
)
def test_fit_refuses_logs_that_do_not_go_together(new, options, message):
    with pytest.raises(UserError, match=message):
        offline.fit(OLD, new, **{"horizon": 2, **options})


def test_exact_names_keeps_lookalikes_apart():
    new = NEW.replace("sunk", "Sold")
    assert offline.shift(OLD, new, exact_names=True)["verdict"][0] == "changed"


NAMES = {"home": "=1+1", "town": r"$\bad$ [/b]", "ferry": "<b>"}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OLD.replace(NAMES).to_csv("old.csv", index=False)
    NEW.replace(NAMES).assign(note=0).to_csv("new.csv", index=False, sep=";", encoding="utf-16")
    return tmp_path


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    return stop.value.code


FIT = "fit", "--source", "old.csv", "--target", "new.csv", "--horizon", "2", "--out", "."


def test_commands_write_the_users_names_as_text(files, capsys):
    assert command("shift", "old.csv", "new.csv", "--out", ".") == 0
    assert command(*FIT, "--start", "=1+1") == 0
    printed = capsys.readouterr().out
    assert "1 changed, 1 same, 2 unsure" in printed and "ignored columns 'note'" in printed
    for name in ("shift.csv", "policy.csv", "values.csv", "more-data.csv"):
        assert "'=1+1," in (files / name).read_text()
    assert "0,'=1+1,<b>," in (files / "policy.csv").read_text()
    assert (files / "shift.png").read_bytes().startswith(b"\x89PNG")
    summary = json.loads((files / "fit.json").read_text())
    assert f"Estimated value: {summary['value']:.4g}" in printed


def test_commands_replace_only_their_own_files(files, capsys):
    assert command(*FIT) == command(*FIT, "--start", "=1+1") == 0
    (files / "values.csv").write_text("my notes")
    (files / "shift.csv").write_text("my roster")
    assert command(*FIT) == command("shift", "old.csv", "new.csv", "--out", ".") == 2
    assert "values.csv exists" in capsys.readouterr().err
    assert (files / "values.csv").read_text() + (
        files / "shift.csv"
    ).read_text() == "my notesmy roster"
    assert command("shift", "old.csv", "gone.csv", "--out", "new") == 2
    assert not (files / "new").exists()


def test_the_picture_of_a_large_table_shows_the_changed_states():
    table = pd.DataFrame({"state": range(500), "action": 0, "source_count": 9, "target_count": 9})
    table = table.assign(distance=0.0, p_changed=0.0, verdict="same")
    table.loc[321, ["p_changed", "verdict"]] = 1.0, "changed"
    labels = [x.get_text() for x in picture.shift_figure(table).axes[0].get_yticklabels()]
    assert "321" in labels and len(labels) == picture.MOST_STATES
