"""Observations as coordinates, and anything in standard units."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.moments import group_moments, merge_moments


def coordinates(features: Array | None, obs: Array) -> Array:
    """[N, d] for observations [N, ...]: a finite task's features, or the flattened vectors."""
    return (obs if features is None else features[obs]).reshape(len(obs), -1).astype(float)


class Scaling(PyTree):
    """The mean and variance of some values. Calling it standardises others."""

    mean: Array
    variance: Array

    @classmethod
    def of(cls, values: Array, weight: Array, variance: Array | float = 0.0) -> Self:
        """From `values` [N, ...] and `weight` [N]. A row that merges several has a `variance`."""
        weight = jnp.asarray(weight).reshape(-1, *[1] * (values.ndim - 1))
        return cls(*group_moments(weight, values, variance)[1:])

    def merged(self, new: Self, share: Array) -> Self:
        """Of both groups of values, where the new one is `share` of the whole."""
        return type(self)(*merge_moments(self.mean, self.variance, new.mean, new.variance, share))

    @property
    def is_flat(self) -> Array:
        """Whether the values differ only by rounding."""
        return jnp.sqrt(self.variance) <= 1e-7 * jnp.abs(self.mean)

    @property
    def unit(self) -> Array:
        """The deviation, unless that is only rounding."""
        return jnp.where(self.is_flat, jnp.maximum(jnp.abs(self.mean), 1), jnp.sqrt(self.variance))

    def __call__(self, values: Array) -> Array:
        return (values - self.mean) / self.unit
