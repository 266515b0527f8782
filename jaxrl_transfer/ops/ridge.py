"""Ridge regression in three equal forms (Chai et al., eqs. 7 to 9): factor once, solve often.

Each minimises the sum of `weight * (f(x) - label)^2` plus `ridge * |f|^2`. Weight 0 pads, and
weight n stands for n samples with that mean label. `variance` is the posterior variance of the
Gaussian process whose noise variance is the ridge; the paper's `width` is the root of it over the
ridge. `information_gain` is log det(I + K / ridge), and `effective_dimension` is the trace of
K (K + ridge)^-1.
"""

import numbers
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.lanes import unbatched_on_cpu


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision: a GPU's default turns a Gram matrix indefinite."""
    return jnp.matmul(a, b, precision="highest")


def least_noise(size: ArrayLike, scale: ArrayLike) -> Array:
    """A bound on what rounding does to the eigenvalues of `size` x `size` entries of this scale.

    No point's noise, ridge over weight, is taken as less, so that repeated points always factor.
    """
    limits = jnp.finfo(jnp.result_type(float))
    return 16 * limits.eps * jnp.sqrt(jnp.maximum(size, 1)) * scale + limits.tiny**0.75


class DualRidge(PyTree):
    """The exact form for N points, at a cost of N^3.

    Attributes:
        root: [N, N] with `root.T @ root` = (K + ridge / weight)^-1, and zeros at padding.
    """

    root: Array
    ridge: Array
    floor: Array
    information_gain: Array
    effective_dimension: Array

    @classmethod
    def fit(cls, gram: Array, weight: Array, ridge: ArrayLike, floor: Array | None = None) -> Self:
        """From `gram` [N, N] and `weight` [N]. `floor` replaces `least_noise` of this matrix."""
        chex.assert_shape(gram, weight.shape * 2)
        ridge, used = _checked(ridge), weight > 0
        if floor is None:
            floor = least_noise(used.sum(), jnp.where(used, jnp.diagonal(gram), 0).max())
        scale = jnp.sqrt(_precision(weight, ridge, floor))
        inverse, log_det = _inverse_root(jnp.where(used[:, None] & used, gram, 0), scale)
        dimension = jnp.where(used, 1 - (inverse**2).sum(0), 0).sum()
        return cls(inverse * scale * used[:, None], ridge, floor, log_det, dimension)

    def solve(self, labels: Array) -> Array:
        """[..., N] coefficients for `labels` [..., N], which must be finite at padding too."""
        return matmul(self.whiten(labels), self.root)

    def whiten(self, cross: Array) -> Array:
        """[..., N] vectors whose inner products are the covariance that the data explains."""
        return matmul(cross, self.root.T)

    def predict(self, cross: Array, labels: Array) -> Array:
        """[P] the fit at points whose kernel values with the data are `cross` [P, N]."""
        return matmul(cross, self.solve(labels))

    def variance(self, cross: Array, diagonal: Array) -> Array:
        """[P], where `diagonal` [P] is each point's kernel value with itself."""
        return jnp.maximum(diagonal - (self.whiten(cross) ** 2).sum(-1), 0)

    def width(self, cross: Array, diagonal: Array) -> Array:
        return jnp.sqrt(self.variance(cross, diagonal) / jnp.maximum(self.ridge, self.floor))


class TableRidge(PyTree):
    """The exact form on a fixed set of S points, where one more sample costs S^2.

    Attributes:
        covariance: [S, S] the posterior covariance. It is symmetric only up to rounding, which
            cancels along a row: averaging it with its transpose would cost two digits.
    """

    covariance: Array
    weight: Array
    ridge: Array
    floor: Array
    information_gain: Array

    @classmethod
    def fit(cls, gram: Array, weight: Array, ridge: ArrayLike, floor: Array | None = None) -> Self:
        """From `gram` [S, S] and the number of samples at each point, `weight` [S]."""
        if floor is None:
            floor = least_noise(len(weight), jnp.diagonal(gram).max())
        dual = DualRidge.fit(gram, weight, ridge, floor)
        whitened, precision = dual.whiten(gram), _precision(weight, dual.ridge, floor)
        # Subtracting from the prior leaves only rounding in a well-sampled point's row, which
        # `predict` then multiplies by its weight. Such rows have a form that does not subtract.
        known = (precision * jnp.diagonal(gram) > 1)[:, None]
        covariance = jnp.where(
            known,
            matmul(whitened, dual.root).T / jnp.where(known, precision[:, None], 1),
            gram - matmul(whitened, whitened.T),
        )
        return cls(covariance, weight, dual.ridge, floor, dual.information_gain)

    def update(self, point: Array, weight: ArrayLike = 1, at: tuple[Any, ...] = ()) -> Self:
        """With `weight` more samples at one point. `at` picks one fit from a stack, in place."""
        size = self.weight.shape[-1]
        before, noise = self.weight[*at, point], (self.ridge[at], self.floor[at])
        added = _precision(before + weight, *noise) - _precision(before, *noise)
        row, column = self.covariance[*at, point], self.covariance[*at, jnp.arange(size), point]
        gain = added * jnp.maximum(row[point], 0)
        return self.replace(
            covariance=self.covariance.at[at].add(column[:, None] * (row * (-added / (1 + gain)))),
            weight=self.weight.at[*at, point].add(weight),
            information_gain=self.information_gain.at[at].add(jnp.log1p(gain)),
        )

    def predict(self, label_sums: Array) -> Array:
        """[S] the fit at every point, from the sum of each point's labels."""
        scaled = label_sums / jnp.maximum(self.ridge, self.floor * self.weight)
        return matmul(scaled, self.covariance)

    def variance(self) -> Array:
        return jnp.maximum(jnp.diagonal(self.covariance), 0)

    def width(self) -> Array:
        return jnp.sqrt(self.variance() / jnp.maximum(self.ridge, self.floor))

    @property
    def effective_dimension(self) -> Array:
        return (_precision(self.weight, self.ridge, self.floor) * self.variance()).sum()


class FeatureRidge(PyTree):
    """The form on F features, whose size does not depend on the data's.

    Attributes:
        moment: [F, F] the weighted sum of outer products of features, the paper's Lambda.
        root: [F, F] with `root.T @ root` = (I + moment / ridge)^-1.
    """

    moment: Array
    root: Array
    ridge: Array
    information_gain: Array

    @classmethod
    def fit(cls, features: Array, weight: Array, ridge: ArrayLike) -> Self:
        """From `features` [N, F] and `weight` [N]."""
        return cls.from_moment(second_moment(features, weight), ridge)

    @classmethod
    def from_moment(cls, moment: Array, ridge: ArrayLike) -> Self:
        ridge = jnp.maximum(_checked(ridge), 1e-20 * jnp.diagonal(moment).max())  # or it overflows
        # Relative to each feature's own size, so that badly scaled features lose nothing.
        jitter = jnp.diag(least_noise(len(moment), jnp.diagonal(moment)))
        root, log_det = _inverse_root(moment + jitter, jnp.full(len(moment), ridge**-0.5))
        return cls(moment, root, ridge, log_det)

    def update(self, features: Array, weight: Array) -> Self:
        """With further samples."""
        return self.from_moment(self.moment + second_moment(features, weight), self.ridge)

    def solve(self, label_sums: Array) -> Array:
        """[..., F] coefficients, from sums [..., F] over samples of weight * label * features."""
        return matmul(matmul(label_sums, self.root.T), self.root) / self.ridge

    def predict(self, features: Array, label_sums: Array) -> Array:
        """[P] the fit at points with `features` [P, F]."""
        return matmul(features, self.solve(label_sums))

    def variance(self, features: Array) -> Array:
        return (matmul(features, self.root.T) ** 2).sum(-1)

    def width(self, features: Array) -> Array:
        return jnp.sqrt(self.variance(features) / self.ridge)

    @property
    def effective_dimension(self) -> Array:
        return len(self.root) - (self.root**2).sum()


def second_moment(features: Array, weight: Array) -> Array:
    """[F, F] weighted sum of the outer products of `features` [N, F]."""
    chex.assert_shape(features, (len(weight), None))
    features = jnp.where(weight[:, None] > 0, features, 0)
    return matmul(features.T * weight, features)


def nystrom_map(gram: Array) -> Array:
    """[L, L] which turns kernel values with L landmarks into features: `cross @ map`."""
    floor = least_noise(len(gram), jnp.diagonal(gram).max())
    return DualRidge.fit(gram, jnp.ones(len(gram)), floor, floor).root.T


def _checked(ridge: ArrayLike) -> Array:
    """A traced ridge cannot be refused, so one of zero or less acts as the least there is."""
    if isinstance(ridge, numbers.Real) and not ridge > 0:
        raise UserError(f"A ridge must be above 0, not {ridge}.")
    return jnp.maximum(jnp.asarray(ridge, float), least_noise(1, 0.0))


def _precision(weight: Array, ridge: Array, floor: Array) -> Array:
    return jnp.minimum(weight / ridge, 1 / floor)


def _inverse_root(matrix: Array, scale: Array) -> tuple[Array, Array]:
    """The inverse of the Cholesky factor of I + scale * matrix * scale, and that sum's log det."""
    inverse = _inverse_factor(jnp.eye(len(scale)) + scale[:, None] * matrix * scale)
    return inverse, -2 * jnp.log(jnp.diagonal(inverse)).sum()


@jax.custom_jvp
def _inverse_factor(matrix: Array) -> Array:
    def invert(matrix: Array) -> Array:
        factor, identity = jax.lax.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
        return jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)

    return unbatched_on_cpu(invert, matrix)


@_inverse_factor.defjvp
def _inverse_factor_change(matrix: tuple[Array], change: tuple[Array]) -> tuple[Array, Array]:
    """JAX cannot differentiate a custom `vmap` rule in reverse, and this needs only products."""
    inverse = _inverse_factor(*matrix)
    whitened = matmul(matmul(inverse, change[0]), inverse.T)
    return inverse, -matmul(jnp.tril(whitened) - jnp.diag(jnp.diagonal(whitened)) / 2, inverse)
