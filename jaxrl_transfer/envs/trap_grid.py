"""The grid of Qu et al., Appendix D."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP

Cells = tuple[tuple[int, int], ...]

MOVES = np.array([(0, -1), (0, 1), (1, 0), (-1, 0)])  # left, right, down, up
START = (1, 1)
REWARDS = {START: 0.01, (2, 2): 0.1}
# The paper prints 1.5, which would put V* above its own cap of H.
PRIZE, PRIZE_CELL = 0.15, (1, 3)


class TrapGrid(Task):
    """A slippery room with a goal in the far corner. The target adds traps that hold for ever.

    State `row * size + column` is a cell, and the last state is a sink that follows the goal.
    """

    success: float = setting(0.95, doc="Chance that a move goes as meant.", least=0, most=1)
    traps: Cells = setting(((1, 2), (2, 1), (2, 3)), doc="[row, column] of each.")
    source_success: float | tuple[float, ...] = setting(
        0.95, doc="The source's success; a list makes a source for each.", least=0, most=1
    )
    source_traps: Cells | tuple[Cells, ...] = setting(
        (), doc="The source's traps; a list of lists makes a source for each."
    )
    prize: tuple[int, int] = setting(PRIZE_CELL, doc="The cell that pays 0.15.")
    source_prize: tuple[int, int] = setting(PRIZE_CELL, doc="That cell in a source.")
    source_rotation: int = setting(
        0, doc="A source's action a acts as the target's a + this, modulo 4.", least=0, most=3
    )
    size: int = setting(4, doc="Cells along each side.", static=True, least=4, most=512)
    horizon: int = setting(20, doc="Steps in an episode.", static=True, least=1, most=10_000)

    def validate(self) -> None:
        for traps in (self.traps, *(traps for _, traps in self._sources())):
            for cell in traps:
                if not all(0 <= index < self.size for index in cell):
                    raise UserError(f"Trap {list(cell)} is outside a grid of size {self.size}.")
        for cell in (self.prize, self.source_prize):
            if not all(0 <= index < self.size for index in cell):
                raise UserError(f"Prize {list(cell)} is outside a grid of size {self.size}.")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        sources = [
            self._grid(success, traps, self.source_prize, self.source_rotation)
            for success, traps in self._sources()
        ]
        return self._grid(self.success, self.traps, self.prize, 0), stack(sources)

    def _sources(self) -> list[tuple[float, Cells]]:
        success = self.source_success
        successes = list(success) if isinstance(success, tuple | list) else [success]
        listed = any(not item or isinstance(item[0], tuple | list) for item in self.source_traps)
        traps: list = list(self.source_traps) if listed else [self.source_traps]
        count = max(len(successes), len(traps))
        if {len(successes), len(traps)} - {1, count}:
            raise UserError("source_success and source_traps list different numbers of sources.")
        return [(successes[m % len(successes)], traps[m % len(traps)]) for m in range(count)]

    def _grid(
        self, success: float, traps: Cells, prize: tuple[int, int], rotation: int
    ) -> TabularMDP:
        size, sink = self.size, self.size**2
        cells = np.indices((size, size)).reshape(2, -1).T
        ahead = cells[:, None] + MOVES
        inside = np.pad(((ahead >= 0) & (ahead < size)).all(-1), ((0, 1), (0, 0)))
        stays = np.arange(sink + 1)[:, None]
        neighbour = np.where(inside, np.pad(ahead @ (size, 1), ((0, 1), (0, 0))), stays)
        inside[sink - 1], neighbour[sink - 1] = False, sink
        trapped = (stays == jnp.array([row * size + column for row, column in traps])).any(1)
        inside = inside & ~trapped[:, None]
        # Edge k of every action goes in direction k. A move that is not possible cannot slip.
        meant = np.eye(4, dtype=bool)
        slip = inside[:, None] / jnp.maximum(inside.sum(1) - 1, 1)[:, None, None]
        slippery = jnp.where(meant, success, (1 - success) * slip)
        probability = jnp.where(inside[:, :, None], slippery, meant)

        reward, start = np.zeros(sink + 1), np.zeros(sink + 1)
        for (row, column), amount in [*REWARDS.items(), ((size - 1,) * 2, 1.0)]:
            reward[row * size + column] += amount
        start[START[0] * size + START[1]] = 1
        return TabularMDP.create(
            self.horizon,
            jnp.where(trapped[:, None], stays, neighbour)[:, None],
            probability[:, (jnp.arange(4) + rotation) % 4],
            (reward + PRIZE * (stays[:, 0] == prize[0] * size + prize[1]))[:, None, None],
            start,
            reward_bounds=(0, 1),
            features=np.vstack([cells, (size, size)]),
        )
