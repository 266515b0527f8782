"""Turn finished runs into the tables that the report reads."""

import platform
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxrl_transfer.core import settings, storage
from jaxrl_transfer.envs import shift
from jaxrl_transfer.envs.tabular import TabularMDP
from jaxrl_transfer.loop.run import Run, with_returns
from jaxrl_transfer.report.results import SCORES, Results
from jaxrl_transfer.sweep.config import owner
from jaxrl_transfer.sweep.plan import Plan, PlannedCell
from jaxrl_transfer.sweep.scheduler import Lane

MOST_MAPS = 20
"""Cells whose changed pairs are kept for the report's map."""


def gather(plan: Plan, lanes: dict[PlannedCell, list[Lane]], name: str) -> Results:
    keys = list(dict.fromkeys(key for cell in plan.cells for key in cell.cell.coordinates))
    cells = pd.DataFrame([{"learner": c.cell.label, **c.cell.coordinates} for c in plan.cells])
    for key in cells.columns[cells.dtypes.map(pd.api.types.is_object_dtype)]:  # one type a column
        cells[key] = cells[key].map(str, na_action="ignore")

    def labelled(tables: dict[int, pd.DataFrame]) -> pd.DataFrame:
        rows = pd.concat(tables)
        labels = cells.loc[rows.index.get_level_values(0)].reset_index(drop=True)
        return pd.concat([labels, rows.reset_index(drop=True)], axis=1)

    curves = labelled({i: _curves(cell, lanes[cell]) for i, cell in enumerate(plan.cells)})
    first, last = (
        ["learner", *keys, "seed", "episode", "samples", *SCORES],
        ["optimal_value", "failed"],
    )
    curves = curves[first + [column for column in curves if column not in first + last] + last]

    firsts = {i: lanes[cell][0] for i, cell in enumerate(plan.cells)}
    mapped = [i for i, lane in firsts.items() if lane.record.changed is not None][:MOST_MAPS]
    pairs = labelled({i: _pairs(firsts[i]) for i in mapped}) if mapped else pd.DataFrame()
    return Results(curves, pairs, _description(plan, name, keys))


def _curves(cell: PlannedCell, lanes: list[Lane]) -> pd.DataFrame:
    records = [lane.record.scores for lane in lanes]
    wanted = [np.searchsorted(scores["episode"], cell.checkpoints) for scores in records]
    columns = {}
    for name, example in sorted(records[0].items()):
        column = np.stack(
            [scores[name][rows] for scores, rows in zip(records, wanted, strict=True)]
        )
        columns[name] = column.astype(float if example.dtype.kind == "f" else example.dtype)
    with np.errstate(invalid="ignore"):
        columns = with_returns(columns, np)
    failed = columns["failed"].any(1)
    columns["failed"][failed] = True
    for name in SCORES:
        columns[name][failed] = np.nan
    seeds = np.repeat([lane.seed for lane in lanes], len(cell.checkpoints))
    table = pd.DataFrame({"seed": seeds} | {name: x.ravel() for name, x in columns.items()})
    # Other learners' rows leave a diagnostic empty, which NumPy's own types cannot say.
    whole = table.drop(columns=["seed", "episode", "samples", "failed"]).select_dtypes(
        exclude=float
    )
    return table.astype(
        {name: "boolean" if whole[name].dtype == bool else "Int64" for name in whole}
    )


def _pairs(lane: Lane) -> pd.DataFrame:
    belief = lane.record.changed
    assert belief is not None
    state, action = np.indices(belief.shape).reshape(2, -1)
    table = pd.DataFrame({"seed": lane.seed, "state": state, "action": action})
    table["p_changed"] = belief.ravel().astype(float)
    features, differs = _truth(lane.cell.run.replace(seed=np.int32(lane.seed)))
    collected = (lane.cell.cell.resolved["source"] or {}).get("collect") not in (None, "logs")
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


def _description(plan: Plan, name: str, keys: list[str]) -> dict[str, Any]:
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
                "batch_width": cell.width,
                "stored_in": cell.store.folder and cell.store.folder.name,
                **cell.cell.resolved,
            }
            for cell in plan.cells
        ],
        "batch_width": max(cell.width for cell in plan.cells),
        "devices": plan.machine.devices,
        "versions": {"python": platform.python_version(), **plan.machine.versions},
    }
