"""BPI-UCBVI (Ménard et al., 2021) as Qu et al. state it: Algorithm 3 with every pair explored."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState
from jaxrl_transfer.ops.optimism import Bounds


class BoundedState(TabularState):
    """Attributes:
    start_gap: [S] the bound G on the policy's gap from each first state.
    """

    start_gap: Array
    stopped: Array

    @classmethod
    def create(cls, key: Array, spec: Spec, model: ops.EmpiricalModel, **more: Any) -> Any:
        state = super().create(key, spec, model, start_gap=None, stopped=jnp.bool_(False), **more)
        least, greatest = state.reward_bounds
        widest = spec.horizon * (greatest - least)
        return state.replace(start_gap=widest * jnp.ones(state.starts.shape))

    @property
    def bound(self) -> Array:
        return (self.start * self.start_gap).sum()


class BpiUcbvi(TabularLearner):
    """Optimistic value iteration that stops once its gap bound is small. Ignores sources."""

    epsilon: float = setting(0.1, doc="Stop once the gap bound is at most this.", least=0)
    delta: float = setting(0.1, doc="Failure probability.", above=0, below=1)
    bonus_scale: float = setting(2e-3, doc="Multiplies the bonus. The theorem needs 1.", above=0)

    heeds_allowed = True

    def init(self, key: Array, spec: Spec, sources: Transitions) -> BoundedState:
        return BoundedState.create(key, spec, ops.EmpiricalModel.create(spec))

    def update(self, key: Array, state: Any, episode: Transitions) -> Any:
        state = state.observe(episode)
        visits = state.model.visits[0]
        plan = state.model.narrowed(lambda model: self.plan(key, state, model.estimate(), visits))
        return self.adopt(state, *plan)

    def plan(
        self, key: Array, state: BoundedState, dynamics: ops.Dynamics, counts: Array
    ) -> tuple[Array, Array]:
        """The optimistic policy, and its gap bound from each state. Fixed once stopped."""
        bounds = self.bounds(key, state, dynamics, counts)
        return (
            jnp.where(state.stopped, state.policy, bounds.policy),
            jnp.where(state.stopped, state.start_gap, bounds.start_gap),
        )

    def bounds(self, key: Array, state: Any, dynamics: ops.Dynamics, counts: Array) -> Bounds:
        return ops.value_bounds(
            dynamics,
            state.model.reward[0],
            counts,
            state.spec.horizon,
            self.delta,
            self.bonus_scale,
            state.reward_bounds,
            key,
            state.spec.allowed,
        )

    def action_values(self, key: Array, state: Any, exploring: bool) -> Array:
        return self.bounds(key, state, state.model.estimate(), state.model.visits[0]).q_upper

    def adopt(self, state: Any, policy: Array, start_gap: Array) -> Any:
        """Take a new plan, and apply the stopping rule."""
        state = state.replace(policy=policy, start_gap=start_gap)
        least, greatest = state.reward_bounds
        # A bound at its cap knows nothing, however small the rewards seen so far make that cap.
        informative = state.bound < 0.999 * state.spec.horizon * (greatest - least)
        return state.replace(stopped=state.stopped | (informative & (state.bound <= self.epsilon)))

    def stopped(self, state: BoundedState) -> Array:
        return state.stopped

    def certified(self, state: Any) -> Array:
        """Whether it stopped with the theorem's conditions met, as far as data can show them."""
        if state.spec.reward_bounds is None:
            return jnp.bool_(False)
        least, greatest = state.reward_bounds
        reward, variance = state.model.reward[0], state.model.reward_variance[0]
        rewards_fit = ((variance == 0) & (reward >= least) & (reward <= greatest)).all()
        # The start distribution is estimated, so the bound must hold from every start seen.
        every_start = ((state.starts == 0) | (state.start_gap <= self.epsilon)).all()
        return state.stopped & (self.bonus_scale >= 1) & rewards_fit & every_start

    def diagnostics(self, key: Array, state: Any) -> dict[str, Array]:
        return {"bound": state.bound, "stopped": state.stopped, "certified": self.certified(state)}
