"""RWT's two stages (Chai et al., eqs. 7 and 8), over anything that can be fitted to labels."""

from collections.abc import Iterable
from typing import Any, Self

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.ops.alignment import residuals


class Examples(PyTree):
    """N inputs, with labels for K outputs. Both arrays broadcast to [K, N].

    Attributes:
        weight: 0 pads, or leaves one output unlabelled, as for an action that was not taken.
    """

    inputs: Any
    labels: Array
    weight: Array


class Approximator(PyTree):
    """A class of functions, and the member of it that was last fitted."""

    def fit(self, examples: Examples) -> Self:
        raise NotImplementedError

    def predict(self, inputs: Any) -> Array:
        """[K, N]"""
        raise NotImplementedError

    def after(self, baseline: Any) -> Self:
        """As the correction of this fitted baseline, for one whose features come from it."""
        return self


class TwoStages(PyTree):
    """A baseline from the sources, plus a correction from what it leaves of the target's labels.

    Attributes:
        correction: None where all the data is fitted as one.
        detached: Whether the correction's error has no gradient for the baseline.
    """

    baseline: Any
    correction: Any = None
    detached: bool = static(default=False)

    @classmethod
    def of(cls, parts: Iterable[Approximator], detached: bool = False) -> Self:
        """From a baseline, and then any correction."""
        baseline, correction = (*parts, None)[:2]
        return cls(baseline, correction, detached)

    def fit(
        self,
        source: Examples,
        target: Examples | None = None,
        next_value: ArrayLike = 0.0,
        discount: ArrayLike = 1.0,
    ) -> Self:
        """Both stages fitted. The target's labels are raised by `discount * next_value`."""
        baseline = self.baseline.fit(source)
        if self.correction is None:
            return self.replace(baseline=baseline)
        assert target is not None
        explained = baseline.predict(target.inputs)
        explained = jax.lax.stop_gradient(explained) if self.detached else explained
        left = target.replace(labels=residuals(target.labels, next_value, explained, discount))
        return self.replace(baseline=baseline, correction=self.correction.after(baseline).fit(left))

    def predict(self, inputs: Any) -> Array:
        """[K, N] baseline plus correction (eq. 6)."""
        first, *rest = (part.predict(inputs) for part in self.parts)
        return sum(rest, first)

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.baseline,) if self.correction is None else (self.baseline, self.correction)
