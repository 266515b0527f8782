"""Where a task ended, in logs that say so unclearly or not at all.

A termination is worth nothing more. A time limit, or the end of an export, leaves the next state
its value. Mistaking one for the other changes every value, so only clear evidence counts.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxrl_transfer.logs.episodes import steps_between
from jaxrl_transfer.logs.table import LogTable, Origin

FALSE_ALARMS = 0.05
"""The chance that any ordinary state of a log is taken for an ending."""


class Marks(NamedTuple):
    """[N] each. `unclear` marks the ends of episodes that may be of either kind."""

    terminated: np.ndarray | None
    truncated: np.ndarray | None
    unclear: np.ndarray | None

    @property
    def ended(self) -> np.ndarray | None:
        given = [marks for marks in self if marks is not None]
        return functools.reduce(np.logical_or, given) if given else None


def take_marks(table: LogTable) -> Marks:
    terminated, truncated, done, going = (
        table.take_flags(role) if table.has(role) else None
        for role in ("terminated", "truncated", "done", "not_done")
    )
    done = done if going is None else ~going
    if done is None:
        return Marks(terminated, truncated, None)
    if terminated is not None:
        return Marks(terminated, done & ~terminated, None)
    if truncated is not None:
        return Marks(done & ~truncated, truncated, None)
    return Marks(None, None, done)


class Stops(NamedTuple):
    """The rows at which episodes stop, and what might explain that. All are [N].

    Attributes:
        step: Within the episode; None if unknown.
        place: The code of the state that the row enters or, if the log has no next states, leaves.
        pair: The code of its state and action. Like `place`, None for vector states.
    """

    rows: np.ndarray
    step: np.ndarray | None
    place: np.ndarray | None
    pair: np.ndarray | None

    def endings(self) -> np.ndarray:
        """The stops at a state, or before any time limit at a pair, where episodes always stop."""
        if self.rows.all():  # each row stands alone
            return self.rows
        early = None if self.step is None else self.step < self.step.max()
        return self.always_at(self.place) | self.always_at(self.pair, early)

    def always_at(self, key: np.ndarray | None, telling: np.ndarray | None = None) -> np.ndarray:
        """The stops whose key never goes on, in too many `telling` rows for that to be chance."""
        if key is None:
            return np.zeros_like(self.rows)
        goes_on = np.zeros(int(key.max()) + 1, bool)
        goes_on[key[~self.rows]] = True
        ordinary = goes_on[key]
        if ordinary.all():
            return ~ordinary
        step = (
            np.zeros(len(key), int) if self.step is None else pd.factorize(self.step, sort=True)[0]
        )
        seen, stopped = (np.bincount(step, x) for x in (ordinary, ordinary & self.rows))
        usual = slice(None) if self.step is None else slice(-1)  # the last step may be a limit
        least = (stopped[usual].sum() + 0.5) / (seen[usual].sum() + 1)
        chance = np.where(seen > 0, np.maximum(stopped / seen.clip(1), least), 0.5)
        counted = ~ordinary if telling is None else ~ordinary & telling
        surprise = np.bincount(key[counted], -np.log(chance)[step[counted]], len(goes_on))
        return (surprise > np.log(max(int(np.count_nonzero(surprise)), 1) / FALSE_ALARMS))[key]


def settle_done(origin: Origin, stops: Stops) -> np.ndarray:
    """[N] which of the rows marked `done` are terminations. Refuses if the log cannot show it."""
    done, step = stops.rows, stops.step
    endings = stops.endings()
    if not (rest := done & ~endings).any():
        return endings
    if step is not None:
        # A time limit shows as many episodes of just the greatest length.
        limit, near = step == step.max(), step == step.max() - 1
        piled = done[limit].all() and limit.sum() > max(2 * done[near].sum(), 1)
        if piled and not stops.always_at(stops.pair)[rest].all():
            return endings | done & ~limit
    role = "done" if "done" in origin.headers else "not_done"
    header = origin.headers[role]
    cure = (
        f"Pass --column terminated={header} if the task ended there, or --column "
        f"truncated={header} if the episode was only cut short"
        if role == "done"
        else "Add a column 'terminated'"
    )
    raise origin.error(
        rest.argmax(), role, f"the log does not show which ending this marks. {cure}"
    )


def steps_in_file(state: Any, next_state: Any, done: np.ndarray) -> np.ndarray | None:
    """[N] steps from 0, if the rows are whole episodes in order, which stop at `done`."""
    return steps_between(done) if (_chained(state, next_state) | done[:-1]).all() else None


def unmarked_in_file(state: pd.Categorical, next_state: pd.Categorical) -> np.ndarray:
    """[N] endings of a log with no episodes, if its rows mostly follow one another."""
    acts = np.zeros(len(state.categories), bool)
    acts[state.codes] = True
    if acts.all():
        return np.zeros(len(state), bool)
    stops, goes_on = np.append(~_chained(state, next_state), True), acts[next_state.codes]
    if not goes_on.any() or stops[goes_on].mean() > 0.5:
        return np.zeros(len(state), bool)
    return Stops(stops, None, None, None).always_at(next_state.codes) & ~goes_on


def _chained(state: Any, next_state: Any) -> np.ndarray:
    """[N - 1] whether the next row begins where this one ends."""
    if isinstance(state, pd.Categorical):
        return state.codes[1:] == next_state.codes[:-1]
    return np.isclose(state[1:], next_state[:-1], rtol=1e-4, atol=1e-6).all(1)
