"""A few slots for each pair's successors, so that a backup gathers and need not scatter.

A scatter is scalar work on a CPU, and on a GPU its sum has no fixed order.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.ops.device.edges import (
    FEW_ROWS,
    DenseEdges,
    Edges,
    SparseEdges,
    at_stage,
    numbered,
)
from jaxrl_transfer.ops.device.lanes import lane_entry, settled, stored

WIDTH = 4
"""Slots in a column: enough for a grid."""
MOST_NARROW_STATES = 32
"""The bits of a word, in which `of_dense` marks a pair's successors."""


class SlotEdges(Edges):
    """Edge arrays are [T, K, C]. Column `action * S + state` has a pair's first K successors.

    A pair with more takes extra columns as it needs them, so memory follows the edges seen.

    Attributes:
        filled: Whether each slot holds an edge.
        extra: Each extra column's pair, and in place of a successor its number within that pair.
    """

    successor: Array
    filled: Any = None
    extra: Any = None

    @classmethod
    def empty(cls, pairs: tuple[int, int, int], capacity: int) -> Self:
        stages, states, actions = pairs
        most = states * actions * ((states - 1) // WIDTH)
        extra = SparseEdges.empty(pairs, max(min(capacity // 2, most), 1))
        slots = jnp.zeros((stages, WIDTH, states * actions + extra.shape[1]), jnp.int32)
        return cls(pairs, slots, slots.astype(bool), extra)

    @classmethod
    def of_dense(cls, dense: DenseEdges, moves: Array) -> tuple[Self, Array, Array]:
        """A layout to plan on, `moves` [D, ...] on it, and whether that leaves any edge out.

        Sources get one slot more, since a wall in one task may be a way on in another.
        """
        stages, states, columns = dense.shape
        bit = jnp.uint32(1) << jnp.arange(states, dtype=jnp.uint32)[:, None]
        seen = functools.reduce(jnp.maximum, moves) > 0
        left, listed = [jnp.where(seen, bit, 0).sum(1)], []
        for _ in range(WIDTH + (len(moves) > 1)):
            lowest = jax.lax.population_count(~left[-1] & (left[-1] - 1))
            listed.append(jnp.minimum(lowest, states - 1).astype(jnp.uint8))
            left.append(left[-1] & (left[-1] - 1))
        successor = settled(jnp.stack(listed, 1))
        row = jnp.arange(len(moves) * stages).reshape(-1, stages, 1, 1) * states + successor
        counts = lane_entry(moves.ravel(), row * columns + jnp.arange(columns))
        return cls(dense.pairs, successor), counts * (jnp.stack(left[:-1], 1) > 0), left[-1].any()

    def without_extra(self, moves: Array) -> tuple[Self, Array, Array]:
        """As `of_dense`."""
        first = type(self)(self.pairs, self.successor[..., : self._first])
        return first, moves[..., : self._first], self.extra.size.any()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.successor.shape

    @property
    def pair(self) -> Array:
        """Of each slot."""
        own = jnp.broadcast_to(jnp.arange(self._first), (self.pairs[0], self._first))
        return jnp.broadcast_to(jnp.hstack([own, self.extra.pair])[:, None], self.shape)

    @property
    def slots_used(self) -> Array:
        """Two for an extra column, of which one is booked once the column before it is full.

        So, as the drivers expect, an edge takes one at most.
        """
        size = self.extra.size
        return (size + jnp.maximum(size, self.filled[:, -1].sum(-1))).max()

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        return stored(self._by_pair(_dot(at_stage(weights, h), self._following(h, values)), h))

    def moments(self, weights: Array, h: Array, values: Array) -> tuple[Array, Array]:
        weights, following = at_stage(weights, h), self._following(h, values)
        mean, square = _dot(weights, following), _dot(weights, [x**2 for x in following])
        return self._by_pair(mean, h), self._by_pair(square, h)

    def expect_of(self, weights: Array, h: Array, values: Array, actions: Array) -> Array:
        if self.extra is not None:
            return super().expect_of(weights, h, values, actions)
        column = actions * len(actions) + jnp.arange(len(actions))

        def chosen(table: Array) -> list[Array]:
            return [lane_entry(row, column) for row in at_stage(table, h)]

        return _dot(chosen(weights), [lane_entry(values, x) for x in chosen(self.successor)])

    def total(self, on_edges: Array) -> Array:
        return jax.vmap(self._by_pair)(on_edges.sum(1), jnp.arange(len(on_edges))).mT

    def spread(self, on_pairs: Array) -> Array:
        """Each pair's entry of [T, S, A], on all of its edges."""
        columns = stored(on_pairs.mT.reshape(len(on_pairs), -1))
        if self.extra is not None:
            columns = jnp.hstack([columns, self.extra.spread(on_pairs)])
        return jnp.broadcast_to(columns[:, None], self.shape)

    def locate(
        self, stage: Array, state: Array, action: Array, successor: Array, wanted: Array
    ) -> tuple[Self, tuple[Array, ...]]:
        """The layout with these [N] edges in it, and their index."""
        (stages, width, columns), pair = self.shape, action * self.pairs[1] + state
        find = self._find_few if len(pair) <= FEW_ROWS else self._find_many
        number, new = find(stage, pair, successor, wanted)
        unlisted = wanted & (number >= width * columns)

        # A pair's new edges have consecutive numbers, and go after those that it has.
        least = jnp.full((stages, self._first), 2**31 - 1)
        least = least.at[stage, pair].min(jnp.where(new, number, 2**31 - 1))[stage, pair]
        place = self.total(self.filled.astype(jnp.int32))[stage, state, action] + number - least
        beyond = unlisted & (place >= width)
        extra, (_, column) = self.extra.locate(stage, state, action, place // width, beyond)
        column = jnp.where(beyond, self._first + column, pair)
        row = jnp.where(unlisted, place % width, number // columns)
        column = jnp.where(unlisted, column, number % columns)

        written = stage, jnp.where(new, row, width), column  # writes past the end vanish
        successors = self.successor.at[written].set(successor, mode="drop")
        filled = self.filled.at[written].set(True, mode="drop")
        return type(self)(self.pairs, successors, filled, extra), (stage, row, column)

    @property
    def _first(self) -> int:
        """How many columns are not extra."""
        return self.pairs[1] * self.pairs[2]

    def _find_few(self, stage: Array, pair: Array, successor: Array, wanted: Array) -> Any:
        """`numbered`, with slots counted along the rows."""
        _, width, columns = self.shape
        size, held = width * columns, jnp.where(self.filled, self.successor, -1)

        def slot(held: Array, column: Array) -> Array:
            found = (
                jnp.where(held[:, k] == successor[:, None], k * columns + column, size)
                for k in range(width)
            )
            return functools.reduce(jnp.minimum, found)

        first = slot(held[stage, :, pair][..., None], pair[:, None])[:, 0]
        extra = slot(
            at_stage(held[..., self._first :], stage).reshape(-1, width, columns - self._first),
            jnp.arange(self._first, columns),
        )
        extra = jnp.where(at_stage(self.extra.pair, stage) == pair[:, None], extra, size)
        return numbered(jnp.minimum(first, extra.min(-1)), size, stage, pair, successor, wanted)

    def _find_many(self, *rows: Array) -> Any:
        tables = self.pair, self.successor, self.filled
        pair, successor, filled = (table.reshape(len(table), -1) for table in tables)
        size = jnp.full(len(filled), filled.shape[1])
        return SparseEdges(self.pairs, pair, successor, size).find_many(filled, *rows)

    def _following(self, h: Array, values: Array) -> list[Array]:
        return [lane_entry(values, row) for row in at_stage(self.successor, h)]

    def _by_pair(self, columns: Array, h: Array) -> Array:
        first = columns[: self._first].reshape(self.pairs[:0:-1])
        if self.extra is None:
            return first
        return first + self.extra.sum_by_pair(columns[self._first :], h)


def _dot(weights: Any, values: list[Array]) -> Array:
    """The sum over slots is written out, so that it fuses with its gathers and its uses."""
    return functools.reduce(jnp.add, (x * y for x, y in zip(weights, values, strict=True)))
