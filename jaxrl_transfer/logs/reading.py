"""The one way in. What a file or its user states is obeyed, and what the data proves is used and
said. Anything else is refused, with the flag that settles it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs import last_rows
from jaxrl_transfer.logs.endings import Draft, Marks, settled
from jaxrl_transfer.logs.episodes import link_rows, take_order
from jaxrl_transfer.logs.formats import read_table
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.matching import unified
from jaxrl_transfer.logs.roles import Columns, Expected, is_single_decisions, letters
from jaxrl_transfer.logs.table import LogTable
from jaxrl_transfer.logs.weights import weighted


def read_log(log: Any, columns: Columns | None = None) -> Log:
    """Read a file, a folder of Parquet files, a DataFrame, or a Minari dataset (or "minari:ID").

    Raises `UserError`, with the file, row and column, for anything that cannot be used.

    Args:
        columns: The header, or headers, of each role that the log does not name as usual. It may
            also state what the `last_row` of an episode holds, and which `ending` it has.
    """
    return read_logs([log], columns)[0]


def read_logs(
    logs: Sequence[Any], columns: Columns | None, steps: int | None = None, by_step: bool = False
) -> list[Log]:
    """Logs of one task, with the same columns, and with their endings judged together.

    Args:
        steps: How many an episode will have, if that is known.
        by_step: Each step may pay in its own way, so the last one needs no ending to explain it.
    """
    expected = Expected.of(columns, steps)
    drafts = [_as_draft(x) if isinstance(x, Log) else _draft(read_table(x, expected)) for x in logs]
    together = _with_shared_columns([draft.log for draft in drafts])
    drafts = [draft._replace(log=log) for draft, log in zip(drafts, together, strict=True)]
    found = [_finished(*both) for both in zip(drafts, settled(drafts), strict=True)]
    found = [
        x.replace(has_stated_endings=y.has_stated_endings) if isinstance(y, Log) else x
        for x, y in zip(found, logs, strict=True)
    ]
    for log in found:
        cut = log.unfinished
        if cut and not (by_step and np.all(cut.step == (steps or 0) - 1)):
            last_rows.check_unfinished(log)
        if log.is_single_decisions and steps not in (None, 1):
            raise UserError(
                f"{log.origin.name} holds single decisions with no next state, which serve only "
                "horizon 1. Pass --column ending=terminated if the task ends with each, or "
                "--column episode=NAME if some follow others."
            )
    return found


def _as_draft(log: Log) -> Draft:
    """Of a log that has been read before, whose endings stand."""
    marks, rows = Marks(log.terminated, None, None), np.ones(len(log), bool)
    return Draft(log.replace(has_stated_endings=True), marks, None, rows, ~rows, None)


def _draft(table: LogTable) -> Draft:
    draft = _with_next_states(table) if table.has("next_state") else _from_next_rows(table)
    log, marks, ending = draft.log, draft.marks, table.expected.ending
    if log.step is not None and log.first.any() and log.step[log.first].min() == 1:
        log = log.replace(step=log.step - 1)  # it counts from 1
    if marks.terminated is None and ending in ("terminated", "truncated"):
        stops = draft.last if marks.unclear is None else marks.unclear
        if stops is None and ending == "terminated":
            raise UserError(f"{log.origin.name} does not say where its episodes stop.")
        stops = log.terminated if ending == "truncated" else stops
        marks = marks._replace(
            terminated=stops if marks.truncated is None else stops & ~marks.truncated
        )
    if marks.terminated is not None:
        log = log.replace(terminated=marks.terminated)
    log = log.replace(has_stated_endings=marks.terminated is not None, ignored=table.ignored)
    for role in ("terminated", "not_terminated", "truncated"):
        if letters(header := log.origin.headers.get(role, role)) != letters(role):
            log = log.noting(f"{header!r} is read as {role!r}.")
    if table.is_stated("done") or table.is_stated("not_done"):
        ending = ending or "early"
    draft = draft._replace(log=log, marks=marks, ending=ending)
    return draft if log.weight is None else _among(draft, log.weight > 0)


def _with_next_states(table: LogTable) -> Draft:
    marks, origin = Marks.take(table), table.origin
    if marks.terminated is not None and len(table.columns["state"]) == len(
        table.columns["next_state"]
    ):
        _fill_endings(table, marks.terminated)
    parts = [(origin, role, table.take_frame(role)) for role in ("state", "next_state")]
    log = _with_rest(table, *unified(parts, "its state"))
    (step, times), last, latest = take_order(table), None, log.first
    if table.has("episode"):
        episodes = link_rows(table, step, times, marks.ended)
        if (ended := marks.ended) is not None:
            episodes.refuse(ended[episodes.before], "episode", lambda *_: "it has already ended")
        episodes.check_states(log.states, log.next_states)
        log = log.replace(step=episodes.step, first=episodes.first, episode=episodes.codes)
        last, latest = episodes.last, episodes.is_latest
    elif step is not None:
        log = log.replace(step=step, first=step == min(step.min(), 1))
        header = origin.headers["step"]
        is_over = marks.terminated is not None and marks.terminated.all()
        if len(step) > 1 and log.first.all() and not is_over and not table.is_stated("step"):
            raise UserError(
                f"{origin.name}: {header!r} is {step[0]} in every row. Pass --column step={header} "
                "if each row begins an episode. Else pass --column episode=NAME with --column "
                "step=NAME, or --column step= to leave it out."
            )
    draft = Draft(weighted(log, table), marks, last, np.ones(len(log), bool), latest, None)
    return _without_resets(draft, last_rows.reset_rows(table, draft.log, marks.ended))


def _fill_endings(table: LogTable, terminated: np.ndarray) -> None:
    """Nothing follows an ending, so its next state may be missing, or a word among numbers."""
    filled = []
    for now, then in zip(table.columns["state"], table.columns["next_state"], strict=True):
        absent, ends = np.zeros_like(terminated), then.holding(then.values.filter(terminated))
        is_word = ends.is_text and now.holds_numbers() and ~ends.matches(r"\d")
        absent[terminated] = ends.is_blank() | is_word
        filled.append(then.replaced(absent, now.values))
    table.columns["next_state"] = filled


def _without_resets(draft: Draft, resets: np.ndarray) -> Draft:
    if not resets.any():
        return draft
    log = draft.log.noting(f"{resets.sum():,} rows that only reset are left out.")
    if log.step is not None and log.episode is not None:  # such a row may have begun an episode
        step = log.step - np.isin(log.episode, log.episode[resets & log.first])
        log = log.replace(step=step, first=step == step[~resets].min())
    return _among(draft._replace(log=log), ~resets)


def _from_next_rows(table: LogTable) -> Draft:
    """Each row's next state is the state of the next row of its episode."""
    states, rows = table.take_frame("state"), np.ones(table.rows, bool)
    (step, times), headers, expected = take_order(table), table.origin.headers, table.expected
    if times and times[0].max() + 1 < table.rows and expected.steps is None:
        expected = dataclasses.replace(expected, steps=1)  # rows of one date are not one run
    if is_single_decisions(headers, table.ignored, expected):
        log = _with_rest(table, states, states).replace(first=rows, step=np.zeros(len(rows), int))
        return Draft(weighted(log, table), Marks(None, None, None), rows, ~rows, ~rows, None)
    if table.expected.last_row == "reset":
        raise UserError(f"{table.origin.name} needs next states, to show which rows only reset.")
    marks = None if table.has("episode") else Marks.take(table)
    episodes = link_rows(table, step, times, marks.ended if marks else None)
    final = last_rows.final_state_rows(table, episodes)
    marks = marks or Marks.take(table)
    if (ended := marks.ended) is not None:
        early = ended[episodes.before] & ~final[episodes.after]
        last_rows.check_after_endings(table, episodes, early)
        episodes.refuse(early, "episode", lambda old, new: "it has already ended")
    following = np.arange(table.rows)
    following[episodes.before] = episodes.after
    # The marks of a row that holds only a state belong to the step that led to it.
    marks = Marks(*(x if x is None else x | x[following] & final[following] for x in marks))
    log = _with_rest(table, states, states.take(following).reset_index(drop=True))
    log = log.replace(step=episodes.step, first=episodes.first, episode=episodes.codes)
    if table.has("arrival_reward"):
        log = log.replace(reward=log.reward[following])
    if final.any():
        log = log.noting(f"{final.sum():,} last rows hold only the state that was reached.")
    else:
        last_rows.check_real_steps(table, log, episodes.last)
    if not table.has("step") and not table.has("date"):
        log = log.noting("Rows are taken to be in order, oldest first.")
    last, latest = episodes.last | final[following], episodes.is_latest[following]
    return _among(Draft(weighted(log, table), marks, last, ~episodes.last, latest, None), ~final)


def _with_rest(table: LogTable, states: pd.DataFrame, next_states: pd.DataFrame) -> Log:
    actions, role = table.take_frame("action"), last_rows.paid_role(table)
    reward, nowhere = table.take(role).numbers(), np.zeros(table.rows, bool)
    reward = 0 - reward if role == "cost" else reward
    return Log(table.origin, states, actions, reward, next_states, nowhere, nowhere)


def _among(draft: Draft, kept: np.ndarray) -> Draft:
    def cut(rows: Any) -> Any:
        return rows if rows is None or kept.all() else rows[kept]

    masks = map(cut, (draft.last, draft.has_next, draft.is_latest))
    return Draft(draft.log.select(kept), Marks(*map(cut, draft.marks)), *masks, draft.ending)  # type: ignore[call-arg]


def _with_shared_columns(logs: list[Log]) -> list[Log]:
    parts = [part for log in logs for part in log.parts]
    changes: list[dict[str, Any]] = [{} for _ in parts]
    for roles in (("state", "next_state"), ("action",)):
        frames = [(x.origin, role, getattr(x, f"{role}s")) for x in parts for role in roles]
        found = iter(unified(frames, logs[0].origin.name))
        for change in changes:
            change |= {f"{role}s": next(found) for role in roles}
    changed = (part.replace(**change) for part, change in zip(parts, changes, strict=True))
    return [next(changed).replace(unfinished=log.unfinished and next(changed)) for log in logs]


def _finished(draft: Draft, log: Log) -> Log:
    """With the rows that have neither a next state nor an ending set apart."""
    cut = ~draft.has_next & ~log.terminated
    if cut.all():
        note = "Each row is read as a single decision."
        return log.replace(terminated=cut, is_single_decisions=True).noting(note)
    if not cut.any():
        return log
    note = f"{cut.sum():,} last rows of episodes have no next state."
    unfinished = log.select(cut).replace(has_stated_endings=draft.ending is not None)
    return log.select(~cut).replace(unfinished=unfinished).noting(note)
