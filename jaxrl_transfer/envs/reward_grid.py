"""The RandomRewardGridEnv of Chai et al., Appendix D."""

import math

import jax
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP

MOST_STATES = 200_000


class RewardGrid(Task):
    """Action i adds 1 to coordinate i. Rewards, and each source's shift, are independent normals.

    Only the cells within `horizon` steps of the origin are states: 495 of the paper's 9^4.
    """

    sigma: float | tuple[float, ...] = setting(
        3.0, doc="The shift's deviation; a list makes a source for each.", least=0
    )
    dimensions: int = setting(4, doc="Coordinates, and actions.", static=True, least=1, most=16)
    horizon: int = setting(8, doc="Steps in an episode.", static=True, least=1, most=1000)

    def validate(self) -> None:
        if self.sigma == ():
            raise UserError("sigma needs at least one entry.")
        if (states := math.comb(self.horizon + self.dimensions, self.horizon)) > MOST_STATES:
            raise UserError(f"This grid has {states:,} states; the limit is {MOST_STATES:,}.")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        cells: list[tuple[int, ...]] = [()]
        for _ in range(self.dimensions):
            cells = [(*cell, x) for cell in cells for x in range(self.horizon + 1 - sum(cell))]
        index = {cell: state for state, cell in enumerate(cells)}
        ahead = np.array(cells)[:, None] + np.eye(self.dimensions, dtype=int)
        # No episode acts in the farthest cells, which lead to themselves.
        successor = np.array(
            [[index.get(tuple(cell), state) for cell in row] for state, row in enumerate(ahead)]
        )

        def grid(reward: Array) -> TabularMDP:
            start = np.arange(len(cells)) == 0
            edges = successor[..., None], 1.0, reward[..., None]
            return TabularMDP.create(self.horizon, *edges, start, features=np.array(cells))

        sigmas = self.sigma if isinstance(self.sigma, tuple) else (self.sigma,)
        reward, *shifts = jax.random.normal(key, (1 + len(sigmas), *successor.shape))
        pairs = zip(sigmas, shifts, strict=True)
        return grid(reward), stack([grid(reward + sigma * shift) for sigma, shift in pairs])
