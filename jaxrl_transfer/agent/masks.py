"""Which actions an agent may take: as declared, as a live system has shown, and in one decision."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxrl_transfer.core.data import checked_mask
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.space import Space


@dataclasses.dataclass
class Masks:
    """Attributes:
    declared: [S, A] as the agent was told at the start; None if it was told nothing.
    offered: [S, A] all that each state has offered so far. A row of none says nothing yet.
    """

    declared: np.ndarray | None = None
    offered: np.ndarray | None = None

    def row(self, state: int) -> np.ndarray | None:
        """[A] what this state allows; None for all."""
        declared = None if self.declared is None else self.declared[state]
        if self.offered is None or not self.offered[state].any():
            return declared
        return self.offered[state]

    def offer(self, state: int, row: np.ndarray, states: int) -> bool:
        """Add declared actions to those that this state has offered. Returns whether it is news."""
        before = self.row(state)
        if self.offered is None:
            self.offered = np.zeros((states, len(row)), bool)
        after = self.offered[state] | row
        is_news = (after != (True if before is None else before)).any()
        self.offered[state] = after
        return bool(is_news)

    @property
    def table(self) -> np.ndarray:
        """[S, A] every state's row, once some state has offered actions."""
        assert self.offered is not None
        unseen = True if self.declared is None else self.declared
        return np.where(self.offered.any(1, keepdims=True), self.offered, unseen)


def declared_mask(allowed: Any, states: Space, actions: Space) -> np.ndarray:
    """[S, A] from {state: [actions]}, where a state left out allows all, or from such a table."""
    if not states.is_finite:
        raise UserError(
            "allowed={state: [actions]} needs a finite set of states. With vectors, give "
            "allowed=[actions] to each act and recommend."
        )
    if not isinstance(allowed, Mapping):
        return np.asarray(checked_mask(np.array(allowed), states.size, actions.size))
    table = np.ones((states.size, actions.size), bool)
    for state, listed in allowed.items():
        table[states.encode(state, "state")] = listed_mask(listed, actions, state)
    return table


def listed_mask(allowed: Any, actions: Space, state: Any) -> np.ndarray:
    """[A] from a list of the actions that `state` allows."""
    if not actions.is_finite:
        raise UserError("allowed lists discrete actions, and these are continuous.")
    if isinstance(allowed, str) or not isinstance(allowed, Iterable):
        raise UserError(f"allowed must be a list of actions, not {allowed!r}.")
    listed = list(allowed)
    if _looks_like_flags(listed, actions.size):
        raise UserError(
            f"allowed must list the actions, and {allowed!r} looks like a flag for each. "
            "For numbered actions, pass numpy.flatnonzero(mask)."
        )
    if not listed:
        raise UserError(f"The state {state!r} has no allowed action. Each needs one.")
    row = np.zeros(actions.size, bool)
    row[[actions.encode(action, "action") for action in listed]] = True
    return row


def _looks_like_flags(listed: list[Any], actions: int) -> bool:
    """Gymnasium's masks are int8. Read as a list, [1, 0, 1] would allow the wrong actions."""
    if any(isinstance(x, bool | np.bool_) for x in listed):
        return True
    flags = len(listed) == actions and all(np.isscalar(x) and x in (0, 1) for x in listed)
    return flags and (len(set(listed)) < actions or isinstance(listed[0], np.int8))
