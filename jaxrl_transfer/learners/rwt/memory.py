"""Every transition that a learner has seen, kept so that its labels can be rebuilt."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.ops.counts import EmpiricalModel
from jaxrl_transfer.ops.device.edges import SparseEdges
from jaxrl_transfer.ops.moments import group_moments

_WHERE = ("obs", "action", "next_obs", "terminated", "step")
_WHAT = ("weight", "reward", "reward_variance")


class Sides(PyTree):
    """Means [n, C] in each slot: of all sources pooled (eq. 7), then the target's; or of both."""

    weight: Array
    reward: Array
    reward_variance: Array
    ratio: Array


class Memory(PyTree):
    """D data sets in C slots, each of which has K entries. Set 0 is the target; then the sources.

    Attributes:
        stages: The horizon if steps are told apart; else 1, and every `step` is 0.
        totals: [D] what each set has to draw from: visits on a finite task, else rows.
        ratio: [K, C] the density ratio of each source's entry; None if all are 1.
    """

    stages: int = static()
    num_actions: int = static()
    totals: Array
    ratio: Array | None

    @staticmethod
    def create(spec: Spec, sources: int, stages: int = 1, with_ratio: bool = False) -> "Memory":
        """An empty memory for the target and this many sources."""
        kind = MergedMemory if spec.num_states else RowMemory
        memory = kind.empty(spec, stages, jnp.zeros(1 + sources, jnp.int32))
        return memory.replace(ratio=jnp.zeros(memory.rows.weight.shape) if with_ratio else None)

    @property
    def rows(self) -> Transitions:
        """Each slot's transition [C], with a weight and reward moments [K, C] for each entry."""
        raise NotImplementedError

    @property
    def data_set(self) -> Array:
        """Whose each entry is. It broadcasts to [K, C]."""
        raise NotImplementedError

    @property
    def size(self) -> Array:
        """Slots needed. Above C, rows were left out and the memory must be rebuilt larger."""
        raise NotImplementedError

    @property
    def sources(self) -> int:
        return len(self.totals) - 1

    @property
    def filled(self) -> Array:
        """[C] mask of the slots in use."""
        return jnp.arange(len(self.rows.action)) < self.size

    def add_episode(self, episode: Transitions) -> tuple[Self, Array]:
        """The memory with target rows [H], and their slots; padding's is past the end."""
        return self._add(self._staged(episode).replace(ratio=None), None)

    def add_sources(self, sources: Transitions) -> Self:
        """The memory with source rows [M, N]."""
        count, length = sources.weight.shape
        if not self.sources or not count * length:
            return self
        data_set = 1 + jnp.arange(count, dtype=jnp.int32).repeat(length)
        return self._add(self._staged(sources.flatten()), data_set)[0]

    def draw(self, bits: Array, from_sources: bool) -> tuple[Array, Array]:
        """The entry and slot of a uniform draw from the target or sources, for each random word."""
        raise NotImplementedError

    def draw_from(self, bits: Array, member: Array) -> tuple[Array, Array]:
        """The same from the entries of a mask [K, C]. It reads the whole memory."""
        ends = jnp.cumsum(jnp.where(member, self._draws(self.rows.weight), 0).ravel())
        position = jnp.searchsorted(ends, _below(ends[-1], bits), side="right")
        return jnp.divmod(jnp.where(ends[-1] > 0, position, -1), len(self.filled))

    def read(self, entry: Array, slot: Array) -> Transitions:
        """Drawn rows, with their ratios. An empty set gives entry -1, and rows of weight 0."""
        rows = self.rows
        drawn = Transitions(
            **{name: getattr(rows, name)[slot] for name in _WHERE},
            **{name: getattr(rows, name)[entry, slot] for name in _WHAT},
            ratio=self._ratios[entry, slot],
        )
        return drawn.replace(
            weight=(entry >= 0) * drawn.weight // self._draws(drawn.weight).clip(1)
        )

    def sides(self, apart: bool) -> Sides:
        rows, is_source = self.rows, self.data_set > 0

        def side(member: Any) -> Sides:
            weight = jnp.where(member, rows.weight, 0).astype(float)
            moments = group_moments(weight, rows.reward, rows.reward_variance)
            return Sides(*moments, group_moments(weight, self._ratios, 0)[1])

        sides = map(side, (is_source, ~is_source) if apart else (True,))
        return jax.tree.map(lambda *x: jnp.stack(x), *sides)

    def at_step(self, weight: Array, h: Array) -> Array:
        """`weight` [..., C], with zero for the slots that step `h` does not learn from."""
        return weight if self.stages == 1 else jnp.where(self.rows.step == h, weight, 0)

    @property
    def _ratios(self) -> Array:
        ones = jnp.ones(self.rows.weight.shape)
        return ones if self.ratio is None else jnp.where(self.data_set > 0, self.ratio, ones)

    def _staged(self, rows: Transitions) -> Transitions:
        if self.stages > 1 and rows.step is None:
            raise UserError("A fit by stage needs data that gives each step, and this has none.")
        return rows if self.stages > 1 else rows.replace(step=jnp.zeros_like(rows.action))

    def _with_ratio(self, entry: Any, slot: Array, rows: Transitions) -> Array | None:
        if self.ratio is None or rows.ratio is None:
            return self.ratio
        return self.ratio.at[entry, slot].set(rows.ratio, mode="drop")

    def _add(self, rows: Transitions, data_set: Array | None) -> tuple[Self, Array]:
        raise NotImplementedError

    def _draws(self, weight: Array) -> Array:
        """How many of `totals` an entry of this weight is."""
        return weight


class RowMemory(Memory):
    """A slot for each row, so K is 1. `members` [2, C] lists the target's, then the sources'."""

    stored: Transitions
    owner: Array
    members: Array

    @classmethod
    def empty(cls, spec: Spec, stages: int, totals: Array) -> Self:
        rows, members = (
            Transitions.empty(spec, (spec.capacity,)),
            jnp.zeros((2, spec.capacity), "i"),
        )
        return cls(stages, spec.num_actions, totals, None, rows, rows.action, members)

    @property
    def rows(self) -> Transitions:
        return self.stored.replace(**{name: getattr(self.stored, name)[None] for name in _WHAT})

    @property
    def data_set(self) -> Array:
        return self.owner[None]

    @property
    def size(self) -> Array:
        return self.totals.sum(dtype=jnp.int32)

    def draw(self, bits: Array, from_sources: bool) -> tuple[Array, Array]:
        count = self.totals[1:].sum() if from_sources else self.totals[0]
        slot = self.members[int(from_sources), _below(count, bits)]
        return jnp.full_like(slot, jnp.minimum(count - 1, 0)), slot

    def _draws(self, weight: Array) -> Array:
        return jnp.minimum(weight, 1)

    def _add(self, rows: Transitions, data_set: Array | None) -> tuple[Self, Array]:
        wanted, beyond = rows.weight > 0, len(self.owner)
        rank = jnp.where(wanted, jnp.cumsum(wanted, dtype=jnp.int32) - 1, beyond)
        side, held = (0, self.totals[0]) if data_set is None else (1, self.totals[1:].sum())
        slot, owner = self.size + rank, jnp.zeros_like(rank) if data_set is None else data_set

        def write(column: Array, values: Array) -> Array:
            return column.at[slot].set(jnp.asarray(values, column.dtype), mode="drop")

        return self.replace(
            totals=self.totals.at[owner].add(wanted),
            ratio=self._with_ratio(0, slot, rows),
            stored=jax.tree.map(write, self.stored, rows.replace(ratio=None)),
            owner=write(self.owner, owner),
            members=self.members.at[side, held + rank].set(slot, mode="drop"),
        ), slot


class MergedMemory(Memory):
    """On a finite task, equal transitions share a slot, with an entry for each data set.

    Attributes:
        edges: From a state, by a step and action, to an outcome: the next state, plus S at an end.
        counts: Has a state for each slot. A label pairs a reward with where it led, so moments by
            state and action would not do.
    """

    edges: SparseEdges
    counts: EmpiricalModel

    @classmethod
    def empty(cls, spec: Spec, stages: int, totals: Array) -> Self:
        states, choices = spec.table_shape[1], stages * spec.num_actions
        lists = jnp.zeros((1, min(spec.capacity, states * choices * 2 * states)), jnp.int32)
        edges = SparseEdges((1, states, choices), lists, lists, jnp.zeros(1, jnp.int32))
        counts = EmpiricalModel.empty(SparseEdges.empty((1, lists.size, 1), 1), len(totals))
        return cls(stages, spec.num_actions, totals, None, edges, counts)

    @property
    def rows(self) -> Transitions:
        states, counts = self.edges.pairs[1], self.counts
        choice, obs = jnp.divmod(self.edges.pair[0], states)
        ended, next_obs = jnp.divmod(self.edges.successor[0], states)
        step, action = jnp.divmod(choice, self.num_actions)
        weight, reward, variance = (
            x[:, 0, :, 0] for x in (counts.visits, counts.reward, counts.reward_variance)
        )
        return Transitions(obs, action, reward, next_obs, ended > 0, step, weight, variance)

    @property
    def data_set(self) -> Array:
        return jnp.arange(len(self.totals))[:, None]

    @property
    def size(self) -> Array:
        return self.edges.size[0]

    @property
    def pair_visits(self) -> Array:
        """[D, C] each set's visits to the pair of each slot."""
        visits = self.by_pair(self.rows.weight)
        return visits.reshape(len(visits), -1)[:, self.edges.pair[0]]

    def by_pair(self, values: Array) -> Array:
        """[..., T, A, S] sums of `values` [..., C] over each pair's slots."""
        sums = jax.vmap(self.edges.total)(values.reshape(-1, *self.edges.shape)).mT
        return sums.reshape(*values.shape[:-1], self.stages, self.num_actions, -1)

    def expect(self, weight: Array, values: Array) -> Array:
        """[T, A, S] sums of `weight` [C] times the next state's entry of `values` [S]."""
        sums = self.edges.expect(weight[None], jnp.int32(0), jnp.pad(values, (0, len(values))))
        return sums.reshape(self.stages, self.num_actions, -1)

    def draw(self, bits: Array, from_sources: bool) -> tuple[Array, Array]:
        return self.draw_from(bits, (self.data_set > 0) == from_sources)

    def _add(self, rows: Transitions, data_set: Array | None) -> tuple[Self, Array]:
        assert rows.step is not None
        wanted, zero = rows.weight > 0, jnp.zeros_like(rows.action)
        choice = rows.step * self.num_actions + rows.action
        outcome = rows.next_obs + self.edges.pairs[1] * rows.terminated
        edges, (_, slot) = self.edges.locate(zero, rows.obs, choice, outcome, wanted)
        visits = rows.replace(obs=slot * wanted, action=zero, next_obs=zero, terminated=zero == 0)
        slot = jnp.where(wanted, slot, edges.shape[1])
        if data_set is None:
            counts, data_set = self.counts.add_episode(visits), zero
        else:
            counts = self.counts.add_rows(visits, data_set)
        totals, ratio = (
            self.totals.at[data_set].add(rows.weight),
            self._with_ratio(data_set, slot, rows),
        )
        return self.replace(totals=totals, ratio=ratio, edges=edges, counts=counts), slot


def _below(count: Array, bits: Array) -> Array:
    return (bits % jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)
