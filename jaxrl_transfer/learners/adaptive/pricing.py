"""What a check of each pair is worth, and the plan that pays for the checks that are.

A check costs its shortfall once, and what it finds is earned N times. So it pays while the
shortfall is under N times the expected gain. For a Gaussian gain, that price is close to its
deviation times log(1 + N) / 3. If only the variance of a gain is known, it is at most half the
deviation times the root of N (Scarf, 1958). The ways in which a pair may be better than it seems
add their prices' squares. The plan itself charges for getting there.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.ops.device.sampling import uniforms
from jaxrl_transfer.ops.mixture.posterior import RESOLUTION, Mixture
from jaxrl_transfer.ops.mixture.prior import flat, unflat
from jaxrl_transfer.ops.planning import Plan, greedy_sweep, tie_order


class Prices(NamedTuple):
    """[P] the parts of each pair's squared price, in standard units."""

    fixed: Array  # the part that is the same at every step
    door: Array  # times the squared rise to the best known state's value
    hidden: Array  # times the squared rise to the greatest return
    thin: Array  # not a price: 1 over one more than the pair's visits


def priced_plan(
    key: Array,
    posterior: Mixture,
    spec: Spec,
    episodes: Array,
    optimism: ArrayLike,
    patience: ArrayLike,
) -> Plan:
    """The best plan on the posterior mean plus prices, in standard units."""
    model, prior = posterior.model, posterior.prior
    dynamics, rewards = posterior.mean()
    greatest = rewards.max() + prior.spread
    if spec.reward_bounds is not None:  # an untried pair must beat one that is known to pay it
        greatest = spec.reward_bounds[1] + RESOLUTION * prior.spread
    rewards, greatest = ((x - posterior.origin) / prior.spread for x in (rewards, greatest))
    headroom = jnp.maximum(greatest - rewards, 0)
    prices = _prices(posterior, flat(headroom), episodes, optimism, patience)

    order = tie_order(None, *model.edges.pairs[1:], allowed=spec.allowed)
    uniform, known = uniforms(key, (order.rank.size,)), model.visits.any((0, 1, 3))
    after_ending = jnp.where(model.endings.any(), 0, -jnp.inf)

    def backup(values: Array, h: Array, reward: Array, headroom: Array, *tables: Array) -> Array:
        prices, left = Prices(*tables), spec.horizon - 1 - h
        following = dynamics.expect(h, values).ravel()
        best = jnp.where(known, values, after_ending).max(initial=after_ending)
        # From a state with no data, episodes end as often as they do elsewhere.
        ideal = jnp.maximum(greatest * left / (1 + left * prior.landing[-1]), best)
        to_best, to_ideal = (best - following).clip(0), (ideal - following).clip(0)
        square = prices.fixed + prices.door * to_best**2 + prices.hidden * to_ideal**2
        # A thin pair's price varies from step to step, so that an episode checks many.
        luck = 1 + prices.thin * (2 * uniform(h) - 1)
        room = headroom + jnp.where(known.all(), to_best, to_ideal)
        return reward + following + jnp.sqrt(_limited(square * luck**2, room))

    tables = rewards, headroom, *(unflat(table, model) for table in prices)
    return greedy_sweep(backup, order, dynamics, spec.horizon, *tables)


def _prices(
    posterior: Mixture,
    headroom: Array,
    episodes: Array,
    optimism: ArrayLike,
    patience: ArrayLike,
) -> Prices:
    model, prior, tuning = posterior.model, posterior.prior, posterior.tuning
    parts, seen, visits = posterior.components(), model.visits.any(0), flat(model.visits[0])
    new, same, shifted = jnp.split(parts.weights, [1, len(model.visits)])
    states, pairs, thin = seen.any(-1).sum().clip(1), seen.sum().clip(1), 1 / (visits + 1)
    reached = flat(jnp.broadcast_to(model.visits[0].sum(-1, keepdims=True) + 1, seen.shape))
    # To learn as much again takes as many visits again, so N is shared among those.
    uses = (episodes + tuning.lifetime) * thin

    def gaussian(chance: Array | float, variance: Array) -> Array:
        return (optimism * jnp.log1p(chance * uses * reached / episodes.clip(1))) ** 2 * variance

    error = (parts.weights / parts.total).sum(0) * parts.noise
    # What a visit shows of the shared shift serves many pairs.
    shared = (prior.effects.variance - prior.effects.variances[:, -1:])[1:]
    error += tuning.shared * (
        shifted * shared * (1 - visits / parts.total[1 + len(same) :]) ** 2
    ).sum(0)
    if len(same) > 1:  # sources that disagree leave a doubt, even where one of them must be right
        told, share = parts.reward[1 : 1 + len(same)], same / same.sum(0).clip(1e-30)
        error += (same * (told - (share * told).sum(0)) ** 2).sum(0)
    redrawn = (parts.lump / parts.total[0]) ** 2 * prior.effects.variance[0]
    # The longer it runs, the likelier that some pair is further off than its posterior allows.
    error *= tuning.sampling * (1 + jnp.log1p(episodes / tuning.lifetime) ** 4)
    fixed = gaussian(1, error) + gaussian(new[0], tuning.redrawn * redrawn)
    # However much rewards vary, as where a rare loss is large, none passes the greatest.
    share = prior.reward_share[0].clip(max=1)
    fixed = (1 - share) * fixed + _limited(share * fixed, headroom)

    unseen = (parts.weights * parts.lump.clip(max=1) / (parts.total * (parts.total + 1))).sum(0)
    # Pairs that have held say little of one that the policy avoids, so some doubt always remains.
    doubt, rate = thin / patience, uses * optimism**2 / states
    fixed += rate * tuning.prize * thin * ((unseen + doubt) * headroom) ** 2
    # A pair that seems the same may hide a door, the more so the more have new moves.
    door = unseen + (same * (doubt + thin * posterior.new_moves)).sum(0)
    # States that no data vouches for lie beyond those seldom reached, and are soon found.
    unknown = unflat(new[0] * (visits == 0), model).min((0, 2)).max()
    seldom = jnp.sqrt(visits.sum().clip(1) / states / reached)
    hidden = unseen * (visits > 0) * unknown * seldom * states / pairs / pairs
    return Prices(fixed, rate * tuning.door * door, rate * tuning.hidden * hidden, thin)


def _limited(square: Array, most: Array) -> Array:
    """`square`, bent so that its root never reaches `most` and prices do not tie there."""
    return square * most**2 / (square + most**2 + 1e-30)
