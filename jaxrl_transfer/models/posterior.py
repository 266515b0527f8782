"""What counts say about each pair of a finite task: its posterior, and the evidence for it.

A pair's outcome (a successor, or termination) has a Dirichlet prior that is flat over all S + 1
outcomes. That prior's mass is kept as one lump, so cost follows the edges seen and not S x A x S.
Its mean reward has a Gaussian posterior. Every gamma draw goes through this module's name `gamma`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.models.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.edges import Dynamics, at_stage
from jaxrl_transfer.ops.sampling import gamma, split, uniforms

MOST_DENSE_STATES = 24
"""A draw for every edge costs far more than a backup, so lists win at fewer states than usual."""
USUAL_CONCENTRATION, USUAL_CONCENTRATION_WEIGHT = 0.3, 3.0
"""The Dirichlet prior's mass before any data, and how firmly that is held."""
REWARD_TOLERANCE = 0.005
"""Mean rewards within this share of the headroom, over the visits, count as equal."""


def create_model(spec: Spec, sources: Transitions) -> EmpiricalModel:
    """A model that holds `sources`, in the layout that is quickest to draw from."""
    return EmpiricalModel.create(spec, sources, dense=spec.table_shape[1] <= MOST_DENSE_STATES)


class Prior(PyTree):
    """What to expect of a pair with no data, judged from the pairs that have some.

    Attributes:
        concentration: The Dirichlet prior's mass: large where pairs have many outcomes.
        reward: The mean over pairs of their mean rewards.
        headroom: From there up to the greatest reward. Half of it is the prior's deviation.
        noise: The variance of one reward, at a typical pair.
        reward_weight: How many visits `reward` is worth.
    """

    concentration: Array
    reward: Array
    headroom: Array
    noise: Array
    reward_weight: Array

    @classmethod
    def fit(
        cls,
        counts: Counts,
        rewards: Counts | EmpiricalModel,
        reward_bounds: Array | None = None,
        reward_weight: ArrayLike = 0.1,
    ) -> Self:
        """The prior whose concentration suits `counts`, and whose rewards suit `rewards`."""
        seen, repeated = rewards.visits > 0, rewards.visits > 1
        mean = _mean_where(seen, rewards.reward)
        greatest = rewards.reward.max() if reward_bounds is None else reward_bounds[1]
        headroom = jnp.maximum(greatest, 0) - mean
        # Where every reward is the same, rounding is no scale to go by.
        flat = headroom <= 1e-5 * jnp.abs(mean)
        headroom = jnp.where(flat, jnp.where(mean > 0, mean, 1), headroom)
        # A mean of deviations, not of variances, so that a few wild pairs do not set it.
        noise = _mean_where(repeated, jnp.sqrt(rewards.reward_variance)) ** 2
        weight = jnp.asarray(reward_weight, float)
        return cls(_fit_concentration(counts), mean, headroom, noise, weight)


class LumpedDynamics(Dynamics):
    """Dynamics in which some of each pair's probability goes to outcomes that have no edge.

    Attributes:
        scattered: [T, A, S] probability spread evenly over all S + 1 outcomes.
        focused: [T, A, S] probability that goes to `outcome`, where S stands for termination.
    """

    scattered: Array
    focused: Array | None = None
    outcome: Array | None = None

    def expect(self, h: Array, values: Array) -> Array:
        outcomes = jnp.append(values, 0)
        expected = super().expect(h, values) + at_stage(self.scattered, h) * outcomes.mean()
        if self.focused is None or self.outcome is None:
            return expected
        chosen = outcomes.at[at_stage(self.outcome, h)].get(mode="promise_in_bounds")
        return expected + at_stage(self.focused, h) * chosen


class Model(NamedTuple):
    dynamics: Dynamics
    rewards: Array  # [T, S, A]


def mean_dynamics(counts: Counts, concentration: ArrayLike) -> Dynamics:
    """The posterior mean. `concentration` is one number, or [T, S, A]."""
    share = 1 / (counts.visits + concentration)
    moves = counts.moves * counts.edges.spread(share)
    return LumpedDynamics(counts.edges, moves, counts.endings * share, (share * concentration).mT)


def sample_dynamics(key: Array, counts: Counts, concentration: ArrayLike) -> Dynamics:
    """A posterior draw. At concentration 0 it is the Bayesian bootstrap of the counts.

    The edges' and the lump's probabilities are exact. The lump is then split between one random
    outcome and all of them, so that a backup has the mean and variance that a full draw gives.
    """
    move_key, pair_key, outcome_key = split(key, 3)
    edges, pairs = counts.edges, counts.visits.shape
    moves = gamma(move_key, counts.moves)
    endings, lump = gamma(pair_key, jnp.stack(jnp.broadcast_arrays(counts.endings, concentration)))
    total = edges.total(moves) + endings + lump
    empty = total < 1e-30  # no data, and a lump that is zero or has underflowed
    share = jnp.where(empty, 0, 1 / jnp.maximum(total, 1e-30))
    lump = jnp.where(empty, 1, lump * share)
    focused = lump / jnp.sqrt(1 + concentration)
    outcome = (uniforms(outcome_key, pairs)(0) * (pairs[1] + 1)).astype(jnp.int32)
    return LumpedDynamics(
        edges,
        moves * edges.spread(share),
        endings * share,
        (lump - focused).mT,
        focused.mT,
        jnp.minimum(outcome, pairs[1]).mT,
    )


def reward_posterior(counts: Counts, prior: Prior) -> tuple[Array, Array]:
    """[T, S, A] mean and deviation of each pair's mean reward.

    Without noise the deviation falls as 1 / n, so one visit nearly settles a fixed reward.
    """
    total = counts.visits + prior.reward_weight
    mean = counts.reward + prior.reward_weight * (prior.reward - counts.reward) / total
    squares = counts.visits * counts.reward_variance + jnp.minimum(counts.visits, 1) * prior.noise
    return mean, jnp.sqrt(squares + (prior.reward_weight * prior.headroom / 2) ** 2) / total


def transition_evidence(data: Counts, known: Counts, prior: Prior, trust: ArrayLike = 1) -> Array:
    """[T, S, A] log probability of the outcomes in `data`, after `trust` times those in `known`.

    Terms that depend on `data` alone are left out, so only differences mean anything.
    """
    flat = prior.concentration / (data.edges.pairs[1] + 1)
    trust = jnp.broadcast_to(trust, data.visits.shape)
    return (
        data.edges.total(_log_rising(data.edges.spread(trust) * known.moves + flat, data.moves))
        + _log_rising(trust * known.endings + flat, data.endings)
        - _log_rising(trust * known.visits + prior.concentration, data.visits)
    )


def reward_evidence(data: Counts, known: Counts, prior: Prior, trust: ArrayLike = 1) -> Array:
    """As `transition_evidence`, for the mean rewards in `data`."""
    known = known.replace(visits=trust * known.visits)
    mean, deviation = reward_posterior(known, prior)
    visits = jnp.maximum(data.visits, 1)
    squares = visits * data.reward_variance + known.visits * known.reward_variance + prior.noise
    tolerance = REWARD_TOLERANCE * prior.headroom / visits + 1e-6 * jnp.abs(mean)
    variance = deviation**2 + squares / (visits + known.visits) / visits + tolerance**2
    # Student's t, so that one rare payment is not taken for a change.
    freedom = 3 + visits
    surprise = (freedom + 1) * jnp.log1p((data.reward - mean) ** 2 / variance / freedom)
    return jnp.where(data.visits > 0, -(surprise + jnp.log(variance)) / 2, 0)


def _mean_where(wanted: Array, values: Array) -> Array:
    return jnp.where(wanted, values, 0).sum() / jnp.maximum(wanted.sum(), 1)


def _fit_concentration(counts: Counts) -> Array:
    """Match the number of new outcomes: after n visits, one comes with chance c / (c + n)."""
    outcomes = counts.edges.total((counts.moves > 0).astype(float)) + (counts.endings > 0)
    repeated = counts.visits > 1
    novel = (repeated * (outcomes - 1)).sum() + USUAL_CONCENTRATION_WEIGHT * USUAL_CONCENTRATION

    def improve(_: Array, concentration: Array) -> Array:
        chances = jnp.log1p(jnp.maximum(counts.visits - 1, 0) / (concentration + 0.5)).sum()
        return novel / (chances + USUAL_CONCENTRATION_WEIGHT)

    return jax.lax.fori_loop(0, 5, improve, jnp.asarray(USUAL_CONCENTRATION, float))


def _log_rising(a: Array, n: Array) -> Array:
    """log Gamma(a + n) / Gamma(a), less n log n - n, by Stirling's series at a + 1.

    A difference of two `lgamma`s is slower, and in float32 is off by 1 once a reaches a million.
    """

    def remainder(x: Array) -> Array:
        return x / (12 * x * x + 0.34)

    shifted = a + 1
    return (
        (a + 0.5) * jnp.log1p(n / shifted)
        + n * jnp.log1p(shifted / jnp.maximum(n, 1))
        - jnp.log(1 + n / a)
        + (remainder(shifted + n) - remainder(shifted))
    )
