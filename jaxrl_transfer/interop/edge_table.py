"""An outside package's model on the host, on its way to a `TabularMDP`."""

from typing import NamedTuple

import numpy as np

from jaxrl_transfer.envs.tabular_mdp import TabularMDP


class EdgeTable(NamedTuple):
    successor: np.ndarray  # [S, A, K]
    probability: np.ndarray  # [S, A, K]
    reward: np.ndarray  # [S, A, K]
    terminated: np.ndarray  # [S, A, K]
    start: np.ndarray  # [S]
    features: np.ndarray | None  # [S, d]
    allowed: np.ndarray | None  # [S, A]

    def to_mdp(self, horizon: int, width: int, reward_bounds: tuple[float, float]) -> TabularMDP:
        """With `width` edges for each pair, which a target and its sources must share."""

        def padded(edges: np.ndarray) -> np.ndarray:
            return np.pad(edges, ((0, 0), (0, 0), (0, width - edges.shape[-1])))

        return TabularMDP.create(
            horizon,
            padded(self.successor),
            padded(self.probability / self.probability.sum(-1, keepdims=True)),
            padded(self.reward),
            self.start / self.start.sum(),
            padded(self.terminated),
            self.allowed,
            reward_bounds=reward_bounds,
            features=self.features,
        )
