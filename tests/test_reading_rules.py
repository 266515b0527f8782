"""A log is read rightly or refused, and a refusal's advice leads to the right reading."""

import re
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from jaxrl_transfer import UserError, offline
from jaxrl_transfer.cli import main
from jaxrl_transfer.logs.reading import read_log, read_logs

LIMIT = 5


def episodes(rng, count=40):
    """With a category and a number for a state. Some end, and the rest are cut at the limit."""
    rows = []
    for episode in range(count):
        state = rng.choice(["low", "high"]), round(rng.normal(20, 5), 2)
        for step in range(LIMIT):
            after = rng.choice(["low", "high"]), round(state[1] + rng.normal(), 2)
            paid, ended = round(rng.normal(3, 2), 2), rng.random() < 0.15
            rows.append((episode, step, *state, rng.choice(["go", "wait"]), paid, *after, ended))
            if ended:
                break
            state = after
    columns = "episode step band level action reward next_band next_level terminated"
    return pd.DataFrame(rows, columns=columns.split())


def transitions(log):
    """Every reward with its state, action and ending, and its next state if anything follows."""
    found = []
    for part in log.parts:
        is_whole = ~part.terminated & (part is log)
        after = part.next_states.astype(object).where(np.tile(is_whole[:, None], 2), "")
        columns = [x for frame in (part.states, part.actions, after) for _, x in frame.items()]
        found += zip(*columns, part.reward, part.terminated, strict=True)
    return sorted(found, key=str)


def truth(rows, knows_last=True):
    is_whole = ~rows["terminated"] & (knows_last | (rows["step"] < LIMIT - 1))
    after = (rows[x].astype(object).where(is_whole, "") for x in ("next_band", "next_level"))
    columns = rows["band"], rows["level"], rows["action"], *after
    return sorted(zip(*columns, *rows[["reward", "terminated"]].T.to_numpy(), strict=True), key=str)


def plain(found):
    return sorted(tuple(map(str, row)) for row in found)


def with_final_rows(rows, **filler):
    last = rows.groupby("episode").tail(1)
    final = last.assign(band=last["next_band"], level=last["next_level"], **filler)
    both = pd.concat([rows, final.assign(step=last["step"] + 1)], ignore_index=True)
    return both.sort_values(["episode", "step"]).drop(columns=["next_band", "next_level"])


def on_arrival(rows):
    table = with_final_rows(rows, action="go")
    return table.assign(reward=table.groupby("episode")["reward"].shift(fill_value=0))


def with_resets(rows):
    last = rows.groupby("episode").tail(1).index
    rows = rows.assign(truncated=rows.index.isin(last) & ~rows["terminated"])
    firsts = rows[rows["step"] == 0][1:].set_index(last[:-1])
    resets = rows.loc[last[:-1]].assign(band=lambda x: x.next_band, level=lambda x: x.next_level)
    resets = resets.assign(next_band=firsts["band"], next_level=firsts["level"], reward=0)
    both = pd.concat([rows, resets.assign(terminated=False, truncated=False)])
    return both.sort_index(kind="stable").drop(columns=["episode", "step"])


LAYOUTS = {  # each with what its user would answer, if asked
    "whole": (lambda x: x, {}),
    "no next state": (lambda x: x.drop(columns=["next_band", "next_level"]), {}),
    "no endings": (lambda x: x.drop(columns="terminated"), {"ending": "early"}),
    "alive": (
        lambda x: x.assign(alive=~x["terminated"]).drop(columns="terminated"),
        {"ending": "early"},
    ),
    "blank final rows": (lambda x: with_final_rows(x, action=None, reward=None), {}),
    "filled final rows": (
        lambda x: with_final_rows(x, action="go", reward=0),
        {"last_row": "final-state"},
    ),
    "rewards on arrival": (on_arrival, {"arrival_reward": "reward"}),
    "resets": (with_resets, {"last_row": "reset"}),
}


def saved(table, rng, folder):
    table = table[rng.permutation(table.columns)].reset_index(drop=True)
    if "step" in table and rng.random() < 0.5:
        table = table.assign(step=table["step"] + 1).sample(frac=1, random_state=0)
    if "episode" in table and rng.random() < 0.5:
        table["episode"] = [str(10**19 + x) for x in table["episode"]]
    writers = {
        "csv": lambda path: table.to_csv(path, index=False),
        "txt": lambda path: table.to_csv(path, index=False, sep=";", decimal=","),
        "parquet": table.to_parquet,
        "feather": table.reset_index(drop=True).to_feather,
        "jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "xlsx": lambda path: table.to_excel(path, index=False),
    }
    writers[suffix := rng.choice(list(writers))](path := folder / f"log.{suffix}")
    return path


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_random_log_in_a_random_form_is_read_rightly_or_asks(layout, seed, tmp_path):
    rng = np.random.default_rng([seed, len(layout)])
    rows, (laid_out, answer), roles = episodes(rng), LAYOUTS[layout], {"state": ["band", "level"]}
    if "ending" in answer:  # with no marks, an ending at the limit cannot be known
        rows["terminated"] &= rows["step"] < LIMIT - 1
    path = saved(laid_out(rows), rng, tmp_path)
    try:
        log = read_log(path, roles)
    except UserError as refusal:
        ((flag, value),) = answer.items()
        assert f"{flag}={value}" in str(refusal)
        log = read_log(path, roles | answer)
    assert plain(transitions(log)) == plain(truth(rows, layout != "no next state"))


def test_an_outcome_on_the_last_row_is_kept_or_asked_about():
    rows = [(x, 0, "ward", "wait", 0) for x in range(30)]
    rows += [(x, 1, "ward", "treat", 100 * (x % 3 > 0)) for x in range(30)]
    table = pd.DataFrame(rows, columns=["episode", "step", "state", "action", "reward"])
    with pytest.raises(UserError, match="ending=terminated if the task ended there"):
        read_log(table)
    found = offline.fit([], table, 2, columns={"ending": "terminated"})
    assert found.baseline == pytest.approx(200 / 3, abs=1)


def test_a_state_that_a_source_goes_on_from_is_no_ending():
    columns = ["episode", "state", "action", "reward", "next_state"]
    target = pd.DataFrame([(x, "good", "run", 3, "worn") for x in range(50)], columns=columns)
    source = pd.concat([target, target.assign(state="worn", next_state="good")])
    assert not any(log.terminated.any() for log in read_logs([target, source], None))


def test_numbers_keep_their_type_and_ids_stay_apart(tmp_path):
    path, ids = tmp_path / "log.csv", ["12345678901234567890", "12345678901234567891"]
    path.write_text("state;action;reward;next_state\n0,5;1;1;1,50\n1,5;1,0;2,5;0,50\n")
    log = read_log(path)
    assert (log.state.tolist(), log.next_state.tolist()) == ([0.5, 1.5], [1.5, 0.5])
    assert log.action.nunique() == 1
    path.write_text(f"state,action,reward,next_state\n{ids[0]},a,1,{ids[1]}\n")
    assert [x.item() for x in (read_log(path).state, read_log(path).next_state)] == ids


def test_a_common_word_is_a_weight_only_if_the_table_shows_it():
    rows, roles = episodes(np.random.default_rng(0)), {"state": ["band", "level"]}
    with pytest.raises(UserError, match="weight=count if it does, or --column weight= to"):
        read_log(rows.assign(count=np.arange(len(rows)) + 100), roles)
    tally = [(s, a, 0, t, 7) for s in "abc" for a in "xy" for t in "abc"]
    log = read_log(
        pd.DataFrame(tally, columns=["state", "action", "reward", "next_state", "count"])
    )
    assert log.weight.sum() == 126


def test_single_decisions_serve_horizon_1_alone():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(2, size=(400, 2)), columns=["state", "action"])
    table["reward"] = table["state"] == table["action"]
    table["date"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(np.arange(400) // 2, "s")
    assert len(read_log(table)) == 400
    assert offline.fit([], table, 1).value == pytest.approx(1, abs=0.02)
    with pytest.raises(UserError, match="order is unknown"):
        offline.fit([], table, 3)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([uuid.UUID(int=x).bytes for x in (1, 2, 1)], pa.uuid()),
        pa.array(["a", "b", "a"], pa.string_view()),
        pa.array(["a", "b", "a"]).dictionary_encode(),
        pa.array([1, 2, 1], pa.decimal128(5, 2)),
        pa.array([1, 2, 1], pa.date32()),
        pa.array([1, 2, 1], pa.timestamp("s", "UTC")),
        pa.array([1, 2, 1], pa.duration("s")),
        pa.array(np.array([1, 2, 1], np.float16)),
        pa.array([{"x": 1, "y": "a"}, {"x": 1, "y": "b"}, {"x": 1, "y": "a"}]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(4)[[0, 1, 0]].reshape(3, 2, 2)),
    ],
    ids=lambda column: str(column.type),
)
def test_a_state_may_be_of_any_arrow_type(column, tmp_path):
    table = {"state": column[:2], "action": [0, 0], "reward": [1, 2], "next_state": column[1:]}
    feather.write_feather(pa.table(table), tmp_path / "log.feather")
    log = read_log(tmp_path / "log.feather").with_names()
    assert log.state[0] == log.next_state[1] != log.state[1] == log.next_state[0]


def test_a_parquet_folder_is_what_pyarrow_sees(tmp_path):
    table = pa.table(
        {"state": [0, 1], "action": ["a", "b"], "reward": [1, 2], "next_state": [1, 0]}
    )
    parquet.write_to_dataset(table, tmp_path, partition_cols=["action"])
    parquet.write_to_dataset(table, tmp_path / "_temporary")
    (tmp_path / "_SUCCESS").touch()
    assert read_log(tmp_path).reward.sum() == 3


def test_arrays_may_have_an_axis_of_environments(tmp_path):
    path = np.arange(24.0).reshape(4, 3, 2)
    arrays = {"observations": path[:-1], "next_observations": path[1:]}
    np.savez(tmp_path / "a.npz", **arrays, actions=np.ones((3, 3, 1)), rewards=path[1:, :, 0])
    log = read_log(tmp_path / "a.npz")
    assert len(log) == 9 and (log.reward == log.next_states.iloc[:, 0]).all()


def test_check_shows_the_reading(tmp_path, capsys):
    rows = episodes(np.random.default_rng(0))
    rows.assign(note="x").to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        main(["check", str(tmp_path / "log.csv"), "--column", "state=band,level"])
    printed, ended = capsys.readouterr().out, rows["terminated"].sum()
    assert stop.value.code == 0 and f"{len(rows)} rows" in printed and "'note'" in printed
    assert (
        f"40 episodes of 1 to 5 steps, with a mean return of {rows.reward.sum() / 40:.4g}"
        in printed
    )
    assert f"{ended} terminations and {40 - ended} cut short" in printed
    assert re.search(rf"wait +{(rows['action'] == 'wait').sum()}", printed)
    assert re.search(r"band +state +2 names", printed) and re.search(r"level +state +numb", printed)
