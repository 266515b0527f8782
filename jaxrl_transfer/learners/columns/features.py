"""Features of states whose columns are any mix of categories and numbers."""

import dataclasses
from typing import Self

import numpy as np

MOST_RAMPS, ALL_RAMPS = 12, 120
"""Of one number, and of all together, so that cost stays in line with the columns."""

MOST_LEVELS, ALL_LEVELS = 100, 300
"""The same for the commonest levels of categories. Rarer ones have only each pair's own effect."""

CENTRES = 64
"""Of the kernel, which holds what the columns do together."""

BLOCK = 2**15


@dataclasses.dataclass(frozen=True)
class Features:
    """Groups of features: a constant, one for each column that varies, and a kernel on them all.

    A category is one-hot. A number is a set of ramps, which level off beyond the data. Each group
    is centred and has a total variance of 1, so no column's units matter.

    Attributes:
        columns, is_number: [C] the columns that vary.
        knots: [C, most] a number's knots or a category's levels, padded with NaN.
        centres, whitener: The kernel's points, and what gives its features a unit prior.
        group, mean, scale: [F]
    """

    columns: np.ndarray
    is_number: np.ndarray
    knots: np.ndarray
    centres: np.ndarray
    whitener: np.ndarray
    group: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray, visits: np.ndarray, is_number: np.ndarray) -> Self:
        """From distinct states [S, d] and how often a log acts in each."""
        cells, visits = cells[visits > 0], visits[visits > 0]
        columns = np.flatnonzero(np.ptp(cells, axis=0) > 0)
        is_number = is_number[columns]
        ramps = np.clip(ALL_RAMPS // max(is_number.sum(), 1), 3, MOST_RAMPS)
        levels = np.clip(ALL_LEVELS // max((~is_number).sum(), 1), 8, MOST_LEVELS)
        knots = np.full((len(columns), max(ramps + 1, levels)), np.nan)
        for row, values, number in zip(knots, cells.T[columns], is_number, strict=True):
            if number:
                distinct = np.unique(values)
                found = np.quantile(distinct, np.linspace(0, 1, min(len(distinct), ramps + 1)))
            else:
                counts = np.bincount(values.astype(int) + 1, visits)[1:]
                found = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), levels)]
            row[: len(found)] = found
        empty, rng = np.zeros((0, 0)), np.random.default_rng(0)
        self = cls(columns, is_number, knots, empty, empty, empty, empty, empty)
        sample = rng.permutation(len(cells))[:BLOCK]
        if len(columns) > 1:
            self = dataclasses.replace(self, centres=self.positions(cells[sample[:CENTRES]]))
            sizes, axes = np.linalg.eigh(self._kernel(self.centres))
            whitener = axes[:, sizes > 1e-8] / np.sqrt(sizes[sizes > 1e-8])
            self = dataclasses.replace(self, whitener=whitener)
        blocks, share = self._blocks(cells[sample]), visits[sample] / visits[sample].sum()
        group = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        mean = (share @ (raw := np.hstack(blocks))) * (group > 0)
        variance = np.bincount(group, share @ (raw - mean) ** 2)
        scale = np.where(variance > 0, variance, 1)[group] ** -0.5
        return dataclasses.replace(self, group=group, mean=mean, scale=scale)

    def __call__(self, cells: np.ndarray) -> np.ndarray:
        """[N, F] in single precision if they are many."""
        found = np.empty((len(cells), len(self.group)), float if len(cells) < 4 * BLOCK else "f4")
        for at in range(0, len(cells), BLOCK):
            raw = np.hstack(self._blocks(cells[at : at + BLOCK]))
            found[at : at + BLOCK] = (raw - self.mean) * self.scale
        return found

    def tells_apart(self, states: int) -> bool:
        """Whether it can give each of this many distinct states any value at all."""
        return len(self.columns) <= 1 and np.isfinite(self.knots).sum() >= states * len(self.knots)

    def positions(self, cells: np.ndarray) -> np.ndarray:
        """[N, ...] points whose distances say how unlike states are.

        A number goes half by its rank, for the bulk, and half by its size, for the tails.
        """
        parts = self._by_column(cells)
        for at in np.flatnonzero(self.is_number):
            knots = self.knots[at][np.isfinite(self.knots[at])]
            ranks = np.arange(len(knots))
            parts[at] = parts[at] @ np.diff(ranks / ranks.std() + knots / knots.std())[:, None] / 2
        return np.hstack([np.zeros((len(cells), 1)), *parts])

    def _by_column(self, cells: np.ndarray) -> list[np.ndarray]:
        blocks = []
        for column, number, padded in zip(self.columns, self.is_number, self.knots, strict=True):
            values, knots = cells[:, column, None], padded[np.isfinite(padded)]
            ramps = ((values - knots[:-1]) / np.diff(knots)).clip(0, 1) if number else None
            blocks.append(1.0 * (values == knots) if ramps is None else ramps)
        return blocks

    def _blocks(self, cells: np.ndarray) -> list[np.ndarray]:
        blocks = [np.ones((len(cells), 1)), *self._by_column(cells)]
        if self.whitener.size:
            blocks.append(self._kernel(self.positions(cells)) @ self.whitener)
        return blocks

    def _kernel(self, points: np.ndarray) -> np.ndarray:
        """Matérn 3/2."""
        distance = np.sqrt(3 * squared_distances(points, self.centres) / len(self.columns))
        return (1 + distance) * np.exp(-distance)


def squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = (points**2).sum(1)[:, None] + (others**2).sum(1)
    return np.maximum(squares - 2 * points @ others.T, 0)
