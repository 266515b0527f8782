"""Means and variances of groups of rows, each of which may itself stand for many."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def group_moments(
    weight: Any,
    mean: Any,
    variance: Any,
    total: Callable[[Any], Any] = lambda rows: rows.sum(0),
    spread: Callable[[Any], Any] = lambda groups: groups,
) -> tuple[Any, Any, Any]:
    """Each group's weight, mean and variance, in JAX or NumPy. By default, axis 0 is pooled.

    Args:
        weight: Of each row. 0 pads, whatever else the row holds.
        total: Sums an array over the rows of each group.
        spread: Gives each row its group's entry.
    """
    xp, weights = weight.__array_namespace__(), total(weight)

    def average(values: Any) -> Any:
        return total(xp.where(weight > 0, weight * values, 0)) / xp.where(weights > 0, weights, 1)

    centre = average(mean)
    centre += average(mean - spread(centre))  # removes the rounding of a long float32 sum
    return weights, centre, average(variance + (mean - spread(centre)) ** 2)


def scattered_moments(
    shape: tuple[int, ...], index: Any, weight: Array, mean: Array, variance: Array | float
) -> tuple[Array, Array, Array]:
    """`group_moments` as tables of this shape, for rows [N] that belong at `index`."""

    def total(rows: Array) -> Array:
        return jnp.zeros(shape, rows.dtype).at[index].add(rows)

    return group_moments(jnp.asarray(weight), mean, variance, total, lambda table: table[index])


def merge_moments(
    mean: Array, variance: Array, new_mean: Array, new_variance: Array | float, share: Array
) -> tuple[Array, Array]:
    """Moments of two groups together, where the new one is `share` of the whole."""
    change = jnp.where(share > 0, new_mean - mean, 0)
    spread = jnp.where(share > 0, new_variance + (1 - share) * change**2, 0)
    return mean + share * change, (1 - share) * variance + share * spread
