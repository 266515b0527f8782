"""Logs as users keep them: their own headers, no next state, other endings, weights and forms."""

import io

import minari
import numpy as np
import openpyxl
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from jaxrl_transfer import Spec, UserError, make_learner, make_source
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.logs.names import tidy_name
from jaxrl_transfer.logs.reading import read_log, read_logs
from jaxrl_transfer.logs.rows import to_rows
from jaxrl_transfer.testing import tiny_task

USUAL = ["state", "action", "reward", "next_state"]
CLEAN = pd.DataFrame([(0, 1, 0.5, 2), (2, 0, -3.0, 1), (1, 1, 2.0, 0)], columns=USUAL)


def rows_of(log, **columns):
    log = read_log(log, columns).with_names()
    fields = log.state, log.action, log.reward, log.next_state, log.terminated
    return sorted(zip(*(field.tolist() for field in fields), strict=True))


def frame(text):
    return pd.read_csv(io.StringIO("\n".join(text.split())), dtype=str)


SHOP = frame("""
    shop,day,stock,season,order,profit
    A,13/01/2024,3,winter,1,5
    B,02/01/2024,1,winter,0,2
    A,02/01/2024,2,winter,2,4
    A,01/02/2024,2,spring,0,1
    B,03/01/2024,2,winter,1,7
""")
SHOP_ROLES = {"state": ["stock", "season"], "action": "order", "reward": "profit"}
SHOP_ROLES |= {"episode": "shop", "date": "day"}
SHOP_ROWS = [
    ("(1, winter)", "0", 2, "(2, winter)", False),
    ("(2, winter)", "2", 4, "(3, winter)", False),
    ("(3, winter)", "1", 5, "(2, spring)", False),
]


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%y", "%Y-%m-%dT%H:%M", "%d %b %Y", None])
def test_the_next_state_is_the_next_row_by_date(form):
    days = pd.to_datetime(SHOP["day"], dayfirst=True)
    shop = SHOP.assign(day=days.dt.strftime(form) if form else days)
    assert rows_of(shop, **SHOP_ROLES) == SHOP_ROWS
    assert read_log(shop, SHOP_ROLES).notes[0].startswith("2 last rows of episodes have no next")


@pytest.mark.parametrize(
    ("log", "roles", "message"),
    [
        (SHOP, {}, "'shop', 'day'.*--column state=stock --column action=order .*reward=profit"),
        (SHOP, SHOP_ROLES | {"reward": "gain"}, "no column 'gain' for its reward. Its columns"),
        (SHOP, SHOP_ROLES | {"rewrd": "profit"}, "Did you mean 'reward'"),
        (SHOP.replace("13/01/2024", "12/01/2024"), SHOP_ROLES, "day may come before the month"),
        (SHOP.replace("01/02/2024", "soon"), SHOP_ROLES, "row 3 .*'day': 'soon' is not a date"),
        (SHOP.replace("03/01/2024", "02/01/2024"), SHOP_ROLES, "its order is unknown"),
        (SHOP, {x: y for x, y in SHOP_ROLES.items() if x != "episode"}, "'shop'.*episode=NAME"),
        (CLEAN.assign(episode=0).rename(columns={"next_state": "after"}), {}, "next_state=after"),
        (CLEAN.assign(count=[1, -2, 1]), {}, "row 1 .*'count': -2 is negative"),
        (CLEAN.assign(count=["3", "1.200", "7"]), {}, "'1.200' is ambiguous"),
        (CLEAN.assign(count=2e9), {"weight": "count"}, "6,000,000,000 visits; the limit"),
        (CLEAN.assign(prob=0.5), {}, "add up to 0.5, not 1.*--column probability= "),
        (CLEAN.assign(done=[0, 1, 0]), {}, "--column terminated=done.*--column truncated=done"),
    ],
)
def test_a_mistake_names_its_cure(log, roles, message):
    with pytest.raises(UserError, match=message):
        read_logs([log], roles, steps=5)


def test_a_last_row_may_hold_only_the_final_state():
    log = frame("""
        episode,state,action,reward,terminal
        1,a,go,1,0  2,a,go,2,0  1,b,go,3,0  1,c,,,1  2,b,,0,0
    """)
    expected = [("a", "go", 1, "b", False), ("a", "go", 2, "b", False), ("b", "go", 3, "c", True)]
    assert rows_of(log) == expected and read_log(log).unfinished is None
    with pytest.raises(UserError, match=r"row 4 .*'reward': this reward belongs to no step"):
        read_log(log.assign(reward=[1, 2, 3, None, 9]))


def test_whole_trajectories_are_cut_at_terminals_and_timeouts(tmp_path):
    arrays = {"observations": [0, 1, 2, 3, 4], "actions": [0] * 5, "rewards": [1, 2, 3, 4, 5]}
    arrays |= {"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 0, 1, 0]}
    np.savez(tmp_path / "log.npz", **{x: np.array(y, float)[:, None] for x, y in arrays.items()})
    expected = [("0", "0", 1, "1", False), ("1", "0", 2, "1", True), ("2", "0", 3, "3", False)]
    assert rows_of(tmp_path / "log.npz") == expected


def test_by_stage_keeps_the_last_steps_reward_without_a_next_state():
    log = frame("episode,state,action,reward 0,0,0,1 0,0,0,7 1,0,0,1 1,0,0,9")
    rows, _ = to_rows(read_logs([log], None, 2, by_step=True), Spec(2, 1, 1, by_stage=True))
    assert (rows.step.tolist(), rows.reward.tolist()) == ([[0, 1]], [[1, 8]])


def walks(hole, episodes=200, limit=6):
    """A walk on 0 to 4 that ends at `hole`. `done` marks that and the time limit alike."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        state = 2
        for step in range(limit):
            action = rng.integers(2)
            after = np.clip(state + rng.choice([2 * action - 1, 0], p=[0.7, 0.3]), 0, 4)
            ended = after == hole
            rows.append((episode, state, action, -9, after, ended, ended or step == limit - 1))
            if ended:
                break
            state = after
    return pd.DataFrame(rows, columns=["episode", *USUAL, "truth", "done"])


@pytest.mark.parametrize("hole", [0, None])
@pytest.mark.parametrize("without", [[], ["done"], ["episode"], ["episode", "done"]])
def test_endings_are_told_from_time_limits(hole, without):
    log = walks(hole)
    assert read_log(log.drop(columns=without)).terminated.tolist() == log["truth"].tolist()


def test_done_is_what_the_other_column_leaves():
    log = walks(0)
    cut = log["done"] & ~log["truth"]
    shuffled = log.drop(columns="episode").assign(timeouts=cut).sample(frac=1, random_state=0)
    assert read_log(shuffled).terminated.tolist() == shuffled["truth"].tolist()
    assert not read_log(log, {"truncated": "done"}).terminated[cut].any()
    assert read_log(log, {"terminated": "done"}).terminated.tolist() == log["done"].tolist()


def test_a_state_seen_only_at_the_time_limit_is_no_ending():
    log = walks(None).drop(columns="done")
    log.loc[log.groupby("episode").tail(1).index[:20], "next_state"] = 99
    assert not read_log(log).terminated.any()


def test_done_is_refused_when_a_limit_and_an_action_both_explain_it():
    rows = [("open", "wait", 0, "open", False), ("open", "finish", 5, "open", True)] * 50
    with pytest.raises(UserError, match="does not show which ending"):
        read_log(pd.DataFrame(rows, columns=[*USUAL, "done"]))


@pytest.mark.parametrize(
    ("column", "cells", "visits"),
    [
        ("count", [900, 100, 0], 1000),
        ("Weight", [2.25, 0.25, 0], 1),
        ("probability", [0.9, 0.1, 0], 10**6),
    ],
)
def test_a_rows_weight_counts(column, cells, visits):
    log = pd.DataFrame([(0, 0, 1, 0), (0, 0, -10, 0), (0, 0, 5, "never")], columns=USUAL)
    roles = {} if column == "probability" else {"weight": column}
    rows, _ = to_rows([read_log(log.assign(**{column: cells}), roles)], Spec(1, 1, 1))
    assert rows.weight.tolist() == [[visits]]
    np.testing.assert_allclose([rows.reward, rows.reward_variance], [[[-0.1]], [[10.89]]], 1e-5)


def test_a_role_can_be_left_out_and_a_cost_is_a_negative_reward():
    assert read_log(CLEAN.assign(weight=70.5), {"weight": None}).weight is None
    costs = CLEAN.assign(cost=-CLEAN["reward"]).drop(columns="reward")
    assert rows_of(costs) == rows_of(CLEAN.assign(cost=9)) == rows_of(CLEAN)


def test_every_form_equals_the_dataframe(tmp_path):
    CLEAN.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    CLEAN.to_feather(tmp_path / "log.feather")
    CLEAN.to_parquet(tmp_path / "by-action", partition_cols=["action"])
    (tmp_path / "parts").mkdir()
    CLEAN[1:].astype(int).to_parquet(tmp_path / "parts/0.parquet")
    CLEAN[:1].to_parquet(tmp_path / "parts/1.parquet")
    for name, separator, form in ("a", ",", "%.18e"), ("b", " ", "%.8f"), ("c", "\t", "%.3f"):
        np.savetxt(tmp_path / f"{name}.txt", CLEAN, form, separator, header=separator.join(USUAL))
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="Notes")
        CLEAN.to_excel(book, sheet_name="2024", startrow=2, startcol=1, index=False)
    for path in tmp_path.iterdir():
        assert rows_of(path) == rows_of(CLEAN), path
    assert rows_of(CLEAN.set_index(["state", "action"])) == rows_of(CLEAN)


def test_a_workbook_names_its_sheets_and_rows(tmp_path):
    book = openpyxl.Workbook()
    for name, reward in ("old", 1), ("new", "#N/A"):
        sheet = book.create_sheet(name)
        for row in (["Title"], USUAL, [0, 0, 1, 0], [], [0, 0, reward, 0]):
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(UserError, match=r"'old', 'new'. Choose one, as in .*book.xlsx#old"):
        read_log(tmp_path / "book.xlsx")
    assert len(read_log(tmp_path / "book.xlsx#old")) == 2
    with pytest.raises(UserError, match="sheet 'new', row 5, column 'reward'"):
        read_log(tmp_path / "book.xlsx#new")


def test_whole_numbers_are_whole_and_other_names_stay():
    same = ["12", "12.0", "12.00000000", "1.2e+01", 12.0, np.float32(12), (12,), "[12.]"]
    assert {tidy_name(x) for x in same} == {"12"}
    others = ["012", "12.5", "12E3", "1.2.0"]
    assert [tidy_name(x) for x in others] == others


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_discrete_parts_have_one_name_in_minari_and_in_a_table(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    level, lamps = np.array([-1, 1, 0]), np.array([[0, 1], [1, 1], [0, 0]], np.int8)
    actions = np.array([[1, 5], [2, 6]])

    def dataset(name, second):
        space = spaces.Tuple([spaces.Discrete(3, start=-1), second])
        flags = {"terminations": [False] * 2, "truncations": [False, True], "infos": {}}
        episode = EpisodeBuffer(0, None, None, (level, lamps), actions, [1.0, 2.0], **flags)
        moves = spaces.MultiDiscrete([2, 2], start=[1, 5])
        return space, minari.create_dataset_from_buffers(
            name, [episode], observation_space=space, action_space=moves
        )

    _, discrete = dataset("ours/parts-v0", spaces.MultiBinary(2))
    table = frame("a,b,c,x,y,reward -1,0,1,1,5,1 1,1,1,2,6,2 0,0,0,,,").assign(episode=0)
    expected = [
        ("(-1, 0, 1)", "(1, 5)", 1, "(1, 1, 1)", False),
        ("(1, 1, 1)", "(2, 6)", 2, "(0, 0, 0)", False),
    ]
    assert rows_of(discrete) == rows_of(table, state=list("abc"), action=list("xy")) == expected
    listed = [(x, y) for x, y in zip(level, lamps, strict=True)]
    spaces_of = (Space.of([*map(tidy_name, x)]) for x in (listed, actions))
    rows, _ = to_rows([read_log(discrete)], Spec(2, 2, 3), *spaces_of)
    assert rows.obs.tolist() == [[0, 1]]

    space, mixed = dataset("ours/mixed-v0", spaces.Box(0, 1, (2,)))
    np.testing.assert_array_equal(read_log(mixed).state.iloc[1], spaces.flatten(space, listed[1]))


def test_a_source_takes_columns():
    source = make_source(
        "logs",
        logs=[SHOP.replace({"order": {"2": "0"}})],
        states=[1, 2, 3],
        columns=SHOP_ROLES | {"state": "stock"},
    )
    assert source.load(tiny_task()).rows.next_obs.tolist() == [[1, 2, 1]]


def test_a_learner_can_refuse_a_reward_that_merging_would_hide():
    log = pd.DataFrame([(0, 0, -1, 0), (0, 0, 2, 0)], columns=USUAL)
    source = make_source("logs", logs=[log]).load(tiny_task())
    with pytest.raises(UserError, match="The DataFrame has a reward of -1"):
        source.check(make_learner("certify"), tiny_task())


def test_a_column_that_may_order_the_rows_is_not_passed_over():
    days = ["2025-01-03", "2025-01-02", "2025-01-01"]
    log = pd.DataFrame({"episode": 1, "Day": days, "state": [*"cba"], "action": "go", "cost": 1})
    with pytest.raises(UserError, match='--column "date=Day"'):
        read_log(log)
    assert list(read_log(log, {"date": "Day"}).next_state) == ["c", "b"]
    assert list(read_log(log, {"date": None}).next_state) == ["b", "a"]
