"""What counts say about a finite task: a posterior for each pair, and its evidence.

A pair's outcome (a successor, or termination) has a Dirichlet prior that is flat over all S + 1
outcomes. That prior's mass is kept as one lump, so cost follows the edges seen and not S x A x S.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.edges import DenseEdges, Dynamics, SparseEdges, at_stage
from jaxrl_transfer.ops.empirical import EmpiricalModel
from jaxrl_transfer.ops.sampling import gamma  # every gamma draw goes through this name
from jaxrl_transfer.pytree import PyTree

REWARD_WEIGHT = 0.3
CONCENTRATION = 0.5


class LumpedDynamics(Dynamics):
    """Dynamics in which some of each pair's probability goes to outcomes with no edge.

    Attributes:
        scattered: [T, A, S] probability spread evenly over all S + 1 outcomes.
        focused: [T, A, S] probability that goes to `outcome`, where S stands for termination.
    """

    scattered: Array
    focused: Array
    outcome: Array

    def expect(self, h: Array, values: Array) -> Array:
        outcomes = jnp.append(values, 0)
        return (
            super().expect(h, values)
            + at_stage(self.scattered, h) * outcomes.mean()
            + at_stage(self.focused, h) * outcomes[at_stage(self.outcome, h)]
        )


class Model(NamedTuple):
    dynamics: Dynamics
    rewards: Array  # [T, S, A]


class Prior(NamedTuple):
    concentration: Array
    reward: Array
    reward_scale: Array
    noise: Array

    @classmethod
    def fit(cls, model: EmpiricalModel, weights: Array, reward_bounds: Array | None = None) -> Self:
        seen = weights * model.visits > 0
        mean = (seen * model.reward).sum() / jnp.maximum(seen.sum(), 1)
        best = jnp.where(seen, model.reward, 0).max() if reward_bounds is None else reward_bounds[1]
        scale = jnp.maximum(best, 0) - mean
        repeats = seen * (model.visits > 1)
        noise = (repeats * model.reward_variance).sum() / jnp.maximum(repeats.sum(), 1)
        return cls(jnp.asarray(CONCENTRATION), mean, jnp.where(scale > 0, scale, 1), noise)


class Belief(PyTree):
    edges: DenseEdges | SparseEdges
    moves: Array
    endings: Array
    lump: Array
    reward: Array
    reward_deviation: Array

    @classmethod
    def of(cls, model: EmpiricalModel, prior: Prior, weights: Array, reward_weights: Array) -> Self:
        weights = jnp.broadcast_to(weights, model.visits.shape)
        moves = (jax.vmap(model.edges.spread)(weights) * model.moves).sum(0)
        endings = (weights * model.endings).sum(0)
        visits = reward_weights * model.visits
        total = visits.sum(0) + REWARD_WEIGHT
        mean = ((visits * model.reward).sum(0) + REWARD_WEIGHT * prior.reward) / total
        squares = (visits * model.reward_variance).sum(0) + prior.noise
        deviation = (
            jnp.sqrt(squares * (visits.sum(0) > 0) + (REWARD_WEIGHT * prior.reward_scale) ** 2)
            / total
        )
        lump = jnp.broadcast_to(prior.concentration, endings.shape)
        return cls(model.edges, moves, endings, lump, mean, deviation)

    def mean(self) -> Model:
        nowhere = jnp.zeros(self.lump.shape, jnp.int32)
        return Model(self._dynamics(self.moves, self.endings, self.lump, 0, nowhere), self.reward)

    def sample(self, key: Array) -> Model:
        keys = jax.random.split(key, 4)
        moves = gamma(keys[0], self.moves)
        endings, lump = gamma(keys[1], jnp.stack([self.endings, self.lump]))
        outcome = jax.random.randint(keys[2], lump.shape, 0, self.edges.pairs[1] + 1)
        dynamics = self._dynamics(
            moves, endings, lump + 1e-30, jax.lax.rsqrt(1 + self.lump), outcome
        )
        noise = jax.random.normal(keys[3], self.reward.shape)
        return Model(dynamics, self.reward + self.reward_deviation * noise)

    def _dynamics(
        self, moves: Array, endings: Array, lump: Array, focus: ArrayLike, outcome: Array
    ) -> Dynamics:
        share = 1 / (self.edges.total(moves) + endings + lump)
        lump *= share
        return LumpedDynamics(
            self.edges,
            moves * self.edges.spread(share),
            endings * share,
            (lump * (1 - focus)).mT,
            (lump * focus).mT,
            outcome.mT,
        )
