"""Turn finished runs into the tables that the report reads."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxrl_transfer.core import settings, storage
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.envs import shift
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.loop.run import Run, with_returns
from jaxrl_transfer.report.results import SCORES
from jaxrl_transfer.sweep.agents import SweepResults
from jaxrl_transfer.sweep.config import owner
from jaxrl_transfer.sweep.ledger import Ledger, by_cell
from jaxrl_transfer.sweep.plan import Batch, PlannedCell, SweepPlan
from jaxrl_transfer.sweep.program import is_built_in
from jaxrl_transfer.sweep.store import Arrays, Record
from jaxrl_transfer.sweep.workers import Pool

MOST_MAPS = 20
"""Cells whose changed pairs are kept for the report's map."""


def gather(plan: SweepPlan, ledger: Ledger, name: str, pools: list[Pool]) -> SweepResults:
    mapped = [cell for cell in plan.cells if ledger.changed(cell) is not None][:MOST_MAPS]
    maps = {cell: _pairs(cell, plan.config.seed_list[0], ledger.changed(cell)) for cell in mapped}
    pairs = _labelled(plan, maps) if maps else pd.DataFrame()
    return SweepResults(curves(plan, ledger), pairs, _description(plan, ledger, name, pools))


def curves(plan: SweepPlan, ledger: Ledger) -> pd.DataFrame:
    seeds = plan.config.seed_list
    return _curves(plan, {cell: _rows(ledger.scores(cell), seeds) for cell in plan.cells})


def new_rows(plan: SweepPlan, batch: Batch, record: Record, since: int) -> pd.DataFrame:
    """The rows of `curves` that a batch has reached after episode `since`."""
    wanted = np.isin(record.scores["episode"][0], batch.checkpoints)
    tables: dict[PlannedCell, pd.DataFrame] = {}
    for cell, (lanes, seeds) in by_cell(batch).items() if wanted.any() else ():
        rows = _rows({name: x[lanes][:, wanted] for name, x in record.scores.items()}, seeds)
        twins = (x for x in plan.cells if (x.key, x.checkpoints) == (cell.key, cell.checkpoints))
        tables |= dict.fromkeys(twins, rows[rows["episode"] > since])
    return _curves(plan, tables) if tables else pd.DataFrame()


def _labelled(plan: SweepPlan, tables: dict[PlannedCell, pd.DataFrame]) -> pd.DataFrame:
    """The tables one after another, each led by its cell's label and grid keys."""
    cells = pd.DataFrame([{"learner": c.cell.label, **c.cell.coordinates} for c in plan.cells])
    for key in cells.columns[cells.dtypes.map(pd.api.types.is_object_dtype)]:  # one type a column
        cells[key] = cells[key].map(str, na_action="ignore")
    index = {cell: number for number, cell in enumerate(plan.cells)}
    owners = np.repeat([index[cell] for cell in tables], [len(x) for x in tables.values()])
    rows = pd.concat(tables.values(), ignore_index=True)
    return pd.concat([cells.iloc[owners].reset_index(drop=True), rows], axis=1)


def _curves(plan: SweepPlan, tables: dict[PlannedCell, pd.DataFrame]) -> pd.DataFrame:
    table = _labelled(plan, tables)
    first = [*table.columns[: table.columns.get_loc("seed") + 1], "episode", "samples", *SCORES]
    last = ["optimal_value", "failed"]
    return table[first + [column for column in table if column not in first + last] + last]


def _rows(scores: Arrays, seeds: Sequence[int]) -> pd.DataFrame:
    """From scores [seeds, checkpoints]."""
    columns = {
        name: column.astype(float if column.dtype.kind == "f" else column.dtype)
        for name, column in sorted(scores.items())
    }
    with np.errstate(invalid="ignore"):
        columns = with_returns(columns, np)
    failed = columns["failed"].any(1)
    columns["failed"][failed] = True
    for name in SCORES:
        columns[name][failed] = np.nan
    each = np.repeat(np.array(seeds), columns["episode"].shape[1])
    table = pd.DataFrame({"seed": each} | {name: x.ravel() for name, x in columns.items()})
    # Other learners' rows leave a diagnostic empty, which NumPy's own types cannot say.
    whole = table.drop(columns=["seed", "episode", "samples", "failed"]).select_dtypes(
        exclude=float
    )
    return table.astype(
        {name: "boolean" if whole[name].dtype == bool else "Int64" for name in whole}
    )


def _pairs(cell: PlannedCell, seed: int, belief: Any) -> pd.DataFrame:
    state, action = np.indices(belief.shape).reshape(2, -1)
    table = pd.DataFrame({"seed": seed, "state": state, "action": action})
    table["p_changed"] = belief.ravel().astype(float)
    features, differs = _truth(Run(Learner(), cell.run.task, None, np.int32(seed)))
    collected = (cell.cell.resolved["source"] or {}).get("collect") not in (None, "logs")
    table["differs"] = (
        np.ravel(differs).astype(float) if collected and differs is not None else np.nan
    )
    on_plane = features is not None and features.shape[1] == 2
    table[["row", "column"]] = np.asarray(features, float)[state] if on_plane else np.nan
    return table


@jax.jit
def _truth(run: Run) -> tuple[Array | None, Array | None]:
    """The states' coordinates, and the pairs that really differ from every source."""
    target, sources = run.environments()
    if not isinstance(target, TabularMDP) or not isinstance(sources, TabularMDP):
        return target.spec.features, None

    def differs(source: TabularMDP) -> Array:
        same_reward = jnp.isclose(target.mean_reward, source.mean_reward, atol=shift.ROUNDING)
        return (shift.shifted_set(target, source) | ~same_reward).any(0)

    return target.features, jax.lax.map(differs, sources).all(0)


def _description(plan: SweepPlan, ledger: Ledger, name: str, pools: list[Pool]) -> dict[str, Any]:
    keys = dict.fromkeys(key for cell in plan.cells for key in cell.cell.coordinates)
    return {
        "format": storage.FORMAT_VERSION,
        "name": name,
        "config": settings.plain(plan.config),
        "grid_keys": {key: owner(key) for key in keys},
        "cells": [
            {
                "label": cell.cell.label,
                "coordinates": cell.cell.coordinates,
                "episodes": cell.cell.episodes,
                "batch_width": ledger.width(cell),
                "stored_as": cell.key,
                **cell.cell.resolved,
                "own_class": not is_built_in(cell.cell.learner),
                "spec": cell.facts.spec,
                "source_rows": cell.facts.sources,
            }
            for cell in plan.cells
        ],
        "batch_width": max(map(ledger.width, plan.cells)),
        "devices": [x for pool in pools if pool.platform in ledger.platforms for x in pool.devices],
        "versions": ledger.versions,
    }
