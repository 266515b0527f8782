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
from jaxrl_transfer.ops.mixture.tuning import Tuning

SAME, SHIFTED, NEW, NEW_MOVES, NEW_REWARD = range(5)
FIRST_COUNTS = np.array([1, 1, 1 / 3, 1 / 3, 1 / 3], np.float32)[:, None]
"""Made-up pairs: one is the same, one has shifted, and one has changed alone in some way."""


def outcome_evidence(model: EmpiricalModel, mass: Array, tuning: Tuning) -> Array:
    """[M, 3, P] the log Dirichlet-multinomial of the target's outcomes, less a common term.

    Its prior is the source's counts, as far as the hypothesis trusts them, and a flat `mass`.
    """
    edges, each = model.edges, mass / (model.edges.pairs[1] + 1)

    def of(moves: Array, endings: Array, visits: Array, trust: Array) -> Array:
        evidence = edges.total(_log_rising(edges.spread(trust) * moves + each, model.moves[0]))
        evidence += _log_rising(trust * endings + each, model.endings[0])
        return flat(evidence - _log_rising(trust * visits + mass, model.visits[0]))

    sources = model.moves[1:], model.endings[1:], model.visits[1:]
    return jax.vmap(jax.vmap(of, (None, None, None, 0)))(*sources, _trust(sources[2], tuning))


def evidence_after(
    evidence: Array, episode: Transitions, model: EmpiricalModel, mass: Array, tuning: Tuning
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
    earlier, trust = same & np.tri(len(pair), k=-1, dtype=bool), _trust(visits[1:], tuning)
    found = hits[0] + (earlier & (outcome[:, None] == outcome)).sum(1) + trust * hits[1:, None]
    tried = visits[0] + earlier.sum(1) + trust * visits[1:, None]
    terms = jnp.log((found + mass / (states + 1)) / (tried + mass))
    sums = jnp.where(same, terms[..., None, :], 0).sum(-1)
    # Rows at one pair all write the same sum, so their order does not matter.
    return evidence.at[..., pair].set(evidence[..., pair] + sums)


def weighed(shares: Array, likelihood: Array) -> Array:
    """The chance of each hypothesis at each pair, given how common each is: [M, 5, 1]."""
    joint = shares * likelihood
    return joint / joint.sum(1, keepdims=True)


def fitted_shares(shares: Array, likelihood: Array, telling: Array, rounds: int) -> Array:
    """Expectation-maximisation on the `telling` [M, P] pairs."""

    def update(_: Array | None, shares: Array) -> Array:
        counted = FIRST_COUNTS + (telling[:, None] * weighed(shares, likelihood)).sum(2)[..., None]
        return counted / counted.sum(1, keepdims=True)

    return jax.lax.fori_loop(0, rounds, update, shares) if rounds > 1 else update(None, shares)


def _trust(visits: Array, tuning: Tuning) -> Array:
    """[M, 3, ...] what one of a source's `visits` counts for."""
    near = tuning.near_visits / (tuning.near_visits + visits)
    return jnp.stack([jnp.ones_like(near), near, jnp.zeros_like(near)], 1)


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
