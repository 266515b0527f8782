"""The lower-bound family of Qu et al., Appendix A."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core import sizes
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP


class HardMDP(Task):
    """Bandit states that slowly leak to a good or a bad state. The source has no best action.

    Each seed draws the target's best actions. The good and the bad state come last.
    """

    gap: float = setting(0.1, doc="The best action's edge, gamma.", least=0, most=0.5)
    states: int = setting(4, doc="Bandit states, S.", static=True, least=1, most=1_000_000)
    actions: int = setting(2, doc="Actions.", static=True, least=2, most=10_000)
    horizon: int = setting(10, doc="Steps in an episode.", static=True, least=3, most=10_000)

    def validate(self) -> None:
        sizes.check_product(sizes.MOST_PAIRS, states=self.states, actions=self.actions)

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        best = jax.random.randint(key, (self.states + 2,), 0, self.actions)
        edge = self.gap * jax.nn.one_hot(best, self.actions)
        return self._mdp(edge), stack([self._mdp(jnp.zeros_like(edge))])

    def _mdp(self, edge: Array) -> TabularMDP:
        state = jnp.arange(self.states + 2)
        good, bad = self.states, self.states + 1
        leak = (state < good)[:, None] / self.horizon * jnp.ones_like(edge)
        return TabularMDP.create(
            self.horizon,
            jnp.stack(jnp.broadcast_arrays(state, good, bad), -1)[:, None],
            jnp.stack([1 - leak, leak * (0.5 + edge), leak * (0.5 - edge)], -1),
            (state == good)[:, None, None],
            (state < good) / self.states,
            reward_bounds=(0, 1),
        )
