"""The target's counts beside those of the K guides that it may follow.

The guides are the sources and, if there are several, their pool. With no source, one is empty.
Tables over pairs are flat here, [P] for [T, S, A], which is also what a CPU vectorises best.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.device.edges import DenseEdges, SparseEdges


class DataSets(PyTree):
    """As `EmpiricalModel`, with tables [1 + K, P] of floats. Set 0 is the target."""

    edges: DenseEdges | SparseEdges
    moves: Array
    endings: Array
    visits: Array
    reward: Array
    reward_variance: Array

    @classmethod
    def of(cls, model: EmpiricalModel, reliability: Array) -> Self:
        """`reliability` [M] is each source's weight in their pool."""

        def tables(x: EmpiricalModel | Counts) -> list[Array]:
            return [x.moves, x.endings, x.visits, x.reward, x.reward_variance]

        moves, *rest = (table.astype(float) for table in tables(model))
        if len(reliability) != 1:
            pool = tables(Counts.pooled(model, jnp.append(0, reliability)))
            moves, *rest = (jnp.vstack([x, y[None]]) for x, y in zip([moves, *rest], pool))  # noqa: B905
        return cls(model.edges, moves, *(table.reshape(len(table), -1) for table in rest))

    def table(self, flat: Array) -> Array:
        """[..., T, S, A] from [..., P]."""
        return flat.reshape(*flat.shape[:-1], *self.edges.pairs)

    def by_state(self, values: Array) -> Array:
        """[P] each pair's own state's entry of `values` [T, S + 1]."""
        return jnp.broadcast_to(values[:, :-1, None], self.edges.pairs).ravel()

    def pooled(self, weights: Array) -> Counts:
        """The outcomes of all sets, each weighted pair by pair. Rewards are left out."""
        moves = (jax.vmap(self.edges.spread)(self.table(weights)) * self.moves).sum(0)
        endings, visits = (self.table((weights * x).sum(0)) for x in (self.endings, self.visits))
        return Counts(self.edges, moves, endings, visits, 0 * visits, 0 * visits)

    def next_value_moments(self, values: Array) -> Array:
        """[2, 1 + K, P] mean and mean square, over each pair's visits, of `values` [T, S + 1]."""

        def of_power(values: Array) -> Array:
            def sums(moves: Array) -> Array:
                stages = jnp.arange(len(values))
                return jax.lax.map(lambda h: self.edges.expect(moves, h, values[h, :-1]).T, stages)

            total = jax.vmap(sums)(self.moves) + self.table(self.endings) * values[:, -1:, None]
            return total.reshape(self.visits.shape) / jnp.where(self.visits > 0, self.visits, 1)

        return jax.vmap(of_power)(jnp.stack([values, values**2]))
