"""Re-weighted targeting (Chai et al., 2026): labels, residuals and the bonus's schedule.

A `next_value` is the target's value of the next state, and zero after termination. Arguments
broadcast against each other, but [N] against [N, 1] is refused.
"""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def aligned_labels(
    reward: Array, ratio: ArrayLike, next_value: Array, discount: ArrayLike, centre: ArrayLike = 0.0
) -> Array:
    """Source labels that back up the target's value function (eq. 4).

    Args:
        ratio: Target over source probability of each observed next state.
        centre: Anything that does not depend on the next state. The ratio has mean 1, so this
            leaves the labels' mean as it is; one near `next_value` removes most of their noise.
    """
    _check_shapes(reward, ratio, next_value, centre)
    return reward + discount * (centre + ratio * (next_value - centre))


def residuals(reward: Array, next_value: ArrayLike, baseline: Array, discount: ArrayLike) -> Array:
    """What the baseline leaves of the target's own labels, for the correction to fit (eq. 5)."""
    _check_shapes(reward, next_value, baseline)
    return reward + discount * next_value - baseline


def _check_shapes(*arrays: ArrayLike) -> None:
    """Catches a column against a row, which would broadcast to a square without a word."""
    shapes = [jnp.shape(x) for x in arrays]
    rows = {shape for shape in shapes if len(shape) == 1} - {(1,)}
    for shape in shapes:
        if shape[:1] in rows and shape[1:] == (1,):
            chex.assert_shape(arrays, jnp.broadcast_shapes(*shapes))


def lemma_radii(
    horizon: int,
    episodes: Array,
    source_samples: Array,
    ridge: Array,
    correction_ridge: Array,
    exponents: tuple[ArrayLike, ArrayLike, ArrayLike],
    ratio_error: ArrayLike,
) -> tuple[Array, Array]:
    """Lemma B.1's multipliers of the source's and the target's width.

    Args:
        source_samples: Source samples behind one stage's fit.
        exponents: The paper's (alpha_0, alpha_1, beta_1).
        ratio_error: The budget for the ratio's mean squared error.
    """
    alpha_0, alpha_1, beta_1 = exponents
    n = jnp.maximum(episodes, 1).astype(float)
    any_source = source_samples > 0  # a power of 0 has no finite slope
    dimension = (jnp.where(any_source, source_samples, 1) / ridge) ** alpha_0 * any_source
    source = ridge + dimension + source_samples * ratio_error
    target = correction_ridge + n**beta_1 / correction_ridge**2 + jnp.log(n * horizon)
    target += (n / correction_ridge) ** alpha_1
    return horizon * jnp.sqrt(source), horizon * jnp.sqrt(target)
