"""The counts that every tabular learner keeps, for the target and for each source."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.edges import DenseEdges, Dynamics, SparseEdges
from jaxrl_transfer.ops.moments import group_moments, merge_moments, scattered_moments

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

    edges: DenseEdges | SparseEdges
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
        edges = DenseEdges(pairs) if dense else SparseEdges.empty(pairs, spec.capacity)
        sets = 1 if sources is None else 1 + len(sources.weight)
        whole, real = jnp.zeros((sets, *pairs), jnp.int32), jnp.zeros((sets, *pairs))
        model = cls(edges, jnp.zeros((sets, *edges.shape), jnp.int32), whole, whole, real, real)
        return model if sources is None else model.add_sources(sources)

    @property
    def slots_used(self) -> Array | None:
        """What `Learner.slots_used` returns for a learner that keeps this model."""
        return self.edges.size.max() if isinstance(self.edges, SparseEdges) else None

    def estimate(self, data_set: int | Array = 0) -> Dynamics:
        """The maximum-likelihood model of one data set; by default, the target's."""
        return Counts.of(self, data_set).estimate()

    def add_episode(self, episode: Transitions) -> Self:
        """Count a few target rows, one at a time: in place, and in a fixed order on any device."""

        def add_row(model: Self, row: Transitions) -> tuple[Self, None]:
            model, pair = model._count(0, row)
            moments = model.reward[pair], model.reward_variance[pair]
            share = row.weight / jnp.maximum(model.visits[pair], 1)
            mean, variance = merge_moments(*moments, row.reward, row.reward_variance, share)
            return model.replace(
                reward=model.reward.at[pair].set(mean),
                reward_variance=model.reward_variance.at[pair].set(variance),
            ), None

        return jax.lax.scan(add_row, self, episode)[0]

    def add_sources(self, sources: Transitions) -> Self:
        """Count source rows [M, N]."""
        count, length = sources.weight.shape
        return self.add_rows(sources.flatten(), 1 + jnp.arange(count).repeat(length))

    def add_rows(self, rows: Transitions, data_set: int | Array = 0) -> Self:
        """Count many rows [N] at once, into one data set or each into its own."""
        if not rows.weight.size:
            return self
        model, pair = self._count(data_set, rows)
        added, mean, variance = scattered_moments(
            self.visits.shape, pair, rows.weight, rows.reward, rows.reward_variance
        )
        share = added / jnp.maximum(model.visits, 1)
        mean, variance = merge_moments(self.reward, self.reward_variance, mean, variance, share)
        return model.replace(reward=mean, reward_variance=variance)

    def _count(self, data_set: int | Array, rows: Transitions) -> tuple[Self, tuple[Array, ...]]:
        """The model with the rows counted, and the index of their pairs."""
        stage = jnp.zeros_like(rows.action)
        if self.edges.pairs[0] > 1:
            if rows.step is None:
                raise UserError("This task differs by stage, so its data must give each step.")
            stage = rows.step
        moved = jnp.where(rows.terminated, 0, rows.weight)
        edges, edge = self.edges.locate(stage, rows.obs, rows.action, rows.next_obs, moved > 0)
        pair = jnp.asarray(data_set, jnp.int32), stage, rows.obs, rows.action
        return self.replace(
            edges=edges,
            moves=self.moves.at[pair[0], *edge].add(moved),
            endings=self.endings.at[pair].add(rows.weight - moved),
            visits=self.visits.at[pair].add(rows.weight),
        ), pair


class Counts(PyTree):
    """One data set, or a weighted sum of them. Fields are as in `EmpiricalModel`, without D."""

    edges: DenseEdges | SparseEdges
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
        return Dynamics(self.edges, self.moves * self.edges.spread(share), ended)
