"""Dirichlet posteriors over where each pair leads: their form, and draws from them.

A prior's mass is kept as one lump, so cost follows the edges seen and not S x A x S. Every gamma
draw goes through this module's name `gamma`.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.counts import Counts
from jaxrl_transfer.ops.device.edges import Dynamics, at_stage, of_actions
from jaxrl_transfer.ops.device.lanes import stored
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.device.sampling import gamma, split, uniforms
from jaxrl_transfer.ops.planning import Plan, backward_induction


class LumpedDynamics(Dynamics):
    """Dynamics in which some of each pair's probability goes to outcomes that have no edge.

    Attributes:
        scattered: [T, A, S] probability that is spread over the outcomes as `landing` [S + 1] is.
        focused: [T, A, S] probability that goes to `outcome`, where S stands for termination.
        locality: The share of those two that stays in the same state instead.
        drift: [T, N, A x S] multiples of `directions` [T, N, S], which are signed changes in the
            probabilities. They never take a pair beyond the best or the worst outcome.
    """

    scattered: Array
    landing: Array
    focused: Array | None = None
    outcome: Array | None = None
    locality: Array | None = None
    drift: Array | None = None
    directions: Array | None = None

    def with_lump_ended(self) -> Self:
        """With the endings that are scattered or focused added to `ended`."""
        ended = self.scattered * self.landing[-1]
        if self.focused is not None and self.outcome is not None:
            ended += self.focused * (self.outcome >= len(self.landing) - 1)
        far = ended if self.locality is None else (1 - self.locality) * ended
        return self.replace(ended=self.ended + far.mT)

    def moments(self, h: Array, values: Array) -> tuple[Array, Array]:
        return self.expect(h, values), self.expect(h, values**2)

    def expect_of(self, h: Array, values: Array, actions: Array) -> Array:
        return of_actions(self.expect(h, values), actions)

    def expect(self, h: Array, values: Array) -> Array:
        lump = at_stage(self.scattered, h)
        far = lump * (self.landing[:-1] * values).sum()
        if self.focused is not None and self.outcome is not None:
            focused, outcome = at_stage(self.focused, h), at_stage(self.outcome, h)
            chosen = values.at[outcome].get(mode="clip", wrap_negative_indices=False)
            lump, far = lump + focused, far + focused * jnp.where(outcome < len(values), chosen, 0)
        expected = super().expect(h, values) + far
        if self.locality is not None:
            expected += self.locality * (lump * values - far)
        if self.drift is not None and self.directions is not None:
            along = matmul(at_stage(self.directions, h), values)
            expected += matmul(along, at_stage(self.drift, h)).reshape(expected.shape)
            ending = jnp.where(self.landing[-1] > 0, 0, values[0])
            expected = expected.clip(values.min(initial=ending), values.max(initial=ending))
        return stored(expected)


class Model(NamedTuple):
    dynamics: Dynamics
    rewards: Array  # [T, S, A]


def sample_dynamics(
    key: Array,
    counts: Counts,
    mass: ArrayLike,
    landing: Array | None = None,
    locality: Array | None = None,
) -> LumpedDynamics:
    """A posterior draw, under a prior of this `mass` on `landing` [S + 1]; by default, a flat one.

    The edges' and the lump's probabilities are exact. The lump is then split between one random
    outcome and all of them, so that a backup has the mean and variance that a full draw gives.
    """
    move_key, end_key, lump_key, outcome_key = split(key, 4)
    edges, pairs = counts.edges, counts.visits.shape
    moves = gamma(move_key, counts.moves)

    def by_pair(key: Array, concentration: ArrayLike) -> Array:
        """Drawn in the order of a backup, whose long rows a CPU vectorises."""
        return gamma(key, jnp.broadcast_to(concentration, pairs).mT).mT

    endings, lump = by_pair(end_key, counts.endings), by_pair(lump_key, mass)
    total = edges.total(moves) + endings + lump
    empty = total < 1e-30  # no data, and a lump that is zero or has underflowed
    share = jnp.where(empty, 0, 1 / jnp.maximum(total, 1e-30))
    lump = jnp.where(empty, 1, lump * share)
    focused = lump / jnp.sqrt(1 + mass)
    uniform = uniforms(outcome_key, pairs)(0)
    if landing is None:
        landing = jnp.full(pairs[1] + 1, 1 / (pairs[1] + 1))
        outcome = (uniform * len(landing)).astype(jnp.int32)
    else:
        cumulative = jnp.cumsum(landing)
        outcome = jnp.searchsorted(cumulative, uniform * cumulative[-1])
    lumped = stored((lump - focused).mT), landing, stored(focused.mT), stored(outcome.mT), locality
    drawn = LumpedDynamics(edges, moves * edges.spread(share), endings * share, *lumped)
    return drawn.with_lump_ended()


def recommended_plan(model: Model, tried: Array, horizon: int, allowed: Array | None) -> Plan:
    """The best plan that takes only `tried` [T, S, A] actions, in the states that have any."""
    tried &= True if allowed is None else allowed
    rewards = jnp.where(tried | ~tried.any(-1, keepdims=True), model.rewards, -jnp.inf)
    return backward_induction(model.dynamics, rewards, horizon, allowed=allowed)


def mean_where(weight: Array, values: Array, axis: int | None = -1) -> Array:
    """A weighted mean, which is 0 if there is no weight."""
    total = jnp.where(weight > 0, weight * values, 0).sum(axis)
    return total / jnp.maximum(weight.sum(axis), 1e-30)
