"""Continuous navigation whose density ratio is known, and whose shift in reward is smooth."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core import Env, Spec, Task, stack
from jaxrl_transfer.envs.trap_grid import MOVES
from jaxrl_transfer.errors import UserError
from jaxrl_transfer.pytree import PyTree, setting, static

WAVES = 32
Wind = tuple[float, float]


class Surface(PyTree):
    """A sum of random waves: near enough a Gaussian process with a squared exponential kernel."""

    frequency: Array  # [..., WAVES, 2]
    phase: Array  # [..., WAVES]
    scale: Array

    @classmethod
    def draw(cls, key: Array, length: float, scale: float, shape: tuple[int, ...]) -> "Surface":
        frequency_key, phase_key = jax.random.split(key)
        frequency = jax.random.normal(frequency_key, (*shape, WAVES, 2)) / length
        phase = jax.random.uniform(phase_key, (*shape, WAVES), maxval=2 * jnp.pi)
        return cls(frequency, phase, jnp.asarray(scale, float))

    def __call__(self, position: Array) -> Array:
        waves = jnp.cos((self.frequency * position).sum(-1) + self.phase)
        return self.scale * (2 / WAVES) ** 0.5 * waves.sum(-1)


class Plane(Env):
    """The reward is the landscape's height where the step starts, plus the action's shift there."""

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

    def step(
        self, key: Array, state: Array, action: Array, h: Array
    ) -> tuple[Array, Array, Array, Array]:
        noise = jax.random.normal(key, (3,))
        position = state + self.drift[action] + self.step_noise * noise[:2]
        reward = self.landscape(state) + self.shift(state)[action] + self.reward_noise * noise[2]
        return position, position, reward, jnp.bool_(False)

    def log_density(self, obs: Array, action: Array, next_obs: Array, h: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(
            next_obs - obs, self.drift[action], self.step_noise
        ).sum()


class WindyPlane(Task):
    """Four moves with Gaussian noise over a hilly plane. Sources add a wind and a smooth reward.

    Each seed draws its own landscape. Episodes start anywhere in the square from -1 to 1.
    """

    wind: Wind = setting((0.0, 0.0), doc="What the wind adds to each step.")
    source_wind: Wind | tuple[Wind, ...] = setting(
        (0.06, -0.04), doc="The source's wind; a list of them makes a source for each."
    )
    step_size: float = setting(0.2, doc="The length of a move.", above=0)
    step_noise: float = setting(0.1, doc="Deviation of each coordinate of a step.", above=0)
    reward_length: float = setting(0.5, doc="The landscape's length scale.", above=0)
    shift_length: float = setting(4.0, doc="The length scale of each action's shift.", above=0)
    shift_scale: float = setting(1.0, doc="The shift's deviation; the landscape's is 1.", least=0)
    reward_noise: float = setting(0.5, doc="Deviation of the noise on each reward.", least=0)
    horizon: int = setting(8, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def validate(self) -> None:
        if not self.source_wind:
            raise UserError("source_wind needs at least one entry.")

    def build(self, key: Array) -> tuple[Plane, Plane]:
        winds = jnp.asarray(self.source_wind, float).reshape(-1, 2)
        landscape_key, *shift_keys = jax.random.split(key, 1 + len(winds))
        landscape = Surface.draw(landscape_key, self.reward_length, 1.0, ())
        noises = jnp.asarray(self.step_noise, float), jnp.asarray(self.reward_noise, float)

        def plane(wind: Array, shift_key: Array, shift_scale: float) -> Plane:
            shift = Surface.draw(shift_key, self.shift_length, shift_scale, (len(MOVES),))
            return Plane(self.horizon, self.step_size * MOVES + wind, *noises, landscape, shift)

        sources = [plane(winds[m], key, self.shift_scale) for m, key in enumerate(shift_keys)]
        return plane(jnp.asarray(self.wind, float), shift_keys[0], 0.0), stack(sources)
