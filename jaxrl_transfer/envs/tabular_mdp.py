"""A finite MDP as successor lists, with exact planning and policy evaluation."""

import itertools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, checked_mask
from jaxrl_transfer.core.protocols import Env
from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.ops.device.edges import Dynamics, ListEdges, at_stage
from jaxrl_transfer.ops.device.lanes import entry
from jaxrl_transfer.ops.device.sampling import normal, uniforms
from jaxrl_transfer.ops.planning import Plan

FEW_EDGES = 8
"""Up to this many chances are added one by one, which lets XLA fuse a whole step."""


class TabularMDP(Env):
    """Each pair has K edges, [T, S, A, K], where T is 1 unless the task differs by stage.

    Successors may repeat, and an edge of probability 0 pads. Build one with `create`.

    Attributes:
        start: [S] distribution of the first state.
        reward_noise: Deviation of Gaussian noise on every reward, or None.
        allowed: [S, A] whether each action may be taken in each state; None if all may.
    """

    horizon: int = static()
    successor: Array
    probability: Array
    reward: Array
    terminated: Array
    start: Array
    reward_noise: Array | None = None
    reward_bounds: Array | None = None
    features: Array | None = None
    allowed: Array | None = None

    @classmethod
    def create(
        cls,
        horizon: int,
        successor: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike,
        start: ArrayLike,
        terminated: ArrayLike = False,
        allowed: ArrayLike | None = None,
        **optional: Any,
    ) -> Self:
        """From edge arrays that broadcast to [S, A, K] or [H, S, A, K]."""
        edges = jnp.broadcast_arrays(
            jnp.asarray(successor, jnp.int32),
            jnp.asarray(probability, float),
            jnp.asarray(reward, float),
            jnp.asarray(terminated, bool),
        )
        staged = [array.reshape(-1, *array.shape[-3:]) for array in edges]
        given = {name: jnp.asarray(x, float) for name, x in optional.items() if x is not None}
        if allowed is not None:
            given["allowed"] = checked_mask(allowed, *staged[0].shape[1:3])
        return cls(horizon, *staged, start=jnp.asarray(start, float), **given)  # type: ignore[misc]

    @classmethod
    def from_dense(
        cls,
        horizon: int,
        transitions: np.ndarray,
        rewards: np.ndarray,
        start: np.ndarray,
        width: int | None = None,
        **optional: Any,
    ) -> Self:
        """From NumPy `transitions` [S, A, S] and `rewards` [S, A]; either may lead with H.

        `width` is K, which sources must share to be stacked. It defaults to the least that fits.
        """
        width = width or int((transitions > 0).sum(-1).max())
        successor = np.argsort(transitions <= 0, axis=-1, kind="stable")[..., :width]
        probability = np.take_along_axis(transitions, successor, -1)
        return cls.create(horizon, successor, probability, rewards[..., None], start, **optional)

    @property
    def spec(self) -> Spec:
        stages, states, actions, _ = self.successor.shape[-4:]
        return Spec(
            self.horizon,
            actions,
            states,
            by_stage=stages > 1,
            features=self.features,
            reward_bounds=self.reward_bounds,
            allowed=self.allowed,
        )

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _draw(uniforms(key, ())(0), self.start)
        return state, state

    def step(
        self, key: Array, state: Array, action: Array, h: Array
    ) -> tuple[Array, Array, Array, Array]:
        chance, noise = self.luck(key)
        successor, reward, terminated = self.outcome(self.edge(chance, state, action, h), noise)
        return successor, successor, reward, terminated

    def luck(self, key: Array) -> tuple[Array, Array]:
        """A step's uniform draw of its edge, and the noise on its reward."""
        uniform = uniforms(key, ())
        if self.reward_noise is None:
            return uniform(0), jnp.zeros(())
        return uniform(0), self.reward_noise * normal(uniform(1))

    def edge(self, chance: Array, state: Array, action: Array, h: Array) -> Array:
        """The flat index of the edge that this draw takes."""
        stages, states, actions, width = self.successor.shape
        pair = ((h if stages > 1 else 0) * states + state) * actions + action
        chances: Any = entry(self.probability.reshape(-1, width), pair)
        if width <= FEW_EDGES:
            chances = [entry(self.probability.ravel(), pair * width + k) for k in range(width)]
        return pair * width + _draw(chance, chances)

    def outcome(self, edge: Array, noise: Array | float = 0.0) -> tuple[Array, Array, Array]:
        """The successor, reward and termination of any edges."""
        tables = self.successor, self.reward, self.terminated
        successor, reward, terminated = (entry(table.ravel(), edge) for table in tables)
        return successor, reward + noise, terminated

    def log_density(self, obs: Array, action: Array, next_obs: Array, h: Array) -> Array:
        leads_there = at_stage(self.successor, h)[obs, action] == next_obs
        return jnp.log((at_stage(self.probability, h)[obs, action] * leads_there).sum())

    @property
    def dynamics(self) -> Dynamics:
        ended = self.probability * self.terminated
        edges = ListEdges(self.spec.table_shape, self.successor)
        return Dynamics(edges, self.probability - ended, ended.sum(-1))

    @property
    def mean_reward(self) -> Array:
        """[T, S, A]"""
        return (self.probability * self.reward).sum(-1)

    def plan(self) -> Plan:
        """Q*, V* and an optimal policy."""
        model = self.dynamics, self.mean_reward, self.horizon
        return ops.backward_induction(*model, allowed=self.allowed)

    def optimal_value(self) -> Array:
        return (self.start * self.plan().values[0]).sum()

    def value(self, policy: Array) -> Array:
        """The exact expected return of a deterministic `policy` [H, S]."""
        chosen = policy[:, :, None] == jnp.arange(self.spec.num_actions)
        chosen &= True if self.allowed is None else self.allowed
        values = ops.evaluate_policy(self.dynamics, self.mean_reward, policy)[0]
        return jnp.where(chosen.any(-1).all(), (self.start * values).sum(), jnp.nan)


def _draw(uniform: Array, probability: Array | list[Array]) -> Array:
    """An index by inverting the distribution. One of probability 0 is never drawn."""
    if isinstance(probability, list):
        *inner, total = itertools.accumulate(probability)
        return sum(((below <= uniform * total).astype(jnp.int32) for below in inner), jnp.int32(0))
    cumulative = jnp.cumsum(probability)
    return (cumulative[:-1] <= uniform * cumulative[-1]).sum(dtype=jnp.int32)
