"""A few points that cover many, and distances to them. Points are columns, [d, N]."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.ops import sampling
from jaxrl_transfer.ops.ridge import matmul


def choose(key: Array, points: Array, usable: Array, count: int) -> Array:
    """[d, count] of the `usable` points, each likelier the farther it is from those before it."""
    luck = -1 / jnp.log(sampling.uniforms(key, usable.shape)(0))

    def add(nearest: Array, _: None) -> tuple[Array, Array]:
        point = points[:, jnp.where(usable, nearest * luck, -1).argmax()]
        return jnp.minimum(nearest, ((points - point[:, None]) ** 2).sum(0)), point

    return jax.lax.scan(add, jnp.full(usable.shape, 1e6), length=count)[1].T


def squared_distances(landmarks: Array, points: Array) -> Array:
    """[L, N] as one matrix product, so the points must be centred."""
    own, theirs = (landmarks**2).sum(0), (points**2).sum(0)
    return jnp.maximum(own[:, None] + theirs - matmul(2 * landmarks.T, points), 0)


def bumps(landmarks: Array, points: Array) -> Array:
    """[L, N] the squared exponential kernel. Far values stop short of slow subnormal floats."""
    return jnp.exp(-jnp.minimum(squared_distances(landmarks, points), 50) / 2)
