"""Logs as the numbered rows that learners take."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.joining import source_groups
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.names import tidy_name
from jaxrl_transfer.ops.moments import group_moments

MOST_PADDED_ROWS = 200_000_000


def to_rows(
    logs: Sequence[Log],
    spec: Spec,
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
) -> Transitions:
    """Rows [M, N] on the host for a task, with equal transitions merged if it is finite.

    Each log is a source, unless `source_groups` joins short ones.

    Args:
        states, actions: Names, in the order of the task's numbers. Without them, the logs must
            hold those numbers.
    """
    # A stationary task can use a log of longer episodes, though not their step numbers.
    with_steps = all(log.step is not None and log.step.max() < spec.horizon for log in logs)
    numbers = Numbers(spec, states, actions)
    parts = [with_whole_weights(numbers.rows(log, with_steps)) for log in logs]
    sizes = np.array([len(part.weight) for part in parts])
    parts = [_joined([parts[at] for at in group]) for group in source_groups(sizes, sizes.max())]
    length = max(len(part.weight) for part in parts)
    if len(parts) * length > MOST_PADDED_ROWS:
        raise UserError(
            f"{len(parts):,} logs of up to {length:,} distinct rows are more than the limit of "
            f"{MOST_PADDED_ROWS:,} in all. Use a sample of them."
        )

    def stacked(*columns: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(columns), length, *columns[0].shape[1:]), columns[0].dtype)
        for row, column in zip(padded, columns, strict=True):
            row[: len(column)] = column
        return padded

    return jax.tree.map(stacked, *parts)


def _joined(parts: Sequence[Any]) -> Transitions:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)


def with_whole_weights(rows: Any) -> Transitions:
    """Rows [N] with integer weights, rounded so that no run of rows gains or loses a visit."""
    whole = np.diff(np.rint(np.cumsum(rows.weight)), prepend=0)
    return rows.replace(weight=whole.astype(np.int32))


class Numbers:
    """A task's number for each name that logs may use."""

    def __init__(
        self, spec: Spec, states: Sequence[Any] | None, actions: Sequence[Any] | None
    ) -> None:
        self.spec, self.sizes = spec, {"state": spec.num_states or 0, "action": spec.num_actions}
        listed = {"state": states if spec.num_states else None, "action": actions}
        self.listed = {
            kind: name_index(names, self.sizes[kind], f"{kind}s")
            for kind, names in listed.items()
            if names is not None
        }

    def rows(self, log: Log, with_steps: bool) -> Transitions:
        """One log's rows [N] on the host, whose weights may be fractions."""
        spec = self.spec
        log = _fitted(log, spec)
        rows = self._unmerged(log, with_steps or spec.by_stage)
        if spec.by_stage and (cut := log.unfinished) and cut.step is not None:
            # At the last step of the horizon, a row needs no next state.
            last = self._unmerged(cut.select(cut.step == spec.horizon - 1), True)
            rows = _joined([rows, last])
        return _merged(rows) if spec.num_states else rows

    def _unmerged(self, log: Log, with_steps: bool) -> Transitions:
        if self.spec.num_states:
            obs, next_obs = self._numbered(log, "state"), self._numbered(log, "next_state")
        else:
            obs, next_obs = (
                np.reshape(x, (-1, *self.spec.obs_shape)) for x in (log.state, log.next_state)
            )
        action, step = self._numbered(log, "action"), log.step if with_steps else None
        weight = np.ones(len(log), np.int32) if log.weight is None else log.weight
        fields: Any = obs, action, log.reward, next_obs, log.terminated, step, weight
        return Transitions(*fields, np.zeros(len(log), np.float32))  # type: ignore[arg-type,call-arg]

    def _numbered(self, log: Log, column: str) -> np.ndarray:
        cells: pd.Categorical = getattr(log, column)
        kind = column.removeprefix("next_")
        size = self.sizes[kind]
        if (known := self.listed.get(kind)) is None:
            known = {x: int(x) for x in cells.categories if re.fullmatch("[0-9]{1,18}", x)}
            hint = (
                f"whose {kind}s are 0 to {size - 1}. Names must be listed, in order, as `{kind}s`"
            )
        else:
            hint = f"as it is not among the listed `{kind}s`"
        numbers = np.array([min(known.get(x, size), size) for x in cells.categories], np.int32)
        numbers = numbers[cells.codes]
        if (outside := numbers == size).any():
            row = outside.argmax()
            raise log.origin.error(row, column, f"{cells[row]!r} is outside the task, {hint}")
        return numbers


def _fitted(log: Log, spec: Spec) -> Log:
    """With the kind of state that the task has."""
    if spec.num_states:
        log = log.with_names()
    else:
        log, size = log.with_vectors(), int(np.prod(spec.obs_shape))
        if (width := log.state.shape[1] if log.has_vectors else None) != size:
            has = f"state_0 to state_{width - 1}" if width else "named states"
            raise UserError(
                f"{log.origin.name} has {has}, but this task needs state_0 to state_{size - 1}."
            )
    if spec.by_stage:
        if log.step is None:
            raise UserError(f"{log.origin.name} needs a column 'step': this task differs by stage.")
        if (late := log.step >= spec.horizon).any():
            raise log.origin.error(late.argmax(), "step", f"past the horizon of {spec.horizon}")
    return log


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
    weight, mean, variance = group_moments(
        rows.weight, rows.reward, 0.0, lambda x: np.bincount(group, x), lambda x: x[group]
    )
    return jax.tree.map(lambda column: column[member], rows).replace(
        weight=weight, reward=mean.astype(np.float32), reward_variance=variance.astype(np.float32)
    )
