"""Estimates of a target density over a source density, from weighted samples of both.

`ulsif`, `kliep` and `classifier` take features [N, F] and weights [N] of each sample. Target
weights sum to the number of observations, which `ridge` stands against: each estimate is 1 with no
data. They return F + 1 coefficients, the last for a constant.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.kernels import squared_distance
from jaxrl_transfer.ops.ridge import FeatureRidge, second_moment

NEWTON_STEPS = 8
NEIGHBOURS = 8
"""About how many source samples `matching_weights` gives each target sample."""


def shrunk_ratio(
    target_moves: Array,
    target_visits: Array,
    source_moves: Array,
    source_visits: Array,
    shrinkage: ArrayLike,
) -> Array:
    """From counts of a transition and of its pair, with `shrinkage` visits' belief in no change."""
    per_source_chance = source_visits / jnp.maximum(source_moves, 1)
    return (target_moves * per_source_chance + shrinkage) / (target_visits + shrinkage)


def effective_sample_size(weight: Array, ratio: Array) -> Array:
    """How many unweighted samples would be as accurate as these re-weighted ones (Kish)."""
    chex.assert_equal_shape([weight, ratio])
    squares = (weight * ratio**2).sum()
    return (weight * ratio).sum() ** 2 / jnp.where(squares > 0, squares, 1)


def matching_weights(
    source: Array, source_action: Array, target: Array, target_action: Array
) -> tuple[Array, Array]:
    """Weights [N] and [P] that give source and target samples the same states and actions.

    Policies differ, so a joint ratio holds a ratio of pairs too. These weights divide it out: each
    target sample spreads a unit over its nearest source samples with the same action. One with an
    action that the source never took has weight 0.
    """
    _check_samples(source, source_action, target, target_action)
    same = target_action[:, None] == source_action
    distance = jnp.where(same, squared_distance(target[:, None], source[None]), jnp.inf)
    reach = distance.min(1, keepdims=True) * NEIGHBOURS ** (2 / source.shape[1])
    # Unbarred, a GPU's compiler takes all P x N distances as one tile, and does not finish.
    reach = jax.lax.optimization_barrier(jax.lax.stop_gradient(reach))
    near = (same & (distance <= reach)).astype(float)
    found = jax.lax.optimization_barrier(near.sum(1))
    return matmul(1 / jnp.maximum(found, 1), near), jnp.minimum(found, 1)


def linear(coefficients: Array, features: Array) -> Array:
    """The ratio for `ulsif` once clipped at zero, and its logarithm for the other two."""
    return matmul(features, coefficients[:-1]) + coefficients[-1]


def ulsif(
    source: Array, source_weight: Array, target: Array, target_weight: Array, ridge: ArrayLike
) -> Array:
    """Least-squares importance fitting (Kanamori et al., 2009), shrunk to 1 instead of 0."""
    _check_samples(source, source_weight, target, target_weight)
    source_weight = _scaled_to(source_weight, target_weight.sum())
    mean = matmul(_scaled_to(source_weight, 1.0), source)
    fit = FeatureRidge.fit(source - mean, source_weight, ridge)
    slope = fit.solve(matmul(target_weight, target - mean))
    return jnp.append(slope, 1 - matmul(mean, slope))


def kliep(
    source: Array, source_weight: Array, target: Array, target_weight: Array, ridge: ArrayLike
) -> Array:
    """Log-linear KLIEP (Tsuboi et al., 2009): the likeliest ratio of mean 1 on the source."""
    _check_samples(source, source_weight, target, target_weight)
    total, share = target_weight.sum(), _scaled_to(source_weight, 1.0)
    share = jnp.where(share.sum() > 0, share, 1 / len(share))

    log_share = jnp.where(share > 0, jnp.log(jnp.where(share > 0, share, 1)), -jnp.inf)

    def log_mean(slope: Array) -> Array:
        return jax.nn.logsumexp(matmul(source, slope) + log_share)

    def loss(slope: Array) -> Array:
        return total * log_mean(slope) - matmul(target_weight, matmul(target, slope))

    def curvature(slope: Array) -> Array:
        tilted = jnp.exp(matmul(source, slope) + log_share - log_mean(slope))
        return second_moment(source - matmul(tilted, source), total * tilted)

    slope = _newton(loss, curvature, source.shape[1], ridge)
    return jnp.append(slope, -log_mean(slope))


def classifier(
    source: Array, source_weight: Array, target: Array, target_weight: Array, ridge: ArrayLike
) -> Array:
    """Logistic regression of target against source: in balanced classes, the odds are the ratio."""
    _check_samples(source, source_weight, target, target_weight)
    features = jnp.pad(jnp.concatenate([source, target]), ((0, 0), (0, 1)), constant_values=1)
    weight = jnp.append(_scaled_to(source_weight, target_weight.sum()), target_weight)
    sign = jnp.where(jnp.arange(len(weight)) < len(source), -1, 1)

    def loss(coefficients: Array) -> Array:
        return -matmul(weight, jax.nn.log_sigmoid(sign * matmul(features, coefficients)))

    def curvature(coefficients: Array) -> Array:
        chance = jax.nn.sigmoid(matmul(features, coefficients))
        return second_moment(features, weight * chance * (1 - chance))

    return _newton(loss, curvature, features.shape[1], ridge)


def _check_samples(source: Array, by_source: Array, target: Array, by_target: Array) -> None:
    chex.assert_rank([source, target], 2)
    chex.assert_equal_shape_suffix([source, target], 1)
    chex.assert_shape([by_source, by_target], [source.shape[:1], target.shape[:1]])


def _scaled_to(weight: Array, total: ArrayLike) -> Array:
    return weight * (total / jnp.where(weight.sum() > 0, weight.sum(), 1))


def _newton(
    loss: Callable[[Array], Array], curvature: Callable[[Array], Array], size: int, ridge: ArrayLike
) -> Array:
    """Minimise a convex loss plus the ridge, taking the best of a few lengths of each step."""

    def penalised(x: Array) -> Array:
        return loss(x) + ridge * (x**2).sum() / 2

    def newton(x: Array, slope: Array) -> Array:
        return FeatureRidge.from_moment(curvature(x), ridge).solve(slope)

    def step(_: Array, x: Array) -> Array:
        tried = x - jnp.array([1, 0.5, 0.1, 0.01, 0])[:, None] * newton(x, jax.grad(penalised)(x))
        return tried[jnp.nanargmin(jax.vmap(penalised)(tried))]

    best = jax.lax.stop_gradient(jax.lax.fori_loop(0, NEWTON_STEPS, step, jnp.zeros(size)))
    # The minimum moves with the data as one more Newton step does, whatever path led to it.
    return best - _only_slope(newton(best, _only_slope(jax.grad(penalised)(best))))


@jax.custom_jvp
def _only_slope(x: Array) -> Array:
    """Zero, with the derivative of `x`. The compiler drops `x` unless that is asked for."""
    return jnp.zeros_like(x)


_only_slope.defjvps(lambda change, *_: change)
