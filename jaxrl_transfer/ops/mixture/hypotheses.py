"""What each hypothesis expects of each pair, and how well that has foretold the target's visits."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device.linear_algebra import small_matmul
from jaxrl_transfer.ops.mixture.guides import DataSets
from jaxrl_transfer.ops.mixture.prior import Noise, Prior

NEAR_VISITS = 8.0
"""In telling the hypotheses apart, the most visits that a guide is worth at a pair near it."""
LEAST_WORTH, MOST_WORTH = 2.0, 50.0
"""The visits that a near guide may be worth in an estimate. The latter also limits the lump."""
SOURCE_NOISE_WEIGHT = 3.0
"""The visits that a source is worth in judging how noisy a pair's reward is in the target."""

_SAME, _NEAR = np.eye(3, dtype=np.float32)[:2, :, None]
_FOLLOWS = np.array([[1], [0]], np.float32)


class Hypotheses(PyTree):
    """Tables [K, 3, P] for moves that are the same as a guide's, near them or new, and [K, 2, P]
    for rewards that follow the guide's or are new. Rewards are in standard units.

    Attributes:
        trust: What one of the guide's visits counts for.
        lump: Made-up visits that go where a move usually does.
        drift: What the shared effects add to the sum of the probe over those two kinds of visit.
        outcome_evidence: Log probability of the target's outcomes, less a term that all share.
        value, square: Sums of the probe and of its square over all visits, the target's too.
        reward, reward_variance: Of the pair's mean reward, before its own visits in the target.
        noise: Of the target's rewards, pair by pair.
    """

    trust: Array
    lump: Array
    drift: Array
    outcome_evidence: Array
    value: Array
    square: Array
    reward: Array
    reward_variance: Array
    noise: Noise

    @classmethod
    def of(cls, prior: Prior, sets: DataSets) -> Self:
        (usual, shift), visits = jnp.split(prior.effects.mean[:, 1], [1]), sets.visits[1:]
        # A prediction is worth the visits whose mean would be as precise.
        noise, unexplained = prior.noise.variance[0, 1], prior.effects.variance[:, 1]
        worth = jnp.minimum(noise / unexplained, MOST_WORTH)
        trust, novel = _near(prior, visits, jnp.maximum(worth[1:], LEAST_WORTH))
        lump = jnp.maximum(worth[0], prior.concentration) + novel
        moved = prior.stride * (trust * visits[:, None] + novel) * _NEAR * shift[:, None]

        value, square = sets.next_value_moments(prior.probe) * sets.visits
        value, square = (x[0] + trust * x[1:, None] for x in (value, square))
        made_up = prior.locality * sets.by_state(prior.probe) + prior.stride * usual
        value += lump * made_up
        square += lump * (made_up**2 + prior.stride**2 * (noise + unexplained[0]))
        total = sets.visits[0] + trust * visits[:, None] + lump
        return cls(
            trust,
            lump,
            moved + prior.stride * lump * usual,
            _outcome_evidence(prior, sets),
            value + moved,
            square + moved * (2 * value + moved) / total,
            *_rewards(prior, sets),
        )

    def after(self, episode: Transitions, prior: Prior, sets: DataSets) -> Self:
        """As `of` once a short episode is counted into `sets`, at the cost of its rows alone."""
        stages, states, actions = sets.edges.pairs
        stage = jnp.zeros_like(episode.obs) if stages == 1 or episode.step is None else episode.step
        pair = (stage * states + episode.obs) * actions + episode.action
        outcome = jnp.where(episode.terminated, states, episode.next_obs)
        moved = (episode.weight > 0) & ~episode.terminated
        _, edge = sets.edges.locate(stage, episode.obs, episode.action, episode.next_obs, moved)
        visits = sets.visits[:, pair]
        hits = jnp.where(episode.terminated, sets.endings[:, pair], sets.moves[:, *edge])

        earlier = (pair[:, None] == pair) * np.tri(len(pair), k=-1) * episode.weight
        trust, novel = _near(prior, visits[1:], NEAR_VISITS)
        mass = prior.concentration + novel
        found = hits[0] + (earlier * (outcome[:, None] == outcome)).sum(1)
        found += trust * hits[1:, None] + mass / (states + 1)
        tried = visits[0] + earlier.sum(1) + trust * visits[1:, None] + mass

        probe = prior.probe[stage, outcome]
        rows = jnp.vstack([probe, probe**2, jnp.log(found / tried).reshape(-1, len(pair))])
        at_pair = (pair[:, None] == jnp.arange(sets.visits.shape[1])).astype(float)
        sums = small_matmul(jnp.where(episode.weight > 0, rows, 0), at_pair)
        return self.replace(
            outcome_evidence=self.outcome_evidence + sums[2:].reshape(self.trust.shape),
            value=self.value + sums[0],
            square=self.square + sums[1],
        )


def _near(prior: Prior, visits: Array, worth: Array | float) -> tuple[Array, Array]:
    """[K, 3, ...] the weight of one of a guide's `visits`, and the visits to new outcomes."""
    near = _NEAR * (worth / (worth + visits))[:, None]
    return _SAME + (1 - prior.novelty) * near, prior.novelty * near * visits[:, None]


def _outcome_evidence(prior: Prior, sets: DataSets) -> Array:
    """The Dirichlet-multinomial, whose lump is taken as flat over all outcomes."""
    edges, (trust, novel) = sets.edges, _near(prior, sets.visits[1:], NEAR_VISITS)
    mass = prior.concentration + novel
    flat = mass / (edges.pairs[1] + 1)

    def of_moves(moves: Array, trust: Array, flat: Array) -> Array:
        known = edges.spread(sets.table(trust)) * moves + edges.spread(sets.table(flat))
        return edges.total(_log_rising(known, sets.moves[0])).ravel()

    moves = jax.vmap(jax.vmap(of_moves, (None, 0, 0)))(sets.moves[1:], trust, flat)
    endings = _log_rising(trust * sets.endings[1:, None] + flat, sets.endings[0])
    return moves + endings - _log_rising(trust * sets.visits[1:, None] + mass, sets.visits[0])


def _rewards(prior: Prior, sets: DataSets) -> tuple[Array, Array, Noise]:
    mean, variance = prior.effects.mean[:, 0], prior.effects.variance[:, 0]
    noise = Noise(*(x[:, 0] for x in prior.noise))
    error = noise.of_mean(sets.visits, sets.reward_variance / prior.spread**2)
    # A guide's reward, once shifted, is one noisy sight of the target's.
    guide = (sets.reward[1:] - prior.level) / prior.spread + mean[1:]
    gain = (sets.visits[1:] > 0) * variance[0] / (variance[0] + error[1:] + variance[1:])
    gain = gain[:, None] * _FOLLOWS
    # A reward that is noisy in the sources, as where a payment is rare, is taken to be so here.
    own, weight = (x[0] for x in noise)
    borrowed = (error * sets.visits)[-1] * jnp.minimum(SOURCE_NOISE_WEIGHT / weight, 1)
    target_noise = Noise(jnp.maximum(own, borrowed), weight)
    return mean[0] + gain * (guide - mean[0])[:, None], variance[0] * (1 - gain), target_noise


def _log_rising(a: Array, n: Array) -> Array:
    """log Gamma(a + n) / Gamma(a), less n log n - n, by Stirling's series at a + 1.

    A difference of two `lgamma`s is slower, and in float32 is off by 1 once a reaches a million.
    """
    shifted = a + 1
    return (
        (a + 0.5) * jnp.log1p(n / shifted)
        + n * jnp.log1p(shifted / jnp.maximum(n, 1))
        - jnp.log(1 + n / a)
        - n / (12.3 * shifted * (shifted + n))
    )
