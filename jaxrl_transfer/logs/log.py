"""Logs of transitions: read, checked, and turned into the rows that learners take."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.formats import read_table
from jaxrl_transfer.logs.table import LogTable, Origin, tidy_name

States: TypeAlias = pd.Categorical | np.ndarray
"""[N] names as text, or vectors [N, d]."""


@dataclasses.dataclass(frozen=True, repr=False)
class Log:
    """N checked rows, in the order of their file.

    Attributes:
        step: From 0; None if the log has neither steps nor episodes.
        marks_endings: Whether it has a `terminated` column.
        first: Mask of the rows that begin an episode.
        ignored: Headers of the columns that were not read.
    """

    origin: Origin
    state: States
    action: pd.Categorical
    reward: np.ndarray
    next_state: States
    terminated: np.ndarray
    marks_endings: bool
    step: np.ndarray | None
    first: np.ndarray
    ignored: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} rows: {self.origin.name}>"


def read_log(log: Any) -> Log:
    """Read a CSV, Parquet or npz file, a DataFrame, or a Minari dataset (or "minari:ID").

    Raises `UserError`, with the file, row and column, for anything that cannot be used.
    """
    if isinstance(log, Log):
        return log
    table = read_table(log)
    rows = len(table.columns["reward"])
    if not rows:
        raise UserError(f"{table.origin.name} has no rows below its header.")
    state, next_state = _take_states(table)
    action, reward = table.take_names("action"), table.take_numbers("reward").astype(np.float32)
    marks_endings = "terminated" in table.columns
    terminated, truncated = (
        table.take_flags(name) if name in table.columns else np.zeros(rows, bool)
        for name in ("terminated", "truncated")
    )
    step = _take_steps(table) if "step" in table.columns else None
    if "episode" in table.columns:
        step, first = _follow_episodes(table, step, state, next_state, terminated | truncated)
    else:
        first = np.zeros(rows, bool) if step is None else step == min(step.min(), 1)
    if step is not None and first.any() and step[first].min() == 1:  # counted from 1
        step = step - 1
    return Log(
        table.origin,
        state,
        action,
        reward,
        next_state,
        terminated,
        marks_endings,
        step,
        first,
        table.ignored,
    )


def _take_states(table: LogTable) -> tuple[States, States]:
    if "state" in table.columns:
        state, following = table.take_names("state"), table.take_names("next_state")
        names = state.categories.union(following.categories, sort=False)
        return state.set_categories(names), following.set_categories(names)
    size = sum(name.startswith("state_") for name in table.columns)
    vectors = np.empty((2, len(table.columns["reward"]), size), np.float32)
    for index in range(size):
        vectors[0, :, index] = table.take_numbers(f"state_{index}")
        vectors[1, :, index] = table.take_numbers(f"next_state_{index}")
    return vectors[0], vectors[1]


def _take_steps(table: LogTable) -> np.ndarray:
    step = table.take_numbers("step")
    if (wrong := (step != np.floor(step)) | (step < 0) | (step >= 2**31)).any():
        row = wrong.argmax()
        raise table.origin.error(row, "step", f"{step[row]:g} is not a count of steps")
    return step.astype(np.int32)


def _follow_episodes(
    table: LogTable, step: np.ndarray | None, state: States, next_state: States, ended: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's step, and a mask of first rows. Refuses an episode whose rows do not chain.

    Episodes may be interleaved and, if steps are given, in any order.
    """
    episode, ids = table.take_codes("episode")
    order = np.argsort(
        episode.astype(np.int64) << 31 | (0 if step is None else step), kind="stable"
    )
    continues = np.diff(episode[order]) == 0
    before, after = order[:-1][continues], order[1:][continues]
    first = np.ones(len(episode), bool)
    first[after] = False

    def refuse(wrong: np.ndarray, column: str, reason: Any) -> None:
        if wrong.any():
            earlier, row = before[wrong.argmax()], after[wrong.argmax()]
            raise table.origin.error(
                row,
                column,
                f"episode {ids[episode[row]]} does not chain: {reason(earlier, row)} "
                f"in {table.origin.place(earlier)}",
            )

    if step is None:
        position = np.arange(len(order))
        steps = np.empty(len(order), np.int32)
        steps[order] = position - np.maximum.accumulate(position * first[order])
    else:
        steps = step
        wrong = steps[after] != steps[before] + 1
        refuse(wrong, "step", lambda old, new: f"step {steps[new]} follows step {steps[old]}")
    refuse(ended[before], "episode", lambda old, new: "it has already ended")
    if isinstance(state, pd.Categorical):
        refuse(
            state.codes[after] != next_state.codes[before],  # type: ignore[union-attr]
            "state",
            lambda old, new: f"{state[new]!r} follows next_state {next_state[old]!r}",
        )
    else:
        for index, (now, then) in enumerate(zip(state.T, next_state.T, strict=True)):
            refuse(
                ~np.isclose(now[after], then[before], rtol=1e-4, atol=1e-6),
                f"state_{index}",
                lambda old, new, now=now, then=then: f"{now[new]:g} follows {then[old]:g}",
            )
    return steps, first


def to_rows(
    logs: Sequence[Log],
    spec: Spec,
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
) -> Transitions:
    """Rows [M, N] on the host for a task, with equal transitions merged if it is finite.

    Args:
        states, actions: Names, in the order of the task's numbers. Without them, the logs must
            hold those numbers.
    """
    for log in logs:
        _check_fit(log, spec)
    # A stationary task can use a log of longer episodes, though not their step numbers.
    with_steps = all(log.step is not None and log.step.max() < spec.horizon for log in logs)
    parts = []
    for log in logs:
        obs, next_obs = log.state, log.next_state
        if spec.num_states:
            obs, next_obs = (
                _numbered(log, column, spec.num_states, states)
                for column in ("state", "next_state")
            )
        else:
            obs, next_obs = (x.reshape(-1, *spec.obs_shape) for x in (obs, next_obs))
        action = _numbered(log, "action", spec.num_actions, actions)
        step = log.step if with_steps else None
        ones, zeros = np.ones(len(log), np.int32), np.zeros(len(log), np.float32)
        fields: Any = obs, action, log.reward, next_obs, log.terminated, step, ones, zeros
        parts.append(_merged(Transitions(*fields)) if spec.num_states else Transitions(*fields))
    length = max(len(part.weight) for part in parts)

    def stacked(*columns: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(columns), length, *columns[0].shape[1:]), columns[0].dtype)
        for row, column in zip(padded, columns, strict=True):
            row[: len(column)] = column
        return padded

    return jax.tree.map(stacked, *parts)


def _check_fit(log: Log, spec: Spec) -> None:
    def kind(size: int | None) -> str:
        return "one column of states" if size is None else f"state_0 to state_{size - 1}"

    has = None if isinstance(log.state, pd.Categorical) else log.state.shape[1]
    needs = None if spec.num_states else int(np.prod(spec.obs_shape))
    if has != needs:
        raise UserError(f"{log.origin.name} has {kind(has)}, but this task needs {kind(needs)}.")
    if spec.by_stage:
        if log.step is None:
            raise UserError(f"{log.origin.name} needs a column 'step': this task differs by stage.")
        if (late := log.step >= spec.horizon).any():
            raise log.origin.error(late.argmax(), "step", f"past the horizon of {spec.horizon}")


def _numbered(log: Log, column: str, size: int, names: Sequence[Any] | None) -> np.ndarray:
    cells: pd.Categorical = getattr(log, column)
    kind = column.removeprefix("next_")
    if names is None:
        known = {x: int(x) for x in cells.categories if re.fullmatch("[0-9]{1,18}", x)}
        hint = f"whose {kind}s are 0 to {size - 1}. Names must be listed, in order, as `{kind}s`"
    else:
        known = name_index(names, size, f"{kind}s")
        hint = f"as it is not among the listed `{kind}s`"
    numbers = np.array([min(known.get(x, size), size) for x in cells.categories], np.int32)
    numbers = numbers[cells.codes]
    if (outside := numbers == size).any():
        row = outside.argmax()
        raise log.origin.error(row, column, f"{cells[row]!r} is outside the task, {hint}")
    return numbers


def name_index(names: Sequence[Any], size: int, kind: str) -> dict[str, int]:
    """The number of each name, which must be one for each of the task's states or actions."""
    index = {tidy_name(name): number for number, name in enumerate(names)}
    if len(index) != size or len(names) != size:
        raise UserError(
            f"`{kind}` must list {size} different names; it has {len(index)} in {len(names)}."
        )
    return index


def _merged(rows: Any) -> Transitions:
    """One row for each (state, action, next state, ending, step), summed in float64."""
    group = np.zeros(len(rows.weight), np.int64)
    for key in (rows.obs, rows.action, rows.next_obs, rows.terminated, rows.step):
        if key is not None:
            span = int(key.max()) + 1
            if int(group.max()) * span >= 2**62:
                group = pd.factorize(group, sort=True)[0]
            group = group * span + key
    group, distinct = pd.factorize(group, sort=True)
    member = np.empty(len(distinct), np.int64)
    member[group] = np.arange(len(group))
    weight = np.bincount(group)
    mean = np.bincount(group, rows.reward) / weight
    variance = np.bincount(group, (rows.reward - mean[group]) ** 2) / weight
    return jax.tree.map(lambda column: column[member], rows).replace(
        weight=weight.astype(np.int32),
        reward=mean.astype(np.float32),
        reward_variance=variance.astype(np.float32),
    )
