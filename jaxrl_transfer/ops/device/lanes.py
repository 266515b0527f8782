"""What needs care when runs share a `vmap`, or differs by device: branches, loops and LAPACK."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.runtime import at_this_precision, traced_for

T = TypeVar("T")

MOST_UNROLLED = 32
"""The longest loop that an accelerator unrolls whole. Compiling takes time in proportion."""

FEW_ACTIONS = 8

SMALL_TABLE = 256
"""Entries of a table that is sooner computed again than stored."""

LARGE_TABLE = 2**15
"""Entries of a table whose lanes are best taken in turn on a CPU."""


def by_device(*arguments: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """One of two forms of the same computation, chosen when the program is lowered."""
    if platform := traced_for.value:
        return (cpu if platform == "cpu" else accelerator)(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def scan(step: Callable[..., Any], first: Any, inputs: Any, reverse: bool = False) -> Any:
    """`lax.scan` of a small step, unrolled on an accelerator, where launches would outweigh it."""
    length = len(jax.tree.leaves(inputs)[0])

    def unrolled(turns: int) -> Callable[[], Any]:
        return lambda: jax.lax.scan(step, first, inputs, reverse=reverse, unroll=turns)

    turns = length if length <= MOST_UNROLLED else MOST_UNROLLED // 4
    return by_device(cpu=unrolled(1), accelerator=unrolled(turns))


def settled(values: T) -> T:
    """`values`, which an accelerator computes once and together, and not again for each use."""
    return by_device(values, cpu=lambda x: x, accelerator=jax.lax.optimization_barrier)


def stored(table: Array) -> Array:
    """`table`, which a CPU computes once and in this order, and does not fuse into its uses.

    XLA would else turn it again in each use, in loops that it cannot vectorise. It fuses across a
    barrier, but not across a branch.
    """

    def through_branch(table: Array) -> Array:
        flat = table.ravel()
        either_way = any_lane(flat[0] > flat[-1])
        return jax.lax.cond(either_way, jnp.copy, jnp.copy, flat).reshape(table.shape)

    if table.size <= SMALL_TABLE:
        return table
    return by_device(table, cpu=through_branch, accelerator=lambda x: x)


def together(*rows: Array) -> tuple[Array, ...]:
    """Arrays of one shape and type, which an accelerator then computes in one kernel."""

    def stacked(*rows: Array) -> tuple[Array, ...]:
        table = jax.lax.optimization_barrier(jnp.stack(rows))
        return tuple(table[index] for index in range(len(rows)))

    return by_device(*rows, cpu=lambda *rows: rows, accelerator=stacked)


def over_actions(combine: Any, table: Array) -> Array:
    """Reduce axis 0 by a ufunc. An accelerator fuses whole-row operations, not a reduction."""
    if len(table) > FEW_ACTIONS:  # a CPU does not vectorise a long one that is fused with its terms
        return combine.reduce(stored(table))
    return by_device(
        table, cpu=combine.reduce, accelerator=functools.partial(functools.reduce, combine)
    )


def write_rows(write: Callable[[T, Any], T], tables: T, rows: Any) -> T:
    """`write(tables, rows)`, for indexed writes whose order does not matter.

    A CPU takes the rows one at a time, since a scatter would keep its loop from being one kernel.
    """

    def one_at_a_time(tables: T, rows: Any) -> T:
        return jax.lax.scan(lambda tables, row: (write(tables, row), None), tables, rows)[0]

    return by_device(tables, rows, cpu=one_at_a_time, accelerator=write)


def segment_sum(terms: Array, segment: Array, count: int) -> Array:
    """`jax.ops.segment_sum` of short segments, whose result no order of addition can change.

    To promise that for floats, a GPU sorts them and makes a dozen passes. Integers need neither.
    """
    plain = functools.partial(jax.ops.segment_sum, num_segments=count)
    if terms.dtype != jnp.float32:
        return plain(terms, segment)

    @jax.custom_jvp
    def in_fixed_point(terms: Array, segment: Array) -> Array:
        largest = jax.ops.segment_max(jnp.abs(terms), segment, count)
        unit = (largest * plain(jnp.ones_like(segment), segment).clip(1) / 2**30).clip(2.0**-120)
        return unit * plain(jnp.rint(terms / lane_entry(unit, segment)).astype(jnp.int32), segment)

    in_fixed_point.defjvps(lambda change, _, terms, segment: plain(change, segment), None)
    return by_device(terms, segment, cpu=plain, accelerator=in_fixed_point)


@jax.custom_batching.custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether `flag` holds in any lane of the enclosing `vmap`s; `flag` itself outside one."""
    return flag


@any_lane.def_vmap
def _any_lane_rule(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_lane(flag.any(axis=0)), False


def entry(table: Array, index: Array) -> Array:
    """`table[index]` for an index that is not negative: the one kind of read that XLA fuses."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


@jax.custom_jvp
def lane_entry(table: Array, index: Array) -> Array:
    """`entry` of a flat table that each lane has its own of."""
    return _lane_entry(table, index)


lane_entry.defjvps(lambda change, _, table, index: entry(change, index.astype(jnp.int32)), None)


@jax.custom_batching.custom_vmap
def _lane_entry(table: Array, index: Array) -> Array:
    return entry(table, index.astype(jnp.int32))


@_lane_entry.def_vmap
def _lane_entry_rule(size: int, batched: Any, table: Array, index: Array) -> tuple[Array, bool]:
    """Lay the tables end to end, or XLA would store a lane's number beside every index."""
    if not batched[0]:
        return _lane_entry(table, index), True
    index = (index if batched[1] else jax.lax.broadcast(index, [size])).astype(jnp.int32)
    if table.size >= 2**31:
        return jax.vmap(entry)(table, index), True
    length = table.shape[1]
    first = length * jax.lax.broadcasted_iota(jnp.int32, index.shape, 0)
    return _lane_entry(table.ravel(), first + index.clip(0, length - 1)), True


def when(flag: Array | bool, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds, else `otherwise`.

    Under `vmap`, `lax.cond` always runs both sides. This skips `compute` if no lane needs it.
    """

    if isinstance(flag, bool):
        return compute() if flag else otherwise

    def selected() -> T:
        return jax.tree.map(lambda new, old: jnp.where(flag, new, old), compute(), otherwise)

    return jax.lax.cond(any_lane(flag), selected, lambda: otherwise)


def either(flag: Array, rare: Callable[[], T], usual: Callable[[], T]) -> T:
    """`rare()` where `flag` holds, else `usual()`, which only a CPU skips if no lane needs it.

    On an accelerator each branch is a wait for the host.
    """

    def skipping() -> T:
        unused = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced))
        return when(~flag, traced, unused)

    traced = jax.jit(usual)
    return when(flag, rare, by_device(cpu=skipping, accelerator=traced))


def in_cache(function: Callable[..., T], table: Array, *more: Any) -> T:
    """`function(table, *more)`. If each lane has a large table, a CPU takes the lanes in turn.

    A batch would go through main memory at every pass, where one table stays in the cache.
    """
    if jnp.size(table) < LARGE_TABLE:
        return function(table, *more)
    function = at_this_precision(function)  # a `vmap` outside a `jit` traces it again
    whole = jax.custom_batching.custom_vmap(function)

    @whole.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> Any:
        def lane(index: Array) -> T:
            return whole(
                *jax.tree.map(lambda own, x: x[index] if own else x, batched, [*arguments])
            )

        if batched[0]:
            found = jax.lax.map(lane, jnp.arange(size))
        else:
            found = jax.vmap(function, jax.tree.map(lambda own: 0 if own else None, batched))(
                *arguments
            )
        return found, jax.tree.map(lambda _: True, found)

    # JAX cannot differentiate a custom `vmap` rule in reverse, so derivatives bypass it.
    on_cpu = jax.custom_jvp(lambda *arguments: whole(*arguments))
    on_cpu.defjvp(functools.partial(jax.jvp, function))
    return by_device(table, *more, cpu=on_cpu, accelerator=function)


def unbatched_on_cpu(factorise: Callable[[Any], T], matrix: Any) -> T:
    """`factorise(matrix)`, which a CPU runs one lane at a time under any `vmap`.

    jaxlib 0.10 shares a batch of LAPACK calls among its threads and blocks one to wait for them.
    When every thread does so at once, as in a sweep, the process hangs.
    """
    factorise = at_this_precision(factorise)  # a `vmap` outside a `jit` traces it again
    one_at_a_time = jax.custom_batching.sequential_vmap(lambda matrix: factorise(matrix))
    return by_device(matrix, cpu=one_at_a_time, accelerator=factorise)
