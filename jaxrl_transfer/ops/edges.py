"""Layouts for one number on each edge (s, a, s') of a finite task, and sums over them.

Edge arrays lead with a stage axis T, which is 1 on a stationary task. Their other axes belong to
the layout. Backups come out action-major, as [A, S], so that a maximum over actions is a few
whole-vector operations; that nearly halves the time of a plan on a CPU.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree, static

VECTOR_WIDTH = 16
"""float32 numbers in the widest CPU register."""


def at_stage(table: Array, h: Array) -> Array:
    """Step `h` of an array whose leading axis has one entry for each step, or one for all."""
    return table[0] if len(table) == 1 else table[h]


class Edges(PyTree):
    """The successors that each pair may have. `pairs` is (T, S, A)."""

    pairs: tuple[int, int, int] = static()

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        """[A, S] sum over each pair's edges at step `h` of weight times `values[successor]`."""
        raise NotImplementedError


class ListEdges(Edges):
    """K successors for each pair, [T, S, A, K]: the form of a known model, quick to sample."""

    successor: Array

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        return (at_stage(weights, h) * values[at_stage(self.successor, h)]).sum(-1).T


class DenseEdges(Edges):
    """Every edge, as [T, S', A * S], so that a backup is one matrix product."""

    @property
    def shape(self) -> tuple[int, ...]:
        stages, states, actions = self.pairs
        return stages, states, actions * states

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        _, states, actions = self.pairs
        # A CPU multiplies the columns left over from whole vectors one by one, which can take as
        # long as all the rest. XLA lifts this padding out of the loop over steps.
        padded = jnp.pad(weights, [(0, 0), (0, 0), (0, -actions * states % VECTOR_WIDTH)])
        backup = jnp.dot(values, at_stage(padded, h), precision="highest")
        return backup[: actions * states].reshape(actions, states)

    def total(self, on_edges: Array) -> Array:
        """[T, S, A] sum of an edge array over each pair's successors."""
        stages, states, actions = self.pairs
        return on_edges.sum(1).reshape(stages, actions, states).mT

    def spread(self, on_pairs: Array) -> Array:
        """Each pair's entry of [T, S, A], on all of its edges."""
        return jnp.broadcast_to(on_pairs.mT.reshape(len(on_pairs), 1, -1), self.shape)

    def locate(
        self, stage: Array, state: Array, action: Array, successor: Array, wanted: Array
    ) -> tuple[Self, tuple[Array, ...]]:
        """The layout with these edges in it, and their index. Takes one edge or [N] of them."""
        return self, (stage, successor, action * self.pairs[1] + state)


class SparseEdges(Edges):
    """Only the edges seen so far, as lists [T, E]: cost follows the data, however it is spread.

    Attributes:
        pair: `action * S + state` of each slot.
        size: [T] slots needed. Above E, edges were left out and the lists must be rebuilt larger.
    """

    pair: Array
    successor: Array
    size: Array

    @classmethod
    def empty(cls, pairs: tuple[int, int, int], capacity: int) -> Self:
        stages, states, actions = pairs
        slots = jnp.zeros((stages, min(capacity, states * actions * states)), jnp.int32)
        return cls(pairs, slots, slots, jnp.zeros(stages, jnp.int32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pair.shape

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        terms = at_stage(weights, h) * values[at_stage(self.successor, h)]
        return self._sum_by_pair(terms, at_stage(self.pair, h))

    def total(self, on_edges: Array) -> Array:
        """[T, S, A] sum of an edge array over each pair's successors."""
        return jax.vmap(self._sum_by_pair)(jnp.where(self._filled, on_edges, 0), self.pair).mT

    def spread(self, on_pairs: Array) -> Array:
        """Each pair's entry of [T, S, A], on all of its edges."""
        return jnp.take_along_axis(on_pairs.mT.reshape(len(on_pairs), -1), self.pair, axis=1)

    def locate(
        self, stage: Array, state: Array, action: Array, successor: Array, wanted: Array
    ) -> tuple[Self, tuple[Array, ...]]:
        """The layout with these edges in it, and their index. Takes one edge or [N] of them."""
        pair = action * self.pairs[1] + state
        find = self._find_many if pair.ndim else self._find_one
        slot, new = find(stage, pair, successor, wanted)
        # Writes past the end vanish, which is how the edges that are not new are skipped.
        written = stage, jnp.where(new, slot, self.shape[1])
        return self.replace(
            pair=self.pair.at[written].set(pair, mode="drop"),
            successor=self.successor.at[written].set(successor, mode="drop"),
            size=self.size.at[stage].add(new.astype(jnp.int32)),
        ), (stage, slot)

    @property
    def _filled(self) -> Array:
        return jnp.arange(self.shape[1]) < self.size[:, None]

    def _sum_by_pair(self, terms: Array, pair: Array) -> Array:
        _, states, actions = self.pairs
        return jax.ops.segment_sum(terms, pair, actions * states).reshape(actions, states)

    def _find_one(
        self, stage: Array, pair: Array, successor: Array, wanted: Array
    ) -> tuple[Array, Array]:
        """One pass over the list, which costs less than one backup."""
        size = at_stage(self.size, stage)
        same = (at_stage(self.pair, stage) == pair) & (at_stage(self.successor, stage) == successor)
        slot = jnp.where(same, jnp.arange(self.shape[1], dtype=jnp.int32), size).min()
        return jnp.minimum(slot, size), wanted & (slot >= size)

    def _find_many(
        self, stage: Array, pair: Array, successor: Array, wanted: Array
    ) -> tuple[Array, Array]:
        """Sort old and new edges together: the first of each run of equals owns the slot."""
        stages, capacity = self.shape
        old_stage, old_slot = jnp.indices(self.shape, jnp.int32).reshape(2, -1)
        old = len(old_slot)
        live = jnp.append(self._filled, wanted)
        *keys, origin = jax.lax.sort(
            (
                jnp.where(live, jnp.append(old_stage, stage), stages),
                jnp.append(self.pair, pair),
                jnp.append(self.successor, successor),
                jnp.arange(len(live), dtype=jnp.int32),
            ),
            num_keys=3,
        )
        first = jnp.append(True, jnp.diff(jnp.stack(keys)).any(0))
        new = first & (origin >= old) & (keys[0] < stages)
        new_by_stage = jnp.bincount(keys[0], new.astype(jnp.int32), length=stages)
        offset = self.size - (jnp.cumsum(new_by_stage) - new_by_stage)
        slot = jnp.where(new, offset[keys[0]] + jnp.cumsum(new) - 1, origin % capacity)
        slot = slot[jax.lax.cummax(jnp.where(first, jnp.arange(len(live)), 0))].astype(jnp.int32)
        return slot.at[origin].set(slot)[old:], new.at[origin].set(new)[old:]


class Dynamics(PyTree):
    """Transition probabilities in any layout.

    Attributes:
        probability: An edge array: the chance of going on to each successor.
        ended: [T, S, A] chance of termination, after which every value is zero.
    """

    edges: Edges
    probability: Array
    ended: Array

    @classmethod
    def of(cls, transitions: "Array | Dynamics") -> "Dynamics":
        """Wrap an array [S, A, S] or [H, S, A, S] whose rows sum to 1."""
        if isinstance(transitions, Dynamics):
            return transitions
        table = jnp.asarray(transitions)
        table = table.reshape(-1, *table.shape[-3:])
        stages, states, actions, _ = table.shape
        edges = DenseEdges((stages, states, actions))
        return cls(edges, table.transpose(0, 3, 2, 1).reshape(edges.shape), jnp.zeros(edges.pairs))

    def expect(self, h: Array, values: Array) -> Array:
        """[A, S] expected next value at step `h`, given `values` [S]."""
        return self.edges.expect(self.probability, h, values)
