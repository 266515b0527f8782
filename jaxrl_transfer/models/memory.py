"""Every transition that an RWT learner has seen, kept so that its labels can be rebuilt."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.ops.edges import SparseEdges
from jaxrl_transfer.ops.moments import merge_moments


class Memory(PyTree):
    """C slots shared by D data sets. Set 0 is the target and the rest are sources.

    On a finite task, equal transitions share a slot, which then holds their sufficient statistics.
    Otherwise each row has its own.

    Attributes:
        stages: The horizon if steps are told apart; else 1, and every `step` is 0.
        weight: [D, C] visits. `reward`, `reward_variance` and the known `ratio` are their means.
        edges: On a finite task, finds each transition's slot.
        visits: On a finite task, [D, stages * A * S] visits of each pair.
        members: On other tasks, [D, C] the slots of each set.
        totals: [D] the visits in each set; on other tasks, the rows.
        size: Slots needed. Above C, rows were left out and the memory must be rebuilt larger.
    """

    stages: int = static()
    num_actions: int = static()
    obs: Array
    action: Array
    next_obs: Array
    terminated: Array
    step: Array
    weight: Array
    reward: Array
    reward_variance: Array
    ratio: Array | None
    edges: SparseEdges | None
    visits: Array | None
    members: Array | None
    totals: Array
    size: Array

    @classmethod
    def create(cls, spec: Spec, sources: int, stages: int, known_ratio: bool) -> Self:
        """An empty memory for the target and this many sources."""
        slots, sets, edges, visits = spec.capacity, 1 + sources, None, None
        if states := spec.num_states:
            pairs = stages * spec.num_actions * states
            slots = min(slots, pairs * 2 * states)
            empty = jnp.zeros((1, slots), jnp.int32)
            edges = SparseEdges((1, states, pairs // states), empty, empty, jnp.zeros(1, jnp.int32))
            visits = jnp.zeros((sets, pairs), jnp.int32)
        rows = Transitions.empty(spec, (slots,))
        whole, real = jnp.zeros((sets, slots), jnp.int32), jnp.zeros((sets, slots))
        return cls(
            stages,
            spec.num_actions,
            rows.obs,
            rows.action,
            rows.next_obs,
            rows.terminated,
            step=rows.action,
            weight=whole,
            reward=real,
            reward_variance=real,
            ratio=real if known_ratio else None,
            edges=edges,
            visits=visits,
            members=None if states else whole,
            totals=jnp.zeros(sets, jnp.int32),
            size=jnp.int32(0),
        )

    @property
    def sources(self) -> int:
        return len(self.weight) - 1

    @property
    def filled(self) -> Array:
        """[C] mask of the slots in use."""
        return jnp.arange(len(self.action)) < self.size

    @property
    def pair(self) -> Array:
        """[C] each slot's index into `visits`, on a finite task."""
        assert self.edges is not None
        return self.edges.pair[0]

    def add_episode(self, episode: Transitions) -> tuple[Self, Array]:
        """The memory with target rows [H], and their slots; padding's is past the end."""
        episode = self._staged(episode)
        if self.edges is None:
            return self._append(0, episode)

        # One at a time: in place, and in a fixed order on any device.
        def add_row(memory: Self, row: Transitions) -> tuple[Self, Array]:
            memory, slot = memory._locate(0, row)
            return memory._write(0, slot, row), slot

        return jax.lax.scan(add_row, self, episode)

    def add_sources(self, sources: Transitions) -> Self:
        """The memory with source rows [M, N]."""
        if not self.sources or not sources.weight.size:
            return self
        if self.ratio is not None and sources.ratio is None:
            raise UserError("This source data has no known density ratio. Choose an estimated one.")

        def add_source(memory: Self, source: tuple[Array, Transitions]) -> tuple[Self, None]:
            data_set, rows = source
            if memory.edges is None:
                return memory._append(data_set, rows)[0], None
            memory, slot = memory._locate(data_set, rows)
            return memory._write(data_set, slot, _merged(rows, slot, len(self.action))), None

        sets = 1 + jnp.arange(self.sources, dtype=jnp.int32)
        return jax.lax.scan(add_source, self, (sets, self._staged(sources)))[0]

    def draw(self, bits: Array, first: Any, last: Any) -> tuple[Array, Array]:
        """The set and slot of a uniform visit in sets `first` to `last`, for each random word."""
        ends = jnp.cumsum(self.totals)
        starts = ends - self.totals
        count = jnp.maximum(ends[last] - starts[first], 1).astype(jnp.uint32)
        index = starts[first] + (bits % count).astype(jnp.int32)
        data_set = (index[..., None] >= ends[:-1]).sum(-1, dtype=jnp.int32).clip(first, last)
        if self.members is not None:
            return data_set, self.members[data_set, index - starts[data_set]]
        position = jnp.searchsorted(jnp.cumsum(self.weight.ravel()), index, side="right")
        return data_set, position % len(self.action)

    def by_pair(self, values: Array) -> Array:
        """[..., A, S] sums of `values` [..., C] over each pair's slots, whatever their step."""
        assert self.edges is not None
        states = self.edges.pairs[1]
        pairs = self.num_actions * states
        pair = self.pair if self.stages == 1 else self.pair % pairs
        sums = jnp.zeros((*values.shape[:-1], pairs), values.dtype)
        sums = sums.at[..., pair].add(values, mode="promise_in_bounds")
        return sums.reshape(*values.shape[:-1], self.num_actions, states)

    def at_step(self, weight: Array, h: Array) -> Array:
        """`weight` [..., C], with zero for the slots that step `h` does not learn from."""
        return weight if self.stages == 1 else jnp.where(self.step == h, weight, 0)

    def _staged(self, rows: Transitions) -> Transitions:
        if self.stages > 1 and rows.step is None:
            raise UserError("A fit by stage needs data that gives each step, and this has none.")
        return rows if self.stages > 1 else rows.replace(step=jnp.zeros_like(rows.action))

    def _locate(self, data_set: Any, rows: Transitions) -> tuple[Self, Array]:
        assert self.edges is not None and self.visits is not None and rows.step is not None
        states, wanted = self.edges.pairs[1], rows.weight > 0
        choice = rows.step * self.num_actions + rows.action
        outcome = rows.next_obs + states * rows.terminated
        stage = jnp.zeros_like(rows.action)
        edges, (_, slot) = self.edges.locate(stage, rows.obs, choice, outcome, wanted)
        return self.replace(
            edges=edges,
            size=edges.size[0],
            visits=self.visits.at[data_set, choice * states + rows.obs].add(rows.weight),
            totals=self.totals.at[data_set].add(rows.weight.sum(dtype=jnp.int32)),
        ), jnp.where(wanted, slot, len(self.action))

    def _append(self, data_set: Any, rows: Transitions) -> tuple[Self, Array]:
        assert self.members is not None
        wanted, beyond = rows.weight > 0, len(self.action)
        rank, count = jnp.cumsum(wanted, dtype=jnp.int32) - 1, wanted.sum(dtype=jnp.int32)
        slot = jnp.where(wanted, self.size + rank, beyond)
        place = jnp.where(wanted, self.totals[data_set] + rank, beyond)
        return self.replace(
            members=self.members.at[data_set, place].set(slot, mode="drop"),
            totals=self.totals.at[data_set].add(count),
            size=self.size + count,
        )._write(data_set, slot, rows), slot

    def _write(self, data_set: Any, slot: Array, rows: Transitions) -> Self:
        """Merge rows into their slots. Rows that share a slot must be equal, and count once."""
        cell = data_set, slot
        weight, mean, variance = rows.weight, rows.reward, rows.reward_variance
        if self.edges is not None:
            weight = weight + self.weight[cell]
            held = self.reward[cell], self.reward_variance[cell]
            share = rows.weight / jnp.maximum(weight, 1)
            mean, variance = merge_moments(*held, mean, variance, share)
        shared = ("obs", "action", "next_obs", "terminated", "step")
        writes: dict[str, Any] = {name: (slot, getattr(rows, name)) for name in shared}
        writes |= {"weight": (cell, weight), "reward": (cell, mean)}
        writes["reward_variance"] = cell, variance
        if self.ratio is not None and rows.ratio is not None:
            writes["ratio"] = cell, rows.ratio
        columns = {name: getattr(self, name) for name in writes}
        return self.replace(
            **{
                name: columns[name].at[at].set(value.astype(columns[name].dtype), mode="drop")
                for name, (at, value) in writes.items()
            }
        )


def _merged(rows: Transitions, slot: Array, slots: int) -> Transitions:
    """Each row with the statistics of all the rows that share its slot."""
    weight = jax.ops.segment_sum(rows.weight, slot, slots)[slot]

    def average(values: Array) -> Array:
        sums = jax.ops.segment_sum(rows.weight * values, slot, slots)
        return sums[slot] / jnp.maximum(weight, 1)

    mean = average(rows.reward)
    mean += average(rows.reward - mean)  # removes the rounding of a long float32 sum
    variance = average(rows.reward_variance + (rows.reward - mean) ** 2)
    return rows.replace(weight=weight, reward=mean, reward_variance=variance)


def coordinates(features: Array | None, obs: Array) -> Array:
    """[N, d] for observations [N, ...]: a finite task's features, or the flattened vectors."""
    return (obs if features is None else features[obs]).reshape(len(obs), -1).astype(float)


def moments(points: Array, weight: Array) -> tuple[Array, Array]:
    """The weighted mean [d] and variance [d] of `points` [N, d]; zeros if there are none."""
    share = (weight / jnp.maximum(weight.sum(), 1))[:, None]
    points = jnp.where(share > 0, points, 0)
    mean = (share * points).sum(0)
    mean += (share * (points - mean)).sum(0)
    return mean, (share * (points - mean) ** 2).sum(0)


def spread(mean: Array, variance: Array) -> Array:
    """What to divide by to standardise: the deviation, unless that is only rounding."""
    deviation = jnp.sqrt(variance)
    return jnp.where(deviation > 1e-7 * jnp.abs(mean), deviation, jnp.maximum(jnp.abs(mean), 1))
