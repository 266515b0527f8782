"""Logs as the rows that learners take, and what a learner must be able to refuse in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.logs.last_rows import check_unfinished
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.matching import codes_in
from jaxrl_transfer.logs.names import examples
from jaxrl_transfer.ops.moments import group_moments

MOST_PADDED_ROWS = 200_000_000
FREE_SOURCES, FREE_ROOM = 8, 1_000_000
"""Sources may take this many times the room of their rows, and so many entries more."""


class LogFacts(NamedTuple):
    """What merging a log's rows would hide.

    Attributes:
        rewards: The least and the greatest.
        flaw: Why the rows may not be a fair sample of one task's visits, and the remedy.
    """

    name: str
    rewards: tuple[float, float]
    flaw: str | None

    @classmethod
    def of(cls, log: Log, is_joined: bool) -> Self:
        rewards = [part.reward for part in log.parts]
        extremes = float(min(x.min() for x in rewards)), float(max(x.max() for x in rewards))
        has_stops = log.terminated.any() or {"done", "not_done"} & set(log.origin.headers)
        flaws = {
            "its rows are weighted, and may be averages. Give one row for each visit": log.weight
            is not None,
            "its endings are inferred. Add a column 'terminated'": has_stops
            and not log.has_stated_endings
            and not log.is_single_decisions,
            "an episode's last row counts only if it terminated, which overstates endings. "
            "Add a column 'next_state'": log.terminated.any() and log.unfinished is not None,
            "it is one of many short logs beside a long one, and would be joined with others of "
            "another task. Give fewer logs": is_joined,
        }
        return cls(log.origin.name, extremes, next((x for x in flaws if flaws[x]), None))

    def check(self, learner: Learner, spec: Spec) -> None:
        learner.check_rewards(spec, self.rewards, self.name)
        if self.flaw and learner.needs_fair_samples:
            raise UserError(f"{self.name} cannot support a guarantee: {self.flaw}.")


def to_rows(
    logs: Sequence[Log], spec: Spec, states: Space | None = None, actions: Space | None = None
) -> tuple[Transitions, list[LogFacts]]:
    """Rows [M, N] on the host for a task, with equal transitions merged if it is finite.

    Each log is a source, unless `_source_groups` joins short ones.

    Args:
        states, actions: As the logs name them. By default, by the task's own numbers.
    """
    # A stationary task can use a log of longer episodes, though not their step numbers.
    with_steps = all(log.step is not None and log.step.max() < spec.horizon for log in logs)
    spaces = states or spec.states, actions or spec.actions
    parts = [_rows(log, spec, *spaces, with_steps or spec.by_stage) for log in logs]
    groups = _source_groups(np.array([len(part.weight) for part in parts]))
    joined = {at for group in groups if len(group) > 1 for at in group}
    parts = [_joined([parts[at] for at in group]) for group in groups]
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

    facts = [LogFacts.of(log, at in joined) for at, log in enumerate(logs)]
    return jax.tree.map(stacked, *parts), facts


def _rows(log: Log, spec: Spec, states: Space, actions: Space, with_steps: bool) -> Transitions:
    """One log's rows [N]."""
    parts, cut = [log], log.unfinished
    if spec.by_stage:
        if log.step is None:
            raise UserError(f"{log.origin.name} needs a column 'step': this task differs by stage.")
        log.origin.refuse(log.step >= spec.horizon, "step", f"past the horizon of {spec.horizon}")
        ends = np.asarray(cut is not None and cut.step == spec.horizon - 1)
        if cut and ends.any():  # they need no next state
            parts.append(cut.select(ends))
            cut = None if ends.all() else cut.select(~ends)
    if cut and not cut.has_stated_endings:
        check_unfinished(log.replace(unfinished=cut), strictly=True)

    def unmerged(log: Log) -> Transitions:
        obs, next_obs = (
            codes_in(states, (log.origin, role, getattr(log, f"{role}s")))
            .astype(np.int32 if spec.num_states else np.float32)
            .reshape(len(log), *spec.obs_shape)
            for role in ("state", "next_state")
        )
        action = codes_in(actions, (log.origin, "action", log.actions))
        action = action.astype(np.int32 if spec.num_actions else np.float32)
        action = action.reshape(len(log), *spec.action_shape)
        step = log.step.astype(np.int32) if with_steps else None  # type: ignore[union-attr]
        weight = np.ones(len(log), np.int32) if log.weight is None else log.weight
        fields: Any = obs, action, log.reward, next_obs, log.terminated, step, weight
        return Transitions(*fields, np.zeros(len(log), np.float32))  # type: ignore[arg-type,call-arg]

    rows = _joined([unmerged(part) for part in parts])
    if spec.num_states and spec.num_actions:
        rows = _merged(rows)
    # Rounded so that no run of rows gains or loses a visit.
    weight = np.diff(np.rint(np.cumsum(rows.weight)), prepend=0).astype(np.int32)
    return rows.replace(weight=weight, reward=rows.reward.astype(np.float32))


def _joined(parts: Sequence[Any]) -> Transitions:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)


def _source_groups(sizes: np.ndarray) -> list[np.ndarray]:
    """The logs that make up each source, given each one's rows.

    Every source has room for the longest log, so one long log would multiply many short ones. Where
    that happens, the longest logs stay apart and the rest are joined.
    """
    most = max((FREE_SOURCES * sizes.sum() + FREE_ROOM) // sizes.max(), FREE_SOURCES)
    if len(sizes) <= most:
        return list(np.arange(len(sizes))[:, None])
    order = np.argsort(-sizes, kind="stable")
    return [*order[: most // 2, None], *np.array_split(np.sort(order[most // 2 :]), most // 2)]


def _merged(rows: Any) -> Transitions:
    """One row for each (state, action, next state, ending, step), summed in float64."""
    group = np.zeros(len(rows.weight), np.int64)
    for key in (rows.obs, rows.action, rows.next_obs, rows.terminated, rows.step):
        if key is not None:
            span = int(key.max()) + 1
            if int(group.max()) * span >= 2**62:
                group = pd.factorize(group, sort=True)[0]
            group = group * span + key
    group = pd.factorize(group, sort=True)[0]
    member = examples(group)
    weight, mean, variance = group_moments(
        rows.weight, rows.reward, 0.0, lambda x: np.bincount(group, x), lambda x: x[group]
    )
    merged = jax.tree.map(lambda column: column[member], rows)
    return merged.replace(weight=weight, reward=mean, reward_variance=variance.astype(np.float32))
