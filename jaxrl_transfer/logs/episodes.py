"""Which row of a log follows which."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.spreadsheet.dates import date_ranks
from jaxrl_transfer.logs.table import LogTable, unless_meant


@dataclasses.dataclass(frozen=True)
class Episodes:
    """Attributes:
    before, after: Each row that another follows in its episode, and that other row.
    codes: [N] equal within an episode.
    step: [N] as the log counts them, else from 0.
    first, last: [N] whether a row begins its episode, and whether it ends it.
    is_latest: [N] whether a row has the log's latest date, at which any export stops.
    label: Words the episode of a row.
    """

    origin: Origin
    before: np.ndarray
    after: np.ndarray
    codes: np.ndarray
    step: np.ndarray
    first: np.ndarray
    last: np.ndarray
    is_latest: np.ndarray
    label: Callable[[int], str]

    def refuse(self, wrong: np.ndarray, column: str, reason: Callable[..., str]) -> None:
        """If any link is `wrong`. `reason` words it, given the earlier row and the later."""
        if wrong.any():
            earlier, row = self.before[wrong.argmax()], self.after[wrong.argmax()]
            where = self.origin.place(earlier)
            message = f"{self.label(row)} does not chain: {reason(earlier, row)} in {where}"
            raise self.origin.error(row, column, message)

    def check_states(self, states: pd.DataFrame, next_states: pd.DataFrame) -> None:
        """Refuse a row that does not begin where the one before it ended."""
        for name in states:
            now, then = states[name], next_states[name]
            self.refuse(
                ~follows(states[[name]], next_states[[name]], self.before, self.after),
                name,
                lambda old, new: f"{now[new]} follows next_state {then[old]}",  # noqa: B023
            )


def follows(
    states: pd.DataFrame, next_states: pd.DataFrame, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """Whether each row `after` begins where its row `before` ended, but for rounding."""
    same = np.ones(len(before), bool)
    for name, column in states.items():
        now, then = (
            x.cat.codes if names.is_category(x) else x for x in (column, next_states[name])
        )
        now, then = now.to_numpy()[after], then.to_numpy()[before]
        same &= (
            now == then
            if now.dtype.kind == then.dtype.kind == "i"
            else np.isclose(now, then, 1e-4, 1e-6)
        )
    return same


def take_order(table: LogTable) -> tuple[np.ndarray | None, list[np.ndarray]]:
    """The log's steps, or else each reading of its dates. A column of steps may hold dates."""
    if table.has("step") and table.columns["step"][0].holds_numbers():
        step, header = table.take("step").numbers(), table.origin.headers["step"]
        advice = f"For times, pass --column date={header}. {unless_meant('step')}"
        wrong = (step != np.floor(step)) | (step < 0) | (step >= 2**31)
        table.origin.refuse(
            wrong, "step", lambda x: f"{step[x]:g} is not a count of steps. {advice}"
        )
        return step.astype(np.int32), []
    role = "step" if table.has("step") else "date"
    return None, date_ranks(table.take(role)) if table.has(role) else []


def link_rows(
    table: LogTable, step: np.ndarray | None, times: list[np.ndarray], ended: np.ndarray | None
) -> Episodes:
    """Episodes may be interleaved and, with steps or dates, their rows may be in any order.

    With no column of episodes, one begins after each ending, and wherever the steps start again.
    """
    origin, clock = table.origin, "step" if table.has("step") else "date"
    if table.has("episode"):
        parts = [cells.distinct() for cells in table.columns.pop("episode")]
        episode = parts[0][0] if len(parts) == 1 else names.row_codes(x for x, _ in parts)
        keys = times or [np.zeros(1, np.int32) if step is None else step]
        orders = [np.argsort(episode.astype(np.int64) << 31 | x, kind="stable") for x in keys]
    else:
        parts = []
        orders = [np.argsort(x, kind="stable") for x in times] or [np.arange(table.rows)]
    order = orders[0].astype(np.int32)
    for other in orders[1:]:
        if (differs := other != order).any():
            reason = "the day may come before the month or after it. Write dates as 2024-12-31"
            raise origin.error(order[differs.argmax()], clock, reason)
    del orders
    if parts:
        continues = np.diff(episode[order]) == 0
    else:
        continues = np.ones(table.rows - 1, bool) if step is None else step[1:] != step.min()
        continues &= True if ended is None else ~ended[order[:-1]]
    before, after = order[:-1][continues], order[1:][continues]
    first, last = np.ones((2, table.rows), bool)
    first[after], last[before] = False, False
    steps = positions(order, first) if step is None else step
    if not parts:
        episode = np.empty(table.rows, np.int32)
        episode[order] = first[order].cumsum() - 1

    def label(row: int) -> str:
        ids = [str(values[codes[row]].as_py()) for codes, values in parts]
        return f"episode {', '.join(ids)}" if ids else "its episode"

    latest = times[0] == times[0].max() if times else np.zeros(table.rows, bool)
    episodes = Episodes(origin, before, after, episode, steps, first, last, latest, label)
    if step is not None:
        skips = step[after] != step[before] + 1
        episodes.refuse(skips, "step", lambda x, y: f"step {steps[y]} follows step {steps[x]}")
    if times and not table.has("next_state"):  # with next states, the chain tests the file's order
        tied = times[0][after] == times[0][before]
        episodes.refuse(tied, clock, lambda old, new: "its order is unknown, as this date is also")
    return episodes


def positions(order: np.ndarray, first: np.ndarray) -> np.ndarray:
    """[N] each row's step from 0, given the rows' `order` and those that begin an episode."""
    place, steps = np.arange(len(order), dtype=np.int32), np.empty(len(order), np.int32)
    steps[order] = place - np.maximum.accumulate(place * first[order])
    return steps
