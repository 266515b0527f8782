"""What the tabular learners share: they count into one model and act from a table."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Learner, Policy, Preferences
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.counts import EmpiricalModel
from jaxrl_transfer.ops.device.lanes import lane_entry
from jaxrl_transfer.ops.planning import masked_argmax


class TabularState(PyTree):
    """Attributes:
    starts: [S] how many target episodes began in each state.
    policy: [H, S] the actions of the next episode.
    """

    spec: Spec
    model: EmpiricalModel
    starts: Array
    policy: Array

    @classmethod
    def create(cls, key: Array, spec: Spec, model: EmpiricalModel, **more: Any) -> Any:
        """A state with no target data, whose policy is that of a plan in which all actions tie."""
        _, states, actions = spec.table_shape
        action = masked_argmax(jnp.zeros((states, actions)), spec.allowed, key)
        policy = jnp.broadcast_to(action, (spec.horizon, states))
        return cls(spec, model, jnp.zeros(states, jnp.int32), policy, **more)

    def observe(self, episode: Transitions) -> Any:
        """The state with a target episode counted."""
        return self.replace(
            model=self.model.add_episode(episode),
            starts=self.starts.at[episode.obs[0]].add(episode.weight[0]),
        )

    def observe_many(self, rows: Transitions) -> Any:
        """The state with the target rows [N] of many episodes counted."""
        first = 0 if rows.step is None else rows.weight * (rows.step == 0)
        starts = self.starts.at[rows.obs].add(first)
        return self.replace(model=self.model.add_rows(rows), starts=starts)

    @property
    def start(self) -> Array:
        """[S] the observed start distribution; uniform until an episode is seen."""
        seen = self.starts.sum()
        return jnp.where(seen > 0, self.starts / jnp.maximum(seen, 1), 1 / len(self.starts))

    @property
    def reward_bounds(self) -> tuple[Array, Array]:
        """The task's declared bounds, else the range of 0 and the mean rewards seen so far."""
        if self.spec.reward_bounds is not None:
            least, greatest = self.spec.reward_bounds
        else:
            least, greatest = self.model.reward.min(), self.model.reward.max()
        least, greatest = jnp.minimum(least, 0), jnp.maximum(greatest, 0)
        return least, jnp.where(greatest > least, greatest, 1)


class TabularLearner(Learner):
    """A learner whose state is a `TabularState`."""

    def act(self, key: Array, state: Any, obs: Array, h: Array) -> Array:
        return lane_entry(state.policy[h], obs)

    def recommend(self, state: Any) -> Policy:
        return table_policy(state.policy)

    def action_values(self, key: Array, state: Any, exploring: bool) -> Array | None:
        """[H, S, A] the table that `act`, if exploring, or else `recommend` is greedy in."""
        return None

    def preferences(self, key: Array, state: Any, exploring: bool) -> Preferences | None:
        values = self.action_values(key, state, exploring)
        return None if values is None else table_policy(values)

    def slots_used(self, state: Any) -> Array | None:
        return state.model.slots_used


def table_policy(actions: Array) -> Policy:
    """The policy that looks its action up in a table [H, S]."""
    return lambda obs, h: actions[h, obs]
