"""Continuous navigation whose density ratio is known, and whose shift in reward is smooth."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Task
from jaxrl_transfer.core.pytree import PyTree, setting, static
from jaxrl_transfer.envs.trap_grid import MOVES

WAVES = 32
Wind = tuple[float, float]


class Surface(PyTree):
    """A sum of random waves: near enough a Gaussian process with a squared exponential kernel."""

    frequency: Array  # [..., WAVES, 2]
    phase: Array  # [..., WAVES]
    scale: Array

    @classmethod
    def of(cls, normals: Array, length: float, scale: float) -> "Surface":
        """From standard normal draws [..., WAVES, 4]. The angle of a pair of them is uniform."""
        phase = jnp.arctan2(normals[..., 2], normals[..., 3])
        return cls(normals[..., :2] / length, phase, jnp.asarray(scale, float))

    def __call__(self, position: Array) -> Array:
        waves = jnp.cos((self.frequency * position).sum(-1) + self.phase)
        return self.scale * (2 / WAVES) ** 0.5 * waves.sum(-1)


class Plane(Env):
    """The reward is the height of the action's landscape and shift where the step starts."""

    horizon: int = static()
    drift: Array  # [A, 2] the mean step, wind included
    step_noise: Array
    reward_noise: Array
    landscape: Surface
    shift: Surface

    @property
    def spec(self) -> Spec:
        return Spec(self.horizon, len(MOVES), obs_shape=(2,))

    def reset(self, key: Array) -> tuple[Array, Array]:
        position = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return position, position

    def state_at(self, obs: Array) -> Array:
        return obs

    def step(
        self, key: Array, state: Array, action: Array, h: Array
    ) -> tuple[Array, Array, Array, Array]:
        noise = jax.random.normal(key, (3,))
        position = state + self.drift[action] + self.step_noise * noise[:2]
        reward = (self.landscape(state) + self.shift(state))[action] + self.reward_noise * noise[2]
        return position, position, reward, jnp.bool_(False)

    def log_density(self, obs: Array, action: Array, next_obs: Array, h: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(
            next_obs - obs, self.drift[action], self.step_noise
        ).sum()


class WindyPlane(Task):
    """Four moves with Gaussian noise over a hilly plane. Sources add a wind and a smooth reward.

    Each seed draws a landscape of rewards for each action. Episodes start anywhere in the square
    from -1 to 1.
    """

    wind: Wind = setting((0.0, 0.0), doc="What the wind adds to each step.")
    source_wind: Wind | tuple[Wind, ...] = setting(
        (0.06, -0.04), doc="The source's wind; a list of them makes a source for each."
    )
    step_size: float = setting(0.2, doc="The length of a move.", above=0)
    step_noise: float = setting(0.1, doc="Deviation of each coordinate of a step.", above=0)
    reward_length: float = setting(0.5, doc="The landscape's length scale.", above=0)
    shift_length: float = setting(4.0, doc="The length scale of each action's shift.", above=0)
    shift_scale: float = setting(2.0, doc="The shift's deviation; the landscape's is 1.", least=0)
    reward_noise: float = setting(0.5, doc="Deviation of the noise on each reward.", least=0)
    horizon: int = setting(8, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def validate(self) -> None:
        if not self.source_wind:
            raise UserError("source_wind needs at least one entry.")

    def build(self, key: Array) -> tuple[Plane, Plane]:
        winds = jnp.asarray(self.source_wind, float).reshape(-1, 2)
        normals = jax.random.normal(key, (1 + len(winds), len(MOVES), WAVES, 4))
        landscape = Surface.of(normals[0], self.reward_length, 1.0)
        noises = jnp.asarray(self.step_noise, float), jnp.asarray(self.reward_noise, float)

        def plane(wind: Array, normals: Array, shift_scale: Any) -> Plane:
            shift = Surface.of(normals, self.shift_length, shift_scale)
            return Plane(self.horizon, self.step_size * MOVES + wind, *noises, landscape, shift)

        sources = jax.vmap(plane, (0, 0, None))(winds, normals[1:], self.shift_scale)
        return plane(jnp.asarray(self.wind, float), normals[0], 0.0), sources
