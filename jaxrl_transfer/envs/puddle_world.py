"""The puddle world of Tirinzoni, Sessa, Pirotta and Restelli (2018), with its three sources."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec, stack
from jaxrl_transfer.core.protocols import Env, Task
from jaxrl_transfer.core.pytree import setting, static
from jaxrl_transfer.envs.trap_grid import MOVES

SIZE = 10.0
GOAL_RADIUS = 2**0.5
MOST_PUDDLES = 6

# A goal, and each puddle's centre and variance.
_SHARED = [(1, 10, 0.8), (1, 8, 0.8), (6, 6, 0.8), (6, 4, 0.8)]
_OTHERS = [(2, 2, 0.8), (4, 6, 0.8), (1, 8, 0.8), (2, 4, 0.8), (8.5, 7, 0.8), (8.5, 5, 0.8)]
TARGET = (5, 10), [(1, 4, 0.7), *_SHARED]
SOURCES = [((5, 10), _SHARED), ((5, 10), _OTHERS), ((7, 10), [(8, 2, 0.7), *_SHARED])]


class Puddles(Env):
    """Water, measured where a step starts, shortens the step and costs reward."""

    horizon: int = static()
    goal: Array
    centres: Array  # [P, 2]
    variances: Array  # [P]
    present: Array  # [P] false pads
    step_noise: Array
    reward_noise: Array

    @property
    def spec(self) -> Spec:
        return Spec(self.horizon, len(MOVES), obs_shape=(2,))

    def water(self, position: Array) -> Array:
        """The sum of the puddles' Gaussian densities."""
        squared = ((position - self.centres) ** 2).sum(-1)
        density = jnp.exp(-squared / (2 * self.variances)) / (2 * jnp.pi * self.variances)
        return (self.present * density).sum()

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def state_at(self, obs: Array) -> Array:
        return obs

    def step(
        self, key: Array, state: Array, action: Array, h: Array
    ) -> tuple[Array, Array, Array, Array]:
        noise, water = jax.random.normal(key, (3,)), self.water(state)
        move = jnp.asarray(MOVES, float)[action] / (1 + 5 * water)
        position = jnp.clip(state + move + self.step_noise * noise[:2], 0, SIZE)
        arrived = ((position - self.goal) ** 2).sum() < GOAL_RADIUS**2
        return position, position, -1 - 100 * water + self.reward_noise * noise[2], arrived


class PuddleWorld(Task):
    """Cross a square to a goal, around puddles. Three sources have other puddles or goals."""

    step_noise: float = setting(0.2, doc="Deviation of each coordinate of a step.", least=0)
    reward_noise: float = setting(0.1, doc="Deviation of the noise on each reward.", least=0)
    horizon: int = setting(50, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def build(self, key: Array) -> tuple[Puddles, Puddles]:
        def world(goal: Any, puddles: Any) -> Puddles:
            table = jnp.asarray(np.resize(puddles, (MOST_PUDDLES, 3)), float)
            present = jnp.arange(MOST_PUDDLES) < len(puddles)
            noises = jnp.asarray(self.step_noise, float), jnp.asarray(self.reward_noise, float)
            goal = jnp.asarray(goal, float)
            return Puddles(self.horizon, goal, table[:, :2], table[:, 2], present, *noises)

        return world(*TARGET), stack([world(*source) for source in SOURCES])
