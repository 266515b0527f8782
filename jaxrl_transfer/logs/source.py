"""Logs as the source data of a run, and collected source data as logs."""

import io
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxrl_transfer.core import files
from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Learner, Source, Task
from jaxrl_transfer.core.pytree import setting, static
from jaxrl_transfer.core.runtime import program
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.core.tables import csv_bytes
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.reading import read_logs
from jaxrl_transfer.logs.roles import Expected
from jaxrl_transfer.logs.rows import LogFacts, to_rows
from jaxrl_transfer.loop.run import Run

MOST_SAVED_ROWS = 100_000_000


_collect = program(Run.source_data)


class StoredRows(Source):
    """Rows [M, N] that every seed shares, and the facts about each log that merging them hides."""

    varies_by_seed: ClassVar[bool] = False

    rows: Transitions
    facts: tuple[LogFacts, ...] = static(default=())

    def check(self, learner: Learner, task: Task) -> None:
        if type(learner).check_rewards is Learner.check_rewards:
            return  # spare building the task
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((learner, task))):
            with jax.ensure_compile_time_eval():  # `run` may be under a jit of its own
                spec = task.build(jax.random.key(0))[0].spec
                for facts in self.facts:
                    facts.check(learner, spec)

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        return jax.tree.map(jnp.asarray, self.rows)


class LogSource(Source):
    """Your own logs, one for each source."""

    logs: tuple[Path | pd.DataFrame | Log, ...] = setting(
        doc='Files, folders of Parquet files, or "minari:ID".', static=True
    )
    states: tuple[str | int, ...] | None = setting(
        None, doc="The logs' name for each of the task's states, in order.", static=True
    )
    actions: tuple[str | int, ...] | None = setting(None, doc="The same for actions.", static=True)
    columns: dict[str, str | list[str]] | None = setting(
        None, doc="The logs' header, or headers, for each role such as state.", static=True
    )

    def validate(self) -> None:
        Expected.of(self.columns)
        if not self.logs:
            raise UserError("logs must list at least one log.")

    def load(self, task: Task) -> StoredRows:
        spec = jax.eval_shape(lambda task: task.build(jax.random.key(0))[0].spec, task)
        states = _listed(self.states if spec.num_states else None, spec.num_states, "states")
        actions = _listed(self.actions, spec.num_actions, "actions")
        if not spec.num_actions:
            with jax.ensure_compile_time_eval():  # `run` may be under a jit of its own
                actions = task.build(jax.random.key(0))[0].spec.actions
        logs = read_logs(self.logs, self.columns, spec.horizon, spec.by_stage)
        rows, facts = to_rows(logs, spec, states, actions)
        # Without its folder, so that a stored sweep may be moved with its logs.
        return StoredRows(rows, tuple(x._replace(name=Path(x.name).name) for x in facts))


def _listed(names: tuple[str | int, ...] | None, size: int | None, kind: str) -> Space | None:
    if names is not None and not len(set(names)) == len(names) == size:
        raise UserError(
            f"`{kind}` must list {size} different names; it has {len(set(names))} in {len(names)}."
        )
    return None if names is None else Space.of(list(names))


def collect_logs(task: Task, source: Source, seed: int = 0) -> list[pd.DataFrame]:
    """The source data that a run with this seed starts with, as a log for each source."""
    task = task.load()
    rows = jax.device_get(_collect(Run(Learner(), task, source.load(task), seed)))
    return [to_frame(jax.tree.map(lambda x, m=m: x[m], rows)) for m in range(len(rows.weight))]


def to_frame(rows: Transitions) -> pd.DataFrame:
    """Rows [N] as a log with one row for each visit.

    A merged row has kept only the mean and variance of its rewards. Where they varied, its visits
    get two values that have the same mean and variance.
    """
    host: Any = jax.device_get(rows)
    if (total := host.weight.sum(dtype=np.int64)) > MOST_SAVED_ROWS:
        raise UserError(f"This log would have {total:,} rows; the limit is {MOST_SAVED_ROWS:,}.")
    visits = jax.tree.map(lambda column: column.repeat(host.weight, axis=0), host)
    rank = np.arange(total) - (host.weight.cumsum() - host.weight).repeat(host.weight)
    high = visits.weight // 2
    ratio = high / (visits.weight - high)
    offset = np.where(rank < high, np.sqrt(1 / np.where(high, ratio, 1)), -np.sqrt(ratio))

    def columns(name: str, obs: np.ndarray) -> dict[str, np.ndarray]:
        if obs.ndim == 1 and obs.dtype.kind == "i":
            return {name: obs}
        entries = obs.reshape(len(obs), int(np.prod(obs.shape[1:]))).T
        return {f"{name}_{index}": entry for index, entry in enumerate(entries)}

    timing = {} if visits.step is None else {"step": visits.step}
    if timing and _are_episodes(visits):
        timing = {"episode": (visits.step == 0).cumsum() - 1, **timing}
    return pd.DataFrame(
        {
            **timing,
            **columns("state", visits.obs),
            **columns("action", visits.action),
            "reward": (visits.reward + offset * np.sqrt(visits.reward_variance)).astype(np.float32),
            **columns("next_state", visits.next_obs),
            "terminated": visits.terminated,
        }
    )


def _are_episodes(rows: Any) -> bool:
    """Whether the rows are still whole episodes, one after another, and were not merged."""
    same = (rows.obs[1:] == rows.next_obs[:-1]).all(tuple(range(1, rows.obs.ndim)))
    follows = same & (np.diff(rows.step) == 1) & ~rows.terminated[:-1]
    return bool((follows | (rows.step[1:] == 0)).all() and not rows.step[:1].any())


def save_log(log: pd.DataFrame, path: str | Path) -> None:
    """Write a log as CSV, Parquet or npz, by the path's suffix."""
    path, file = Path(path), io.BytesIO()
    match path.suffix.lower():
        case ".csv":
            file.write(csv_bytes(log))
        case ".parquet":
            log.to_parquet(file, index=False)
        case ".npz":
            arrays: Any = {
                str(name): cells.to_numpy(None if pd.api.types.is_numeric_dtype(cells) else str)
                for name, cells in log.items()
            }
            np.savez_compressed(file, **arrays)
        case _:
            raise UserError(f"{path} must end in .csv, .parquet or .npz.")
    files.write(path.parent, {path.name: file.getvalue()})
