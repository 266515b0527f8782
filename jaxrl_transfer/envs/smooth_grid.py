"""A grid that meets the assumption of Chai et al.: a rough reward, and a smooth shift in it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.envs.trap_grid import MOVES
from jaxrl_transfer.ops.device.lanes import unbatched_on_cpu
from jaxrl_transfer.ops.kernels import Kernel, gram
from jaxrl_transfer.ops.ridge import matmul


class SmoothGrid(Task):
    """A slippery grid whose rewards, and each source's shift of them, are Gaussian processes.

    Each seed and action has its own draws. State `row * size + column` is a cell; walls block.
    """

    slip: float = setting(0.1, doc="Chance that a uniform move replaces one.", least=0, most=1)
    source_slip: float | tuple[float, ...] = setting(
        0.4, doc="The source's slip; a list makes a source for each.", least=0, most=1
    )
    reward_length: float = setting(1.0, doc="The reward's length scale, in cells.", above=0)
    shift_length: float = setting(6.0, doc="The shift's length scale, in cells.", above=0)
    shift_scale: float = setting(2.0, doc="The shift's deviation; the reward's is 1.", least=0)
    reward_noise: float = setting(0.5, doc="Deviation of the noise on each reward.", least=0)
    size: int = setting(12, doc="Cells along each side.", static=True, least=2, most=512)
    horizon: int = setting(8, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def validate(self) -> None:
        if self.source_slip == ():
            raise UserError("source_slip needs at least one entry.")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        slips = self.source_slip if isinstance(self.source_slip, tuple) else (self.source_slip,)
        noise = jax.random.normal(key, (1 + len(slips), len(MOVES), self.size, self.size))
        lengths = jnp.array([self.reward_length] + [self.shift_length] * len(slips))
        reward, *shifts = jax.vmap(self._surface)(noise, lengths)
        pairs = zip(slips, shifts, strict=True)
        sources = [self._grid(slip, reward + self.shift_scale * shift) for slip, shift in pairs]
        return self._grid(self.slip, reward), stack(sources)

    def _surface(self, noise: Array, length: Any) -> Array:
        """[S, A] draws with a squared exponential kernel, which factors over rows and columns."""
        line = jnp.arange(self.size, dtype=float)[:, None]
        values, vectors = unbatched_on_cpu(jnp.linalg.eigh, gram(Kernel(length=length), line, line))
        root = matmul(vectors * jnp.sqrt(values.clip(0)), vectors.T)
        return matmul(matmul(root, noise), root).reshape(len(MOVES), -1).T

    def _grid(self, slip: float, reward: Array) -> TabularMDP:
        cells = np.indices((self.size, self.size)).reshape(2, -1).T
        neighbour = (cells[:, None] + MOVES).clip(0, self.size - 1) @ (self.size, 1)
        return TabularMDP.create(
            self.horizon,
            neighbour[:, None],
            (1 - slip) * jnp.eye(len(MOVES)) + slip / len(MOVES),
            reward[..., None],
            np.full(len(cells), 1 / len(cells)),
            reward_noise=self.reward_noise,
            features=cells,
        )
