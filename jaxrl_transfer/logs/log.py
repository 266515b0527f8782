"""A log that has been read and checked. Nothing here needs JAX."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxrl_transfer.logs.names import joined_names
from jaxrl_transfer.logs.origin import Origin

_ON_ROWS = "states actions reward next_states terminated first step episode weight propensity"


@dataclasses.dataclass(frozen=True, repr=False)
class Log:
    """N rows, in the order of their file. Each column of a frame holds numbers or names.

    Attributes:
        first: Mask of the rows that begin an episode.
        step: From 0; None if the log has neither steps nor episodes.
        episode: A code for each row's episode; None if the log does not say.
        weight: The visits that each row stands for, which may be fractions; None if one each.
        propensity: The chance with which each row's action was chosen, if that was logged.
        unfinished: The last rows of episodes that were cut short before their next state.
        has_stated_endings: Whether a column or its user said, of every stop, which kind it is.
        is_single_decisions: No row has a next state or a stated ending, so it serves horizon 1.
        notes: What was read in a way that its author should know of.
        ignored: Headers of the columns that were not read.
    """

    origin: Origin
    states: pd.DataFrame
    actions: pd.DataFrame
    reward: np.ndarray
    next_states: pd.DataFrame
    terminated: np.ndarray
    first: np.ndarray
    step: np.ndarray | None = None
    episode: np.ndarray | None = None
    weight: np.ndarray | None = None
    propensity: np.ndarray | None = None
    unfinished: "Log | None" = None
    has_stated_endings: bool = True
    is_single_decisions: bool = False
    notes: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} rows: {self.origin.name}>"

    @property
    def state(self) -> pd.Series | pd.DataFrame:
        """`states`, as a Series if it has one column. So are `action` and `next_state`."""
        return self.states.squeeze(axis=1)

    @property
    def action(self) -> pd.Series | pd.DataFrame:
        return self.actions.squeeze(axis=1)

    @property
    def next_state(self) -> pd.Series | pd.DataFrame:
        return self.next_states.squeeze(axis=1)

    @property
    def parts(self) -> "list[Log]":
        """Itself and any unfinished rows, which together hold every reward."""
        return [self] if self.unfinished is None else [self, self.unfinished]

    @property
    def is_of_costs(self) -> bool:
        return "cost" in self.origin.headers

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def noting(self, note: str) -> Self:
        return self.replace(notes=(*self.notes, note))

    def select(self, kept: np.ndarray) -> Self:
        """The rows that this mask keeps."""
        if kept.all():
            return self
        rows = {
            name: x[kept] for name in _ON_ROWS.split() if (x := getattr(self, name)) is not None
        }
        for name in ("states", "actions", "next_states"):
            rows[name] = rows[name].reset_index(drop=True)
        return self.replace(origin=self.origin.among(kept), **rows)

    def with_names(self) -> Self:
        """With each state and action as one name, such as "(3, winter)"."""
        frames: Any = {
            f"{role}s": pd.DataFrame({role: joined_names(getattr(self, f"{role}s"))})
            for role in ("state", "action", "next_state")
        }
        return self.replace(**frames, unfinished=self.unfinished and self.unfinished.with_names())
