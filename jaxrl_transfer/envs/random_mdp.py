"""Random finite tasks, whose sources differ from the target at a chosen share of the pairs."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core import sizes
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.ops.device.sampling import normal, split, uniforms


class RandomMDP(Task):
    """Each pair has a few successors with flat Dirichlet probabilities, and pays U(0, 1)^3.

    Each seed draws its own task, and episodes start in state 0. A source redraws the successors,
    probabilities and rewards of some pairs. Sources redraw different pairs, as far as they can.
    """

    redrawn: float = setting(0.1, doc="Share of pairs that each source redraws.", least=0, most=1)
    reward_noise: float = setting(0.0, doc="Deviation of the noise on rewards.", least=0)
    reward_offset: float = setting(0.0, doc="Added to every reward, in the target and the sources.")
    common_shift: float = setting(0.0, doc="How much more every pair pays in the target.")
    action_shift: float = setting(0.0, doc="Deviation of a further shift for each action.", least=0)
    sources: int = setting(1, doc="Source tasks.", static=True, least=1, most=1000)
    states: int = setting(30, doc="States.", static=True, least=1, most=1_000_000)
    actions: int = setting(4, doc="Actions.", static=True, least=1, most=10_000)
    successors: int = setting(3, doc="Successors of each pair.", static=True, least=1, most=1000)
    horizon: int = setting(15, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def validate(self) -> None:
        sizes.check_product(
            5 * sizes.MOST_PAIRS,
            states=self.states,
            actions=self.actions,
            successors=self.successors,
            sources=self.sources,
        )
        if self.successors > self.states:
            raise UserError(f"{self.states} states cannot give {self.successors} successors.")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        target_key, order_key, source_key, shift_key = split(key, 4)
        target = self._edges(target_key)
        pairs = self.states * self.actions
        rank = uniforms(order_key, (pairs,))(0).argsort().reshape(self.states, self.actions, 1)
        count = jnp.round(self.redrawn * pairs).astype(jnp.int32)

        def source(key: Array, number: Array) -> TabularMDP:
            redrawn = (rank - number * count) % pairs < count
            fresh = self._edges(key)
            return self._mdp(*jax.tree.map(lambda x, y: jnp.where(redrawn, x, y), fresh, target))

        keys = jnp.stack(split(source_key, self.sources))
        by_action = self.action_shift * normal(uniforms(shift_key, (self.actions, 1))(0))
        shifted = self._mdp(*target[:2], target[2] + self.common_shift + by_action)
        return shifted, jax.vmap(source)(keys, jnp.arange(self.sources))

    def _edges(self, key: Array) -> tuple[Array, Array, Array]:
        uniform = uniforms(key, (self.states, self.actions, self.successors))
        # Floyd's algorithm draws distinct successors without a table of all S x A x S edges.
        tops = jnp.arange(self.states - self.successors, self.states, dtype=jnp.int32)
        draws = jnp.minimum((uniform(0) * (tops + 1)).astype(jnp.int32), tops)

        def add(k: Array, chosen: Array) -> Array:
            taken = (chosen == draws[..., k, None]).any(-1)
            return chosen.at[..., k].set(jnp.where(taken, tops[k], draws[..., k]))

        successor = jax.lax.fori_loop(0, self.successors, add, jnp.full_like(draws, -1))
        weight = -jnp.log(uniform(1))
        reward = uniform(2)[..., :1] ** 3
        return successor, weight / weight.sum(-1, keepdims=True), reward

    def _mdp(self, successor: Array, probability: Array, reward: Array) -> TabularMDP:
        start, reward = jnp.arange(self.states) == 0, reward + self.reward_offset
        # No bounds are declared: Gaussian noise has none.
        return TabularMDP.create(
            self.horizon, successor, probability, reward, start, reward_noise=self.reward_noise
        )
