"""Where a task ended: as stated, or as all the logs together prove. Anything else is refused.

A termination is worth nothing more. A time limit, or the end of an export, leaves the next state
its value. Mistaking one for the other changes every value.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.episodes import follows, positions
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.table import LogTable

FALSE_ALARMS = 0.01
"""The chance that any ordinary state, or state and action, is taken for an ending."""


class Marks(NamedTuple):
    """[N] each, or None. `unclear` marks the ends of episodes that may be of either kind."""

    terminated: np.ndarray | None
    truncated: np.ndarray | None
    unclear: np.ndarray | None

    @classmethod
    def take(cls, table: LogTable) -> Self:
        roles = "terminated", "not_terminated", "truncated", "done", "not_done"
        terminated, alive, truncated, done, going = map(table.take_flags, roles)
        terminated, done = (
            terminated if alive is None else ~alive,
            done if going is None else ~going,
        )
        if done is None or (terminated is None and truncated is None):
            return cls(terminated, truncated, done)
        if terminated is None:
            return cls(done & ~truncated, truncated, None)  # type: ignore[operator]
        return cls(terminated, done & ~terminated, None)

    @property
    def ended(self) -> np.ndarray | None:
        given = [marks for marks in self if marks is not None]
        return functools.reduce(np.logical_or, given) if given else None


class Draft(NamedTuple):
    """A log with its stated endings alone. The arrays are [N].

    Attributes:
        last: The rows that end an episode, if that is known.
        has_next: The rows whose next state is known.
        is_latest: The rows of its latest date.
        ending: What its user said of the stops that no column settles.
    """

    log: Log
    marks: Marks
    last: np.ndarray | None
    has_next: np.ndarray
    is_latest: np.ndarray
    ending: str | None


def settled(drafts: Sequence[Draft]) -> list[Log]:
    """Each log with its terminations, which are judged on all of them."""
    if all(draft.log.has_stated_endings for draft in drafts):
        return [draft.log for draft in drafts]
    evidence = _Evidence(drafts)
    return [
        x.log if x.log.has_stated_endings else evidence.judge(at) for at, x in enumerate(drafts)
    ]


class _Evidence:
    """The states, and the pairs of state and action, at which episodes always stop."""

    def __init__(self, drafts: Sequence[Draft]) -> None:
        self.drafts, logs = drafts, [draft.log for draft in drafts]
        self.stops, self.steps = zip(*map(_stops_and_steps, drafts), strict=True)
        frames = [*(log.states for log in logs), *(log.next_states for log in logs)]
        codes = _shared_codes(frames)
        self.state, self.entered = codes[: len(logs)], codes[len(logs) :]
        self.is_left = np.zeros(max(x.max() for x in codes) + 1, bool)
        for state in self.state:
            self.is_left[state] = True
        self.is_finite = self.is_left.sum() <= max(names.FEW_LEVELS, sum(map(len, logs)) / 2)

    @functools.cached_property
    def final_states(self) -> np.ndarray:
        """[S] those that no log acts in, and that are entered too often for that to be chance."""
        final = self._always(self.entered, len(self.is_left)) & ~self.is_left
        rows = list(zip(self.drafts, self.entered, self.stops, strict=True))
        for draft, entered, _ in rows:
            final[entered[draft.log.terminated]] = True
        reached = np.concatenate([entered[stops & x.has_next] for x, entered, stops in rows])
        # If every episode stops in a state that none goes on from, no time limit is at work.
        if self.is_finite and len(set(reached)) < len(reached) and not self.is_left[reached].any():
            final[reached] = True
        for draft, entered, _ in rows:
            final[entered[~draft.log.terminated & draft.log.has_stated_endings]] = False
        return final & ~self.is_left

    @functools.cached_property
    def pairs(self) -> list[np.ndarray]:
        actions = _shared_codes([draft.log.actions for draft in self.drafts])
        codes = names.row_codes(map(np.concatenate, (self.state, actions)))
        return np.split(codes, np.cumsum([len(x) for x in actions])[:-1])

    def judge(self, at: int) -> Log:
        draft, stops, entered = self.drafts[at], self.stops[at], self.entered[at]
        log, marks, is_marked = draft.log, draft.marks, draft.marks.unclear is not None
        ended, always = self.final_states[entered] & draft.has_next, "episodes always stop there"
        if draft.last is None and not is_marked:  # nothing says where its episodes stop
            self._refuse_stated_endings(at)
            return _ending_at(log, ended, always)
        stops = stops if marks.truncated is None else stops & ~marks.truncated
        at_limit, ended = _at_limit(stops, self.steps[at], must_pile=is_marked), ended & stops
        if (stops & ~ended & ~at_limit).any():
            size = max(x.max() for x in self.pairs) + 1
            ended |= stops & self._always(self.pairs, size)[self.pairs[at]]
        early, has_limit = stops & ~ended & ~at_limit, bool(at_limit.any())
        if not is_marked and draft.ending is None:  # an export stops wherever it has got to
            early &= ~draft.is_latest
            early &= early.sum() > 1
        # A mark before a time limit is an ending, unless the logs go on from just such states.
        is_clear = is_marked and has_limit and not self.is_finite
        if early.any() and (is_clear or draft.ending == "early" or marks.truncated is not None):
            return _ending_at(log, ended | early, "they come before the time limit")
        if is_marked and draft.ending is None and self._is_one_action(at, stops & ~ended):
            early = stops & ~ended
        log.origin.refuse(early, *_question(draft, int(early.sum()), has_limit))
        return _ending_at(log, ended, always)

    def _refuse_stated_endings(self, at: int) -> None:
        """A log with no marks and no episodes would seem to go on where another says it ends."""
        stated, log = np.zeros_like(self.is_left), self.drafts[at].log
        for other, entered in zip(self.drafts, self.entered, strict=True):
            stated[entered[other.log.terminated]] = True
        log.origin.refuse(
            stated[self.entered[at]],
            "next_state",
            lambda row: (
                f"another log terminates at {_name(log.next_states, row)!r}, but this one "
                "has no column 'terminated'. Add one or, if it never ends, pass --column "
                "ending=truncated"
            ),
        )

    def _is_one_action(self, at: int, rows: np.ndarray) -> bool:
        """Whether these stops all follow an action that never goes on, as well as a time limit."""
        action = _shared_codes([self.drafts[at].log.actions])[0]
        taken, going = np.unique(action[rows]), action[~self.stops[at]]
        return len(taken) == 1 and rows.sum() > 1 and len(going) > 0 and taken[0] not in going

    def _always(self, keys: Sequence[np.ndarray], size: int) -> np.ndarray:
        """[size] the keys that never go on, in too many rows for that to be chance."""
        goes_on, (rows, surprise) = np.zeros(size, bool), np.zeros((2, size))
        for key, stops, step in zip(keys, self.stops, self.steps, strict=True):
            goes_on[key[~stops]] = True
            step = np.zeros(len(key), np.int32) if step is None else pd.factorize(step)[0]
            chance = np.bincount(step, stops) / np.bincount(step)
            rows += np.bincount(key[stops], minlength=size)
            surprise -= np.bincount(key[stops], np.log(chance[step[stops]]), size)
        return ~goes_on & (rows > 1) & (surprise > np.log(size / FALSE_ALARMS))


def _stops_and_steps(draft: Draft) -> tuple[np.ndarray, np.ndarray | None]:
    """[N] the rows at which episodes stop, and the rows' steps if they can be told."""
    log, ended = draft.log, draft.marks.ended
    if draft.last is not None:
        return draft.last if draft.marks.unclear is None else draft.marks.unclear, log.step
    rows = np.arange(len(log))
    breaks = np.append(~follows(log.states, log.next_states, rows[:-1], rows[1:]), True)
    if ended is None or draft.marks.terminated is draft.marks.unclear:
        return breaks & (breaks.mean() < 0.75), log.step
    in_order = log.step is None and not (breaks & ~ended)[:-1].any()
    return ended, positions(rows, np.append(True, ended[:-1])) if in_order else log.step


def _at_limit(stops: np.ndarray, step: np.ndarray | None, must_pile: bool) -> np.ndarray:
    """[N] the stops at the greatest length. A marked time limit shows as many of just that."""
    if step is None:
        return np.zeros_like(stops)
    limit, near = step == step.max(), step == step.max() - 1
    piled = stops[limit].all() and limit.sum() > max(2 * stops[near].sum(), 1)
    return stops & limit & (piled or not must_pile)


def _question(draft: Draft, count: int, has_limit: bool) -> tuple[str, str]:
    """The column to blame for stops of an unknown kind, and how to say which they are."""
    early = " (or ending=early, if those of the greatest length were only cut)" * has_limit
    headers = draft.log.origin.headers
    if "done" in headers:
        return "done", (
            f"the log does not show which ending this marks. Pass --column "
            f"terminated={headers['done']} if the task ended there{early}, or --column "
            f"truncated={headers['done']} if the episode was only cut short"
        )
    marked = ". If a column marks that, pass --column terminated=NAME" * bool(draft.log.ignored)
    return "not_done" if "not_done" in headers else "state", (
        f"{count:,} episodes stop before the longest, and the logs do not show why. Pass --column "
        f"ending=terminated if the task ended there{early}, or --column ending=truncated if they "
        f"were only cut short{marked}"
    )


def _ending_at(log: Log, rows: np.ndarray, reason: str) -> Log:
    if not rows.any():
        return log
    note = f"{rows.sum():,} rows are read as terminations, since {reason}."
    return log.replace(terminated=rows).noting(note)


def _shared_codes(frames: Sequence[pd.DataFrame]) -> list[np.ndarray]:
    columns = (pd.concat([frame[name] for frame in frames]) for name in frames[0])
    return np.split(names.row_codes(columns).astype(np.int32), np.cumsum([*map(len, frames)])[:-1])


def _name(frame: pd.DataFrame, row: int) -> str:
    return str(names.joined_names(frame.iloc[[row]])[0])
