"""The tasks that the data cannot rule out. docs/certify.md has the argument."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.confidence import (
    Entries,
    least_mean,
    radius_at_level,
    robust_backup,
    rounding,
)
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.device.edges import FEW_ROWS, DenseEdges, Dynamics, at_stage
from jaxrl_transfer.ops.device.lanes import write_rows
from jaxrl_transfer.ops.optimism import total_variation

SUM_ERROR = (FEW_ROWS + 192) * 2.0**-24
"""Bounds the relative error of `RewardSums`: a block's plain sum, then 2^31 compensated ones."""


def widened(bounds: Any) -> Any:
    """[2] bounds in JAX or NumPy, with room for a reward that rounding has put just outside."""
    room = 2.0**-22 * abs(bounds).max() + 2.0**-100
    return bounds + room * np.array([-1, 1], np.float32)


class RewardSums(PyTree):
    """Sums of rewards whose rounding error is bounded, as a proof needs.

    The running means of `EmpiricalModel` can drift after a million visits. A reward outside the
    bounds makes its sums NaN.

    Attributes:
        bounds: [2] least and greatest reward.
        rounded: [D, T, S, A, 2, 2] sums of each reward's distance from the least and from the
            greatest, as a share of their range, and of the squares of these.
        error: What `rounded` lacks.
    """

    bounds: Array
    rounded: Array
    error: Array

    @classmethod
    def empty(cls, bounds: Array, model: EmpiricalModel) -> Self:
        zeros = jnp.zeros((*model.visits.shape, 2, 2))
        return cls(widened(jnp.asarray(bounds, float)), zeros, zeros)

    @property
    def declared_share(self) -> Array:
        """At most the declared range of rewards over that of `bounds`, which is wider."""
        return 1 - 2.0**-20 * jnp.abs(self.bounds).max() / (self.bounds[1] - self.bounds[0])

    def terms(self, rows: Transitions) -> tuple[Array, Array]:
        """What each row adds, [..., 2, 2], and whether any holds a reward outside the bounds."""
        least, greatest = self.bounds
        distance = jnp.stack([rows.reward - least, greatest - rows.reward], -1) / (greatest - least)
        variance = (jnp.sqrt(rows.reward_variance) / (greatest - least)) ** 2
        # Rewards within the bounds cannot have a greater variance (Bhatia and Davis).
        fits = (distance >= 0).all(-1) & (variance <= 1.01 * distance.prod(-1))
        moments = jnp.stack([distance, distance**2 + variance[..., None]], -1)
        terms = jnp.where(fits[..., None, None], rows.weight[..., None, None] * moments, jnp.nan)
        counted = rows.weight > 0
        return jnp.where(counted[..., None, None], terms, 0), (counted & ~fits).any()

    def add(self, rows: Transitions, data_set: ArrayLike) -> Self:
        """With rows [N] added, into one data set or each into its own."""
        if not (length := len(rows.weight)):
            return self
        stage = rows.step if self.rounded.shape[1] > 1 else 0
        columns: Any = data_set, stage, rows.obs, rows.action
        pair = jnp.stack([jnp.where(rows.weight > 0, column, 0) for column in columns], -1)
        size = min(FEW_ROWS, length)

        def in_blocks(column: Array) -> Array:
            padded = jnp.pad(column, [(0, -length % size)] + [(0, 0)] * (column.ndim - 1))
            return padded.reshape(-1, size, *column.shape[1:])

        def write(sums: Self, rows: Any) -> Self:
            at, rounded, error = rows
            return sums.replace(
                rounded=sums.rounded.at[at].set(rounded), error=sums.error.at[at].set(error)
            )

        def add_block(sums: Self, block: tuple[Array, Array]) -> tuple[Self, None]:
            pair, terms = block
            # Each row gets the sum of all the rows at its pair, so duplicates write the same.
            at, same = tuple(pair.T), (pair[:, None] == pair).all(-1)
            pending = sums.error[at] + jnp.where(same[..., None, None], terms[:, None], 0).sum(0)
            after = sums.rounded[at] + pending
            return write_rows(write, sums, (at, after, pending - (after - sums.rounded[at]))), None

        blocks = in_blocks(pair), in_blocks(self.terms(rows)[0])
        return jax.lax.scan(add_block, self, blocks)[0]


class ConfidenceSets(PyTree):
    """For each pair, the distributions of outcomes and the mean rewards that its data allows.

    Attributes:
        radius: [T, S, A] as for `ops.robust_backup`.
        margins: [T, S, A, 2] how far the mean reward surely is from the least and from the
            greatest, as a share of their range.
    """

    counts: Counts
    radius: Array
    margins: Array

    @classmethod
    def of(cls, counts: Counts, sums: Array, level: ArrayLike, data_sets: int = 1) -> Self:
        """Sets that each fail with probability exp(-level) at most.

        Args:
            sums: [T, S, A, 2, 2] as in `RewardSums`.
            data_sets: How many were added to make these, which adds to their rounding.
        """
        level = jnp.broadcast_to(level, counts.visits.shape)

        def radius(h: Array) -> Array:
            outcomes, entries = _outcomes(counts, h)
            by_action = level[h].T
            return radius_at_level(outcomes, by_action.ravel(), entries).reshape(by_action.shape).T

        visits = jnp.broadcast_to(counts.visits[..., None], sums.shape[:-1])
        moments, error = sums / visits.clip(1)[..., None], SUM_ERROR + data_sets * 2.0**-23
        mean, mean_square = moments[..., 0] * (1 - error), moments[..., 1] * (1 + error)
        margins = least_mean(visits, mean, mean_square, level[..., None] + math.log(2))
        return cls(counts, jax.vmap(radius)(jnp.arange(len(level))), margins)

    def greatest(self, h: Array, values: Array) -> Array:
        """[A, S] the greatest expected next value at step `h`, given `values` [S]."""
        counts, entries = _outcomes(self.counts, h)
        radius = at_stage(self.radius, h).T
        backup = robust_backup(counts, jnp.append(values, 0), radius.ravel(), entries)
        return backup.reshape(radius.shape)

    def distance(self, other: Self) -> tuple[Array, Array]:
        """[T, S, A] the least and the greatest distance between a member of each.

        It is the greater of the total variation and the gap in mean reward over the range.
        """
        variation = total_variation(self.estimate, other.estimate)
        doubt = self._reach + other._reach
        first, second = self.margins, other.margins[..., ::-1]
        least = jnp.maximum(variation - doubt, (first + second).max(-1) - 1)
        greatest = jnp.maximum(variation + doubt, 1 - (first + second).min(-1))
        return least, greatest + rounding()

    @property
    def estimate(self) -> Dynamics:
        return self.counts.estimate()

    @property
    def _reach(self) -> Array:
        """The greatest total variation between the estimate and a member, by Pinsker."""
        counts = self.counts
        reach = jnp.sqrt(self.radius / (2 * counts.visits.clip(1)))
        seen = counts.edges.total((counts.moves > 0).astype(float))
        return jnp.where(counts.visits > 0, reach, 1) + rounding(seen)


def target_sets(
    model: EmpiricalModel, sums: RewardSums, delta: ArrayLike, separation: ArrayLike | None
) -> tuple[ConfidenceSets, Array, Array]:
    """Sets that hold the target, with probability 1 - delta for outcomes and again for rewards.

    Also gives [M, T, S, A] where each source is shown to be the same, and where to differ.
    """
    sets, *pairs = model.visits.shape
    # A pair's share of delta goes in equal parts to each source alone, and to each number of them
    # that may be pooled with the target. The groups of that number share their part equally.
    level = math.log(math.prod(pairs) * (2 * sets - 1)) - jnp.log(delta)

    def alone(data_set: int | Array) -> ConfidenceSets:
        return ConfidenceSets.of(Counts.of(model, data_set), sums.rounded[data_set], level)

    if separation is None or sets == 1:
        untested = jnp.zeros((sets - 1, *pairs), bool)
        return alone(0), untested, untested
    each = jax.vmap(alone)(jnp.arange(sets))
    target, sources = jax.tree.map(lambda x: x[0], each), jax.tree.map(lambda x: x[1:], each)
    least, greatest = jax.vmap(target.distance)(sources)
    differs = least > 0
    same = (greatest < separation * sums.declared_share) & ~differs
    used = jnp.concatenate([jnp.ones((1, *pairs), bool), same])
    together = Counts.pooled(model, used), (used[..., None, None] * sums.rounded).sum(0)
    log_groups = jnp.array([math.log(math.comb(sets - 1, size)) for size in range(sets)])
    return ConfidenceSets.of(*together, level + log_groups[same.sum(0)], sets), same, differs


def _outcomes(counts: Counts, h: Array) -> tuple[Array, Entries | None]:
    """Step `h` as `ops.robust_backup` takes it. Row a * S + s is a pair; outcome S is an ending."""
    moves, endings = at_stage(counts.moves, h), at_stage(counts.endings, h).T.ravel()
    edges = counts.edges
    if isinstance(edges, DenseEdges):
        return jnp.vstack([moves, endings]).T, None
    pairs, states = len(endings), edges.pairs[1]
    row = jnp.append(at_stage(edges.pair, h), jnp.arange(pairs))
    outcome = jnp.append(at_stage(edges.successor, h), jnp.full(pairs, states))
    return jnp.append(moves, endings), Entries(row, outcome, (pairs, states + 1))
