"""Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013)."""

from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.pooling import PoolingLearner
from jaxrl_transfer.learners.tabular import TabularState
from jaxrl_transfer.models import posterior
from jaxrl_transfer.ops.sampling import normal, split, uniforms


class PSRL(PoolingLearner):
    """Plays the best policy of one model drawn from the posterior."""

    concentration: float = setting(0.3, doc="The Dirichlet prior's mass at each pair.", above=0)
    reward_weight: float = setting(0.1, doc="Visits that the reward prior is worth.", above=0)
    optimism: float = setting(
        0.5, doc="The reward prior's mean: 0 is the usual reward, 1 the greatest.", least=0
    )

    def create_model(self, spec: Spec, sources: Transitions) -> ops.EmpiricalModel:
        return posterior.create_model(spec, sources)

    def explore(
        self, key: Array, state: TabularState, counts: posterior.Counts
    ) -> ops.planning.Plan:
        dynamics_key, reward_key = split(key)
        prior = posterior.Prior.fit(counts, counts, state.spec.reward_bounds, self.reward_weight)
        prior = prior.replace(reward=prior.reward + self.optimism * prior.headroom)
        mean, deviation = posterior.reward_posterior(counts, prior)
        rewards = mean + deviation * normal(uniforms(reward_key, mean.shape)(0))
        dynamics = posterior.sample_dynamics(dynamics_key, counts, self.concentration)
        return ops.backward_induction(
            dynamics, rewards, state.spec.horizon, allowed=state.spec.allowed
        )
