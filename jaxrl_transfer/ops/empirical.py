"""The counts that every tabular learner keeps, for the target and for each source."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core import Spec, Transitions
from jaxrl_transfer.errors import UserError
from jaxrl_transfer.ops.edges import DenseEdges, Dynamics, SparseEdges
from jaxrl_transfer.pytree import PyTree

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

    def dynamics(self, moves: Array, endings: Array) -> Dynamics:
        """The maximum-likelihood model of any counts on this layout. Unvisited pairs terminate."""
        visits = self.edges.total(moves) + endings
        share = 1 / jnp.where(visits > 0, visits, 1).astype(self.reward.dtype)
        ended = jnp.where(visits > 0, endings * share, 1)
        return Dynamics(self.edges, moves * self.edges.spread(share), ended)

    def estimate(self, data_set: int | Array = 0) -> Dynamics:
        """The maximum-likelihood model of one data set; by default, the target's."""
        return self.dynamics(self.moves[data_set], self.endings[data_set])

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
        mean, variance = add_rewards(
            self.reward, self.reward_variance, self.visits, model.visits, pair, rows
        )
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


def add_rewards(
    mean: Array,
    variance: Array,
    before: Array,
    after: Array,
    index: tuple[Array, ...],
    rows: Transitions,
) -> tuple[Array, Array]:
    """Tables of reward moments with `rows` added at `index`, given the counts before and after."""
    added = after - before

    def average(values: Array) -> Array:
        terms = jnp.where(rows.weight > 0, rows.weight * values, 0)
        return jnp.zeros_like(mean).at[index].add(terms) / jnp.maximum(added, 1)

    new_mean = average(rows.reward)
    new_mean += average(rows.reward - new_mean[index])  # removes a long float32 sum's rounding
    new_variance = average(rows.reward_variance + (rows.reward - new_mean[index]) ** 2)
    return merge_moments(mean, variance, new_mean, new_variance, added / jnp.maximum(after, 1))


def merge_moments(
    mean: Array, variance: Array, new_mean: Array, new_variance: Array | float, share: Array
) -> tuple[Array, Array]:
    """Moments of two groups together, where the new one is `share` of the whole."""
    change = jnp.where(share > 0, new_mean - mean, 0)
    spread = jnp.where(share > 0, new_variance + (1 - share) * change**2, 0)
    return mean + share * change, (1 - share) * variance + share * spread
