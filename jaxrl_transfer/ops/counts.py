"""The counts that every tabular learner keeps, for the target and for each source."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device.edges import FEW_ROWS, DenseEdges, Dynamics, SparseEdges
from jaxrl_transfer.ops.device.lanes import by_device, either, settled, write_rows
from jaxrl_transfer.ops.device.slots import MOST_NARROW_STATES, WIDTH, SlotEdges
from jaxrl_transfer.ops.moments import group_moments, merge_moments, scattered_moments

T = TypeVar("T")
Index = tuple[Array, ...]
Layout = DenseEdges | SparseEdges | SlotEdges

MOST_DENSE_STATES = 72
"""Up to about here, a matrix product over all edges is faster than a gather over those seen."""


class EmpiricalModel(PyTree):
    """Counts of D data sets on one layout of edges. Set 0 is the target and the rest are sources.

    Counts are integers, since float32 stops counting at 2^24.

    Attributes:
        moves: [D, *edges.shape] visits that went on to each successor.
        endings: [D, T, S, A] visits that terminated.
        visits: [D, T, S, A] all visits.
        reward: [D, T, S, A] mean reward; 0 where there is no visit.
        reward_variance: [D, T, S, A] mean squared deviation from it.
    """

    edges: Layout
    moves: Array
    endings: Array
    visits: Array
    reward: Array
    reward_variance: Array

    @classmethod
    def create(
        cls, spec: Spec, sources: Transitions | None = None, dense: bool | None = None
    ) -> Self:
        """A model that holds `sources` [M, N] and no target data. By default, dense if small."""
        pairs = spec.table_shape
        dense = pairs[1] <= MOST_DENSE_STATES if dense is None else dense
        edges = DenseEdges(pairs) if dense else SlotEdges.empty(pairs, spec.capacity)
        model = cls.empty(edges, 1 if sources is None else 1 + len(sources.weight))
        return model if sources is None else model.add_sources(sources)

    @classmethod
    def empty(cls, edges: Layout, sets: int) -> Self:
        whole, real = (jnp.zeros((sets, *edges.pairs), kind) for kind in (jnp.int32, float))
        return cls(edges, jnp.zeros((sets, *edges.shape), jnp.int32), whole, whole, real, real)

    @property
    def slots_used(self) -> Array | None:
        """What `Learner.slots_used` returns for a learner that keeps this model."""
        return None if isinstance(self.edges, DenseEdges) else self.edges.slots_used

    def estimate(self, data_set: int | Array = 0) -> Dynamics:
        """The maximum-likelihood model of one data set; by default, the target's."""
        return Counts.of(self, data_set).estimate()

    def pooled(self, weights: Array) -> "Counts":
        """All data sets together, each counted by its `weights`: [D], or [D, T, S, A] by pair."""
        return Counts.pooled(self, weights)

    def narrowed(self, plan: Callable[[Self], T]) -> T:
        """`plan(self)`, from each pair's first few successors alone if no pair has more.

        A lane with a pair of many successors gets the full result, whatever its neighbours have.
        """
        edges = self.edges

        def on_slots(slots: SlotEdges, moves: Array, too_wide: Array) -> T:
            narrow = self.replace(edges=slots, moves=moves)
            return either(too_wide, lambda: plan(self), lambda: plan(narrow))

        if isinstance(edges, SlotEdges):
            return on_slots(*edges.without_extra(self.moves))
        if isinstance(edges, DenseEdges) and WIDTH < edges.pairs[1] <= MOST_NARROW_STATES:
            # An accelerator is bound by its reads, where a CPU is quickest at a small product.
            return by_device(
                cpu=lambda: plan(self),
                accelerator=lambda: on_slots(*SlotEdges.of_dense(edges, self.moves)),
            )
        return plan(self)

    def add_episode(self, episode: Transitions) -> Self:
        """Count a few target rows, in place, with every sum in a fixed order on any device."""
        if (length := len(episode.weight)) > FEW_ROWS:
            spare = [(0, -length % FEW_ROWS)]
            blocks = jax.tree.map(lambda x: jnp.pad(x, spare).reshape(-1, FEW_ROWS), episode)
            return jax.lax.scan(lambda model, rows: (model.add_episode(rows), None), self, blocks)[
                0
            ]
        model, pair, edge = self._locate(0, episode)

        def write(model: Self, rows: Any) -> Self:
            """Count the rows, and merge each one's group of rewards into data set `writer`."""
            pair, edge, row, writer, (added, mean, variance) = rows
            model = model._count(pair, edge, row)
            share = added / jnp.maximum(model.visits[pair], 1)
            held = model.reward[pair], model.reward_variance[pair]
            mean, variance = merge_moments(*held, mean, variance, share)
            at, once = (writer, *pair[1:]), dict[str, Any](mode="drop", unique_indices=True)
            return model.replace(
                reward=model.reward.at[at].set(mean, **once),
                reward_variance=model.reward_variance.at[at].set(variance, **once),
            )

        def row_by_row() -> Any:
            own = episode.weight, episode.reward, episode.reward_variance
            return write_rows(write, model, (pair, edge, episode, pair[0], own))

        def at_once() -> Any:
            # Each row gets the moments of all the rows at its pair, and the first of them writes.
            number = jnp.ravel_multi_index(pair[1:], self.edges.pairs, "clip")
            same, row = number[:, None] == number, jnp.arange(length, dtype=jnp.int32)
            weight = jnp.where(same, episode.weight[:, None], 0)
            groups = group_moments(
                weight, episode.reward[:, None], episode.reward_variance[:, None]
            )
            # The others point past the last data set, each to a place of its own, and are dropped.
            writer = jnp.where((same & (row[:, None] < row)).any(0), len(self.visits) + row, 0)
            return write(model, (pair, edge, episode, writer, groups))

        return by_device(cpu=row_by_row, accelerator=at_once)

    def add_sources(self, sources: Transitions) -> Self:
        """Count source rows [M, N]."""
        count, length = sources.weight.shape
        return self.add_rows(sources.flatten(), 1 + jnp.arange(count).repeat(length))

    def add_rows(self, rows: Transitions, data_set: int | Array = 0) -> Self:
        """Count many rows [N] at once, into one data set or each into its own."""
        if not rows.weight.size:
            return self
        model, pair, edge = self._locate(data_set, rows)
        model = model._count(pair, edge, rows)
        added, mean, variance = scattered_moments(
            self.visits.shape, pair, rows.weight, rows.reward, rows.reward_variance
        )
        share = added / jnp.maximum(model.visits, 1)
        mean, variance = merge_moments(self.reward, self.reward_variance, mean, variance, share)
        return model.replace(reward=mean, reward_variance=variance)

    def _locate(self, data_set: int | Array, rows: Transitions) -> tuple[Self, Index, Index]:
        """The model with a slot for each row's edge, and the index of its pair and of that slot."""
        stage = jnp.zeros_like(rows.action)
        if self.edges.pairs[0] > 1:
            if rows.step is None:
                raise UserError("This task differs by stage, so its data must give each step.")
            stage = rows.step
        moved = (rows.weight > 0) & ~rows.terminated
        edges, edge = self.edges.locate(stage, rows.obs, rows.action, rows.next_obs, moved)
        sets = jnp.broadcast_to(jnp.asarray(data_set, jnp.int32), stage.shape)
        return self.replace(edges=edges), (sets, stage, rows.obs, rows.action), (sets, *edge)

    def _count(self, pair: Index, edge: Index, rows: Transitions) -> Self:
        moved = jnp.where(rows.terminated, 0, rows.weight)
        return self.replace(
            moves=self.moves.at[edge].add(moved),
            endings=self.endings.at[pair].add(rows.weight - moved),
            visits=self.visits.at[pair].add(rows.weight),
        )


class Counts(PyTree):
    """One data set, or a weighted sum of them. Fields are as in `EmpiricalModel`, without D."""

    edges: Layout
    moves: Array
    endings: Array
    visits: Array
    reward: Array
    reward_variance: Array

    @classmethod
    def of(cls, model: EmpiricalModel, data_set: int | Array = 0) -> Self:
        """One of the model's data sets; by default, the target's."""
        tables = model.moves, model.endings, model.visits, model.reward, model.reward_variance
        return cls(model.edges, *(table[data_set].astype(float) for table in tables))

    @classmethod
    def pooled(cls, model: EmpiricalModel, weights: Array) -> Self:
        """All data sets together, each counted by its `weights`: [D], or [D, T, S, A] by pair."""
        weights = jnp.broadcast_to(weights.T, model.visits.shape[::-1]).T.astype(float)
        moves = (jax.vmap(model.edges.spread)(weights) * model.moves).sum(0)
        moments = group_moments(weights * model.visits, model.reward, model.reward_variance)
        return cls(model.edges, moves, (weights * model.endings).sum(0), *moments)

    def estimate(self) -> Dynamics:
        """The maximum-likelihood dynamics. Unvisited pairs terminate."""
        share = 1 / jnp.where(self.visits > 0, self.visits, 1)
        ended = jnp.where(self.visits > 0, self.endings * share, 1)
        return Dynamics(self.edges, *settled((self.moves * self.edges.spread(share), ended)))
