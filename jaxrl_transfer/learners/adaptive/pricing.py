"""What a check of each pair is worth, and the plan that pays for the checks that are.

A check costs its shortfall once, and what it finds is earned N times. So it pays while the
shortfall is under N times the expected gain. If only the gain's variance is known, that price is at
most half its deviation times the root of N (Scarf, 1958). So each way in which a pair may be better
than it seems adds N x its chance x its gain squared to the square of the price. Plain sampling
error is Gaussian, for which N enters by its logarithm. The plan itself charges for getting there.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.ops.device.sampling import uniforms
from jaxrl_transfer.ops.mixture.posterior import Mixture
from jaxrl_transfer.ops.planning import Plan, greedy_sweep, tie_order

LIFETIME = 200.0
"""Episodes that are expected to come, beyond as many as have passed."""
SAMPLING = 1.2
"""Multiplies the optimism in the price of sampling error."""
BEST, NEARBY, HIDDEN, REDRAWN, PRIZE = 0.4, 2.5, 20.0, 40.0, 3.0
"""Weights of the ways in which a pair may be better than it seems."""
HIDDEN_WITH_ENDINGS = 0.6
"""In place of `HIDDEN` once an episode has ended: a state with no data may then be an ending."""
MARGIN = 2.0
"""With no declared bound, a reward may pass the greatest seen by this many times their spread."""
JITTER = 0.8
"""A thin pair's price varies by this share from step to step, so that an episode checks many."""


def priced_plan(
    key: Array,
    posterior: Mixture,
    spec: Spec,
    episodes: Array,
    optimism: ArrayLike,
    patience: ArrayLike,
) -> Plan:
    """The best plan on the posterior mean plus prices, in units of the rewards' spread."""
    prior, doubt, (dynamics, rewards) = posterior.prior, posterior.doubt(), posterior.mean()
    visits, seen = posterior.model.visits[0], posterior.model.visits.any(0)
    known = seen.any((0, 2))
    states, pairs = seen.any(-1).sum().clip(1), seen.sum().clip(1)
    rewards, greatest = (
        (x - posterior.origin) / prior.spread for x in (rewards, _greatest_reward(posterior, spec))
    )

    # To learn as much again takes as many visits again, so N is shared among those.
    thin, steps = 1 / (visits + 1), visits.sum().clip(1)
    uses = (episodes + LIFETIME) * thin
    sampling = jnp.log1p(uses * steps / episodes.clip(1) / states) * (SAMPLING * optimism)
    uses *= optimism**2
    # Pairs that have held say little of one that the policy avoids, so some doubt always remains.
    unlike_its_data = doubt.unseen + 4 / patience * thin
    unlucky = doubt.unseen * (visits > 0)
    frequented = jnp.sqrt((visits.sum(-1, keepdims=True) + 1) * states / steps)
    headroom = jnp.maximum(greatest - rewards, 0)
    ends = posterior.model.endings.any()
    hidden = jnp.where(ends, HIDDEN_WITH_ENDINGS, HIDDEN) * ~known.all() / pairs / pairs
    surprise = (
        REDRAWN * frequented * doubt.redrawn + PRIZE * thin * unlike_its_data**3 * headroom**2
    )
    tables = (
        rewards,
        _limited(sampling * doubt.reward + uses / states * surprise, headroom),
        sampling * doubt.move,
        uses / states * unlike_its_data * BEST,
        uses * unlucky * NEARBY * prior.locality,
        uses * unlucky * hidden / frequented,  # new states lie beyond those seldom reached
        JITTER * thin,
    )

    order = tie_order(None, *visits.shape[1:], allowed=spec.allowed)
    uniform, landing = uniforms(key, order.rank.shape), prior.landing[:-1]
    after_ending = jnp.where(ends, 0, -jnp.inf)

    def backup(values: Array, h: Array, *tables: Array) -> Array:
        reward, reward_price, sampling, to_best, to_nearby, to_hidden, jitter = tables
        centred, ending = values - values[0], prior.landing[-1] * values[0]
        spread = (landing * centred**2).sum() + ending * values[0]
        spread -= ((landing * centred).sum() - ending) ** 2
        best = jnp.where(known, values, after_ending).max(initial=after_ending)
        ideal = jnp.maximum((spec.horizon - 1 - h) * greatest, after_ending)
        following = jnp.minimum(dynamics.expect(h, values), ideal)
        square = (
            sampling * spread.clip(0)
            + to_best * (best - following).clip(0) ** 2
            + to_nearby * (values - following).clip(0) ** 2
            + to_hidden * (ideal - following) ** 2
        )
        room = jnp.where(known.all(), best, ideal) - following
        luck = 1 + jitter * (2 * uniform(h) - 1)
        return reward + luck * reward_price + following + _limited(square * luck**2, room.clip(0))

    return greedy_sweep(backup, order, dynamics, spec.horizon, *tables)


def _limited(square: Array, most: Array) -> Array:
    """The root of `square`, bent so that it never reaches `most` and prices do not tie there."""
    return most * jnp.sqrt(square / (square + most**2 + 1e-30))


def _greatest_reward(posterior: Mixture, spec: Spec) -> Array:
    model, prior = posterior.model, posterior.prior
    if spec.reward_bounds is None:
        # Where rewards have fallen in common, a source's greatest has fallen with them.
        fall = jnp.minimum(posterior.reward_shift.mean((1, 2, 3), keepdims=True), 0)
        rewards = model.reward.at[1:].add(fall)
        return jnp.where(model.visits > 0, rewards, prior.level).max() + MARGIN * prior.spread
    # A little above the bound, so that an untried pair beats one that is known to pay it.
    return spec.reward_bounds[1] + 0.01 * prior.spread
