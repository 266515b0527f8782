"""Layouts for one number on each edge (s, a, s') of a finite task, and sums over them.

Edge arrays lead with a stage axis T, which is 1 on a stationary task. Their other axes belong to
the layout. Backups come out action-major, as [A, S], so that a maximum over actions is a few
whole-vector operations; that nearly halves the time of a plan on a CPU.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.ops.device.lanes import over_actions, segment_sum, write_rows

FEW_ROWS = 64
"""Up to this many rows are compared with each other, in place of being sorted."""

VECTOR_WIDTH = 16
"""float32 numbers in the widest CPU register."""


def at_stage(table: Array, h: Array) -> Array:
    """Step `h` of an array whose leading axis has one entry for each step, or one for all."""
    return table[0] if len(table) == 1 else table[h]


def of_actions(table: Array, actions: Array) -> Array:
    """[S] each state's entry of `table` [A, S]. A mask vectorises where an index would not."""
    return over_actions(jnp.add, jnp.where(jnp.arange(len(table))[:, None] == actions, table, 0))


class Edges(PyTree):
    """The successors that each pair may have. `pairs` is (T, S, A)."""

    pairs: tuple[int, int, int] = static()

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        """[A, S] sum over each pair's edges at step `h` of weight times `values[successor]`."""
        raise NotImplementedError

    def moments(self, weights: Array, h: Array, values: Array) -> tuple[Array, Array]:
        """`expect` of the values and of their squares."""
        return self.expect(weights, h, values), self.expect(weights, h, values**2)

    def total(self, on_edges: Array) -> Array:
        """[T, S, A] sum of an edge array over each pair's successors."""
        raise NotImplementedError

    def expect_of(self, weights: Array, h: Array, values: Array, actions: Array) -> Array:
        """[S] `expect` of one action in each state."""
        return of_actions(self.expect(weights, h, values), actions)


class ListEdges(Edges):
    """K successors for each pair, [T, S, A, K]: the form of a known model, quick to sample."""

    successor: Array

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        return (at_stage(weights, h) * values[at_stage(self.successor, h)]).sum(-1).T

    def expect_of(self, weights: Array, h: Array, values: Array, actions: Array) -> Array:
        pair = jnp.arange(len(actions)), actions
        return (at_stage(weights, h)[pair] * values[at_stage(self.successor, h)[pair]]).sum(-1)


class RowEdges(Edges):
    """Every edge, as a caller's own [T, S, A, S']: rows this long are not worth transposing."""

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        _, states, actions = self.pairs
        rows = at_stage(weights, h).reshape(states * actions, states)
        return jnp.dot(rows, values, precision="highest").reshape(states, actions).T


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
    """Only the edges seen so far, as lists [T, E]: memory follows the data alone.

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

    @property
    def slots_used(self) -> Array:
        return self.size.max()

    def expect(self, weights: Array, h: Array, values: Array) -> Array:
        terms = at_stage(weights, h) * values[at_stage(self.successor, h)]
        return self.sum_by_pair(terms, h)

    def total(self, on_edges: Array) -> Array:
        return jax.vmap(self.sum_by_pair)(on_edges, jnp.arange(len(on_edges))).mT

    def spread(self, on_pairs: Array) -> Array:
        """Each pair's entry of [T, S, A], on all of its edges."""
        return jnp.take_along_axis(on_pairs.mT.reshape(len(on_pairs), -1), self.pair, axis=1)

    def locate(
        self, stage: Array, state: Array, action: Array, successor: Array, wanted: Array
    ) -> tuple[Self, tuple[Array, ...]]:
        """The layout with these edges in it, and their index. Takes one edge or [N] of them."""
        pair = action * self.pairs[1] + state
        rows = [jnp.atleast_1d(column) for column in (stage, pair, successor, wanted)]
        few = pair.size <= FEW_ROWS
        slot, new = self._find_few(*rows) if few else self.find_many(self._filled, *rows)

        def write(edges: Self, rows: Any) -> Self:
            stage, pair, successor, slot, new = rows
            # Writes past the end vanish, which is how the edges that are not new are skipped.
            written = stage, jnp.where(new, slot, self.shape[1])
            return edges.replace(
                pair=edges.pair.at[written].set(pair, mode="drop"),
                successor=edges.successor.at[written].set(successor, mode="drop"),
                size=edges.size.at[stage].add(new.astype(jnp.int32)),
            )

        found = *rows[:3], slot, new
        edges = write_rows(write, self, found) if few else write(self, found)
        return edges, (stage, slot.reshape(pair.shape))

    @property
    def _filled(self) -> Array:
        return jnp.arange(self.shape[1]) < self.size[:, None]

    def sum_by_pair(self, terms: Array, h: Array) -> Array:
        """[A, S] sums of `terms` [E], which are of step `h`."""
        _, states, actions = self.pairs
        owner = jnp.where(self._filled, self.pair, actions * states)
        return segment_sum(terms, at_stage(owner, h), actions * states).reshape(actions, states)

    def _find_few(
        self, stage: Array, pair: Array, successor: Array, wanted: Array
    ) -> tuple[Array, Array]:
        """Compare each row with the list, which costs less than a backup."""
        size, slots = at_stage(self.size, stage), jnp.arange(self.shape[1], dtype=jnp.int32)
        listed = at_stage(self.pair, stage) == pair[:, None]
        listed &= at_stage(self.successor, stage) == successor[:, None]
        slot = jnp.where(listed, slots, size[..., None]).min(-1)
        return numbered(slot, size, stage, pair, successor, wanted)

    def find_many(
        self, filled: Array, stage: Array, pair: Array, successor: Array, wanted: Array
    ) -> tuple[Array, Array]:
        """As `numbered`, by sorting old and new edges together, given the slots `filled` [T, E]."""
        stages, capacity = self.shape
        old_stage, old_slot = jnp.indices(self.shape, jnp.int32).reshape(2, -1)
        old = len(old_slot)
        live = jnp.append(filled, wanted)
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


def numbered(
    slot: Array, size: Array | int, stage: Array, pair: Array, successor: Array, wanted: Array
) -> tuple[Array, Array]:
    """Each row's slot [N], and whether it is the first row of an edge that is not yet listed.

    Those have a `slot` of `size`. They are numbered on from there, in the order of their pairs.
    """
    row, same_stage = jnp.arange(len(pair), dtype=jnp.int32), stage[:, None] == stage
    same = same_stage & (pair[:, None] == pair) & (successor[:, None] == successor) & wanted
    first = jnp.where(same, row, len(row)).min(-1)
    new = (slot >= size) & (first == row)
    before = jnp.where(pair == pair[:, None], row < first[:, None], pair < pair[:, None])
    earlier = (same_stage & new & before).sum(-1, dtype=jnp.int32)
    return jnp.where(slot < size, slot, size + earlier), new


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
        if states >= 4 * VECTOR_WIDTH:
            return cls(RowEdges(edges.pairs), table, jnp.zeros(edges.pairs))
        return cls(edges, table.transpose(0, 3, 2, 1).reshape(edges.shape), jnp.zeros(edges.pairs))

    def expect(self, h: Array, values: Array) -> Array:
        """[A, S] expected next value at step `h`, given `values` [S]."""
        return self.edges.expect(self.probability, h, values)

    def moments(self, h: Array, values: Array) -> tuple[Array, Array]:
        """[A, S] `expect` of the values and of their squares."""
        return self.edges.moments(self.probability, h, values)

    def expect_of(self, h: Array, values: Array, actions: Array) -> Array:
        """[S] the same, of one action in each state."""
        return self.edges.expect_of(self.probability, h, values, actions)
