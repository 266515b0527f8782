"""A run's three steps as exported programs, and all that can be known of them before compiling.

collect  a lane's source rows
start    its first state, from those rows
advance  its next episodes and their scores
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.extend
import jax.extend.mlir
import numpy as np
from jax import Array
from jax.interpreters import mlir

from jaxrl_transfer.core import settings, storage
from jaxrl_transfer.core.data import FIRST_CAPACITY, Transitions
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.runtime import traced_for
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.loop.growth import slots_needed
from jaxrl_transfer.loop.run import Run

Step = Literal["collect", "start", "advance"]

SPEC_ARRAYS = "features", "reward_bounds", "allowed"

CHECKPOINTS_A_CALL = 64
"""Fixed, so that neither episodes nor checkpoints are part of what is compiled."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """What runs must share to share a program: tree structure, and leaf shapes and types."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, run: Run) -> "Signature":
        leaves, structure = jax.tree.flatten(run)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


@dataclasses.dataclass(frozen=True)
class Variant:
    """One program of a signature.

    Attributes:
        platform: As `jax.export` names it: "cpu", "cuda", "rocm" or "tpu".
        own_arrays: The array leaves that differ between lanes. Each lane has its own scalars.
    """

    signature: Signature
    platform: str = "cpu"
    width: int = 1
    own_arrays: frozenset[int] = frozenset()
    capacity: int = FIRST_CAPACITY

    @property
    def by_lane(self) -> list[bool]:
        """For each leaf, whether it leads with a lane axis."""
        leaves = enumerate(self.signature.leaves)
        return [not shape or index in self.own_arrays for index, (shape, _) in leaves]

    @functools.cached_property
    def collector(self) -> "Variant | None":
        """The same with no learner, whose leaves come first; None if nothing is collected."""
        leaves = [jax.ShapeDtypeStruct(*leaf) for leaf in self.signature.leaves]
        run = jax.tree.unflatten(self.signature.structure, leaves)
        if run.source is None or not run.source.varies_by_seed:
            return None
        signature = Signature.of(run.replace(learner=Learner()))
        skipped = len(leaves) - len(signature.leaves)
        own = frozenset(index - skipped for index in self.own_arrays if index >= skipped)
        return Variant(signature, self.platform, self.width, own)


@dataclasses.dataclass(frozen=True)
class Facts:
    """What one lane's programs show. Every field is a JSON value.

    Attributes:
        code: A hash of all that they compute. None if they call back into Python, where no hash
            could see a change.
        used: The leaves that they read. No other can change a result.
        spec: The fields of the `Spec` that are not arrays.
        sources: The shape of the source rows, and which optional columns they have.
        margin: The slots that an episode may take; 0 if storage does not grow.
        most_edges: Of a tabular target and its sources; else 0.
        lane_bytes, start_bytes: Estimates for a lane's episodes, and for its first step.
    """

    code: str | None
    used: list[int]
    spec: dict[str, Any]
    sources: dict[str, Any]
    margin: int
    most_edges: int
    lane_bytes: int
    start_bytes: int

    @property
    def likely_slots(self) -> int:
        """A capacity that built-in learners do not outgrow on a tabular task; else 0."""
        return self.most_edges and self.most_edges + self.margin


class Tracer:
    """Traces each step of a variant once. All that goes in and out is named arrays, by lane."""

    def __init__(self, variant: Variant, rows: Callable[[], dict[str, Any]]) -> None:
        """`rows` gives the shapes that collecting ends in, which all learners share."""
        self.variant, self._rows = variant, rows
        self.function, self.export = functools.cache(self._function), functools.cache(self._export)
        shapes = zip(variant.signature.leaves, variant.by_lane, strict=True)
        self._leaves = [
            jax.ShapeDtypeStruct((variant.width,) * own + shape, dtype)
            for (shape, dtype), own in shapes
        ]

    def identity(self, *steps: Step) -> tuple[str | None, list[int]]:
        """`Facts.code` and `Facts.used` of these steps."""
        text, count, kept = hashlib.sha256(), len(self._leaves), []
        for exported in map(self.export, steps):
            if exported is None:
                return None, list(range(count))
            with mlir.make_ir_context():  # printed again, without the files and lines of its source
                module = exported.mlir_module_serialized
                text.update(str(jax.extend.mlir.deserialize_portable_artifact(module)).encode())
            kept.append(exported.module_kept_var_idx)
        used = sorted({index for step in kept for index in step if index < count})
        # Which step reads what, numbered so that a leaf which none reads changes nothing.
        reads = [[used.index(x) if x < count else count - x - 1 for x in step] for step in kept]
        text.update(repr(reads).encode())
        return text.hexdigest(), used

    def facts(self) -> Facts:
        jaxprs = [self.trace(step).jaxpr.jaxpr for step in ("start", "advance")]
        arguments = [sum(_bytes(var.aval) for var in jaxpr.invars) for jaxpr in jaxprs]
        largest = [max(_value_bytes(jaxpr), default=0) for jaxpr in jaxprs]
        return Facts(
            *self.identity("start", "advance"),
            **self._found,
            lane_bytes=3 * arguments[1] + 4 * largest[1],
            start_bytes=sum(arguments) + 4 * largest[0],
        )

    def trace(self, step: Step) -> Any:
        function, arguments = self.function(step)
        with traced_for(self.variant.platform):
            return function.trace(*arguments)

    def _function(self, step: Step) -> tuple[Any, tuple[Any, ...]]:
        """The jitted step, and the shapes of its arguments."""
        axes = [0 if own else None for own in self.variant.by_lane]
        if step == "collect":
            return self._over_lanes(self._collect, axes), (self._leaves,)
        if step == "start":
            return self._over_lanes(self._start, axes, 0), (self._leaves, self._rows())
        state = shapes_of(self.trace("start").out_info[0])
        counters = (jax.ShapeDtypeStruct((size,), np.int32) for size in (2, CHECKPOINTS_A_CALL))
        advance = self._over_lanes(self._advance, axes, 0, None, None)
        return advance, (self._leaves, state, *counters)

    def _export(self, step: Step) -> jax.export.Exported | None:
        """None for a program that only this process can run, as one with a host callback is."""
        self.trace(step)  # any mistake is raised here
        function, arguments = self.function(step)
        try:
            with traced_for(self.variant.platform):
                return jax.export.export(function, platforms=[self.variant.platform])(*arguments)
        except (NotImplementedError, ValueError):
            return None

    def _run(self, leaves: list[Array]) -> Run:
        return jax.tree.unflatten(self.variant.signature.structure, leaves)

    def _collect(self, leaves: list[Array]) -> dict[str, Array]:
        return {name: x for name, x in vars(self._run(leaves).collected()).items() if x is not None}

    def _start(self, leaves: list[Array], rows: dict[str, Any]) -> tuple[dict[str, Array], Array]:
        run = self._run(leaves)
        sources = Transitions(**dict[str, Any](step=None) | rows) if rows else run.collected()
        progress = run.start(self.variant.capacity, sources)
        named, self._structure = storage.named_leaves(progress), jax.tree.structure(progress)
        self._names = list(named)
        tasks = [task for task in run.environments() if task is not None]
        for name in SPEC_ARRAYS:  # kept for an agent made from this run, if the state lacks them
            if getattr(tasks[0].spec, name) is not None and f".state.spec.{name}" not in named:
                named[f".spec.{name}"] = getattr(tasks[0].spec, name)
        grows = run.learner.slots_used(progress.state) is not None
        self._found: dict[str, Any] = {
            "spec": tasks[0].spec.sizes,
            "sources": {
                "shape": settings.plain(sources.weight.shape),
                "have": ["step"] * (sources.step is not None)
                + ["ratio"] * run.learner.uses_known_ratio,
            },
            "margin": run.slots_an_episode() * grows,
            "most_edges": sum(x.successor.size for x in tasks if isinstance(x, TabularMDP)),
        }
        return named, slots_needed(run.learner, progress.state, self._found["margin"])

    def _advance(
        self, leaves: list[Array], state: dict[str, Array], span: Array, checkpoints: Array
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        run = self._run(leaves)
        before = jax.tree.unflatten(self._structure, [state[name] for name in self._names])
        after, episode, scores = run.advance(
            before, span[0], span[1], checkpoints, self.variant.capacity
        )
        news = {
            "needed": slots_needed(run.learner, after.state, self._found["margin"]),
            "episode": episode,
            "played": after.played - before.played,
            "scores": scores,
        }
        changed = run.learner.changed(after.state)
        news |= {} if changed is None else {"changed": changed}
        return state | storage.named_leaves(after), news

    def _over_lanes(self, function: Callable[..., Any], *axes: Any) -> Any:
        # Lanes whose storage grows must pause together, which only `vmap` makes them do.
        together = self.variant.platform != "cpu" or (function == self._advance and self._grows)
        if self.variant.width > 1 and together:
            return jax.jit(jax.vmap(function, axes, axis_size=self.variant.width))

        # A lone lane keeps real branches and in-place updates, and compiles to one loop.
        @functools.wraps(function)
        def in_turn(*arguments: Any) -> Any:
            def lane(index: Any) -> Any:
                def own(axis: int | None, tree: Any) -> Any:
                    return tree if axis is None else jax.tree.map(lambda x: x[index], tree)

                return function(*jax.tree.map(own, axes, arguments, is_leaf=lambda x: x is None))

            if self.variant.width > 1:
                return jax.lax.map(lane, jax.numpy.arange(self.variant.width))
            return jax.tree.map(lambda x: jax.numpy.asarray(x)[None], lane(0))

        return jax.jit(in_turn)

    @property
    def _grows(self) -> bool:
        return self._found["margin"] > 0


def shapes_of(tree: Any, sharding: Any = None) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "shape") else 0


def _value_bytes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield sum(_bytes(var.aval) for var in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _value_bytes(inner)
