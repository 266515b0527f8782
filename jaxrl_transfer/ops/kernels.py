"""Kernels on points [N, d]. A sequence of kernels stands for their sum."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.own import check_own
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.ops.device.linear_algebra import flat_sqrt

Kind = Literal[
    "squared-exponential",
    "matern-1/2",
    "matern-3/2",
    "matern-5/2",
    "linear",
    "one-hot",
    "constant",
]
WITHOUT_LENGTH = ("one-hot", "constant")
UNROLLED_COORDINATES = 16


class Kernel(PyTree):
    """One term of a sum. A learner fits what is left out; `gram` takes it as 1."""

    kind: Kind = setting("squared-exponential", doc="The kernel's family.", static=True)
    length: float | tuple[float, ...] | None = setting(
        None, doc="Length scale, or one for each coordinate.", above=0
    )
    variance: float | None = setting(None, doc="Multiplies the kernel.", above=0)
    function: Any = setting(
        None, doc="From Python, in place of kind: k(x, y) of two points over length.", static=True
    )

    def validate(self) -> None:
        check_own("function", self.function, callable(self.function), "a function of two points")
        if self.function is not None and self.kind != Kernel.kind:
            raise UserError("Give a kernel either a kind or a function.")
        if self.kind in WITHOUT_LENGTH and self.length is not None:
            raise UserError(f"A {self.kind} kernel has no length.")


def gram(kernel: Kernel | Sequence[Kernel], x: Array, y: Array) -> Array:
    """[N, M] kernel values between points `x` [N, d] and `y` [M, d]."""
    chex.assert_rank([x, y], 2)
    chex.assert_equal_shape_suffix([x, y], 1)
    return _evaluate(kernel, x[:, None], y[None])


def gram_diagonal(kernel: Kernel | Sequence[Kernel], x: Array) -> Array:
    """[N] the kernel's value between each point and itself."""
    chex.assert_rank(x, 2)
    return _evaluate(kernel, x, x)


def squared_distance(x: Array, y: Array) -> Array:
    """Over the last axis, by differences: |x|^2 - 2xy + |y|^2 is noise far from the origin."""
    return _total(lambda x, y: (x - y) ** 2, x, y)


def _total(term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of `term` over the last axis of the arrays, which is never held whole.

    XLA vectorises a few whole-array additions, but not a reduction over a short last axis.
    """
    columns = [jnp.moveaxis(x, -1, 0) for x in arrays]
    whole = (len(columns[0]) - 1) // UNROLLED_COORDINATES * UNROLLED_COORDINATES
    total = sum(term(*(x[i] for x in columns)) for i in range(whole, len(columns[0])))
    if whole:
        total, _ = jax.lax.scan(
            lambda total, column: (total + term(*column), None),
            total,
            [x[:whole] for x in columns],
            unroll=UNROLLED_COORDINATES,
        )
    return jnp.asarray(total)


def _evaluate(kernel: Kernel | Sequence[Kernel], x: Array, y: Array) -> Array:
    first, *rest = (
        (1.0 if term.variance is None else term.variance) * _correlation(term, x, y)
        for term in ([kernel] if isinstance(kernel, Kernel) else kernel)
    )
    return sum(rest, first)


def _correlation(term: Kernel, x: Array, y: Array) -> Array:
    if term.kind == "one-hot":
        return (x == y).all(-1).astype(float)
    if term.kind == "constant":
        return jnp.ones(jnp.broadcast_shapes(x.shape, y.shape)[:-1])
    length = jnp.asarray(1.0 if term.length is None else term.length, float)
    if length.shape not in ((), x.shape[-1:]):
        raise UserError(f"A kernel has {length.size} lengths for {x.shape[-1]} coordinates.")
    if term.function is not None:
        return jnp.vectorize(term.function, signature="(d),(d)->()")(x / length, y / length)
    if term.kind == "linear":
        return _total(jnp.multiply, x / length, y / length)
    inverse = jnp.broadcast_to(1 / length, x.shape[-1:])
    # The cap keeps infinity times zero out of the Matérn forms.
    squared = jnp.minimum(_total(lambda x, y, by: ((x - y) * by) ** 2, x, y, inverse), 1e6)
    if term.kind == "squared-exponential":
        return jnp.exp(-squared / 2)
    if term.kind == "matern-1/2":
        return jnp.exp(-flat_sqrt(squared))
    if term.kind == "matern-3/2":
        r = flat_sqrt(3 * squared)
        return (1 + r) * jnp.exp(-r)
    if term.kind == "matern-5/2":
        r = flat_sqrt(5 * squared)
        return (1 + r + r**2 / 3) * jnp.exp(-r)
    raise UserError(f"Unknown kernel {term.kind!r}.")
