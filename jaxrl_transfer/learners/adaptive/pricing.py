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
from jaxrl_transfer.ops.mixture.prior import flat, next_sums, unflat
from jaxrl_transfer.ops.planning import Plan, greedy_sweep, tie_order


def priced_plan(
    key: Array,
    posterior: Mixture,
    spec: Spec,
    episodes: Array,
    optimism: ArrayLike,
    patience: ArrayLike,
) -> Plan:
    """The best plan on the posterior mean plus prices, in the labels' standard units."""
    model, prior, tuning = posterior.model, posterior.prior, posterior.tuning
    parts, weights = posterior.components(), posterior.weights()
    visits = flat(model.visits[0])
    own = posterior._rewards[0] + next_sums(model, prior.probe[:, None], slice(1))[0, 0] / visits.clip(1)
    labels = (1 - visits / parts.total) * (prior.labels - own)
    better = labels > (weights * labels).sum(0)
    tilted = weights * (1 + better * tuning.tilt * optimism**2 * (episodes + tuning.lifetime) / (visits + 1))
    dynamics, rewards = posterior.mean(tilted / tilted.sum(0))
    visits, seen = flat(model.visits[0]), model.visits.any(0)
    known = seen.any((0, 2))
    states, pairs = seen.any(-1).sum().clip(1), seen.sum().clip(1)
    greatest = prior.greatest + prior.spread
    if spec.reward_bounds is not None:
        greatest = spec.reward_bounds[1] + 0.01 * prior.spread
    rewards, greatest = ((x - posterior.origin) / prior.spread for x in (flat(rewards), greatest))

    thin, steps = 1 / (visits + 1), visits.sum().clip(1)
    uses = (episodes + tuning.lifetime) * thin
    unknown = 1 - tuning.known * (visits > 0) * (1 - parts.coupling) * prior.reward_share[0].clip(max=1)
    variance = (weights / parts.total).sum(0) * parts.noise * unknown
    sampling = jnp.log1p(uses * steps / episodes.clip(1) / states) * optimism
    uses *= optimism**2
    lump = parts.lump
    unseen = (weights * jnp.minimum(lump, 1) / (parts.total * (parts.total + 1))).sum(0)
    same = weights[1 : len(model.visits)].sum(0)
    doubt = thin / patience
    unlucky = unseen * (visits > 0)
    of_state = flat(model.visits[0].sum(-1, keepdims=True) + 0 * model.visits[0])
    frequented = (of_state + 1) * states / steps
    headroom = jnp.maximum(greatest - rewards, 0)
    gain = prior.effects.variance[0] + tuning.upside * ((prior.labels[0] - prior.labels[len(model.visits):]).clip(0) ** 2 * (flat(model.visits[1:]) > 0)).max(0, initial=0)
    chance = weights[0] * (lump / parts.total[0]) ** 2 + doubt * (1 - weights[0])
    square = sampling * variance + uses / states * tuning.redrawn * frequented**tuning.often * chance * gain * unknown
    of_reward = tuning.limit * prior.reward_share[0].clip(max=1) * square
    square += _limited(of_reward, headroom) ** 2 - of_reward
    square = square.clip(0) + uses / states * tuning.prize * thin * (unseen + doubt) ** 2 * headroom**2
    tables = (
        rewards,
        headroom,
        square,
        uses / states * (unseen + doubt * same + tuning.alone * thin * (weights[1 : len(model.visits)] * posterior.shares[:, 2:4].sum(1)).sum(0)) * tuning.best,
        uses * unlucky * tuning.nearby * prior.locality,
        uses * unlucky * tuning.hidden * ~known.all() / pairs / pairs / jnp.sqrt(frequented),
        jnp.minimum(tuning.jitter, 1) * thin,
    )

    order = tie_order(None, *model.edges.pairs[1:], allowed=spec.allowed)
    uniform = uniforms(key, order.rank.shape)
    after_ending = jnp.where(model.endings.any(), 0, -jnp.inf)

    def backup(values: Array, h: Array, *tables: Array) -> Array:
        reward, headroom, square, to_best, to_nearby, to_hidden, jitter = tables
        best = jnp.where(known, values, after_ending).max(initial=after_ending)
        left = spec.horizon - 1 - h
        ideal = jnp.maximum(greatest * left / (1 + left * prior.landing[-1]), best)
        following = dynamics.expect(h, values)
        square += (
            to_best * (best - following).clip(0) ** 2
            + to_nearby * (values - following).clip(0) ** 2
            + to_hidden * (ideal - following).clip(0) ** 2
        )
        room = headroom + (jnp.where(known.all(), best, ideal) - following).clip(0)
        luck = 1 + jitter * (2 * uniform(h) - 1)
        return reward + following + _limited(square * luck**2, room)

    return greedy_sweep(backup, order, dynamics, spec.horizon, *(unflat(x, model) for x in tables))


def _limited(square: Array, most: Array) -> Array:
    """The root of `square`, bent so that it never reaches `most` and prices do not tie there."""
    return most * jnp.sqrt(square / (square + most**2 + 1e-30))
