"""Ridge regression in three equal forms (Chai et al., eqs. 7 to 9): factor once, solve often.

Each minimises the sum of `weight * (f(x) - label)^2` plus `ridge * |f|^2`. Weight 0 pads, and
weight n stands for n samples with that mean label. `variance` is the posterior variance of the
Gaussian process whose noise variance is the ridge; the paper's `width` is the root of it over the
ridge. `information_gain` is log det(I + K / ridge), and `effective_dimension` is the trace of
K (K + ridge)^-1. `inverted` pays for an inverse once, after which each solve is a product.
"""

import numbers
from typing import Any, Self

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device.lanes import in_cache
from jaxrl_transfer.ops.device.linear_algebra import Cholesky, flat_sqrt, matmul


def least_noise(size: ArrayLike, scale: ArrayLike) -> Array:
    """A bound on what rounding does to the eigenvalues of `size` x `size` entries of this scale.

    No point's noise, ridge over weight, is taken as less, so that repeated points always factor.
    """
    limits = jnp.finfo(jnp.result_type(float))
    return 16 * limits.eps * jnp.sqrt(jnp.maximum(size, 1)) * scale + limits.tiny**0.75


class _Factored(PyTree):
    factor: Cholesky

    def inverted(self) -> Self:
        return self.replace(factor=self.factor.inverted())

    @property
    def information_gain(self) -> Array:
        return self.factor.log_det

    @property
    def effective_dimension(self) -> Array:
        return self.factor.effective_dimension


class DualRidge(_Factored):
    """The exact form for N points, at a cost of N^3.

    Attributes:
        scale: [N] the root of each point's weight over the ridge. `factor` is of I + scale K scale.
        noise: The ridge, or `least_noise` if that is more.
    """

    scale: Array
    noise: Array

    @classmethod
    def fit(cls, gram: Array, weight: Array, ridge: ArrayLike, floor: Array | None = None) -> Self:
        """From `gram` [N, N] and `weight` [N]. `floor` replaces `least_noise` of this matrix."""
        chex.assert_rank(weight, 1)
        chex.assert_shape(gram, weight.shape * 2)
        ridge, used = _checked(ridge), weight > 0
        if floor is None:
            floor = least_noise(used.sum(), jnp.where(used, jnp.diagonal(gram), 0).max())
        scale = flat_sqrt(_precision(weight, ridge, floor))

        def upper(gram: Array, used: Array, scale: Array) -> Array:
            scaled = scale[:, None] * jnp.where(used[:, None] & used, gram, 0) * scale
            return Cholesky.of(scaled).lower.T  # as LAPACK leaves it

        return cls(Cholesky(in_cache(upper, gram, used, scale).T), scale, jnp.maximum(ridge, floor))

    def solve(self, labels: Array) -> Array:
        """[..., N] coefficients for `labels` [..., N]."""
        return self.colour(self.whiten(labels))

    def whiten(self, cross: Array) -> Array:
        """[..., N] vectors whose inner products are the covariance that the data explains."""
        chex.assert_shape(cross, (..., len(self.scale)))
        return self.factor.whiten(jnp.where(self.scale > 0, cross, 0) * self.scale)

    def colour(self, whitened: Array) -> Array:
        """The second half of `solve`."""
        return self.factor.colour(whitened) * self.scale

    def predict(self, cross: Array, labels: Array) -> Array:
        """[P] the fit at points whose kernel values with the data are `cross` [P, N]."""
        return matmul(cross, self.solve(labels))

    def variance(self, cross: Array, diagonal: Array) -> Array:
        """[P], where `diagonal` [P] is each point's kernel value with itself."""
        chex.assert_shape(diagonal, cross.shape[:-1])
        return jnp.maximum(diagonal - (self.whiten(cross) ** 2).sum(-1), 0)

    def width(self, cross: Array, diagonal: Array) -> Array:
        return flat_sqrt(self.variance(cross, diagonal) / self.noise)


class TableRidge(PyTree):
    """The exact form on a fixed set of S points, where one more sample costs S^2.

    Attributes:
        covariance: [S, S] the posterior covariance. It is symmetric only up to rounding, which
            cancels down a column: averaging it with its transpose would cost two digits.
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
        whitened, precision = dual.whiten(gram), dual.scale**2
        # Subtracting from the prior leaves only rounding in a well-sampled point's column, which
        # `predict` then multiplies by its weight. Such columns have a form that does not subtract.
        known = precision * jnp.diagonal(gram) > 1
        covariance = jnp.where(
            known,
            dual.colour(whitened) / jnp.where(known, precision, 1),
            gram.T - matmul(whitened, whitened.T),
        )
        return cls(covariance, weight, _checked(ridge), floor, dual.information_gain)

    def update(self, point: Array, weight: ArrayLike = 1, at: tuple[Any, ...] = ()) -> Self:
        """With `weight` more samples at one point. `at` picks one fit from a stack, in place."""
        size = self.weight.shape[-1]
        before, noise = self.weight[*at, point], (self.ridge[at], self.floor[at])
        added = _precision(before + weight, *noise) - _precision(before, *noise)
        row, column = self.covariance[*at, point], self.covariance[*at, jnp.arange(size), point]
        gain = added * jnp.maximum(row[point], 0)
        return self.replace(
            covariance=self.covariance.at[at].add((column * (-added / (1 + gain)))[:, None] * row),
            weight=self.weight.at[*at, point].add(weight),
            information_gain=self.information_gain.at[at].add(jnp.log1p(gain)),
        )

    def predict(self, label_sums: Array) -> Array:
        """[S] the fit at every point, from the sum of each point's labels."""
        chex.assert_shape(label_sums, (..., len(self.weight)))
        scaled = label_sums / jnp.maximum(self.ridge, self.floor * self.weight)
        return matmul(scaled, self.covariance.T)

    def variance(self) -> Array:
        return jnp.maximum(jnp.diagonal(self.covariance), 0)

    def width(self) -> Array:
        return flat_sqrt(self.variance() / self.noise)

    @property
    def noise(self) -> Array:
        return jnp.maximum(self.ridge, self.floor)

    @property
    def effective_dimension(self) -> Array:
        return (_precision(self.weight, self.ridge, self.floor) * self.variance()).sum()


class FeatureRidge(_Factored):
    """The form on F features, whose size does not depend on the data's.

    Attributes:
        moment: [F, F] the weighted sum of outer products of features, the paper's Lambda.
        noise: The ridge. `factor` is of I + moment / ridge.
    """

    moment: Array
    noise: Array

    @classmethod
    def fit(cls, features: Array, weight: Array, ridge: ArrayLike) -> Self:
        """From `features` [N, F] and `weight` [N]."""
        return cls.from_moment(second_moment(features, weight), ridge)

    @classmethod
    def from_moment(cls, moment: Array, ridge: ArrayLike) -> Self:
        chex.assert_shape(moment, (len(moment),) * 2)
        ridge = jnp.maximum(_checked(ridge), 1e-20 * jnp.diagonal(moment).max())  # or it overflows
        # Relative to each feature's own size, so that badly scaled features lose nothing.
        jitter = jnp.diag(least_noise(len(moment), jnp.diagonal(moment)))
        return cls(Cholesky.of((moment + jitter) / ridge), moment, ridge)

    def update(self, features: Array, weight: Array) -> Self:
        """With further samples."""
        return self.from_moment(self.moment + second_moment(features, weight), self.noise)

    def solve(self, label_sums: Array) -> Array:
        """[..., F] coefficients, from sums [..., F] over samples of weight * label * features."""
        return self.colour(self.whiten(label_sums)) / self.noise

    def whiten(self, features: Array) -> Array:
        """[..., F] vectors whose inner products are the posterior covariance."""
        return self.factor.whiten(features)

    def colour(self, draws: Array) -> Array:
        """[..., F] standard normal draws as those of the coefficients' error."""
        return self.factor.colour(draws)

    def predict(self, features: Array, label_sums: Array) -> Array:
        """[P] the fit at points with `features` [P, F]."""
        return matmul(features, self.solve(label_sums))

    def variance(self, features: Array) -> Array:
        return (self.whiten(features) ** 2).sum(-1)

    def width(self, features: Array) -> Array:
        return flat_sqrt(self.variance(features) / self.noise)


def second_moment(features: Array, weight: Array) -> Array:
    """[F, F] weighted sum of the outer products of `features` [N, F]."""
    chex.assert_rank(weight, 1)
    chex.assert_shape(features, (len(weight), None))
    # One scaled copy serves as both factors, which halves the memory that a batch goes through.
    scaled = jnp.where(weight[:, None] > 0, features * flat_sqrt(weight)[:, None], 0)
    return matmul(scaled.T, scaled)


def nystrom_map(gram: Array) -> Array:
    """[L, L] which turns kernel values with L landmarks into features: `cross @ map`."""
    floor = least_noise(len(gram), jnp.diagonal(gram).max())
    return DualRidge.fit(gram, jnp.ones(len(gram)), floor, floor).whiten(jnp.eye(len(gram)))


def _checked(ridge: ArrayLike) -> Array:
    """A traced ridge cannot be refused, so one of zero or less acts as the least there is."""
    if isinstance(ridge, numbers.Real) and not ridge > 0:
        raise UserError(f"A ridge must be above 0, not {ridge}.")
    return jnp.maximum(jnp.asarray(ridge, float), least_noise(1, 0.0))


def _precision(weight: Array, ridge: Array, floor: Array) -> Array:
    return weight / jnp.maximum(ridge, floor * weight)
