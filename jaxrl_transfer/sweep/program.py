"""Compiled programs, and the unit of work that a thread or a cluster's worker runs with them."""

import dataclasses
import functools
import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.extend
import numpy as np
from jax import Array

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.data import FIRST_CAPACITY
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.runtime import compiler_options
from jaxrl_transfer.loop.growth import grown_capacity
from jaxrl_transfer.loop.run import Progress, Run

Arrays = dict[str, np.ndarray]

CHECKPOINTS_A_CALL = 64
"""Fixed, so that neither episodes nor checkpoints are part of what is compiled."""
MOST_COUNT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """What runs must share to share a program: tree structure, and leaf shapes and types."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, run: Run) -> "Layout":
        leaves, structure = jax.tree.flatten(run)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def on_host(tree: Any) -> Any:
    """The tree with NumPy leaves of the types that JAX will use."""

    def convert(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(convert, tree)


class Program:
    """`Run.start` and `Run.advance` for `width` lanes. Creating one traces; running one compiles.

    Each lane has its own scalars, and all share the arrays. Outputs lead with a lane axis.
    """

    def __init__(self, layout: Layout, width: int, capacity: int, device: Any = None) -> None:
        self.layout, self.width, self.capacity = layout, width, capacity
        self._locks = {"start": threading.Lock(), "advance": threading.Lock()}
        self.compiled: dict[str, Any] = {}
        sharding = device and jax.sharding.make_single_device_sharding(device)

        def like(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        leaves = [like(shape or (width,), dtype) for shape, dtype in layout.leaves]
        axes = [None if shape else 0 for shape, _ in layout.leaves]
        self._start = jax.jit(self._over_lanes(self._start_lane, axes)).trace(leaves)
        self.state = {name: like(x.shape, x.dtype) for name, x in self._start.out_info[0].items()}
        counters = like((2,), np.int32), like((CHECKPOINTS_A_CALL,), np.int32)
        advance = self._over_lanes(self._advance_lane, axes, 0, None, None)
        self._advance = jax.jit(advance).trace(leaves, self.state, *counters)

    def executable(self, step: Literal["start", "advance"]) -> Any:
        """Compiled on first use. Threads that arrive together compile it once."""
        with self._locks[step]:
            if step not in self.compiled:
                traced = self._start if step == "start" else self._advance
                self.compiled[step] = traced.lower().compile(compiler_options())
        return self.compiled[step]

    def arguments(self, runs: Sequence[Run]) -> list[np.ndarray]:
        columns = zip(*map(jax.tree.leaves, runs), strict=True)
        return [lanes[0] if lanes[0].ndim else np.stack(lanes) for lanes in columns]

    @functools.cached_property
    def peak_bytes(self) -> int:
        """An estimate from shapes alone: arguments, copies of the state, and the largest values."""
        jaxprs = [traced.jaxpr.jaxpr for traced in (self._start, self._advance)]
        arguments = sum(_bytes(var.aval) for var in jaxprs[1].invars)
        return 3 * arguments + 4 * max(size for jaxpr in jaxprs for size in _value_bytes(jaxpr))

    @functools.cached_property
    def code_digest(self) -> str:
        """Changes when anything that the run computes does, constants and helpers included."""
        text = "".join(
            traced.lower(lowering_platforms=("cpu",)).as_text()
            for traced in (self._start, self._advance)
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def _start_lane(self, leaves: list[Array]) -> tuple[dict[str, Array], Array]:
        run = jax.tree.unflatten(self.layout.structure, leaves)
        progress = run.start(self.capacity)
        self._progress_structure = jax.tree.structure(progress)
        named = storage.named_leaves(progress)
        self._names = list(named)
        self.horizon = jax.eval_shape(lambda run: run.environments()[0].spec, run).horizon
        self.grows = jax.eval_shape(run.learner.slots_used, progress.state) is not None
        return named, _slots_needed(run, progress)

    def _advance_lane(
        self, leaves: list[Array], state: dict[str, Array], span: Array, checkpoints: Array
    ) -> tuple[Any, ...]:
        run = jax.tree.unflatten(self.layout.structure, leaves)
        progress = jax.tree.unflatten(self._progress_structure, [state[n] for n in self._names])
        progress, episode, scores = run.advance(progress, *span, checkpoints, self.capacity)
        changed = run.learner.changed(progress.state)
        return (
            storage.named_leaves(progress),
            _slots_needed(run, progress),
            episode,
            scores,
            changed,
        )

    def _over_lanes(self, function: Callable[..., Any], *axes: Any) -> Callable[..., Any]:
        if self.width > 1:
            return jax.vmap(function, axes)

        # No vmap: a lone lane keeps real branches and in-place updates, and compiles to one loop.
        @functools.wraps(function)
        def lone(*arguments: Any) -> Any:
            def unbatched(axis: int | None, tree: Any) -> Any:
                return tree if axis is None else jax.tree.map(lambda x: x[0], tree)

            arguments = jax.tree.map(unbatched, axes, arguments, is_leaf=lambda x: x is None)
            return jax.tree.map(lambda x: x[None], function(*arguments))

        return lone


_PROGRAMS: dict[tuple[Any, ...], Program] = {}
_TRACING = threading.Lock()


def program_for(layout: Layout, width: int, capacity: int, device: int = 0) -> Program:
    """The process's one program for these arguments. `device` indexes its local devices."""
    key = layout, width, capacity, device
    if key not in _PROGRAMS:
        with _TRACING:
            if key not in _PROGRAMS:
                _PROGRAMS[key] = Program(layout, width, capacity, jax.local_devices()[device])
    return _PROGRAMS[key]


def compiled_programs() -> list[Program]:
    return [program for program in _PROGRAMS.values() if "advance" in program.compiled]


def forget_programs() -> None:
    """Drop every program, so that code which has changed since is traced again."""
    _PROGRAMS.clear()


@dataclasses.dataclass
class Job:
    """One compiled call: a full batch of runs, from `episode` towards `until`.

    Attributes:
        state: None for runs that have not started.
        checkpoints: The next ones, after `episode`.
        code_digest: What the runs must trace to, if they hold a user's own classes.
    """

    runs: list[Run]
    state: Arrays | None
    capacity: int
    episode: int
    until: int
    checkpoints: Sequence[int]
    code_digest: str | None


@dataclasses.dataclass
class Outcome:
    """Attributes:
    capacity: What the next job needs, which may be more than `state` has.
    scores: [lanes, checkpoints passed] for each score.
    seconds: The time that the episodes took, without compiling or collecting source data.
    """

    state: Arrays
    capacity: int
    episode: int
    scores: Arrays
    changed: np.ndarray | None
    played: int
    seconds: float


def work(job: Job, device: int = 0) -> Outcome:
    layout, capacity, state = Layout.of(job.runs[0]), job.capacity, job.state
    if job.code_digest and job.code_digest != program_for(layout, 1, FIRST_CAPACITY).code_digest:
        raise UserError("A worker has another version of your classes or of JAX. Restart it.")
    program = program_for(layout, len(job.runs), capacity, device)
    arguments = program.arguments(job.runs)
    while state is None:
        state, needed = program.executable("start")(arguments)
        if (enough := grown_capacity(capacity, int(np.max(needed)))) > capacity:
            state, capacity = None, enough
            program = program_for(layout, len(job.runs), capacity, device)
    state = {name: storage.padded(state, name, like) for name, like in program.state.items()}

    stops = np.full(CHECKPOINTS_A_CALL, MOST_COUNT, np.int32)
    ahead = job.checkpoints[:CHECKPOINTS_A_CALL]
    stops[: len(ahead)] = ahead
    span = np.array([job.episode, min(job.until, ahead[-1])], np.int32)
    advance, before = program.executable("advance"), state[".played"]
    began = time.perf_counter()
    outputs = jax.block_until_ready(advance(arguments, state, span, stops))
    seconds = time.perf_counter() - began
    state, needed, reached, scores, changed = jax.tree.map(np.asarray, outputs)
    assert state is not None
    passed = (stops <= reached[0]).sum()
    scores = {name: column[:, :passed] for name, column in scores.items()}
    played = int((state[".played"] - before).max())
    capacity = grown_capacity(capacity, int(needed.max()))
    return Outcome(state, capacity, int(reached[0]), scores, changed, played, seconds)


def check_budget(program: Program, episodes: int) -> None:
    if episodes * program.horizon > MOST_COUNT:
        raise UserError(
            f"{episodes:,} episodes of {program.horizon} steps are more than the "
            f"{MOST_COUNT:,} steps that one run can count."
        )


def _slots_needed(run: Run, progress: Progress) -> Array:
    used = run.learner.slots_used(progress.state)
    return jax.numpy.int32(0) if used is None else used + run.slots_an_episode()


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "shape") else 0


def _value_bytes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield sum(_bytes(var.aval) for var in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _value_bytes(inner)
