"""Which row of a log follows which."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.logs.names import combine
from jaxrl_transfer.logs.table import LogTable, Origin, unless_meant


@dataclasses.dataclass(frozen=True)
class Episodes:
    """Attributes:
    before, after: Each row that another follows in its episode, and that other row.
    codes: [N] equal within an episode.
    step: [N] as the log counts them, else from 0.
    first: [N] whether a row begins its episode.
    label: Words the episode of a row.
    """

    origin: Origin
    before: np.ndarray
    after: np.ndarray
    codes: np.ndarray
    step: np.ndarray
    first: np.ndarray
    label: Callable[[int], str]

    @property
    def last(self) -> np.ndarray:
        last = np.ones(len(self.step), bool)
        last[self.before] = False
        return last

    def refuse(self, wrong: np.ndarray, column: str, reason: Callable[..., str]) -> None:
        """If any link is `wrong`. `reason` words it, given the earlier row and the later."""
        if wrong.any():
            earlier, row = self.before[wrong.argmax()], self.after[wrong.argmax()]
            where = self.origin.place(earlier)
            message = f"{self.label(row)} does not chain: {reason(earlier, row)} in {where}"
            raise self.origin.error(row, column, message)

    def check_states(self, state: Any, next_state: Any) -> None:
        """Refuse a row that does not begin where the one before it ended."""
        if isinstance(state, pd.Categorical):
            self.refuse(
                state.codes[self.after] != next_state.codes[self.before],
                "state",
                lambda old, new: f"{state[new]!r} follows next_state {next_state[old]!r}",
            )
            return
        for index, (now, then) in enumerate(zip(state.T, next_state.T, strict=True)):
            self.refuse(
                ~np.isclose(now[self.after], then[self.before], rtol=1e-4, atol=1e-6),
                f"state_{index}",
                lambda old, new, now=now, then=then: f"{now[new]:g} follows {then[old]:g}",
            )


def take_order(table: LogTable) -> tuple[np.ndarray | None, list[np.ndarray]]:
    """The log's steps, or else each reading of its dates. A column of steps may hold dates."""
    if table.has("step") and table.holds_numbers("step"):
        step = table.take_numbers("step")
        if (wrong := (step != np.floor(step)) | (step < 0) | (step >= 2**31)).any():
            reason = f"{step[wrong.argmax()]:g} is not a count of steps"
            raise table.origin.error(wrong.argmax(), "step", f"{reason}. {_for_times(table)}")
        return step.astype(np.int32), []
    role = "step" if table.has("step") else "date"
    return None, table.take_times(role) if table.has(role) else []


def link_rows(
    table: LogTable, step: np.ndarray | None, times: list[np.ndarray], ended: np.ndarray | None
) -> Episodes:
    """Episodes may be interleaved and, with steps or dates, their rows may be in any order.

    With no column of episodes, one begins after each ending, and wherever the steps start again.
    """
    origin, clock = table.origin, "step" if table.has("step") else "date"
    label: Callable[[int], str] = lambda row: "its episode"  # noqa: E731
    if table.has("episode"):
        episode, name = _take_ids(table)
        label = lambda row: f"episode {name(episode[row])}"  # noqa: E731
        position: Any = 0 if step is None else step
        keys = times or [position]
        orders = [np.argsort(episode.astype(np.int64) << 31 | x, kind="stable") for x in keys]
    else:
        orders = [np.argsort(x, kind="stable") for x in times] or [np.arange(table.rows)]
    order = orders[0]
    for other in orders[1:]:
        if (differs := other != order).any():
            reason = "the day may come before the month or after it. Write dates as 2024-12-31"
            raise origin.error(order[differs.argmax()], clock, reason)

    if table.has("episode"):
        continues = np.diff(episode[order]) == 0
    else:
        continues = np.ones(table.rows - 1, bool) if step is None else step[1:] != step.min()
        if ended is not None:
            continues &= ~ended[order[:-1]]
    before, after = order[:-1][continues], order[1:][continues]
    first = np.ones(table.rows, bool)
    first[after] = False
    steps = _positions(order, first) if step is None else step
    if not table.has("episode"):
        episode = np.empty(table.rows, np.int32)
        episode[order] = first[order].cumsum()
    episodes = Episodes(origin, before, after, episode, steps, first, label)

    if step is not None:
        skips = step[after] != step[before] + 1
        episodes.refuse(
            skips, "step", lambda old, new: f"step {steps[new]} follows step {steps[old]}"
        )
    if times and not table.has("next_state"):  # with next states, the chain tests the file's order
        tied = times[0][after] == times[0][before]
        episodes.refuse(tied, clock, lambda old, new: "its order is unknown, as this date is also")
    if ended is not None:
        episodes.refuse(ended[before], "episode", lambda old, new: "it has already ended")
    return episodes


def steps_between(ends: np.ndarray) -> np.ndarray:
    """[N] steps from 0, for rows in order whose episodes stop at `ends`."""
    return _positions(np.arange(len(ends)), np.append(True, ends[:-1]))


def _positions(order: np.ndarray, first: np.ndarray) -> np.ndarray:
    place, steps = np.arange(len(order)), np.empty(len(order), np.int32)
    steps[order] = place - np.maximum.accumulate(place * first[order])
    return steps


def _take_ids(table: LogTable) -> tuple[np.ndarray, Callable[[int], Any]]:
    """[N] a code for each episode, and the id that a code stands for."""
    if len(parts := table.parts("episode")) == 1:
        codes, ids = table.take_codes("episode")
        return codes, ids.__getitem__
    names = combine([table.take_names(part) for part in parts])
    return names.codes, names.categories.__getitem__


def _for_times(table: LogTable) -> str:
    header = table.origin.headers["step"]
    return f"For times, pass --column date={header}. {unless_meant('step')}"
