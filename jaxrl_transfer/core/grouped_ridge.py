"""Ridge regression in which the evidence sets each group of features' prior variance.

A group that the data does not need shrinks to nothing, so a simple change takes few rows. The
updates are MacKay's (1992), whose limit is a maximum of the marginal likelihood. It runs on NumPy
without loading JAX, or on JAX given `ops.device.linear_algebra` as its `algebra`.
"""

from typing import Any, NamedTuple, Self

import numpy as np


class OnHost:
    """The algebra for NumPy's arrays."""

    matmul = np.matmul

    @staticmethod
    def inverse_factor(matrix: np.ndarray) -> np.ndarray:
        """The inverse of the lower Cholesky factor of I + `matrix`."""
        from scipy.linalg import lapack  # slow to import, and no sweep needs it

        return lapack.dtrtri(np.linalg.cholesky(np.eye(len(matrix)) + matrix), lower=1)[0]


class GroupedRidge(NamedTuple):
    """The posterior of F coefficients, for labels whose noise has variance 1.

    Attributes:
        mean: [..., F] for each set of labels.
        root: [F, F] whose transpose times itself is the covariance.
        determined: [F] how far, from 0 to 1, the data and not the prior sets each coefficient.
    """

    mean: Any
    root: Any
    determined: Any

    @classmethod
    def fit(cls, moment: Any, sums: Any, prior: Any, algebra: Any = OnHost) -> Self:
        """From sums over the rows of x x' [F, F] and of y x [..., F], and prior variances [F]."""
        scale = prior**0.5
        inverse = algebra.inverse_factor(scale[:, None] * moment * scale)
        root = inverse * scale
        mean = algebra.matmul(algebra.matmul(sums, root.T), root)
        return cls(mean, root, (1 - (inverse**2).sum(0)).clip(0))

    def evidence(self, groups: Any) -> tuple[Any, Any]:
        """[G] each group's squared size, and how many of its directions the data determines.

        Args:
            groups: [G, F] whether each feature is in each group.
        """
        squares = (self.mean**2).reshape(-1, len(self.root)).mean(0)
        return (groups * squares).sum(1), (groups * self.determined).sum(1)


def updated_variances(size: Any, directions: Any, guess: Any, guess_weight: Any) -> Any:
    """One update. The `guess` holds where data says little: it is worth so many directions."""
    return (size + guess_weight * guess) / (directions + guess_weight)
