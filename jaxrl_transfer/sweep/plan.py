"""Decide what a sweep will compile and run. Every mistake is found here, before any compile."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_transfer.core.data import FIRST_CAPACITY
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.loop.growth import grown_capacity
from jaxrl_transfer.loop.run import Run, spaced_checkpoints
from jaxrl_transfer.sweep.config import Cell, Config
from jaxrl_transfer.sweep.jobs import MOST_COUNT
from jaxrl_transfer.sweep.program import code_as_run, program_for
from jaxrl_transfer.sweep.store import Entry, LaneKey, RunStore, digest
from jaxrl_transfer.sweep.tracing import Facts, Signature, Variant
from jaxrl_transfer.sweep.workers import Pool

MOST_AUTOMATIC_WIDTH = 16_384
"""Enough lanes to fill a large GPU; wider batches only make each stored step coarser."""

BYTES_A_CORE = 3 * 2**20
"""An accelerator pays once a batch is this large for each core that could run it instead.

Its launches take some 350 microseconds an episode however few the lanes. In that time a core plays
about 60 episodes of a lane whose estimate is 50 KB.
"""


@dataclasses.dataclass(eq=False)
class PlannedCell:
    """Attributes:
    run: Its run for seed 0, with NumPy leaves.
    key, source_key: Hashes of all that decides its results, and its source rows.
    largest_bytes: A lane's estimate, with storage at the largest that it is likely to reach.
    capacities: Those that storage may pass through.
    """

    cell: Cell
    run: Run
    signature: Signature
    facts: Facts
    key: str
    source_key: str | None
    checkpoints: tuple[int, ...]
    capacities: list[int]
    largest_bytes: int

    @functools.cached_property
    def leaves(self) -> list[np.ndarray]:
        return jax.tree.leaves(self.run)


Lane = tuple[PlannedCell, int]
"""A cell and a seed."""


@dataclasses.dataclass(eq=False)
class Batch:
    """Lanes that go on together, from their rows in a stored file or else from the start."""

    lanes: list[Lane]
    pool: Pool
    width: int
    stored: tuple[Entry, list[int]] | None = None

    @property
    def keys(self) -> list[LaneKey]:
        return [(cell.key, seed) for cell, seed in self.lanes]

    @property
    def checkpoints(self) -> tuple[int, ...]:
        return self.lanes[0][0].checkpoints

    @property
    def first_episode(self) -> int:
        return self.stored[0].header["episode"] if self.stored else 0

    @property
    def bytes(self) -> int:
        return self.width * max(cell.largest_bytes for cell, _ in self.lanes)

    @property
    def variant(self) -> Variant:
        first, *others = dict.fromkeys(cell for cell, _ in self.lanes)
        own = frozenset(
            index
            for index, leaf in enumerate(first.leaves if others else ())
            if leaf.ndim and any(cell.leaves[index] is not leaf for cell in others)
        )
        return Variant(first.signature, self.pool.platform, self.width, own)


@dataclasses.dataclass
class SweepPlan:
    """Attributes:
    finished: The lanes that are wholly stored, as batches with nothing left to run.
    """

    config: Config
    cells: list[PlannedCell]
    batches: list[Batch]
    finished: list[Batch]

    @property
    def lanes(self) -> int:
        return len(self.cells) * len(self.config.seed_list)

    @property
    def episodes(self) -> int:
        return sum(len(x.lanes) * x.checkpoints[-1] for x in (*self.batches, *self.finished))


def make_plan(config: Config, cells: list[Cell], pools: list[Pool], store: RunStore) -> SweepPlan:
    """Reads the store, and writes nothing."""
    host = _HostArrays()
    planned = [_plan_cell(config, cell, host) for cell in cells]
    if isinstance(config.checkpoints, int):
        _move_checkpoints(planned, store, config.seed_list[0])
    fresh: dict[Any, list[Lane]] = collections.defaultdict(list)
    stored: dict[tuple[Entry, Any], list[tuple[int, Lane]]] = collections.defaultdict(list)
    # Cells that differ only in a label, or in a setting that nothing reads, are run once.
    for cell in {(cell.key, cell.checkpoints): cell for cell in reversed(planned)}.values():
        kind = cell.signature, cell.checkpoints
        is_current = functools.cache(functools.partial(_has_current_code, cell.signature))
        for seed in config.seed_list:
            if place := store.furthest((cell.key, seed), cell.checkpoints, is_current):
                stored[place[0], kind].append((place[1], (cell, seed)))
            else:
                fresh[kind].append((cell, seed))
    order = {cell: index for index, cell in enumerate(planned)}
    # A file's lanes come together, so that it is read once.
    groups = [[x for (entry, _), lanes in stored.items() for x in _continued(entry, lanes, pools)]]
    for lanes in reversed(fresh.values()):
        lanes.sort(key=lambda lane: order[lane[0]])
        groups.append(list(_new_batches(lanes, config.batch_width, pools)))
    # Programs take turns, so that they compile side by side and the time left is steady.
    batches = [batch for turn in itertools.zip_longest(*groups) for batch in turn if batch]
    finished = [batch for batch in batches if batch.first_episode == batch.checkpoints[-1]]
    batches = [batch for batch in batches if batch.first_episode < batch.checkpoints[-1]]
    for batch in batches:
        _check_memory(batch)
    return SweepPlan(config, planned, batches, finished)


def count_compiles(batches: list[Batch]) -> tuple[int, int]:
    """The least and the most loops to compile: storage that grows compiles at each size."""
    sizes: dict[Variant, set[int]] = collections.defaultdict(set)
    for batch in batches:
        sizes[batch.variant].update(*{tuple(cell.capacities) for cell, _ in batch.lanes})
    return len(sizes), sum(map(len, sizes.values()))


def place_lanes(lanes: int, lane_bytes: int, pools: list[Pool]) -> tuple[Pool, int]:
    """A core is fastest on one lane, and an accelerator on all that fit in half its memory."""
    pool, cpu = pools[0], pools[-1]
    if cpu.platform == "cpu" and (pool is cpu or lanes * lane_bytes < cpu.jobs * BYTES_A_CORE):
        return cpu, 1
    most = max(1, min(MOST_AUTOMATIC_WIDTH, pool.memory // (2 * lane_bytes)))
    batches = math.ceil(lanes / most / pool.jobs) * pool.jobs
    return pool, math.ceil(lanes / batches)  # equal batches waste the least on padding


def _has_current_code(signature: Signature, entry: Entry) -> bool:
    ran_as = (entry.header[name] for name in ("platform", "width", "capacity"))
    try:
        return code_as_run(signature, *ran_as) == entry.header["code"]
    except UserError:  # storage of that size is now refused
        return False


def _new_batches(lanes: list[Lane], width: int | None, pools: list[Pool]) -> Iterator[Batch]:
    pool = pools[0]
    if width is None:
        pool, width = place_lanes(len(lanes), max(cell.largest_bytes for cell, _ in lanes), pools)
    for first in range(0, len(lanes), width):
        yield Batch(lanes[first : first + width], pool, width)


def _continued(entry: Entry, lanes: list[tuple[int, Lane]], pools: list[Pool]) -> Iterator[Batch]:
    """Stored lanes go on as they began, since a run's bits can depend on device and width."""
    lanes.sort(key=lambda lane: lane[0])
    header, cell = entry.header, lanes[0][1][0]
    pool = next((pool for pool in pools if pool.platform == header["platform"]), None)
    width = header["width"]
    if pool is None:
        pool, width = place_lanes(len(lanes), cell.largest_bytes, pools)
    size = len(lanes) if header["episode"] == cell.checkpoints[-1] else width
    for first in range(0, len(lanes), size):
        rows, chosen = zip(*lanes[first : first + size], strict=True)
        yield Batch(list(chosen), pool, width, (entry, list(rows)))


def _move_checkpoints(cells: list[PlannedCell], store: RunStore, seed: int) -> None:
    """Let stored runs go on. New cells follow those of their budget, so that their rows pair up."""
    by_budget: dict[int, tuple[int, ...]] = {}
    for cell in sorted(cells, key=lambda cell: (cell.key, seed) not in store.places):
        if (cell.key, seed) in store.places:
            moved = store.checkpoints_to_continue((cell.key, seed), np.array(cell.checkpoints))
            cell.checkpoints = tuple(moved.tolist())
            by_budget.setdefault(cell.cell.episodes, cell.checkpoints)
        else:
            cell.checkpoints = by_budget.get(cell.cell.episodes, cell.checkpoints)


def _plan_cell(config: Config, cell: Cell, host: "_HostArrays") -> PlannedCell:
    learner, task, source = map(host.convert, (cell.learner, cell.task, cell.source))
    run = Run(learner, task, source, np.int32(0))
    signature, leaves = Signature.of(run), jax.tree.leaves(run)
    lone = Variant(signature)
    try:
        facts = program_for(lone).facts
        if cell.episodes * facts.spec["horizon"] > MOST_COUNT:
            raise UserError(
                f"{cell.episodes:,} episodes of {facts.spec['horizon']} steps are more than the "
                f"{MOST_COUNT:,} steps that one run can count."
            )
        capacities = _capacities(facts, cell.episodes)
        largest = _largest_facts(lone, facts, capacities)
    except UserError as error:
        raise UserError(f"learners.{cell.label}: {error}") from None
    except OverflowError:  # an array with more entries than an index can count
        raise UserError(f"learners.{cell.label}: the task or source is too large.") from None

    def key(code: str | None, used: Sequence[int], leaves: Sequence[np.ndarray]) -> str:
        return digest([code or host.fresh, [host.hash(leaves[index]) for index in used]])

    source_key = None
    if collector := lone.collector:
        shared = leaves[len(leaves) - len(collector.signature.leaves) :]
        source_key = key(*program_for(collector).source_identity, shared)
    keys = [key(facts.code, facts.used, leaves), source_key]
    stops = tuple(spaced_checkpoints(config.checkpoints, cell.episodes).tolist())
    lane_bytes = max(largest.lane_bytes, largest.start_bytes)
    return PlannedCell(
        cell, run, signature, facts, digest(keys), source_key, stops, capacities, lane_bytes
    )


def _capacities(facts: Facts, episodes: int) -> list[int]:
    """Each capacity up to one that cannot fill, if every row took a slot until the task ran out."""
    sources, likely = math.prod(facts.sources["shape"]), facts.likely_slots
    first, most = (min(sources + n * facts.margin, likely or MOST_COUNT) for n in (1, episodes))
    found = [grown_capacity(FIRST_CAPACITY, first if facts.margin else 0, likely)]
    while facts.margin and found[-1] < most:
        found.append(grown_capacity(found[-1], found[-1] + 1, likely))
    return found


def _largest_facts(lone: Variant, first: Facts, capacities: list[int]) -> Facts:
    """Tracing the largest storage also brings out any limit of the learner's own."""
    if capacities[-1] == lone.capacity:
        return first
    try:
        return program_for(dataclasses.replace(lone, capacity=capacities[-1])).facts
    except UserError:
        if first.spec["num_states"]:  # equal rows share a slot, so the limit may never be met
            return first
        raise


def _check_memory(batch: Batch) -> None:
    cell = batch.lanes[0][0]
    # Storage on a finite task seldom reaches its largest, so there only the start must fit.
    sure = max(cell.facts.lane_bytes, cell.facts.start_bytes) * batch.width
    needed = sure if cell.facts.spec["num_states"] else batch.bytes
    if needed > batch.pool.memory:
        raise UserError(
            f"learners.{cell.cell.label}: one batch needs about {needed / 2**30:,.1f} GB, and the "
            f"limit here is {batch.pool.memory / 2**30:,.1f} GB. Make the task, source or batch "
            "smaller."
        )


class _HostArrays:
    """Leaves as NumPy arrays of the types that JAX will use. Equal ones become one object.

    Attributes:
        fresh: Stands for code that no hash can vouch for, so that no stored result matches it.
    """

    def __init__(self) -> None:
        self.fresh = uuid.uuid4().hex
        self._trees: dict[int, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._hashes: dict[int, str] = {}

    def convert(self, tree: Any) -> Any:
        if id(tree) not in self._trees:  # cells share their tasks and sources, which can be large
            self._trees[id(tree)] = jax.tree.map(self._convert_leaf, tree)
        return self._trees[id(tree)]

    def hash(self, leaf: np.ndarray) -> str:
        return self._hashes.get(id(leaf)) or _content_hash(leaf)

    def _convert_leaf(self, leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        array = self._arrays.setdefault(content := _content_hash(array), array)
        self._hashes[id(array)] = content
        return array


def _content_hash(array: np.ndarray) -> str:
    return digest([array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()])
