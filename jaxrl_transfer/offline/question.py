"""What `fit` and `evaluate` are asked, and the numbers that both answer with."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrl_transfer.core import settings, sizes
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.log import Log

LEVEL = 0.95
NEGLECTED = 1e-5
"""With a discount, the share of the value that lies beyond the steps that are added up."""
MOST_DISCOUNT = 0.999
SLIGHT = 0.01
"""A believed reward that is beyond all those seen by this share of their range is only rounding."""


@dataclasses.dataclass(frozen=True)
class Question:
    """Attributes:
    horizon: None if there is a discount.
    discount: 1 if there is a horizon.
    """

    horizon: int | None
    discount: float
    start: Any
    by_step: bool

    @classmethod
    def checked(cls, horizon: Any, discount: Any, start: Any, by_step: bool) -> Self:
        if (horizon is None) == (discount is None):
            raise UserError("Give either --horizon or, for a system that never ends, --discount.")
        if discount is None:
            limits = {"least": 1, "most": sizes.MOST_STEPS}
            return cls(
                settings.checked(horizon, int, "horizon", limits=limits), 1.0, start, by_step
            )
        if by_step:
            raise UserError("--by-step needs a horizon, not a discount.")
        rates = {"least": 0, "most": MOST_DISCOUNT}
        return cls(None, settings.checked(discount, float, "discount", limits=rates), start, False)

    @property
    def steps(self) -> int:
        """How many steps' rewards are added up."""
        return self.horizon or math.ceil(math.log(NEGLECTED) / math.log(max(self.discount, 1e-9)))

    @property
    def typical_steps(self) -> int:
        """The horizon, or the one that a discount stands for."""
        return self.horizon or math.ceil(1 / (1 - self.discount) - 1e-6)

    def start_rows(self, logs: list[Log]) -> tuple[list[tuple[Log, np.ndarray]], str]:
        """The logs' rows whose states stand for the start, and how to say that."""
        target, *sources = logs
        # One endless run has a first row too, which says nothing of where the system is now.
        fewest = 1 if self.horizon else 2
        if target.first.sum() >= fewest:
            return [(target, target.first)], "the first states of the target's episodes"
        if (found := [(x, x.first) for x in sources if x.first.sum() >= fewest]) and self.horizon:
            return found, "the first states of the sources' episodes"
        return [(target, np.ones(len(target), bool))], ANYWHERE

    def reach(self, logs: list[Log], means: Any) -> tuple[np.ndarray, np.ndarray]:
        """[H] the least and the most that any episode could pay from each step on.

        Args:
            means: The target's believed rewards, which a shift may put beyond all that were seen.
        """
        steps = np.arange(self.horizon or 1, 0, -1)
        other_steps = steps - 1 if self.horizon else self.discount / (1 - self.discount) * steps
        ends = any(log.terminated.any() for log in logs)

        extent = max(x.reward.max() for x in logs) - min(x.reward.min() for x in logs)

        def most(sign: int) -> np.ndarray:
            best = max((sign * log.reward).max() for log in logs)
            beyond = np.max(sign * np.asarray(means)) - best
            beyond *= beyond > SLIGHT * extent
            going = max(np.max(sign * x.reward, where=~x.terminated, initial=-np.inf) for x in logs)
            each = float(max(going + beyond, 0) if ends else best + beyond)
            return other_steps * each + float(best + beyond)

        return -most(-1), most(1)


ANYWHERE = "the states of the target's rows"


class Estimate(NamedTuple):
    """A number, or an array of them, and [D, ...] draws of what the truth may be."""

    value: Any
    draws: np.ndarray

    def within(self, least: Any, most: Any) -> "Estimate":
        return Estimate(np.clip(self.value, least, most), np.clip(self.draws, least, most))

    def interval(self) -> tuple[Any, Any]:
        """The central interval of the draws, stretched if need be to hold the estimate."""
        low, high = np.quantile(self.draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], 0, method="weibull")
        return np.minimum(low, self.value), np.maximum(high, self.value)


@dataclasses.dataclass(frozen=True)
class Worth:
    """What a policy is worth in the target. Intervals are 95%.

    Attributes:
        gain: Over the baseline, which by default is what the target's log does now.
        baseline: The baseline's value.
        no_data: The share of the policy's steps that no log has tried.
        source_only: The share that only the sources have.
        unlisted: The share in states that the policy's table lacks, where current practice acts.
        start: Where episodes are taken to begin, in words.
    """

    value: float | None
    interval: tuple[float, float] | None
    gain: float
    gain_interval: tuple[float, float]
    baseline: float
    baseline_interval: tuple[float, float]
    no_data: float
    source_only: float
    unlisted: float
    start: str

    @classmethod
    def of(cls, own: Estimate, baseline: Estimate, start: str, *shares: float) -> "Worth":
        """From estimates whose draws are paired."""
        gain = Estimate(own.value - baseline.value, own.draws - baseline.draws)
        if not np.isfinite(gain.draws).all():
            raise UserError("The rewards are too large to add up. Express them in larger units.")
        fields: list[Any] = []
        for estimate in (own, gain, baseline):
            fields += float(estimate.value) + 0, tuple(float(x) + 0 for x in estimate.interval())
        fields += [*map(float, shares), start]
        return Worth(*fields)

    @property
    def shows_gain(self) -> bool:
        return self.gain_interval[0] > 0


def verdicts(p_changed: np.ndarray, ruled_out: np.ndarray) -> np.ndarray:
    """`same` is not the lack of a sign of change: it needs every change that matters ruled out."""
    return np.select([p_changed > LEVEL, ruled_out], ["changed", "same"], "unsure")
