"""The one way in: any form of log, read and checked. Nothing here needs JAX."""

import dataclasses
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs import endings, names
from jaxrl_transfer.logs.columns import Columns, Expected, checked_columns, letters
from jaxrl_transfer.logs.episodes import Episodes, link_rows, take_order
from jaxrl_transfer.logs.formats import read_table
from jaxrl_transfer.logs.table import LogTable, Origin
from jaxrl_transfer.logs.weights import take_weights

States: TypeAlias = pd.Categorical | np.ndarray
"""[N] names as text, or vectors [N, d]."""

_ON_ROWS = "state action reward next_state terminated first step episode weight".split()  # noqa: SIM905
_OF_A_STEP = "action", "reward", "cost", "weight", "terminated", "truncated", "done", "not_done"


@dataclasses.dataclass(frozen=True, repr=False)
class Log:
    """N checked rows, in the order of their file.

    Attributes:
        first: Mask of the rows that begin an episode.
        step: From 0; None if the log has neither steps nor episodes.
        episode: A code for each row's episode; None if the log does not say.
        weight: The visits that each row stands for, which may be fractions; None if one each.
        marks_endings: Whether a column says where the task ended.
        unfinished: The last rows of episodes, which are left out as they have no next state.
        notes: What was read in a way that its author should know of.
        ignored: Headers of the columns that were not read.
    """

    origin: Origin
    state: States
    action: pd.Categorical
    reward: np.ndarray
    next_state: States
    terminated: np.ndarray
    first: np.ndarray
    step: np.ndarray | None = None
    episode: np.ndarray | None = None
    weight: np.ndarray | None = None
    marks_endings: bool = True
    unfinished: "Log | None" = None
    notes: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} rows: {self.origin.name}>"

    @property
    def has_vectors(self) -> bool:
        return isinstance(self.state, np.ndarray)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def noting(self, note: str) -> Self:
        return self.replace(notes=(*self.notes, note))

    def ending_at(self, rows: np.ndarray) -> Self:
        """With these rows as terminations, on the evidence that episodes always stop there."""
        if not rows.any():
            return self
        note = f"{rows.sum():,} rows are read as terminations, since episodes always stop there."
        return self.replace(terminated=self.terminated | rows).noting(note)

    def select(self, kept: np.ndarray) -> Self:
        """The rows that this mask keeps, which name only their own states and actions."""
        columns = {name: x[kept] for name in _ON_ROWS if (x := getattr(self, name)) is not None}
        columns["action"] = columns["action"].remove_unused_categories()
        if not self.has_vectors:
            used = (columns[x].remove_unused_categories() for x in ("state", "next_state"))
            columns["state"], columns["next_state"] = _on_same_names(*used)
        return self.replace(origin=self.origin.among(kept), **columns)

    def with_names(self) -> Self:
        """With each distinct vector as a state of its own, named like "(3, 0)"."""
        if not self.has_vectors:
            return self
        both = names.name_vectors(np.concatenate([self.state, self.next_state]))
        return self.replace(
            state=both[: len(self)],
            next_state=both[len(self) :],
            unfinished=self.unfinished and self.unfinished.with_names(),
        )

    def with_vectors(self) -> Self:
        """With names that spell numbers as vectors. Other names stay."""
        state: Any = self.state
        if self.has_vectors or (table := names.coordinates(state.categories)) is None:
            return self
        return self.replace(
            state=table.astype(np.float32)[state.codes],
            next_state=table.astype(np.float32)[self.next_state.codes],  # type: ignore[union-attr]
            unfinished=self.unfinished and self.unfinished.with_vectors(),
        )

    def pair_codes(self) -> np.ndarray:
        """[N] equal where the state and action are."""
        state: Any = self.with_names().state
        pair = state.codes.astype(np.int64) * len(self.action.categories) + self.action.codes
        return pair if pair.max() < len(pair) else pd.factorize(pair)[0]


def read_log(log: Any, columns: Columns | None = None) -> Log:
    """Read a file, a folder of Parquet files, a DataFrame, or a Minari dataset (or "minari:ID").

    Raises `UserError`, with the file, row and column, for anything that cannot be used.

    Args:
        columns: The header, or headers, of each role that the log does not name as usual.
    """
    if isinstance(log, Log):
        return log
    table = read_table(log, Expected(checked_columns(columns)))
    found = _with_next_states(table) if table.has("next_state") else _from_next_rows(table)
    if found.step is not None and found.first.any() and found.step[found.first].min() == 1:
        found = found.replace(step=found.step - 1)  # it counts from 1
        if (cut := found.unfinished) and cut.step is not None:
            found = found.replace(unfinished=cut.replace(step=cut.step - 1))
    if found.weight is not None and not found.weight.all():
        found = found.select(found.weight > 0)
    if not len(found):
        raise UserError(f"{table.origin.name} has no row with a next state.")
    headers = table.origin.headers
    for role in ("cost", "terminated", "truncated"):
        if role in headers and (role == "cost" or letters(headers[role]) != role):
            meaning = "a negative reward" if role == "cost" else repr(role)
            found = found.noting(f"{headers[role]!r} is read as {meaning}.")
    return found.replace(ignored=table.ignored)


def _with_next_states(table: LogTable) -> Log:
    state, next_state = _take_states(table, "state", "next_state")
    marks = endings.take_marks(table)
    log = _take_rest(table, state, next_state, marks)
    step, times = take_order(table)
    episodes = None
    if table.has("episode"):
        episodes = link_rows(table, step, times, marks.ended)
        episodes.check_states(state, next_state)
        log = log.replace(step=episodes.step, first=episodes.first, episode=episodes.codes)
    elif step is not None:
        log = log.replace(step=step, first=step == min(step.min(), 1))
    log = _weighted(log, table)
    if marks.terminated is not None:
        return log
    return _with_endings(log, marks, None if episodes is None else episodes.last, next_state)


def _from_next_rows(table: LogTable) -> Log:
    """Each row's next state is the state of the next row of its episode."""
    (state,) = _take_states(table, "state")
    marks = None if table.has("episode") else endings.take_marks(table)
    episodes = link_rows(table, *take_order(table), marks.ended if marks else None)
    last = episodes.last
    closing = _fill_closing_rows(table, episodes)
    marks = marks or endings.take_marks(table)
    if (ended := marks.ended) is not None:
        early = ended[episodes.before] & ~closing[episodes.after]
        episodes.refuse(early, "episode", lambda old, new: "it has already ended")
    following = np.arange(table.rows)
    following[episodes.before] = episodes.after
    if closing.any():  # such a row's marks belong to the step that led to it
        moved = (x if x is None else x | x[following] & closing[following] for x in marks)
        marks = endings.Marks(*moved)
    log = _take_rest(table, state, state[following], marks)
    log = _weighted(
        log.replace(step=episodes.step, first=episodes.first, episode=episodes.codes), table
    )
    if not table.has("step") and not table.has("date"):
        log = log.noting("Rows are taken to be in order, oldest first.")
    unfinished, last = last & ~closing, last | closing[following]
    if closing.any():
        log, unfinished, last = log.select(~closing), unfinished[~closing], last[~closing]
        marks = endings.Marks(*(x if x is None else x[~closing] for x in marks))
    if marks.terminated is None and len(log):
        log = _with_endings(log, marks, last, log.state if unfinished.any() else log.next_state)
    if not (unfinished := unfinished & ~log.terminated).any():
        return log
    note = f"{unfinished.sum():,} last rows of episodes have no next state, and are left out."
    return log.select(~unfinished).replace(unfinished=log.select(unfinished)).noting(note)


def _fill_closing_rows(table: LogTable, episodes: Episodes) -> np.ndarray:
    """[N] the last rows that only give the final state. Their empty cells are made readable."""
    roles = [part for role in _OF_A_STEP for part in table.parts(role)]
    paid = "cost" if table.has("cost") else "reward"
    closing = episodes.last & table.blank(paid)
    if (idle := episodes.last & ~closing & table.blank(table.parts("action")[0])).any():
        closing |= idle & table.is_zero(paid)
    if not len(episodes.before):
        return np.zeros_like(closing)
    for part in roles if closing.any() else ():
        table.fill(part, closing, episodes.before[0])
    return closing


def _take_states(table: LogTable, *roles: str) -> list[States]:
    """Numbers in several columns, or in arrays, are vectors. Anything else is a name."""
    parts = [table.parts(role) for role in roles]
    if len(parts[0]) != len(parts[-1]):
        size, short = min(zip(map(len, parts), roles, strict=True))
        raise UserError(
            f"{table.origin.name} has no column '{short}_{size}': its state has {len(parts[0])} "
            f"parts, and its next state {len(parts[-1])}."
        )
    if parts[0] != ["state"] and all(map(table.holds_measures, parts[0])):
        vectors = np.empty((len(roles), table.rows, len(parts[0])), np.float32)
        for vector, columns in zip(vectors, parts, strict=True):
            for index, part in enumerate(columns):
                vector[:, index] = table.take_numbers(part)
        return list(vectors)
    named = [names.combine([table.take_names(part) for part in columns]) for columns in parts]
    return list(_on_same_names(*named)) if len(named) > 1 else list(named)


def _on_same_names(state: Any, following: Any) -> tuple[pd.Categorical, pd.Categorical]:
    both = state.categories.union(following.categories, sort=False)
    return state.set_categories(both), following.set_categories(both)


def _take_rest(table: LogTable, state: States, next_state: States, marks: endings.Marks) -> Log:
    action = names.combine([table.take_names(part) for part in table.parts("action")])
    paid = 0 - table.take_numbers("cost") if table.has("cost") else table.take_numbers("reward")
    nowhere = np.zeros(table.rows, bool)
    terminated = nowhere if marks.terminated is None else marks.terminated
    marked = marks.terminated is not None or marks.unclear is not None
    columns = state, action, paid.astype(np.float32), next_state, terminated, nowhere
    return Log(table.origin, *columns, marks_endings=marked)


def _weighted(log: Log, table: LogTable) -> Log:
    if not (role := next(filter(table.has, ("weight", "probability")), None)):
        return log
    weight, meaning = take_weights(table, log.pair_codes, log.step)
    return log.replace(weight=weight).noting(f"{log.origin.headers[role]!r} is read as {meaning}.")


def _with_endings(log: Log, marks: endings.Marks, last: np.ndarray | None, place: Any) -> Log:
    """Find the terminations of a log that has no column for them.

    Args:
        last: The rows that end their episodes, if that is known.
        place: The state to blame for each row's stop.
    """
    if log.has_vectors and marks.unclear is None and (last is None or not last.all()):
        return log
    keys = (None, None) if log.has_vectors else (place.codes, log.pair_codes())
    step = log.step
    if (done := marks.unclear) is not None:
        step = endings.steps_in_file(log.state, log.next_state, done) if step is None else step
        ended = endings.settle_done(log.origin, endings.Stops(done, step, *keys))
        header = log.origin.headers.get("done") or log.origin.headers["not_done"]
        note = (
            f"{header!r} is read as {ended.sum():,} terminations and "
            f"{(done & ~ended).sum():,} time limits."
        )
        return log.replace(terminated=ended).noting(note)
    if last is None:
        ended = endings.unmarked_in_file(log.state, log.next_state)
    else:
        ended = endings.Stops(last, step, *keys).endings()
    if marks.truncated is not None:
        ended = ended & ~marks.truncated
    return log.ending_at(ended)
