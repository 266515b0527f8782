"""Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013)."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.baselines.pooling import PoolingLearner, RewardScale
from jaxrl_transfer.learners.tabular import TabularState
from jaxrl_transfer.ops import dirichlet
from jaxrl_transfer.ops.counts import Counts
from jaxrl_transfer.ops.device.sampling import normal, split, uniforms

MOST_DENSE_STATES = 24
"""A draw for every edge costs far more than a backup, so slots win early."""


class PSRL(PoolingLearner):
    """Plays the best policy of one model drawn from the posterior."""

    concentration: float = setting(0.3, doc="The Dirichlet prior's mass at each pair.", above=0)
    reward_weight: float = setting(0.1, doc="Visits that the reward prior is worth.", above=0)
    optimism: float = setting(
        0.5, doc="The reward prior's mean: 0 is the usual reward, 1 the greatest.", least=0
    )

    def create_model(self, spec: Spec, sources: Transitions) -> ops.EmpiricalModel:
        return ops.EmpiricalModel.create(spec, sources, spec.table_shape[1] <= MOST_DENSE_STATES)

    def explore(self, key: Array, state: TabularState, counts: Counts) -> ops.planning.Plan:
        dynamics_key, reward_key = split(key)
        mean, deviation = self._reward_posterior(counts, RewardScale.of(counts, state.spec))
        rewards = mean + deviation * normal(uniforms(reward_key, mean.shape)(0))
        dynamics = dirichlet.sample_dynamics(dynamics_key, counts, self.concentration)
        return ops.backward_induction(
            dynamics, rewards, state.spec.horizon, allowed=state.spec.allowed
        )

    def _reward_posterior(self, counts: Counts, scale: RewardScale) -> tuple[Array, Array]:
        """[T, S, A] mean and deviation of each pair's mean reward, from the scale's origin.

        Without noise the deviation falls as 1 / n, so one visit nearly settles a fixed reward.
        """
        visits, weight = counts.visits, self.reward_weight
        prior = scale.usual + self.optimism * scale.headroom
        mean = (visits * (counts.reward - scale.origin) + weight * prior) / (visits + weight)
        # A mean of deviations, not of variances, so that a few wild pairs do not set it.
        noise = dirichlet.mean_where(visits > 1, jnp.sqrt(counts.reward_variance), None) ** 2
        squares = visits * counts.reward_variance + jnp.minimum(visits, 1) * noise
        return mean, jnp.sqrt(squares + (weight * scale.headroom / 2) ** 2) / (visits + weight)
