"""Reading logs: every form gives the same rows, and what cannot be used is refused by place."""

import gzip
import json
import sys

import gymnasium
import jax
import minari
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer

from jaxrl_transfer import Spec, UserError, make_learner, make_source, run_sweep
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.logs.reading import read_log
from jaxrl_transfer.logs.rows import to_rows
from jaxrl_transfer.logs.source import collect_logs, save_log
from jaxrl_transfer.loop.run import Run
from jaxrl_transfer.testing import tiny_task

CLEAN = """episode,step,state,action,reward,next_state,terminated
1,0,NA,go,0.5,usé,false
1,1,usé,wait,-1250.25,null,true
2,0,usé,go,3,NA,false
"""
ROWS = [
    (0, "NA", "go", 0.5, "usé", False),
    (1, "usé", "wait", -1250.25, "null", True),
    (0, "usé", "go", 3.0, "NA", False),
]
HEADER, *LINES = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def rows_of(log):
    log = read_log(log)
    columns = log.step, log.state, log.action, log.reward, log.next_state, log.terminated
    return list(zip(*(column.tolist() for column in columns), strict=True))


def lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.fixture
def write(tmp_path):
    def write(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


SAVED = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1250", "1.250"),
    "thousands spaces": SEMICOLONS.replace("-1250", "\u22121\u00a0250"),
    "thousands commas": CLEAN.replace("-1250.25", '"-1,250.25"'),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("-1250.25", '"-1250,25"'),
    "accounts": CLEAN.replace("-1250.25", '"($1,250.25)"').replace("0.5", "$0.50"),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + SEMICOLONS).encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "title": 'Plant "B", by state; 2026\n\n' + CLEAN,
    "everything": ("sep=;\nLog;;\n;;\n" + SEMICOLONS).replace("\n", ";\r\n").encode("utf-8-sig"),
    "empty rows": lines(HEADER, "", LINES[0], ",,,,,,", "  ", LINES[1], ",,", LINES[2], "", ""),
    "separators after the header": lines(HEADER + ",,", *LINES),
    "separators after data": lines(HEADER, *(line + "," for line in LINES)),
    "separators after some rows": lines(HEADER, LINES[0], LINES[1] + ",,", LINES[2]),
    "empty first column": lines(*("," + line for line in CLEAN.splitlines())),
    "headers as words": lines("Episode, STEP ,State,Action,Reward,Next State,Terminated", *LINES),
    "capital flags": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "German flags": SEMICOLONS.replace("true", "WAHR").replace("false", "FALSCH"),
    "reversed columns": lines(*(",".join(x.split(",")[::-1]) for x in CLEAN.splitlines())),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("wait", '"wait"'),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "steps from 1": CLEAN.replace("1,1,", "1,2,").replace(",0,", ",1,"),
    "notes": lines(HEADER + ",note", LINES[0] + ',"a, b\nc"', LINES[1], LINES[2] + ',5" pipe'),
}


@pytest.mark.parametrize("variant", SAVED)
def test_a_spreadsheets_csv_equals_a_clean_one(write, variant):
    assert rows_of(write(SAVED[variant])) == ROWS


REFUSED = {
    "has no column 'next_state'": CLEAN.replace("next_state", "after"),
    "column 'state' twice": CLEAN.replace("step", "State"),
    "row 3, column 'action': the cell is empty": CLEAN.replace("wait", " "),
    "row 2, column 'reward': 'NaN' is not a finite": CLEAN.replace("0.5", "NaN"),
    "row 2, column 'reward': '1e39' is not a finite": CLEAN.replace("0.5", "1e39"),
    "row 7, column 'reward': '#DIV/0!'": lines(
        "Title", "", HEADER, LINES[0], "", " ", LINES[1].replace("-1250.25", "#DIV/0!")
    ),
    "row 3, column 'terminated': the cell is empty": lines(HEADER, LINES[0], "1,1,usé,go,1"),
    "row 5, column '.*': the cell is empty": CLEAN + "Total,,,,9,,\n",
    "row 3, column 'terminated': 'maybe'": CLEAN.replace("true", "maybe"),
    "row 3, column 'step': 1.5": CLEAN.replace("1,1,", "1,1.5,"),
    "row 2 has more cells": CLEAN.replace("0.5", "0,5"),
    "row 3 has more cells": CLEAN.replace(".25", ",25"),
    "row 4 has more cells": lines(HEADER, LINES[0] + ",", LINES[1] + ",", LINES[2] + ",x"),
    "row 3: a quote": lines(HEADER + ",note", LINES[0] + ",", LINES[1] + ',"big', LINES[2] + ","),
    "row 3, column 'reward': '-1.250' is ambiguous": SEMICOLONS.replace("0,5", "1").replace(
        "1250,25", "1.250"
    ),
    "another decimal mark": SEMICOLONS.replace("0,5", "0.5"),
    "row 3, column 'state': the text is not UTF-8": CLEAN.encode("cp1252"),
    "row 3, column 'state': episode 1 does not chain": CLEAN.replace("1,1,usé", "1,1,NA"),
    "row 3, column 'step': .* step 2 follows step 0 in row 2": CLEAN.replace("1,1,", "1,2,"),
    "row 3, column 'episode': .* already ended": CLEAN.replace("false", "true"),
    "no rows below its header": HEADER,
    "has no rows": HEADER + "\n,,,\n",
    "no header row": "",
    "has no header row": bytes(range(128, 256)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_file_row_and_column(write, message):
    with pytest.raises(UserError, match=rf"log\.csv.*{message}"):
        read_log(write(REFUSED[message]))


def test_rows_keep_their_numbers_past_the_first_block(write):
    many = ["a,go,1,b"] * 200_000
    text = lines("state,action,reward,next_state", *many, "", "a,go,1,b,", *many, "a,go,x,b")
    with pytest.raises(UserError, match="row 400004, column 'reward'"):
        read_log(write(text))


def test_other_forms_equal_the_csv(write, tmp_path):
    frame = pd.read_csv(write(CLEAN), keep_default_na=False)
    unused = frame.assign(state=pd.Categorical(frame["state"], ["unused", "usé", "NA"]))
    assert rows_of(frame) == rows_of(unused) == ROWS
    assert "unused" not in read_log(unused).state.cat.categories
    assert rows_of(write(gzip.compress(CLEAN.encode()), "log.csv.gz")) == ROWS
    for name in ("saved.csv", "saved.parquet", "saved.npz"):
        save_log(frame, tmp_path / name)
        assert rows_of(tmp_path / name) == ROWS


def test_names_keep_their_spelling_but_not_their_number_type():
    frame = pd.DataFrame(
        {"state": [1.0, 2.0], "action": [(0, 1), "07"], "reward": 0, "next_state": [2, 1]}
    )
    log = read_log(frame)
    assert (log.state.tolist(), log.action.tolist()) == ([1, 2], ["(0, 1)", "07"])
    assert log.step is None and not log.first.any()
    with pytest.raises(UserError, match=r"row 1 .*'state': the cell is empty"):
        read_log(frame.assign(state=[1.0, np.nan]))


def test_episodes_may_be_interleaved_or_shuffled(write):
    assert rows_of(write(lines(HEADER, *LINES[::-1]))) == ROWS[::-1]
    frame = pd.read_csv(write(CLEAN), keep_default_na=False).iloc[[0, 2, 1]].drop(columns="step")
    log = read_log(frame)
    assert (log.step.tolist(), log.first.tolist()) == ([0, 0, 1], [True, True, False])


def test_unreadable_files_are_named(write, tmp_path):
    np.savez(tmp_path / "pickled.npz", state=np.array([{}]))
    np.savez(tmp_path / "uneven.npz", state=[0], action=[0], reward=[0, 1], next_state=[0])
    broken = [write(b"junk", f"log.{suffix}") for suffix in ("npz", "parquet", "xlsx")]
    for path in (
        *broken,
        tmp_path,
        *(tmp_path / x for x in ("no.csv", "pickled.npz", "uneven.npz")),
    ):
        with pytest.raises(UserError, match=path.name):
            read_log(path)


def test_vectors_come_from_columns_or_arrays(tmp_path):
    path = np.arange(8, dtype=np.float32).reshape(4, 2)
    arrays = {"action": [0, 1, 0], "reward": [1, 2, 3], "episode": [0, 0, 0]}
    np.savez(tmp_path / "log.npz", state=path[:-1], next_state=path[1:], **arrays)
    frame = pd.DataFrame(arrays)
    lists = frame.assign(state=list(path[:-1]), next_state=list(path[1:]))
    for index in (1, 0):
        frame[f"state_{index}"], frame[f"Next State {index}"] = path[:-1, index], path[1:, index]
    for log in map(read_log, (frame, lists, tmp_path / "log.npz")):
        np.testing.assert_array_equal([log.state, log.next_state], [path[:-1], path[1:]])
    with pytest.raises(UserError, match="but its state has state_0, state_1"):
        read_log(frame.drop(columns="Next State 1"))
    with pytest.raises(UserError, match=r"row 1 .*'state_1'.* does not chain"):
        read_log(frame.assign(state_1=0))
    with pytest.raises(UserError, match="state_0, state_1, but this task has 3"):
        to_rows([read_log(frame)], Spec(5, 2, obs_shape=(3,)))


def test_equal_transitions_merge_with_their_reward_moments():
    frame = pd.DataFrame(
        {"state": list("abaa"), "action": 1, "reward": [1, 5, 2, 6], "next_state": "b"}
    )
    rows, _ = to_rows([read_log(frame), read_log(frame[:1])], Spec(3, 4, 3), Space.of([*"cba"]))
    assert rows.weight.tolist() == [[1, 3], [1, 0]] and rows.step is None
    assert (rows.obs[0].tolist(), rows.reward[0].tolist()) == ([1, 2], [5, 3])
    np.testing.assert_allclose(rows.reward_variance[0], [0, np.var([1, 2, 6])])


@pytest.mark.parametrize(
    ("column", "value"), [("state", 3), ("next_state", -1), ("action", "up"), ("step", 4)]
)
def test_rows_outside_the_task_are_refused(column, value):
    row = {"state": 0, "action": 0, "reward": 0, "next_state": 0, "step": 0}
    log = read_log(pd.DataFrame([row, row | {column: value}]), {"step": "step"})
    with pytest.raises(UserError, match=rf"row 1 .*column '{column}'"):
        to_rows([log], Spec(4, 2, 3, by_stage=True))


def minari_dataset(name, *episodes):
    spaces = {f"{kind}_space": gymnasium.spaces.Discrete(4) for kind in ("observation", "action")}
    buffers = [
        EpisodeBuffer(
            id=index,
            observations=states,
            actions=[1, 0],
            rewards=[0.0, 1.0],
            terminations=[False, terminated],
            truncations=[False, truncated],
            infos={},
        )
        for index, (states, terminated, truncated) in enumerate(episodes)
    ]
    return minari.create_dataset_from_buffers(name, buffers, **spaces)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_keeps_both_endings_and_refuses_a_missing_last_observation(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    endings = ([0, 1, 2], True, False), ([3, 1, 0], False, True), ([0, 0, 3], True, True)
    dataset = minari_dataset("ours/good-v0", *endings)
    for form in (
        dataset,
        "minari:ours/good-v0",
        "sweeps/minari:ours/good-v0",
        tmp_path / "ours/good-v0",
    ):
        log = read_log(form).with_names()
        assert log.terminated.tolist() == [False, True, False, False, False, True]
        assert ("".join(log.state), "".join(log.next_state)) == ("013100", "121003")
    with pytest.raises(UserError, match="episode 1 has 2 observations for 2 steps"):
        read_log(minari_dataset("ours/short-v0", endings[0], ([0, 1], True, False)))

    metadata = tmp_path / "ours/good-v0/data/metadata.json"
    content = json.loads(metadata.read_text())
    metadata.write_text(json.dumps({x: y for x, y in content.items() if x != "action_space"}))
    with pytest.raises(UserError, match="does not list its spaces"):
        read_log("minari:ours/good-v0")
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UserError, match=r"pip install .*\[minari\]"):
        read_log("minari:ours/good-v0")


@pytest.mark.parametrize(
    "source", [make_source("uniform", episodes=3), make_source("every-pair", samples=7)]
)
def test_saved_source_data_gives_the_counts_that_were_collected(source, tmp_path):
    task = tiny_task()
    task = task.replace(sources=task.sources.replace(reward_noise=np.array([0.3])))
    (frame,) = collect_logs(task, source, seed=2)
    assert ("episode" in frame) == hasattr(source, "episodes")
    save_log(frame, tmp_path / "source.csv")
    loaded = make_source("logs", logs=[tmp_path / "source.csv"]).load(task).rows
    collected = jax.jit(Run.source_data)(Run(make_learner("bpi-ucbvi"), task, source, 2))

    def moments(rows):
        edge = np.ravel((rows.obs * 4 + rows.action) * 5 + rows.next_obs)
        terms = 1, rows.reward, rows.reward**2 + rows.reward_variance
        return [np.bincount(edge, np.ravel(rows.weight * term), 100) for term in terms]

    np.testing.assert_allclose(moments(loaded), moments(collected), atol=1e-4)


def test_a_sweep_takes_named_logs_and_its_sizes_from_the_task(write, tmp_path):
    """The log lacks an action and most states, and gives the route along the cliff."""
    path = [36, *range(24, 36), 47]
    actions = ["up", *["right"] * 11, "down"]
    log = pd.DataFrame(
        {"state": path[:-1], "action": actions, "reward": -1, "next_state": path[1:]}
    )
    save_log(log.assign(terminated=log["next_state"] == 47), tmp_path / "route.csv")
    text = """
        seeds = 1
        episodes = 1
        task = {name = "gymnasium", id = "CliffWalking-v1", horizon = 14}
        source = {logs = ["route.csv"], actions = ["up", "right", "down", "left"]}
        [learners.source-policy]
    """
    assert run_sweep(write(text, "sweep.toml")).summary["value"].tolist() == [-13]


def test_many_short_logs_beside_a_long_one_take_room_in_line_with_their_rows():
    def log(rows, reward):
        state = np.arange(rows)
        columns = {"state": state, "action": 0, "reward": reward, "next_state": state}
        return read_log(pd.DataFrame(columns))

    logs, spec = [log(50_000, -1.0), *(log(10, 1.0 + n) for n in range(59))], Spec(5, 1, 50_000)
    rows, facts = to_rows(logs, spec)
    assert rows.weight.size < 30 * 50_000 and rows.weight.sum() == 50_590
    assert (rows.reward[0] == -1).all() and (rows.weight * rows.reward)[1:].sum() == 17_700
    assert len(to_rows(logs[1:], spec)[0].weight) == 59
    assert facts[0].flaw is None and "would be joined" in facts[-1].flaw
