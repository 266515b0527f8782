"""A few lines that a person can follow, and that come as near to a policy as so few can."""

from typing import NamedTuple

import numpy as np

from jaxrl_transfer.core.numbers import number
from jaxrl_transfer.core.space import Column, spelling

MOST_LINES, THRESHOLDS = 6, 24
WORTHWHILE = 0.03
"""A further line must win this share of what the policy gains over the best single action."""


class Condition(NamedTuple):
    """That a number is at most `bound`, or that a category's cell is among those of `bound`."""

    place: int
    bound: np.ndarray | float
    is_met: bool = True

    def holds(self, cells: np.ndarray) -> np.ndarray:
        values = cells[:, self.place]
        met = np.isin(values, self.bound) if np.ndim(self.bound) else values <= self.bound
        return met == self.is_met

    def words(self, column: Column) -> str:
        if column.levels is None:
            return (
                f"{column.name} is {'at most' if self.is_met else 'above'} {spelling(self.bound)}"
            )
        levels = [column.levels[int(at)] for at in np.ravel(self.bound)]
        listed = levels[0] if len(levels) == 1 else f"one of {', '.join(levels)}"
        return f"{column.name} is {'not ' * (not self.is_met)}{listed}"


class Line(NamedTuple):
    conditions: tuple[Condition, ...]
    action: int

    def holds(self, cells: np.ndarray) -> np.ndarray:
        return np.all([np.ones(len(cells)), *(x.holds(cells) for x in self.conditions)], 0)

    def where(self, columns: tuple[Column, ...]) -> str:
        # Of two bounds on one side of a number, the later is the tighter.
        kept = {
            (x.place, x.is_met, np.ndim(x.bound) and at): x for at, x in enumerate(self.conditions)
        }
        return " and ".join(x.words(columns[x.place]) for x in kept.values()) or "always"


def short_rule(cells: np.ndarray, is_number: np.ndarray, worth: np.ndarray) -> list[Line]:
    """Grown greedily, where `worth` [S, A] is what taking each action in each state adds."""
    lines = [Line((), int(worth.sum(0).argmax()))]
    room = worth.max(1).sum() - worth.sum(0).max()
    while len(lines) < MOST_LINES:
        splits = [_best_split(cells, is_number, worth, line) for line in lines]
        at = int(np.argmax([gain for gain, _ in splits]))
        if splits[at][0] <= WORTHWHILE * room:
            break
        lines[at : at + 1] = splits[at][1]
    return lines


def _best_split(
    cells: np.ndarray, is_number: np.ndarray, worth: np.ndarray, line: Line
) -> tuple[float, list[Line]]:
    inside = line.holds(cells)
    cells, worth, best = cells[inside], worth[inside], (0.0, [line])
    total = worth.sum(0)
    for place, values in enumerate(cells.T):
        levels, level = np.unique(values, return_inverse=True)
        sums = np.stack([np.bincount(level, column) for column in worth.T], 1)
        if is_number[place]:
            spread = np.linspace(0, len(levels) - 1, THRESHOLDS, endpoint=False).astype(int)
            bounds = [
                _round(levels[at], levels[at + 1]) for at in np.unique(spread) if len(levels) > 1
            ]
            masks = [levels <= bound for bound in bounds]
        else:  # the levels where another action beats the line's own
            masks = [better for better in (sums > sums[:, [line.action]]).T if better.any()]
            bounds = [levels[mask] for mask in masks]  # type: ignore[misc]
        for bound, mask in zip(bounds, masks, strict=True):
            parts = sums[mask].sum(0), sums[~mask].sum(0)
            if (gain := parts[0].max() + parts[1].max() - total.max()) > best[0]:
                sides = (Condition(place, bound, is_met) for is_met in (True, False))
                both = zip(sides, parts, strict=True)
                best = gain, [Line((*line.conditions, x), int(part.argmax())) for x, part in both]
    return best


def _round(low: float, high: float) -> float:
    """A bound that is short to write: between the two if need be, and else only near them."""
    short = float(number(float(f"{low:.3g}")).replace(",", ""))
    return short if low % 1 and abs(short - low) < max(high - low, 0.01 * abs(low)) else float(low)
