"""How far Bellman backups go: over a horizon, or to a fixed point."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MOST_WARM_UP = 32
"""Discounted backups before a fixed point is sought, by which the labels look like the last."""

MEMORY, MOST_ITERATIONS, TOLERANCE = 12, 150, 1e-6


class Span(NamedTuple):
    """Attributes:
    steps: The horizon, or the one that a discount stands for.
    is_discounted: Else the steps are a horizon.
    is_stationary: One table serves all steps, as with a discount or a state that counts them.
    least, most: What an episode can pay, as far as the rewards seen show.
    """

    steps: int
    is_discounted: bool
    is_stationary: bool
    least: float
    most: float

    @property
    def backups(self) -> list[bool]:
        """For each from the last step, whether it fits its prior variances again.

        Labels change ever less, so that is after 1, 2, 3, 4, 6, 8, 12 and so on.
        """
        count = min(self.steps, MOST_WARM_UP) if self.is_discounted else self.steps
        return [n // (n & -n) <= 3 for n in range(1, count + 1)]

    def bounded(self, values: np.ndarray) -> np.ndarray:
        """Backups through a regression can diverge, where rows are far from what a policy does."""
        width = self.most - self.least
        return values.clip(min(self.least, 0) - width, max(self.most, 0) + width)


def fixed_point(backup: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """By Anderson's acceleration, which takes about as long at any discount."""
    results: list[np.ndarray] = []
    errors: list[np.ndarray] = []
    best = np.inf, values
    for _ in range(MOST_ITERATIONS):
        result = backup(values)
        error = (result - values).ravel()
        best = min(best, (float(np.abs(error).max()), result), key=lambda pair: pair[0])
        if best[0] <= TOLERANCE * np.ptp(result) + 1e-12 * np.abs(result).max():
            break
        results, errors = [*results[-MEMORY:], result], [*errors[-MEMORY:], error]
        changes = np.diff(errors, axis=0)
        mix = np.linalg.lstsq(changes @ changes.T, changes @ error, rcond=1e-14)[0]
        values = result - np.tensordot(mix, np.diff(results, axis=0), 1)
    return best[1]
