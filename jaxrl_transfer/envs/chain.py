"""A chain whose far end pays well, and which the source says cannot be climbed."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP


class Chain(Task):
    """Left always works, and pays 0.05 at the left end. Right may fail, and pays 1 at the right.

    Episodes start at the left end. A move that fails stays where it is.
    """

    success: float = setting(1 / 3, doc="Chance that right moves.", least=0, most=1)
    source_success: float = setting(0.0, doc="That chance in the source.", least=0, most=1)
    states: int = setting(8, doc="States.", static=True, least=2, most=1_000_000)
    horizon: int = setting(25, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._chain(self.success), stack([self._chain(self.source_success)])

    def _chain(self, success: float) -> TabularMDP:
        state = jnp.arange(self.states)
        moves = jnp.array([[-1, 0], [1, 0]])
        reward = jnp.zeros((self.states, 2, 1)).at[0, 0].set(0.05).at[-1, 1].set(1)
        return TabularMDP.create(
            self.horizon,
            jnp.clip(state[:, None, None] + moves, 0, self.states - 1),
            jnp.array([[1, 0], [success, 1 - success]]),
            reward,
            state == 0,
            reward_bounds=(0, 1),
            features=state[:, None],
        )
