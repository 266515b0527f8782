"""UCBVI (Azar, Osband and Munos, 2017) with a Bernstein bonus, scaled for use and not for proof."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.baselines.pooling import PoolingLearner, RewardScale
from jaxrl_transfer.learners.tabular import TabularState
from jaxrl_transfer.ops.counts import Counts
from jaxrl_transfer.ops.planning import (
    Plan,
    greedy_sweep,
    next_moments,
    tie_order,
)

MARGIN = 0.01
"""The cap is this much of the headroom above the best reward, so untried pairs beat tried ones."""


class UCBVI(PoolingLearner):
    """Plays the policy that is greedy in an upper bound on the values."""

    bonus_scale: float = setting(0.6, doc="Multiplies a backup's standard error.", least=0)
    optimism: float = setting(0.1, doc="Over n, the share of the way to the best return.", least=0)

    def explore(self, key: Array, state: TabularState, counts: Counts) -> Plan:
        horizon, dynamics = state.spec.horizon, counts.estimate()
        _, states, actions = state.spec.table_shape
        scale = RewardScale.of(counts, state.spec)
        greatest = scale.usual + (1 + MARGIN) * scale.headroom
        visits = jnp.where(counts.visits > 0, counts.visits, 1)
        pull = jnp.where(counts.visits > 0, self.optimism / visits, 1)
        order = tie_order(key, states, actions, allowed=state.spec.allowed)

        def backup(values: Array, h: Array, *tables: Array) -> Array:
            reward, reward_variance, ended, error_scale, pull = tables
            mean, variance = next_moments(dynamics, h, values, ended)
            error = error_scale * jnp.sqrt(variance + reward_variance)
            cap = (horizon - h) * greatest
            shortfall = (1 - pull) * (cap - reward - mean) - error
            return cap - shortfall.clip(0)

        tables = (
            counts.reward - scale.origin,
            counts.reward_variance,
            dynamics.ended,
            self.bonus_scale / jnp.sqrt(visits),
            jnp.minimum(pull, 1),
        )
        # Capped values tie. A new order at each step tries many of them in one episode.
        return greedy_sweep(backup, order.shuffled, dynamics, horizon, *tables)
