"""RWT's second stage: a regression on the baseline's errors, whose freedom the evidence decides.

The baseline's own drift and effects are features, so a few rows can say that a motor is weaker or
wired backwards, or that a source is of no use. A group that is not needed shrinks to nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.grouped_ridge import GroupedRidge, updated_variances
from jaxrl_transfer.learners.residual import tuning
from jaxrl_transfer.learners.residual.baseline import Motion
from jaxrl_transfer.ops.device import linear_algebra
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.ridge import least_noise

MOST_CROSSED = 8
"""With more actions than this, none is given another's effect."""
PASSES, UPDATES = 10, 2
"""Of reweighting the rows, which sheds an outlier by degrees, and MacKay's updates within each."""


class Features(NamedTuple):
    """Groups of features, each of which has one prior variance.

    Attributes:
        hints: [N, f, K] each output's own, whose coefficients are expected to be about 1 in size.
        plain: [N, f] shared by all K outputs, and expected to be of no use.
    """

    hints: list[Array]
    plain: list[Array]

    def times(self, weights: Array) -> Array:
        """[N, K] from `weights` [F, K]."""
        hints = jnp.concatenate(self.hints, 1)
        own, shared = jnp.split(weights, [hints.shape[1]])
        return (hints * own).sum(1) + matmul(jnp.hstack(self.plain), shared)


def motion_features(motion: Motion, state: Array, action: Array, bumps: Array) -> Features:
    count, actions, _ = motion.effects.shape
    hints = [motion.drift[:, None], action[:, :, None] * motion.effects]
    if 1 < actions <= MOST_CROSSED:
        taker, giver = np.nonzero(~np.eye(actions, dtype=bool))
        hints.append(action[:, taker, None] * motion.effects[:, giver])
    return Features(hints, [jnp.ones((count, 1)), state, action, bumps])


def reward_features(
    own: Array, ending: Array, state: Array, action: Array, bumps: Array
) -> Features:
    """From the baseline's reward [N], and the size [N] of a change to an ending's."""
    plain = [jnp.ones((len(own), 1)), state, state**2, action, action**2, bumps]
    return Features([own[:, None, None], ending[:, None, None]], plain)


def squared_distances(first: Array, second: Array) -> Array:
    """[N, M] the mean over coordinates."""
    squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * matmul(first, second.T)
    return jnp.maximum(squares, 0) / first.shape[1]


def nearness(squared_distance: Array) -> Array:
    """A kernel in standard units, which falls to 1 / e at half a deviation."""
    return jnp.exp(-4 * squared_distance)


def thinned(points: Array, weight: Array) -> Array:
    """[N] weights under which a cluster of `points` [N, d] counts as one row."""
    crowd = matmul(1.0 * (squared_distances(points, points) < tuning.NEAR**2), weight)
    return weight / jnp.maximum(crowd, 1)


def fit(features: Features, labels: Array, weight: Array) -> Array:
    """[F, K] posterior means for `labels` [N, K], whose rows have `weight` [N, K]."""
    sizes = [x.shape[1] for x in (*features.hints, *features.plain)]
    groups = np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, 1)
    is_hint, plain = np.arange(len(sizes)) < len(features.hints), jnp.hstack(features.plain)

    def one_output(each: tuple[Array, ...]) -> Array:
        hints, labels, weight = each
        return _robust_ridge(jnp.hstack([hints, plain]), labels, weight, groups, is_hint)

    hints = jnp.moveaxis(jnp.concatenate(features.hints, 1), 2, 0)
    return jax.lax.map(one_output, (hints, labels.T, weight.T)).T


def _robust_ridge(
    x: Array, y: Array, weight: Array, groups: np.ndarray, is_hint: np.ndarray
) -> Array:
    rows = weight.sum()
    belief = np.where(is_hint, 1.0, 0.01)

    def guesses(trust: Array) -> tuple[Array, Array]:
        """The labels' mean square, which no outlier should set, and from it each group's prior."""
        size = (weight * trust * y**2).sum() / jnp.maximum(rows, 1) + 1e-8
        # Where groups explain a few rows equally well, the hints win: their guess counts as a
        # coefficient, and any other's hardly at all.
        return size, jnp.where(is_hint, jnp.minimum(size, 1), size / 100)

    def reweighted(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        *start, trust = carry
        size, guess = guesses(trust)
        weighted = x.T * weight * trust
        moment, sums = matmul(weighted, x), matmul(weighted, y)

        def updated(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            priors, noise, _ = carry
            # No coefficient is known better than rounding allows, so that the matrix factors.
            prior = matmul(priors, jnp.asarray(groups))
            prior /= 1 + prior * least_noise(len(moment), jnp.diagonal(moment)) / noise
            found = GroupedRidge.fit(moment / noise, sums / noise, prior, linear_algebra)
            left = (weight * trust * (y - matmul(x, found.mean)) ** 2).sum()
            spare = jnp.maximum(rows - found.determined.sum(), 0)
            noise = updated_variances(left, spare, size / 100, 1) + 1e-5 * size
            return updated_variances(*found.evidence(groups), guess, belief), noise, found.mean

        priors, noise, mean = jax.lax.fori_loop(0, UPDATES, updated, tuple(start))
        trust = (tuning.TAILS + 1) / (tuning.TAILS + (y - matmul(x, mean)) ** 2 / noise)
        return priors, noise, mean, trust

    size, guess = guesses(jnp.ones_like(y))
    start = guess, size / 10, jnp.zeros(x.shape[1]), jnp.ones_like(y)
    return jax.lax.fori_loop(0, PASSES, reweighted, start)[2]
