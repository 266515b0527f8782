"""Where episodes end: logistic regression on the state that a step reaches."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.learners.residual import landmarks
from jaxrl_transfer.ops.device.blocks import block_sum
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.ridge import FeatureRidge, second_moment

BUMPS = 24
MARGIN = 0.9
"""How far past the endings seen a goal may stretch: this many deviations in each coordinate."""
MOST_CROSSED = 8
"""With more coordinates than this, the products of different ones are left out."""
PRIOR = 5.0
"""The deviation of most weights. Endings are usually sharp."""
NEWTON_STEPS = 20
NEVER = -14.0
"""The log odds of an ending where none has been seen."""


class Endings(PyTree):
    """Adds to the log odds of an ending. States are columns [d, N], in standard units.

    The features are the next state, its products, and bumps around endings that were seen. The
    first state and the action have a narrow prior, so they count only where the rest cannot tell.

    Attributes:
        reach: How far from the landmarks it may raise the odds. A quadratic that fits a goal also
            rises somewhere far from all data, and a plan would head for that false goal.
    """

    landmarks: Array
    weights: Array
    reach: Array

    @classmethod
    def create(cls, dimensions: int, actions: int) -> Self:
        empty = cls(jnp.zeros((dimensions, BUMPS)), jnp.zeros(0), jnp.zeros(()))
        point = jnp.zeros((dimensions, 1))
        size = len(empty._features(point, jnp.zeros((actions, 1)), point))
        return empty.replace(weights=jnp.zeros(size))

    def __call__(self, points: Array, chosen: Array, next_points: Array) -> Array:
        """[N], where `chosen` [A, N] is one-hot."""
        odds, distance = self._read(self._features(points, chosen, next_points))
        return jnp.minimum(odds, odds * jnp.clip(self.reach - distance, 0, 1))

    def fit(self, key: Array, steps: tuple[Array, ...], data: Transitions, base: Array) -> Self:
        """From a call's arguments for each row of `data`, and the log odds [N] to add to."""
        ended, weight = data.terminated, data.weight
        # An ending that was expected and did not come needs a bump as much as one that came.
        marked = (weight > 0) & (ended | (base > 0))
        self = self.replace(landmarks=landmarks.choose(key, steps[2], marked, BUMPS))
        features = self._features(*steps)
        # An ending that is feared is safer believed everywhere.
        wanted = (weight * jnp.where(ended, data.reward, -data.reward)).sum() >= 0
        reach = jnp.where(marked, self._read(features)[1] + MARGIN * len(steps[2]) ** 0.5, 0).max()
        self = self.replace(reach=jnp.where(wanted, reach, 1e6))
        sizes = jnp.append(0.4 ** jnp.arange(-1.0, 7), 0)
        rows = features, ended, weight, base

        def improve(_: Array, weights: Array) -> Array:
            def slopes(block: tuple[Array, ...]) -> tuple[Array, Array]:
                features, ended, weight, base = block
                odds = base + matmul(weights, features)
                chance = jax.nn.sigmoid(jnp.clip(odds, -30, 30))
                # Far on the wrong side the loss has no curvature. This much asks for even odds.
                bend = jnp.where(ended == (odds > 0), chance * (1 - chance), 1 / (4 + abs(odds)))
                pull = matmul(features, weight * (ended - chance))
                return pull, second_moment(features.T, weight * bend)

            pull, curvature = block_sum(slopes, rows, weight)
            step = FeatureRidge.from_moment(curvature, 1.0).solve(pull - weights)
            # On separable data Newton's step can overshoot by far, so several sizes are tried.
            tried = weights + sizes[:, None] * step

            def losses(block: tuple[Array, ...]) -> Array:
                features, ended, weight, base = block
                wrong = (1 - 2 * ended) * (base + matmul(tried, features))
                return matmul(jax.nn.softplus(jnp.maximum(wrong, -30)), weight)

            return tried[(block_sum(losses, rows, weight) + (tried**2).sum(1) / 2).argmin()]

        zeros = jnp.zeros_like(self.weights)
        return self.replace(weights=jax.lax.fori_loop(0, NEWTON_STEPS, improve, zeros))

    def _read(self, features: Array) -> tuple[Array, Array]:
        """The log odds, and about how far the nearest landmark is, from the sum of the bumps."""
        is_bump = jnp.arange(len(features)) < BUMPS
        odds, near = matmul(jnp.stack([self.weights, is_bump / PRIOR]), features)
        return odds, landmarks.distance_at(near)

    def _features(self, points: Array, chosen: Array, next_points: Array) -> Array:
        """[F, N], each multiplied by the prior deviation of its weight."""
        x = next_points
        rows, columns = (np.triu_indices if len(x) <= MOST_CROSSED else np.diag_indices)(len(x))
        products = x[rows] * x[columns]
        near = landmarks.bumps(self.landmarks, x)
        wide = jnp.vstack([near, jnp.full_like(x[:1], 3), 2 * x, products])
        return jnp.vstack([PRIOR * wide, points, chosen])
