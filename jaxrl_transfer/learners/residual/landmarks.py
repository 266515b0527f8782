"""A few points that cover many, and distances to them. Points are columns, [d, N]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.device.linear_algebra import matmul

COVER = 64


class Cover(NamedTuple):
    """Balls of one radius around landmarks [d, L], which together hold some points."""

    landmarks: Array
    radius: Array

    @classmethod
    def of(cls, key: Array, points: Array, usable: Array) -> "Cover":
        """With no usable point, it covers everything."""
        chosen = choose(key, points, usable, COVER)
        farthest = jnp.where(usable, squared_distances(chosen, points).min(0), 0).max()
        return cls(chosen, jnp.where(usable.any(), jnp.sqrt(farthest), jnp.inf))

    def novelty(self, points: Array) -> Array:
        """[N] how far outside the balls each point is, up to 1."""
        nearest = squared_distances(self.landmarks, points).min(0)
        return jnp.clip(jnp.sqrt(nearest) - self.radius, 0, 1)


def choose(key: Array, points: Array, usable: Array, count: int) -> Array:
    """[d, count] of the `usable` points, each likelier the farther it is from those before it."""
    luck = -1 / jnp.log(sampling.uniforms(key, usable.shape)(0))

    def add(nearest: Array, _: None) -> tuple[Array, Array]:
        point = points[:, jnp.where(usable, nearest * luck, -1).argmax()]
        return jnp.minimum(nearest, ((points - point[:, None]) ** 2).sum(0)), point

    return jax.lax.scan(add, jnp.full(usable.shape, 1e6), length=count)[1].T


def squared_distances(landmarks: Array, points: Array) -> Array:
    """[L, N] as one matrix product, so the points must be centred."""
    # With the squares outside the product, XLA would sum them again for every entry.
    left = jnp.vstack([-2 * landmarks, (landmarks**2).sum(0), jnp.ones_like(landmarks[0])])
    right = jnp.vstack([points, jnp.ones_like(points[0]), (points**2).sum(0)])
    return jnp.abs(matmul(left.T, right))


def bumps(landmarks: Array, points: Array) -> Array:
    """[L, N] the kernel between landmarks and points."""
    return kernel(squared_distances(landmarks, points))


def kernel(squared: Array) -> Array:
    """The rational quadratic of order 8: nearly exp(-squared / 2), which a CPU finds far slower."""
    return (16 / (16 + jnp.minimum(squared, 200))) ** 8  # the cap keeps clear of subnormal floats


def distance_at(height: Array) -> Array:
    """How far from its landmark a bump has this height."""
    return 4 * jnp.sqrt(jnp.maximum(jax.lax.rsqrt(jnp.sqrt(jnp.sqrt(height))) - 1, 0))
