"""What a check of each pair is worth, and the plan that pays for the checks that are.

A check costs its shortfall once, and what it finds is earned N times. So it pays while the
shortfall is under N times the expected gain. If only the gain's variance is known, that price is at
most half its deviation times the root of N (Scarf, 1958). So each way in which a pair may be better
than it seems adds N x its chance x its gain squared to the square of the price. Plain sampling
error is Gaussian, for which N enters by its logarithm. The plan itself charges for getting there.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.ops.device.sampling import uniforms
from jaxrl_transfer.ops.mixture.hypotheses import NEW
from jaxrl_transfer.ops.mixture.posterior import RESOLUTION, Mixture
from jaxrl_transfer.ops.mixture.prior import flat, unflat
from jaxrl_transfer.ops.planning import Plan, greedy_sweep, tie_order


class Prices(NamedTuple):
    """[P] the parts of each pair's squared price, in standard units."""

    fixed: Array  # the part that is the same at every step
    door: Array  # times the squared rise to the best known state's value
    hidden: Array  # times the squared rise to the greatest return
    jitter: Array


def priced_plan(
    key: Array,
    posterior: Mixture,
    spec: Spec,
    episodes: Array,
    optimism: ArrayLike,
    patience: ArrayLike,
) -> Plan:
    """The best plan on the posterior mean plus prices, in standard units."""
    model, prior, tuning = posterior.model, posterior.prior, posterior.tuning
    # To learn as much again takes as many visits again, so N is shared among those.
    uses = (episodes + tuning.lifetime) / (flat(model.visits[0]) + 1)
    dynamics, rewards = posterior.mean(1 + tuning.tilt * optimism**2 * uses)
    greatest = rewards.max() + prior.spread
    if spec.reward_bounds is not None:  # an untried pair must beat one that is known to pay it
        greatest = spec.reward_bounds[1] + RESOLUTION * prior.spread
    rewards, greatest = ((x - posterior.origin) / prior.spread for x in (rewards, greatest))
    headroom = jnp.maximum(greatest - rewards, 0)
    prices = _prices(posterior, flat(headroom), uses, episodes, optimism, patience)

    order = tie_order(None, *model.edges.pairs[1:], allowed=spec.allowed)
    uniform, known = uniforms(key, order.rank.shape), model.visits.any((0, 1, 3))
    after_ending = jnp.where(model.endings.any(), 0, -jnp.inf)

    def backup(values: Array, h: Array, reward: Array, headroom: Array, *tables: Array) -> Array:
        prices, left = Prices(*tables), spec.horizon - 1 - h
        following = dynamics.expect(h, values)
        best = jnp.where(known, values, after_ending).max(initial=after_ending)
        # From a state with no data, episodes end as often as they do elsewhere.
        ideal = jnp.maximum(greatest * left / (1 + left * prior.landing[-1]), best)
        to_best, to_ideal = (best - following).clip(0), (ideal - following).clip(0)
        square = prices.fixed + prices.door * to_best**2 + prices.hidden * to_ideal**2
        luck = 1 + prices.jitter * (2 * uniform(h) - 1)
        room = headroom + jnp.where(known.all(), to_best, to_ideal)
        return reward + following + jnp.sqrt(_limited(square * luck**2, room))

    tables = rewards, headroom, *(unflat(table, model) for table in prices)
    return greedy_sweep(backup, order, dynamics, spec.horizon, *tables)


def _prices(
    posterior: Mixture,
    headroom: Array,
    uses: Array,
    episodes: Array,
    optimism: ArrayLike,
    patience: ArrayLike,
) -> Prices:
    model, prior, tuning = posterior.model, posterior.prior, posterior.tuning
    parts, seen = posterior.components(), model.visits.any(0)
    weights = parts.weights
    visits, states, pairs = model.visits[0], seen.any(-1).sum().clip(1), seen.sum().clip(1)
    thin, usual = 1 / (flat(visits) + 1), flat(visits).sum().clip(1) / states
    of_state = jnp.broadcast_to(visits.sum(-1, keepdims=True), visits.shape)
    frequented = jnp.sqrt((flat(of_state) + 1) / usual)

    variance = (weights / parts.total).sum(0) * parts.noise
    # What a visit shows of the shared shift serves many pairs.
    shifted = (weights * (1 - flat(visits) / parts.total) ** 2)[len(model.visits) :]
    shared = (prior.effects.variance - prior.effects.variances[:, -1:])[1:]
    variance += tuning.shared * (shifted * shared).sum(0)
    sampling = optimism * jnp.log1p(uses * usual / episodes.clip(1)) * variance
    unseen = (weights * parts.lump.clip(max=1) / (parts.total * (parts.total + 1))).sum(0)
    # Pairs that have held say little of one that the policy avoids, so some doubt always remains.
    doubt, uses = thin / patience, uses * optimism**2
    redrawn = weights[0] * (parts.lump / parts.total[0]) ** 2 + (1 - weights[0]) * doubt
    fixed = (
        sampling + uses / states * tuning.redrawn * frequented * redrawn * prior.effects.variance[0]
    )
    # However much rewards vary, as where a rare loss is large, none passes the greatest.
    share = prior.reward_share[0].clip(max=1)
    fixed = (1 - share) * fixed + _limited(share * fixed, headroom)
    fixed += uses / states * tuning.prize * thin * ((unseen + doubt) * headroom) ** 2
    # A pair that seems the same may hide a door, the more so the more have changed alone.
    same = weights[1 : len(model.visits)]
    door = unseen + (same * (doubt + thin * posterior.shares[:, NEW:].sum(1))).sum(0)
    # States with no data lie beyond those seldom reached, and are soon found if there are any.
    hidden = unseen * (thin < 1) * ~seen.any((0, 2)).all() / frequented / pairs / pairs
    jitter = jnp.minimum(tuning.jitter, 1) * thin
    return Prices(fixed, uses / states * tuning.door * door, uses * tuning.hidden * hidden, jitter)


def _limited(square: Array, most: Array) -> Array:
    """`square`, bent so that its root never reaches `most` and prices do not tie there."""
    return square * most**2 / (square + most**2 + 1e-30)
