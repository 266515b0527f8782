"""Algorithm 2 of Qu et al. alone: explore without rewards, then plan on what was seen."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.ops.optimism import Uncertainty
from jaxrl_transfer.ops.planning import Plan


class RewardFreeState(TabularState):
    stopped: Array


class RewardFree(TabularLearner):
    """HySRL's exploration with no source: the control that shows what the source adds."""

    separation: float = setting(0.45, doc="Beta in the stopping rule.", above=0, most=1)
    reachability: float = setting(
        0.25, doc="Sigma in the stopping rule; 0 never stops.", least=0, most=1
    )
    delta: float = setting(0.1, doc="Failure probability.", above=0, below=1)
    bonus_scale: float = setting(1e-6, doc="Multiplies W's count term.", above=0)

    heeds_allowed = True

    def init(self, key: Array, spec: Spec, sources: Transitions) -> RewardFreeState:
        model = ops.EmpiricalModel.create(spec)
        return RewardFreeState.create(key, spec, model, stopped=jnp.bool_(False))

    def update(self, key: Array, state: RewardFreeState, episode: Transitions) -> RewardFreeState:
        state = state.observe(episode)
        policy, done = self.explore(key, state)
        policy = jnp.where(state.stopped, state.policy, policy)
        return state.replace(policy=policy, stopped=state.stopped | done)

    def explore(self, key: Array, state: TabularState) -> tuple[Array, Array]:
        """The policy that seeks the least known pairs, and whether all are known well enough."""
        plan = self._uncertainty(key, state)
        error = ops.identification_error(plan.start_w, state.start)
        return plan.policy, error <= self.reachability * self.separation / 8

    def recommend(self, state: RewardFreeState) -> Policy:
        return table_policy(self._plan(state).policy)

    def action_values(self, key: Array, state: TabularState, exploring: bool) -> Array:
        return self._uncertainty(key, state).w if exploring else self._plan(state).q

    def _uncertainty(self, key: Array, state: TabularState) -> Uncertainty:
        data = state.model.estimate(), state.model.visits[0], state.spec.horizon
        return ops.uncertainty(*data, self.delta, self.bonus_scale, key, state.spec.allowed)

    def _plan(self, state: TabularState) -> Plan:
        data = state.model.estimate(), state.model.reward[0], state.spec.horizon
        return ops.backward_induction(*data, allowed=state.spec.allowed)

    def stopped(self, state: RewardFreeState) -> Array:
        return state.stopped

    def diagnostics(self, key: Array, state: RewardFreeState) -> dict[str, Array]:
        return {"stopped": state.stopped}
