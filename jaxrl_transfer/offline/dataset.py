"""A target log and its sources, as rows on one list of distinct states and one of actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.space import Column, Space
from jaxrl_transfer.learners.columns.smoothers import Rows
from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.description import in_short
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.reading import read_logs
from jaxrl_transfer.logs.roles import Columns

MOST_SOURCES, MOST_ACTIONS, MOST_COLUMNS, MOST_PAIRS = 1000, 1000, 200, 100_000_000
MOST_IDS = 100_000


FEWEST_EPISODES, BLOCKS = 10, 40
"""With fewer episodes, runs of rows take their place: residuals are uncorrelated within one too."""


def independent_units(episode: np.ndarray, step: np.ndarray) -> np.ndarray:
    """[N] from 0, each row's episode or run of rows."""
    unit = pd.factorize(episode)[0]
    if unit.max() + 1 >= FEWEST_EPISODES:
        return unit
    return pd.factorize(np.lexsort([step, unit]).argsort() * BLOCKS // len(unit))[0]


def read_together(
    target: Any, sources: Any, columns: Columns | None, steps: int | None, by_step: bool = False
) -> list[Log]:
    """The target's log, then each source's."""
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        sources = [] if sources is None else [sources]
    if len(sources) > MOST_SOURCES:
        raise UserError(f"There are {len(sources):,} source logs; the limit is {MOST_SOURCES:,}.")
    return read_logs([target, *sources], columns, steps, by_step)


class Dataset:
    """Attributes:
    logs: The target's, then each source's.
    space: Of the states.
    actions: Every name, in an order that the rows' order cannot change.
    cells: [S, d] the distinct states. The first `own` are the target's.
    rows: Of each log, with its unfinished rows last. Those have their own state as the next.
    is_table: Whether the states repeat, or are names, so that results list each one.
    """

    def __init__(
        self, logs: list[Log], exact_names: bool, more_actions: Sequence[str] = ()
    ) -> None:
        self.logs, self.exact_names, first = logs, exact_names, logs[0].states
        if first.shape[1] > MOST_COLUMNS:
            raise UserError(
                f"The state has {first.shape[1]:,} columns; the limit is {MOST_COLUMNS}."
            )
        columns = (
            Column(name, list(x.cat.categories) if names.is_category(x) else None)
            for name, x in first.items()
        )
        self.space = Space(
            tuple(columns), None if first.shape[1] == 1 else {"dict": dict.fromkeys(first)}, "cells"
        )
        self.is_number = np.array(self.space.sizes) == 0
        parts = [part for log in logs for part in log.parts]
        taken = [names.joined_names(part.actions).remove_unused_categories() for part in parts]
        listed = set(more_actions).union(*(x.categories for x in taken))
        self.actions = pd.Index(sorted(listed, key=names.natural_order), object)
        self._check_actions()
        frames = [frame for part in parts for frame in (part.states, part.next_states)]
        state = names.row_codes(np.concatenate([_plain(x[name]) for x in frames]) for name in first)
        rows, ends = names.examples(state), np.cumsum([len(frame) for frame in frames])
        self.cells = np.stack(
            [np.concatenate([_plain(x[name]) for x in frames])[rows] for name in first],
            1,
            dtype=float,
        )
        self.own = int(state[: ends[2 * len(logs[0].parts) - 1]].max()) + 1
        states, actions = iter(np.split(state.astype(np.int32), ends[:-1])), iter(taken)
        self.rows = [_rows(log, states, actions, self.actions) for log in logs]
        if len(self.cells) * len(self.actions) > MOST_PAIRS:
            raise UserError(
                f"The logs have {len(self.cells):,} distinct states and {len(self.actions):,} "
                f"actions. The limit is {MOST_PAIRS:,} pairs: use a sample of the episodes."
            )
        self.is_table = self._is_table()
        self._check_names()

    @property
    def notes(self) -> list[str]:
        """How each log was read, the target's last, and what may be one action under two names."""
        lines = [line for log in (*self.logs[1:], self.logs[0]) for line in in_short(log)]
        new, *older = (set(self.actions[np.unique(rows.action)]) for rows in self.rows)
        for log, old in zip(self.logs[1:], older, strict=True):
            if old - new and new - old:
                lines.append(
                    f"{log.origin.name} has the action {min(old - new)!r} and the target does not, "
                    f"and the reverse for {min(new - old)!r}. If one was renamed, spell them alike."
                )
        return lines

    def frame(self, cells: np.ndarray) -> pd.DataFrame:
        """States in their own columns, as a user would write them."""
        columns = {}
        for column, values in zip(self.space.columns, cells.T, strict=False):
            if column.levels is not None:
                values = np.array(column.levels, object)[values.astype(int)]
            elif all(log.states[column.name].dtype.kind == "i" for log in self.logs):
                values = values if (values % 1).any() else values.astype(np.int64)
            columns[column.name] = values
        return pd.DataFrame(columns)

    def state_names(self, cells: np.ndarray) -> np.ndarray:
        """[N] a lone column's values, or names such as "(3, winter)"."""
        if (frame := self.frame(cells)).shape[1] == 1:
            return frame.iloc[:, 0].to_numpy()
        for name in frame.columns[~self.is_number]:
            frame[name] = pd.Categorical(frame[name])
        return np.asarray(names.joined_names(frame))

    def agent_space(self) -> tuple[Space, int]:
        """The states as an `Agent` knows them, and what turns a code into its cell."""
        (column, *others), (least, most) = (
            self.space.columns,
            map(int, (self.cells.min(), self.cells.max())),
        )
        if others or not self.is_table or (self.cells % 1).any() or most - least > MOST_IDS:
            return self.space, 0
        levels = column.levels or range(least, most + 1)
        return Space((Column(column.name, levels),)), 0 if column.levels else least

    def _is_table(self) -> bool:
        whole, rows = not (self.cells % 1).any(), sum(rows.count.sum() for rows in self.rows)
        if not self.is_number.any() or (whole and len(self.is_number) == 1):  # they may be ids
            return True
        if whole and len(self.cells) <= max(names.FEW_LEVELS, rows / 2):
            return True
        measured = any(map(names.is_measured, self.cells.T))
        return not measured and len(self.cells) <= max(names.FEW_LEVELS, rows / 10)

    def _check_actions(self) -> None:
        log, count = self.logs[0], len(self.actions)
        rows = sum(len(x) if x.weight is None else x.weight.sum() for x in self.logs)
        are_numbers = any(x.dtype.kind == "f" for _, x in log.actions.items())
        if count > MOST_ACTIONS or (are_numbers and count > max(rows / 4, 10)):
            raise UserError(
                f"{log.origin.name}, column {log.origin.headers['action']!r}: the logs have "
                f"{count:,} different actions in {rows:,.0f} rows. Actions must be choices that "
                f"repeat, {MOST_ACTIONS:,} at most: round them, or group them into levels."
            )

    def _check_names(self) -> None:
        """Logs of one task share some names, and spell each in one way."""
        kinds = {"action": (self.actions, [rows.action for rows in self.rows])}
        for at, column in enumerate(self.space.columns):
            if column.levels is not None:
                used = (np.unique(np.append(x.state, x.next_state)) for x in self.rows)
                seen = [self.cells[states, at].astype(int) for states in used]
                kinds[column.name if column.name != "action" else "state"] = (
                    pd.Index(column.levels),
                    seen,
                )
        for kind, (listed, seen) in kinds.items():
            seen = [np.unique(codes) for codes in seen]
            # Among several columns, one such as the year or the site may differ from log to log.
            must_overlap = kind == "action" or len(self.is_number) == 1
            for log, own in zip(self.logs[1:], seen[1:], strict=True):
                if must_overlap and not np.isin(own, seen[0]).any():
                    raise UserError(
                        f"{log.origin.name} and {self.logs[0].origin.name} have no {kind} in "
                        f"common: one has {listed[own[0]]!r} and the other {listed[seen[0][0]]!r}. "
                        "They must use the same names."
                    )
            spellings: dict[str, int] = {}
            for code, name in () if self.exact_names else enumerate(listed):
                if (other := spellings.setdefault(names.plain_spelling(name), code)) != code:
                    both = " and ".join(self._sighting(listed[x], kind) for x in (other, code))
                    raise UserError(
                        f"The values {both} may be one {kind} spelled two ways. Spell them alike "
                        "or, if they differ, pass --exact-names."
                    )

    def _sighting(self, name: str, kind: str) -> str:
        for log in (part for whole in self.logs for part in whole.parts):
            frames = [log.actions] if kind == "action" else [log.states, log.next_states]
            for column in (names.as_names(x) for frame in frames for _, x in frame.items()):
                if (found := column == name).any():
                    return f"{name!r} ({log.origin.name}, {log.origin.place(int(found.argmax()))})"
        return f"{name!r} (in the policy)"


def whole_log(log: Log, field: str) -> Any:
    """A field of a log's rows and then its unfinished ones, as in `Dataset.rows`."""
    parts = [getattr(part, field) for part in log.parts]
    return None if parts[0] is None else parts[0] if len(parts) == 1 else np.concatenate(parts)


def _plain(column: pd.Series) -> np.ndarray:
    return (column.cat.codes if names.is_category(column) else column).to_numpy()


def _rows(log: Log, states: Any, taken: Any, actions: pd.Index) -> Rows:
    pairs = [(next(states), next(states)) for _ in log.parts]
    state, next_state = map(np.concatenate, zip(*pairs, strict=True))
    codes = (next(taken) for _ in log.parts)
    action = np.concatenate(
        [actions.get_indexer(x.categories).astype(np.int16)[x.codes] for x in codes]
    )
    count = weight = np.ones(len(state)) if log.weight is None else whole_log(log, "weight")
    if log.propensity is not None:
        inverse = 1 / whole_log(log, "propensity")
        total, squares = (np.bincount(action, count * inverse**x)[action] for x in (1, 2))
        weight = count * inverse * total / squares
    carried = (~whole_log(log, "terminated")).astype(float)
    return Rows(state, action, whole_log(log, "reward"), next_state, carried, count, weight)
