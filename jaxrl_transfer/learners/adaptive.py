"""The default learner: posterior sampling that weighs each source pair by pair."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core import Policy, Spec, Transitions
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.ops.mixture import Mixture


class Adaptive(TabularLearner):
    """Uses each source where the target's data agrees with it. Nothing to tune."""

    def init(self, key: Array, spec: Spec, sources: Transitions) -> TabularState:
        return self._plan(
            key, TabularState.create(key, spec, ops.EmpiricalModel.create(spec, sources))
        )

    def update(self, key: Array, state: TabularState, episode: Transitions) -> TabularState:
        return self._plan(key, state.observe(episode))

    def posterior(self, state: TabularState) -> Mixture:
        return Mixture.of(state.model, state.spec.reward_bounds)

    def _plan(self, key: Array, state: TabularState) -> TabularState:
        plan = ops.backward_induction(*self.posterior(state).sample(key), state.spec.horizon)
        return state.replace(policy=plan.policy)

    def add_sources(self, state: TabularState, sources: Transitions) -> TabularState:
        return state.replace(model=state.model.add_sources(sources))

    def recommend(self, state: TabularState) -> Policy:
        return table_policy(self.posterior(state).plan(state.spec.horizon).policy)

    def changed(self, state: TabularState) -> Array:
        return self.posterior(state).changed.min(0, initial=1).max(0)
