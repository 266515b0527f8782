"""A target log and its source logs, counted on the states and actions that they name."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.log import Log, read_log
from jaxrl_transfer.logs.names import as_written, natural_order, plain_spelling
from jaxrl_transfer.logs.rows import to_rows
from jaxrl_transfer.models.counts import EmpiricalModel

MOST_PAIRS = 10_000_000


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
    def read(cls, target: Any, sources: Sequence[Any], exact_names: bool) -> Self:
        logs = [read_log(log) for log in (target, *sources)]
        for log in logs:
            if not isinstance(log.state, pd.Categorical):
                raise UserError(
                    f"{log.origin.name} has vector states. shift and fit need one column of named "
                    "or numbered states; use rwt-kernel or rwt-dqn in a sweep or an Agent."
                )
        named = cls(logs, *(_names(logs, kind, exact_names) for kind in ("state", "action")))
        if len(named.states) * len(named.actions) > MOST_PAIRS:
            raise UserError(
                f"The logs name {len(named.states):,} states and {len(named.actions):,} actions. "
                f"The limit is {MOST_PAIRS:,} pairs: group them into fewer."
            )
        named._check_endings()
        return named

    def numbers(self, states: Any) -> np.ndarray:
        """Each row's place in `self.states`, given a column of a log."""
        return self.states.get_indexer(states.categories)[states.codes]

    def tally(self, states: Any, rows: Any = slice(None)) -> np.ndarray:
        """[S] how many of these rows of a column hold each state."""
        return np.bincount(self.numbers(states[rows]), minlength=len(self.states))

    def entries(self) -> np.ndarray:
        """[S] how often each state was entered without the task ending."""
        return np.sum([self.tally(log.next_state, ~log.terminated) for log in self.logs], 0)

    def can_act(self) -> np.ndarray:
        """[S] False for the states that are only ever seen as an ending."""
        return self.entries() + sum(self.tally(log.state) for log in self.logs) > 0

    def spec(self, horizon: int = 1, by_stage: bool = False) -> Spec:
        return Spec(horizon, len(self.actions), len(self.states), by_stage=by_stage)

    def rows(self, spec: Spec | None = None) -> Transitions:
        """Merged rows [1 + M, N] on the host."""
        spec = spec or self.spec()
        logs = (
            self.logs if spec.by_stage else [dataclasses.replace(x, step=None) for x in self.logs]
        )
        return to_rows(logs, spec, list(self.states), list(self.actions))

    def model(self, horizon: int, by_stage: bool) -> EmpiricalModel:
        spec = self.spec(horizon, by_stage)
        rows = self.rows(spec)
        # Every backup reads every slot, so give it exactly as many as there are edges.
        edges = {"step": rows.step, "obs": rows.obs, "action": rows.action, "next": rows.next_obs}
        moved = np.asarray((rows.weight > 0) & ~rows.terminated)
        seen = pd.DataFrame({key: x[moved] for key, x in edges.items() if x is not None})
        seen = seen.drop_duplicates()
        slots = seen["step"].value_counts().max() if by_stage and len(seen) else len(seen)
        # Round lengths up, so that a log with a few more rows reuses the compiled program.
        padding = (0, 0), (0, (1 << moved.shape[1].bit_length()) - moved.shape[1])
        rows = jax.tree.map(lambda column: np.pad(column, padding), rows)
        return _count(spec.replace(capacity=max(int(slots), 1)), rows)

    def pairs(self) -> pd.DataFrame:
        """The columns `state` and `action` of a table with a row for each pair."""
        states, actions = as_written(self.states), as_written(self.actions)
        return pd.DataFrame(
            {"state": states.repeat(len(actions)), "action": np.tile(actions, len(states))}
        )

    def _check_endings(self) -> None:
        """With no `terminated` column, a log would seem to go on where the others stop."""
        ends = np.any([self.tally(log.next_state, log.terminated) for log in self.logs], 0)
        for log in self.logs:
            if not log.marks_endings and (unmarked := ends[self.numbers(log.next_state)]).any():
                row = int(unmarked.argmax())
                raise log.origin.error(
                    row,
                    "next_state",
                    f"another log terminates at {log.next_state[row]!r}, but this one has no "
                    "column 'terminated'. Add one",
                )


def _names(logs: list[Log], kind: str, exact: bool) -> pd.Index:
    listed = [set(getattr(log, kind).categories) for log in logs]
    for log, names in zip(logs[1:], listed[1:], strict=True):
        if not names & listed[0]:
            raise UserError(
                f"{log.origin.name} and {logs[0].origin.name} have no {kind} in common: one has "
                f"{min(names)!r} and the other {min(listed[0])!r}. They must use the same names."
            )
    ordered = sorted(set().union(*listed), key=natural_order)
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
    columns = ("state", "next_state") if kind == "state" else ("action",)
    return next(
        f"{name!r} ({log.origin.name}, {log.origin.place(int(found.argmax()))}, column {column!r})"
        for log in logs
        for column in columns
        if (found := getattr(log, column) == name).any()
    )


@jax.jit
def _count(spec: Spec, rows: Transitions) -> EmpiricalModel:
    target, sources = jax.tree.map(lambda x: x[0], rows), jax.tree.map(lambda x: x[1:], rows)
    return EmpiricalModel.create(spec, sources).add_rows(target)
