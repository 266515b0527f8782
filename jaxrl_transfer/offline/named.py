"""A target log and its source logs, on the finite states and actions that they name."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.joining import FREE_SOURCES, source_groups
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.names import as_written, coordinates, natural_order, plain_spelling
from jaxrl_transfer.logs.rows import Numbers
from jaxrl_transfer.logs.table import Origin

MOST_PAIRS = 10_000_000
MOST_COUNTS = 200_000_000
"""Of logs times pairs."""
FEWEST_EPISODES = 3
"""If this many all stop at states that no log ever leaves, there is no time limit at work."""


@dataclasses.dataclass(frozen=True)
class NamedLogs:
    """Attributes:
    logs: The target's, then each source's.
    states, actions: Every name in them, as text, in an order that the rows' order cannot change.
    """

    logs: list[Log]
    states: pd.Index
    actions: pd.Index

    @classmethod
    def of(cls, logs: list[Log], exact_names: bool, actions: Sequence[str] = ()) -> Self:
        """`actions` are any further ones, which the logs need not have."""
        named = cls(
            logs,
            all_names(logs, "state", exact_names),
            all_names(logs, "action", exact_names, actions),
        )
        pairs = len(named.states) * len(named.actions)
        if pairs > MOST_PAIRS or pairs * len(logs) > MOST_COUNTS:
            raise UserError(
                f"The {len(logs)} logs name {len(named.states):,} states and "
                f"{len(named.actions):,} actions. The limit is {MOST_PAIRS:,} pairs, and "
                f"{MOST_COUNTS:,} over all logs: group them into fewer."
            )
        return named._with_shared_endings()

    def numbers(self, states: Any) -> np.ndarray:
        """Each row's place in `self.states`, given a column of a log."""
        return self.states.get_indexer(states.categories)[states.codes]

    def pair_numbers(self, log: Log) -> np.ndarray:
        """Each row's place among the pairs."""
        action = self.actions.get_indexer(log.action.categories)[log.action.codes]
        return self.numbers(log.state) * len(self.actions) + action

    def tally(self, log: Log, column: str = "state", rows: np.ndarray | None = None) -> np.ndarray:
        """[S] how many visits, among these rows of a log, have each state in this column."""
        cells, weight = getattr(log, column), log.weight
        if rows is not None:
            weight = rows if weight is None else weight * rows
        counts = np.zeros(len(self.states))
        own = np.bincount(cells.codes, weight, len(cells.categories))
        counts[self.states.get_indexer(cells.categories)] = own
        return counts

    @functools.cached_property
    def entries(self) -> np.ndarray:
        """[S] how often each state was entered without the task ending."""
        return np.sum([self.tally(x, "next_state", ~x.terminated) for x in self.logs], 0)

    @functools.cached_property
    def is_left(self) -> np.ndarray:
        """[S] whether any log acts in each state."""
        return np.any([self.tally(log) for log in self.logs], 0)

    @property
    def can_act(self) -> np.ndarray:
        """[S] False for the states that are only ever seen as an ending."""
        return (self.entries > 0) | self.is_left

    @functools.cached_property
    def features(self) -> np.ndarray | None:
        """[S, d] the numbers that the states' names spell, if they do."""
        found = coordinates(self.states)
        return None if found is None else found.astype(np.float32)

    def spec(self, horizon: int = 1, by_stage: bool = False) -> Spec:
        return Spec(horizon, len(self.actions), len(self.states), by_stage=by_stage)

    def rows(self, spec: Spec) -> list[Transitions]:
        """Each log's merged rows [N] on the host."""
        numbers = Numbers(spec, list(self.states), list(self.actions))
        return [numbers.rows(log, with_steps=False) for log in self.logs]

    def pairs(self) -> pd.DataFrame:
        """The columns `state` and `action` of a table with a row for each pair."""
        states, actions = as_written(self.states), as_written(self.actions)
        return pd.DataFrame(
            {"state": states.repeat(len(actions)), "action": np.tile(actions, len(states))}
        )

    def with_few_sources(self) -> Self:
        """With short logs joined, if a table of counts for each would dwarf the logs themselves."""
        target, *sources = self.logs
        if len(sources) <= FREE_SOURCES:  # spare merging their rows
            return self
        sizes = np.array([len(rows.weight) for rows in self.rows(self.spec())])
        room = sizes.max() + len(self.states) * len(self.actions)
        groups = source_groups(sizes[1:], room, sizes[0])
        joined = [self._joined([sources[at] for at in group]) for group in groups]
        return dataclasses.replace(self, logs=[target, *joined])

    def _joined(self, logs: list[Log]) -> Log:
        if len(logs) == 1:
            return logs[0]
        columns: dict[str, Any] = {"episode": None, "unfinished": None}
        for name in ("reward", "terminated", "first", "step"):
            parts = [getattr(log, name) for log in logs]
            columns[name] = None if any(x is None for x in parts) else np.concatenate(parts)
        for name in ("state", "next_state", "action"):
            names = self.actions if name == "action" else self.states
            parts = [getattr(log, name).set_categories(names).codes for log in logs]
            columns[name] = pd.Categorical.from_codes(np.concatenate(parts), names)
        weights = [np.ones(len(log)) if log.weight is None else log.weight for log in logs]
        origin = Origin(f"{logs[0].origin.name}, joined with other short logs")
        return logs[0].replace(origin=origin, weight=np.concatenate(weights), **columns)

    def _with_shared_endings(self) -> Self:
        """A log with no column of endings would seem to go on where the others stop."""
        if not (unmarked := [log for log in self.logs if not log.marks_endings]):
            return self
        marked = [log for log in self.logs if log.marks_endings]

        def entered(logs: list[Log], ending: bool) -> np.ndarray:
            tallies = [self.tally(x, "next_state", x.terminated == ending) for x in logs]
            return np.any([np.zeros(len(self.states)), *tallies], 0)

        def always_stops(log: Log) -> bool:
            stops = log.terminated | ~self.is_left[self.numbers(log.next_state)]
            return stops.sum() == log.first.sum()

        episodes = sum(log.first.sum() for log in unmarked)
        all_stop = episodes >= FEWEST_EPISODES and all(map(always_stops, unmarked))
        final = (entered(self.logs, True) | all_stop) & ~entered(marked, False) & ~self.is_left
        said = entered(marked, True)

        def settled(log: Log) -> Log:
            into = self.numbers(log.next_state)
            found = final[into] & ~log.terminated
            if (unclear := said[into] & ~log.terminated & ~(found & log.first.any())).any():
                row = int(unclear.argmax())
                raise log.origin.error(
                    row,
                    "next_state",
                    f"another log terminates at {log.next_state[row]!r}, but this one has no "
                    "column 'terminated'. Add one",
                )
            return log.ending_at(found)

        logs = [log if log.marks_endings else settled(log) for log in self.logs]
        return dataclasses.replace(self, logs=logs)


def all_names(logs: list[Log], kind: str, exact: bool, further: Sequence[str] = ()) -> pd.Index:
    listed = [set(getattr(log, kind).categories) for log in logs]
    for log, names in zip(logs[1:], listed[1:], strict=True):
        if not names & listed[0]:
            raise UserError(
                f"{log.origin.name} and {logs[0].origin.name} have no {kind} in common: one has "
                f"{min(names)!r} and the other {min(listed[0])!r}. They must use the same names."
            )
    ordered = sorted(set(further).union(*listed), key=natural_order)
    spellings: dict[str, str] = {}
    for name in () if exact else ordered:
        if spellings.setdefault(plain := plain_spelling(name), name) != name:
            raise UserError(
                f"The {kind}s {_sighting(logs, kind, spellings[plain])} and "
                f"{_sighting(logs, kind, name)} may be one {kind} spelled two ways. Spell them "
                "alike or, if they differ, pass --exact-names."
            )
    return pd.Index(ordered, object)


def _sighting(logs: list[Log], kind: str, name: str) -> str:
    for log in logs:
        for column in ("state", "next_state") if kind == "state" else ("action",):
            if (found := getattr(log, column) == name).any():
                place = log.origin.place(int(found.argmax()))
                header = log.origin.headers.get(column, column)
                return f"{name!r} ({log.origin.name}, {place}, column {header!r})"
    return f"{name!r} (in the policy)"
