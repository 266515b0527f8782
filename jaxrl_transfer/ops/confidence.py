"""Confidence sets that hold at all sample sizes at once, and the bounds that they give.

Every result is rounded outward, so it stays a bound in float32. docs/certify.md has the proofs.
"""

import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.pytree import PyTree, static

PRIOR_MASS = 0.5
"""Of the Dirichlet behind the radius. Any value is valid; a small one suits few successors."""
STAKES = np.array([255 / 256, 15 / 16, 3 / 4, *0.5 ** np.arange(1, 14)])
"""The bets behind `least_mean`. Any in (0, 1) are valid; these suit all counts up to 2^31."""
STAKE_WEIGHTS = np.array([1 / 2, *[1 / 30] * 15])
"""Each bet's share of the chance of failure. The boldest serves every constant reward."""
BISECTIONS = 10
"""Steps of the search for the dual variable. Any number is valid."""


class Entries(PyTree):
    """The cell of each count of a flat list [E] in a table [P, K]. No two counts share one."""

    row: Array
    outcome: Array
    shape: tuple[int, int] = static()


def rounding(terms: ArrayLike = 0) -> Array:
    """A bound on the relative float32 error of a short formula around a sum of so many terms."""
    return (jnp.asarray(terms) + 16) * 2.0**-21


def confidence_radius(counts: Array, delta: ArrayLike, entries: Entries | None = None) -> Array:
    """[...] a radius for n KL(counts / n, p), given `counts` [..., K] of n draws from p.

    With probability 1 - delta, p is within it at every n at once. It is log(2 / delta) plus the
    log of the greatest likelihood over the marginal likelihood under a symmetric Dirichlet; or,
    while every draw is the same, n / (n - 1) log(2 / delta) if that is less.

    Args:
        entries: Given if `counts` is a flat list [E]. The result is then [P].
    """
    return radius_at_level(counts, -jnp.log(delta), entries)


def radius_at_level(counts: Array, level: ArrayLike, entries: Entries | None = None) -> Array:
    """`confidence_radius` for delta = exp(-level), which may be too small for a float."""
    table, level = _Table(counts, entries), level + math.log(2)
    total = table.sum(table.counts)
    chex.assert_is_broadcastable(jnp.shape(level), total.shape)
    parts = _log_excess(table.counts, PRIOR_MASS / table.outcomes, at_most=True)
    whole = _log_excess(total, PRIOR_MASS, at_most=False)
    excess = table.sum(parts) - whole
    constant = (table.seen == 1) & (total > 1)
    excess = jnp.where(constant, jnp.minimum(excess, level / jnp.maximum(total - 1, 1)), excess)
    size = table.sum(jnp.abs(parts)) + jnp.abs(whole) + level + 32 * table.seen
    return excess + level + rounding(table.seen) * size


def _log_excess(count: Array, mass: float, at_most: bool) -> Array:
    """A bound on n log n - n - log(Gamma(n + mass) / Gamma(mass)), from above or from below.

    By Stirling's series, since the terms as written are 1e7 at n = 1e6 and nearly cancel.
    """
    n = jnp.maximum(count, 1)
    x = n + mass
    remainder = 1 / (12 * x) - at_most / (360 * x**3)
    constant = mass + math.lgamma(mass) - math.log(2 * math.pi) / 2
    excess = (0.5 - mass) * jnp.log(x) - n * jnp.log1p(mass / n) - remainder + constant
    return jnp.where(count > 0, excess, 0)


def robust_backup(
    counts: Array, values: Array, radius: ArrayLike, entries: Entries | None = None
) -> Array:
    """[...] the greatest p . `values` over all distributions p with n KL(counts / n, p) <= radius.

    It is never too small. For the least, negate `values` and the result. With probabilities in
    place of counts, n is 1. The gradient in `values` is the p that attains it.

    Args:
        counts: [..., K]. Where all are zero, the result is the greatest value.
        values: [K] of each outcome, seen or not.
        radius: [...] or a scalar.
        entries: Given if `counts` is a flat list [E]. The result is then [P].
    """
    table, values = _Table(counts, entries), jnp.asarray(values, float)
    chex.assert_shape(values, (table.outcomes,))
    total = table.sum(table.counts)
    chex.assert_is_broadcastable(jnp.shape(radius), total.shape)
    total = jnp.where(total > 0, total, 1)
    share, rate = table.counts / table.spread(total), radius / total

    # Each value as its drop below the greatest, from 0 to 1.
    top = values.max()
    span = jax.lax.stop_gradient(jnp.maximum(top - values.min(), 2.0**-100))
    drop = table.of_outcomes((top - values) / span)
    mean = table.sum(share * drop)

    def centred(gap: Array) -> Array:
        """(nu - value) / (nu - mean value) - 1, where the dual variable nu is `gap` above top."""
        return (drop - table.spread(mean)) / table.spread(mean + gap)

    def bisect(log_gap: Array, step: Array) -> tuple[Array, None]:
        x = centred(jnp.exp2(log_gap))
        divergence = table.sum(share * jnp.log1p(x)) + jnp.log1p(-table.sum(share * x / (1 + x)))
        return log_gap + jnp.where(divergence > rate, step, -step), None

    steps = 9 * 0.5 ** jnp.arange(BISECTIONS)  # the gap runs from 2^-20 to 2^16
    log_gap, _ = jax.lax.scan(bisect, jnp.full_like(mean, -2), steps)
    gap = jax.lax.stop_gradient(jnp.exp2(log_gap))
    exponent = table.sum(share * jnp.log1p(centred(gap))) - rate
    least_drop = jnp.maximum(mean + (mean + gap) * jnp.expm1(exponent), 0)
    slack = rounding(table.seen) * jnp.maximum(jnp.abs(values).max(), span)
    return top - span * least_drop + jax.lax.stop_gradient(slack)


def least_mean(count: Array, mean: Array, mean_square: Array, level: ArrayLike) -> Array:
    """A lower bound on the mean of a variable in [0, 1], from the moments of `count` draws.

    With probability 1 - exp(-level), it holds at every count at once. It stays valid if `mean` is
    too small or `mean_square` too large.
    """
    chex.assert_equal_shape([count, mean, mean_square])
    informative = (count > 0) & (mean > 2.0**-40)
    mean = jnp.where(informative, mean, 1)
    # Of all samples with these moments, a bet does worst on one that is either 0 or `high`.
    high = jnp.maximum(mean_square / mean, mean)
    share = mean / high
    stakes, weights = jnp.array([STAKES, STAKE_WEIGHTS], float).reshape(2, -1, *[1] * mean.ndim)
    needed = (level - jnp.log(weights)) / jnp.maximum(count, 1)
    growth = (needed - (1 - share) * jnp.log1p(-stakes)) / share * (1 + rounding())
    odds = jnp.where(growth < 64, jnp.expm1(jnp.minimum(growth, 64)) / stakes, jnp.inf)
    return jnp.where(informative, high / (1 + odds.min(0)) * (1 - rounding()), 0)


class _Table:
    """Counts of many distributions, as a full table or a flat list, with sums over each one.

    A full table is kept with its outcomes first, so that a sum over them adds whole vectors.
    """

    def __init__(self, counts: Any, entries: Entries | None) -> None:
        counts, self.entries = jnp.asarray(counts, float), entries
        if entries is None:
            chex.assert_shape(counts, (..., None))
            self.counts, self.outcomes = jnp.moveaxis(counts, -1, 0), counts.shape[-1]
        else:
            chex.assert_shape([counts, entries.row, entries.outcome], (counts.size,))
            self.counts, self.outcomes = counts, entries.shape[1]
        self.seen = self.sum((self.counts > 0).astype(float))

    def sum(self, terms: Array) -> Array:
        if self.entries is None:
            return terms.sum(0)
        return jax.ops.segment_sum(terms, self.entries.row, self.entries.shape[0])

    def spread(self, by_row: Array) -> Array:
        return by_row if self.entries is None else by_row[self.entries.row]

    def of_outcomes(self, by_outcome: Array) -> Array:
        if self.entries is None:
            return by_outcome.reshape(-1, *[1] * (self.counts.ndim - 1))
        return by_outcome[self.entries.outcome]
