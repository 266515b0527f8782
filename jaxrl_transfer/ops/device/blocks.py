"""Sums over stored rows whose cost follows the rows in use, and not the size of the storage."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")
BLOCK = 256


def block_sum(term: Callable[[Any], T], rows: Any, weight: Array) -> T:
    """The sum of `term` over blocks of `rows`, a tree of arrays [..., N].

    Rows of `weight` [N] 0 must come last. They, and rows of zeros, must add nothing.
    """

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -len(weight) % BLOCK)])

    rows = jax.tree.map(padded, rows)

    def at(index: Array) -> T:
        start = index * BLOCK
        return term(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, BLOCK, -1), rows))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(at, 0))
    blocks = ((weight > 0).sum() + BLOCK - 1) // BLOCK
    return jax.lax.fori_loop(0, blocks, lambda i, total: jax.tree.map(jnp.add, total, at(i)), zeros)
