"""Products, roots and Cholesky factors that are safe on a GPU, under `vmap` and under `grad`."""

import functools
from typing import Self

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.ops.device.lanes import by_device, unbatched_on_cpu


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision: a GPU's default turns a Gram matrix indefinite."""
    return jnp.matmul(a, b, precision="highest")


def small_matmul(a: Array, b: Array) -> Array:
    """`matmul` over a short axis, which a GPU does sooner as a sum than in cuBLAS's large tiles."""

    def summed(a: Array, b: Array) -> Array:
        return functools.reduce(jnp.add, (a[:, k, None] * b[k] for k in range(len(b))))

    return by_device(a, b, cpu=matmul, accelerator=summed)


def flat_sqrt(x: Array) -> Array:
    """The square root, whose value and slope are 0 at 0 and below."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


class Cholesky(PyTree):
    """The factor L of I + M, or once `inverted` its inverse, which turns solves into products."""

    lower: Array
    is_inverse: bool = static(default=False)

    @classmethod
    def of(cls, matrix: Array) -> Self:
        return cls(_factor(jnp.eye(len(matrix)) + matrix))

    def inverted(self) -> Self:
        if self.is_inverse:
            return self
        return type(self)(self.colour(jnp.eye(len(self.lower))), True)

    def whiten(self, rows: Array) -> Array:
        """`rows` [..., N] times L^-T."""
        return self._divide(rows, transposed=True)

    def colour(self, rows: Array) -> Array:
        """`rows` [..., N] times L^-1."""
        return self._divide(rows, transposed=False)

    @property
    def log_det(self) -> Array:
        """Of I + M."""
        return (-2 if self.is_inverse else 2) * jnp.log(self.lower.diagonal(0, -2, -1)).sum(-1)

    @property
    def effective_dimension(self) -> Array:
        """The trace of M (I + M)^-1."""
        return (1 - (self.inverted().lower ** 2).sum(-2)).sum(-1)

    def _divide(self, rows: Array, transposed: bool) -> Array:
        chex.assert_shape(rows, (..., len(self.lower)))
        matrix = self.lower.T if transposed else self.lower
        if self.is_inverse:
            return matmul(rows, matrix)
        # JAX cannot differentiate a custom `vmap` rule in reverse, so it is told the equation.
        return jax.lax.custom_linear_solve(
            lambda x: matmul(x, matrix),
            jnp.asarray(rows, matrix.dtype).reshape(-1, len(matrix)),
            lambda _, x: _substitute(self.lower, x, transposed),
            lambda _, x: _substitute(self.lower, x, not transposed),
        ).reshape(rows.shape)


def inverse_factor(matrix: Array) -> Array:
    """The inverse of the lower Cholesky factor of I + `matrix`."""
    return Cholesky.of(matrix).inverted().lower


def _substitute(lower: Array, rows: Array, transposed: bool) -> Array:
    def solve(both: tuple[Array, Array]) -> Array:
        upper, rows = both
        return jax.lax.linalg.triangular_solve(upper.T, rows, lower=True, transpose_a=transposed)

    return unbatched_on_cpu(solve, (lower.T, rows))  # type: ignore[arg-type]


@jax.custom_jvp
def _factor(matrix: Array) -> Array:
    """LAPACK works by columns, so factors go to and from it transposed, which moves no data."""

    def upper(matrix: Array) -> Array:
        return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False).T

    return unbatched_on_cpu(upper, matrix).T


@_factor.defjvp
def _factor_change(matrix: tuple[Array], change: tuple[Array]) -> tuple[Array, Array]:
    factor = Cholesky(_factor(*matrix))
    whitened = factor.whiten(factor.whiten((change[0] + change[0].T) / 2).T)
    return factor.lower, matmul(
        factor.lower, jnp.tril(whitened) - jnp.diag(whitened.diagonal()) / 2
    )
