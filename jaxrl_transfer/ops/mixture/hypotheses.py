"""The test of each pair against each source: it is the same, has shifted with the rest, or has
changed alone: in its moves, its reward or both. Tables are [M, hypotheses, P], for M sources.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.ops.counts import EmpiricalModel
from jaxrl_transfer.ops.mixture.prior import flat

SAME, SHIFTED, NEW, NEW_MOVES, NEW_REWARD = range(5)
FIRST_COUNTS = np.array([1, 1, 1 / 3, 1 / 3, 1 / 3], np.float32)[:, None]
"""Made-up pairs: one is the same, one has shifted, and one has changed alone in some way."""


def outcome_evidence(model: EmpiricalModel, mass: Array, near: Array) -> Array:
    """[M, 3, P] the log Dirichlet-multinomial of the target's outcomes, less a common term.

    Args:
        mass: Of the flat part of each hypothesis's prior.
        near: [M, 2, T, S, A] what a shift adds on each outcome that the source has, and on all.
    """
    edges, each = model.edges, mass / (model.edges.pairs[1] + 1)
    moves = _priors(model.moves[1:], jax.vmap(edges.spread)(near[:, 0])) + each
    evidence = jax.vmap(jax.vmap(edges.total))(_log_rising(moves, model.moves[0]))
    evidence += _log_rising(_priors(model.endings[1:], near[:, 0]) + each, model.endings[0])
    return flat(
        evidence - _log_rising(_priors(model.visits[1:], near[:, 1]) + mass, model.visits[0])
    )


def evidence_after(
    evidence: Array, episode: Transitions, model: EmpiricalModel, mass: Array, near: Array
) -> Array:
    """`outcome_evidence` once a short episode is added to `model`, at the cost of its rows."""
    stages, states, actions = model.edges.pairs
    stage = jnp.zeros_like(episode.obs) if stages == 1 or episode.step is None else episode.step
    at = slice(None), stage, episode.obs, episode.action
    moved = (episode.weight > 0) & ~episode.terminated
    _, edge = model.edges.locate(*at[1:], episode.next_obs, moved)
    visits = model.visits[at]
    hits = jnp.where(episode.terminated, model.endings[at], model.moves[:, *edge])

    # Each row is foretold from the counts before it.
    pair = (stage * actions + episode.action) * states + episode.obs
    outcome = jnp.where(episode.terminated, states, episode.next_obs)
    same = (pair[:, None] == pair) & (episode.weight > 0)
    earlier = same & np.tri(len(pair), k=-1, dtype=bool)
    found = hits[0] + (earlier & (outcome[:, None] == outcome)).sum(1) + mass / (states + 1)
    found += _priors(hits[1:], near[:, 0][at])
    terms = jnp.log(
        found / (visits[0] + earlier.sum(1) + mass + _priors(visits[1:], near[:, 1][at]))
    )
    sums = jnp.where(same, terms[..., None, :], 0).sum(-1)
    # Rows at one pair all write the same sum, so their order does not matter.
    return evidence.at[..., pair].set(evidence[..., pair] + sums)


def weighed(shares: Array, likelihood: Array) -> Array:
    """The chance of each hypothesis at each pair, given how common each is: [M, 5, 1]."""
    joint = shares * likelihood
    return joint / joint.sum(1, keepdims=True)


def with_states_own(shares: Array, chances: Array, pairs: tuple[int, ...], weight: float) -> Array:
    """[M, 5, P] `shares`, worth `weight` pairs, and the `chances` of the state's other actions.

    A change to a state, such as a new wall or hole, tends to reach all of its actions.
    """
    stages, states, actions = pairs
    table = chances.reshape(*chances.shape[:2], stages, actions, states)
    return weight * shares + (table.sum(3, keepdims=True) - table).clip(0).reshape(chances.shape)


def given_shift(shares: Array, unshifted: Array) -> Array:
    """[M, 5, P] `shares`, where only the part `unshifted` [M, P] of the same pairs may be so."""
    moved = shares[:, SAME] * (1 - unshifted)
    return shares + moved[:, None] * np.array([-1, 1, 0, 0, 0], np.float32)[:, None]


def fitted_shares(shares: Array, likelihood: Array, telling: Array, rounds: int) -> Array:
    """Expectation-maximisation on the `telling` [M, P] pairs."""

    def update(_: Array | None, shares: Array) -> Array:
        counted = FIRST_COUNTS + (telling[:, None] * weighed(shares, likelihood)).sum(2)[..., None]
        return counted / counted.sum(1, keepdims=True)

    return jax.lax.fori_loop(0, rounds, update, shares) if rounds > 1 else update(None, shares)


def _priors(counts: Array, near: Array) -> Array:
    """[M, 3, ...] what a source's `counts` add to the prior of the same, shifted and new moves.

    A shift keeps the source's outcomes, and gives them any chances.
    """
    return jnp.stack([counts, near * (counts > 0), 0 * near], 1)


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
