"""Decide what a sweep will compile and run. Every mistake is found here, before any compile."""

import collections
import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_transfer.core.data import FIRST_CAPACITY
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.core.settings import fields_of
from jaxrl_transfer.loop.run import Run, spaced_checkpoints
from jaxrl_transfer.sweep import store
from jaxrl_transfer.sweep.config import Cell, Config
from jaxrl_transfer.sweep.program import Layout, Program, check_budget, on_host, program_for
from jaxrl_transfer.sweep.workers import Machine

MOST_AUTOMATIC_WIDTH = 16_384
"""Enough lanes to fill a large GPU; wider batches only make each stored step coarser."""


@dataclasses.dataclass(eq=False)
class PlannedCell:
    """Attributes:
    run: Its run for seed 0, with NumPy leaves.
    arrays: Names the array leaves, which the lanes of one batch must share.
    """

    cell: Cell
    run: Run
    layout: Layout
    arrays: str
    code_digest: str | None
    width: int
    checkpoints: tuple[int, ...]
    store: store.CellStore
    lane_bytes: int


@dataclasses.dataclass
class Plan:
    config: Config
    cells: list[PlannedCell]
    machine: Machine

    @property
    def lanes(self) -> int:
        return len(self.cells) * len(self.config.seed_list)

    @property
    def compiles(self) -> int:
        """Programs to compile. Storage that grows compiles again at each new size."""
        return len({(cell.layout, cell.width) for cell in self.cells})

    @property
    def batch_bytes(self) -> int:
        return max(cell.width * cell.lane_bytes for cell in self.cells)

    @property
    def episodes(self) -> int:
        return len(self.config.seed_list) * sum(cell.checkpoints[-1] for cell in self.cells)


def make_plan(
    config: Config, cells: list[Cell], machine: Machine, workers: int, folder: Path | None
) -> Plan:
    """Reads the store at `folder`, if there is one, and writes nothing."""
    # Cells share their loaded tasks and sources, which can be large: convert and hash each once.
    trees = [(cell.learner, cell.task, cell.source) for cell in cells]
    distinct = {id(tree): tree for each in trees for tree in each}
    converted = {key: _Converted(tree) for key, tree in distinct.items()}
    parts = [[converted[id(tree)] for tree in each] for each in trees]
    runs = [
        Run(learner.tree, task.tree, source.tree, np.int32(0)) for learner, task, source in parts
    ]
    layouts = [Layout.of(run) for run in runs]
    arrays = [store.digest([part.arrays for part in each]) for each in parts]
    batchable = collections.Counter(zip(layouts, arrays, (c.episodes for c in cells), strict=True))

    planned = []
    for cell, each, run, layout, shared in zip(cells, parts, runs, layouts, arrays, strict=True):
        lone = _traced(cell, layout)
        code = lone.code_digest if any(part.from_outside for part in each) else None
        content = [store.REVISION, config.batch_width, *(part.digest for part in each)]
        files = store.CellStore(
            folder and folder / store.digest([*content, code] if code else content),
            plan=store.digest([cell.episodes, config.checkpoints]),
        )
        lane_bytes = lone.peak_bytes
        if lone.grows and machine.platform != "cpu":
            # The width is kept for good, so it must fit the storage at its largest.
            with contextlib.suppress(UserError):  # a learner's own limit, which may never be met
                lane_bytes = program_for(layout, 1, run.most_slots(cell.episodes)).peak_bytes
        lanes = batchable[layout, shared, cell.episodes] * len(config.seed_list)
        width = files.width(machine.platform) or config.batch_width
        width = width or automatic_width(machine, math.ceil(lanes / workers), lane_bytes)
        _check_memory(cell, width * lone.peak_bytes, machine)
        stops = tuple(spaced_checkpoints(config.checkpoints, cell.episodes).tolist())
        planned.append(
            PlannedCell(cell, run, layout, shared, code, width, stops, files, lane_bytes)
        )
    if isinstance(config.checkpoints, int):
        _move_checkpoints(planned)
    return Plan(config, planned, machine)


def _move_checkpoints(cells: list[PlannedCell]) -> None:
    """Let stored runs go on. New cells follow those of their budget, so that their rows pair up."""
    by_budget: dict[int, tuple[int, ...]] = {}
    for cell in sorted(cells, key=lambda cell: cell.store.is_empty):
        if cell.store.is_empty:
            cell.checkpoints = by_budget.get(cell.cell.episodes, cell.checkpoints)
        else:
            moved = cell.store.checkpoints_to_continue(np.array(cell.checkpoints))
            cell.checkpoints = tuple(moved.tolist())
            by_budget.setdefault(cell.cell.episodes, cell.checkpoints)


def automatic_width(machine: Machine, lanes: int, lane_bytes: int) -> int:
    """A CPU core is fastest on one lane, and an accelerator on all that fit in half its memory."""
    if machine.platform == "cpu":
        return 1
    most = max(1, min(MOST_AUTOMATIC_WIDTH, machine.memory // (2 * lane_bytes)))
    return math.ceil(lanes / math.ceil(lanes / most))  # equal batches waste the least on padding


def _traced(cell: Cell, layout: Layout) -> Program:
    try:
        program = program_for(layout, 1, FIRST_CAPACITY)
        check_budget(program, cell.episodes)
    except UserError as error:
        raise UserError(f"learners.{cell.label}: {error}") from None
    return program


def _check_memory(cell: Cell, needed: int, machine: Machine) -> None:
    if needed > machine.memory:
        raise UserError(
            f"learners.{cell.label}: one batch needs about {needed / 2**30:,.1f} GB, and the limit "
            f"here is {machine.memory / 2**30:,.1f} GB. Make the task, source or batch smaller."
        )


class _Converted:
    """A learner, task or source on the host, with hashes of all of it and of its arrays."""

    def __init__(self, tree: Any) -> None:
        self.tree = on_host(tree)
        self.digest = store.digest(store.describe(self.tree))
        has_arrays = any(leaf.ndim for leaf in jax.tree.leaves(self.tree))
        self.arrays = self.digest if has_arrays else ""
        self.from_outside = _from_outside(tree)


def _from_outside(node: Any) -> bool:
    """Whether the tree holds a user's own class, whose code can change with no setting changed."""
    if isinstance(node, PyTree):
        inside = type(node).__module__.startswith("jaxrl_transfer.")
        return not inside or _from_outside([getattr(node, f.name) for f in fields_of(type(node))])
    return isinstance(node, tuple | list) and any(map(_from_outside, node))
