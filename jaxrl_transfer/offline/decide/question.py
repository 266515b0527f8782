"""What `fit` and `evaluate` are asked, and the task that the logs make of it."""

import dataclasses
import math
import numbers
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.space import Column
from jaxrl_transfer.learners.columns.features import Features, squared_distances
from jaxrl_transfer.learners.columns.learning import Logs
from jaxrl_transfer.learners.columns.smoothers import Rows
from jaxrl_transfer.learners.columns.sweeps import Span
from jaxrl_transfer.logs import names
from jaxrl_transfer.offline.dataset import Dataset, whole_log

MOST_STEPS, MOST_DISCOUNT = 10_000, 0.999
MOST_ENTRIES, MOST_ROW_STEPS = 50_000_000, 2_000_000_000
"""Of steps x states x actions where states are listed, and of steps x rows."""

ANYWHERE = "the states of the target's rows"
MOST_DONORS = 2048


@dataclasses.dataclass(frozen=True)
class Question:
    """Attributes:
    horizon: None if there is a discount.
    discount: 1 if there is a horizon.
    """

    horizon: int | None
    discount: float
    start: Any
    by_step: bool

    @classmethod
    def checked(cls, horizon: Any, discount: Any, start: Any, by_step: bool) -> Self:
        if (horizon is None) == (discount is None):
            raise UserError("Give either --horizon or, for a system that never ends, --discount.")
        if discount is None:
            if not _is_within(horizon, 1, MOST_STEPS) or horizon % 1:
                raise UserError(
                    f"horizon must be a whole number from 1 to {MOST_STEPS:,}, not {horizon!r}."
                )
            return cls(int(horizon), 1.0, start, by_step)
        if by_step:
            raise UserError("--by-step needs a horizon, not a discount.")
        if not _is_within(discount, 0, MOST_DISCOUNT):
            raise UserError(f"discount must be from 0 to {MOST_DISCOUNT}, not {discount!r}.")
        return cls(None, float(discount), start, False)

    @property
    def steps(self) -> int:
        """The horizon, or the one that a discount stands for."""
        return self.horizon or math.ceil(1 / (1 - self.discount) - 1e-6)


class Problem:
    """The logs' rows as the question needs them.

    Attributes:
        logs: With a column of steps after the state's own, if `adds_step`.
        judged: How many of their first states the judge needs. The target's are among them.
        start: [judged] the distribution of the first state.
        first: [N] the target's rows that give it; None if they do not.
        can_act: [judged] false for the states that are only ever seen as an ending.
        clock: [S] each state's step, where the state counts the steps.
    """

    def __init__(self, data: Dataset, question: Question) -> None:
        self.data, self.question, self.notes = data, question, data.notes
        self._check_size()
        self.steps = [whole_log(log, "step") for log in data.logs]
        self.cells, self.judged, rows = data.cells, data.own, self._with_next_states()
        self.clock = self._own_clock(rows)
        self.adds_step = self.clock is None and (question.by_step or self._needs_step(rows))
        if self.adds_step:
            rows = self._with_step_column(rows)
        self.start, self.first, self.start_words = self._starts(rows)
        if self.clock is not None:  # the horizon is then an ending like any other
            ends = (self.clock[x.state] >= question.steps - 1 for x in rows)
            rows = [x._replace(carried=x.carried * ~end) for x, end in zip(rows, ends, strict=True)]
        target, *sources = self.rows = [
            x._replace(carried=x.carried * question.discount) for x in rows
        ]
        is_stationary = self.clock is not None or not question.horizon
        self.span = Span(question.steps, not question.horizon, is_stationary, *self._reach())
        self.columns = data.space.columns + (Column("step"),) * self.adds_step
        is_number = np.array([column.levels is None for column in self.columns])
        self.can_act = self.start > 0
        for each in rows:
            states = np.append(each.state, each.next_state[each.carried > 0])
            self.can_act[states[states < self.judged]] = True
        self.can_act |= self.adds_step and data.is_table
        self.logs = Logs(self.cells, is_number, len(data.actions), target, Logs.pooled(sources))

    def _check_size(self) -> None:
        data, steps = self.data, self.question.horizon or 1
        sizes, most = {"rows": sum(len(rows.state) for rows in data.rows)}, MOST_ROW_STEPS
        if data.is_table and steps * len(data.cells) * len(data.actions) > MOST_ENTRIES:
            sizes, most = {"states": len(data.cells), "actions": len(data.actions)}, MOST_ENTRIES
        if steps * math.prod(sizes.values()) > most:
            factors = " x ".join(f"{size:,} {name}" for name, size in sizes.items())
            raise UserError(
                f"{steps:,} steps x {factors} is more than the limit of {most:,}. Shorten the "
                "horizon, or use a discount."
            )

    def _with_next_states(self) -> list[Rows]:
        """An unfinished row keeps its reward, and goes on as the most similar whole row did."""
        data, found = self.data, []
        if not any(log.unfinished for log in data.logs):
            return data.rows
        positions = Features.of(data.cells, np.ones(len(data.cells)), data.is_number).positions
        rng = np.random.default_rng(0)
        for log, rows in zip(data.logs, data.rows, strict=True):
            whole, next_state = np.arange(len(rows.state)) < len(log), rows.next_state.copy()
            for action in np.unique(rows.action[~whole]):
                going = whole & (rows.carried > 0) & (rows.action == action)
                donors = rng.permutation(np.flatnonzero(going))
                cut = np.flatnonzero(~whole & (rows.action == action))
                if not len(donors):
                    continue
                # Each takes a different one of its own state's rows, if there are any.
                donors = donors[np.argsort(rows.state[donors], kind="stable")]
                low = rows.state[donors].searchsorted(rows.state[cut], "left")
                high = rows.state[donors].searchsorted(rows.state[cut], "right")
                chosen = donors[rng.integers(low, np.maximum(high, low + 1)) % len(donors)]
                others = rng.permutation(donors)[:MOST_DONORS]
                points, new = positions(data.cells[rows.state[others]]), np.flatnonzero(low == high)
                for part in np.array_split(new, len(new) // MOST_DONORS + 1):
                    apart = squared_distances(positions(data.cells[rows.state[cut[part]]]), points)
                    chosen[part] = others[apart.argmin(1)]
                next_state[cut] = rows.next_state[chosen]
            found.append(rows._replace(next_state=next_state))
        return found

    def _own_clock(self, rows: list[Rows]) -> np.ndarray | None:
        """If one of the state's columns counts the steps, and the start is at the first."""
        if not self._has_steps() or self.question.start is not None:
            return None
        step, state = np.concatenate(self.steps), np.concatenate([x.state for x in rows])
        for column in self.cells.T:
            of_step = np.full(step.max() + 1, np.nan)
            of_step[step] = column[state]
            if (of_step[step] == column[state]).all() and pd.Index(of_step).is_unique:
                found = pd.Index(of_step).get_indexer(column)
                return np.where(found < 0, len(of_step), found)
        return None

    def _has_steps(self) -> bool:
        known = all(step is not None for step in self.steps)
        return (
            known
            and self.question.steps > 1
            and self.question.discount == 1
            and self.steps[0].any()
        )

    def _needs_step(self, rows: list[Rows]) -> bool:
        """Whether the task ends, or pays, at one last step alone, though no column says when."""
        if not self._has_steps():
            return False
        step, target = self.steps[0], rows[0]
        last, is_over = step == step.max(), target.carried == 0
        ends_then = is_over[last].all() and is_over[~last].mean() < 0.5
        pays_then = np.ptp(target.reward[~last]) == 0 < np.ptp(target.reward[last])
        is_needed = last.sum() >= 10 and (ends_then or pays_then)
        if is_needed:
            self.notes.append(
                f"The target's episodes {'end' if ends_then else 'pay'} at step {step.max()}, so "
                "the step is taken to be a part of the state."
            )
        return bool(is_needed)

    def _with_step_column(self, rows: list[Rows]) -> list[Rows]:
        for log, step in zip(self.data.logs, self.steps, strict=True):
            if step is None:
                raise UserError(f"{log.origin.name} needs a column 'step' for --by-step.")
        span = max(self.question.steps, *(step.max() + 1 for step in self.steps)) + 1
        keys = [
            states * np.int64(span) + step + later
            for x, step in zip(rows, self.steps, strict=True)
            for later, states in enumerate((x.state, x.next_state))
        ]
        every = np.arange(len(self.cells) * self.data.is_table)[:, None] * span
        codes, distinct = pd.factorize(
            np.concatenate([*keys, (every + np.arange(self.question.steps)).ravel()])
        )
        found = np.split(codes.astype(np.int32), np.cumsum([len(key) for key in keys]))
        self.clock, self.judged = distinct % span, max(found[0].max(), found[1].max()) + 1
        self.cells = np.c_[self.cells[distinct // span], self.clock]
        both = zip(rows, found[::2], found[1::2], strict=False)
        return [x._replace(state=now, next_state=then) for x, now, then in both]

    def _starts(self, rows: list[Rows]) -> tuple[np.ndarray, np.ndarray | None, str]:
        data, given = self.data, self.question.start
        firsts = [whole_log(log, "first") for log in data.logs]
        # One endless run has a first row too, which says nothing of where the system is now.
        fewest, first = 1 if (self.question.horizon or 0) > 1 else 2, None
        others = [x.among(f) for x, f in zip(rows[1:], firsts[1:], strict=True) if f.any()]
        if given is not None:
            states, count = np.array([self._place(given)]), None
            words = f"the state {data.state_names(self.cells[states])[0]}"
        elif firsts[0].sum() < fewest and others and fewest == 1:
            states, count = (
                np.concatenate([getattr(x, k) for x in others]) for k in ("state", "count")
            )
            words = "the first states of the sources' episodes"
        else:
            is_known = firsts[0].sum() >= fewest
            first = firsts[0] | (not is_known)
            states, count = rows[0].state[first], rows[0].count[first]
            words = "the first states of the target's episodes" if is_known else ANYWHERE
        self.judged = len(self.cells) if data.is_table else max(self.judged, states.max() + 1)
        start = np.bincount(states, count, self.judged)
        return start / start.sum(), first, words

    def _place(self, start: Any) -> int:
        """Of the first state, which joins the list if it is not there."""
        space = self.data.space
        if isinstance(start, str):
            start = start.strip("[]") if len(space.columns) > 1 else names.tidy_name(start)
        elif space.sizes == [space.size]:
            start = names.tidy_name(start)
        try:
            cells = np.append(space.encode(start, "state"), [0] * self.adds_step)
        except UserError:
            cells = np.full(self.cells.shape[1], np.nan)
        if (same := (self.cells == cells).all(1)).any():
            return int(same.argmax())
        is_listed = self.data.is_table and len(space.columns) == 1
        if (
            is_listed
            or not np.isfinite(cells).all()
            or (cells[: len(space.sizes)][~self.data.is_number] < 0).any()
        ):
            shown = ", ".join(map(str, self.data.state_names(self.cells[:5])))
            raise UserError(f"The start {start!r} is in no log. The states include {shown}.")
        self.cells = np.vstack([self.cells, cells])
        self.clock = None if self.clock is None else np.append(self.clock, 0)
        return len(self.cells) - 1

    def _reach(self) -> tuple[float, float]:
        """The least and the most that an episode could pay, by the rewards seen."""
        question, rows = self.question, self.data.rows
        others = question.horizon - 1 if question.horizon else 1 / (1 - question.discount) - 1
        can_end = not all(x.carried.all() for x in rows)

        def most(sign: int) -> float:
            best = max((sign * x.reward).max() for x in rows)
            going = max(np.max(sign * x.reward, where=x.carried > 0, initial=0) for x in rows)
            return float(best + others * (going if can_end else best))

        return -most(-1), most(1)


def _is_within(value: Any, least: float, most: float) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and least <= value <= most
