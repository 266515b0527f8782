"""The recursions of HySRL (Qu et al., 2024). Arguments are laid out as in `ops.planning`."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.device.edges import Dynamics, of_actions
from jaxrl_transfer.ops.device.lanes import settled, together
from jaxrl_transfer.ops.planning import (
    greedy,
    greedy_sweep,
    next_moments,
    scan_stages,
    tie_order,
)


class Uncertainty(NamedTuple):
    w: Array  # [H, S, A]
    policy: Array  # [H, S], greedy in w
    start_w: Array  # [S] W at the first step, under the policy


class Bounds(NamedTuple):
    q_upper: Array  # [H, S, A]
    q_lower: Array  # [H, S, A]
    gap: Array  # [H, S, A], the paper's G
    policy: Array  # [H, S], greedy in q_upper
    start_gap: Array  # [S] G at the first step, under the policy


@jax.custom_jvp
def square_root(variance: Array) -> Array:
    """The root, whose slope at 0 is 0 and not infinite: a certain move has no variance."""
    return jnp.sqrt(variance)


square_root.defjvps(lambda change, root, _: change * (root > 0) / jnp.where(root > 0, 2 * root, 1))


def confidence_rates(counts: Array, horizon: int, delta: ArrayLike) -> tuple[Array, Array]:
    """g1(n) / n and g2(n) / n for visit counts [..., S, A]. A count of 0 is taken as 1."""
    chex.assert_shape(counts, (..., None, None))
    states, actions = counts.shape[-2:]
    n = jnp.maximum(counts, 1).astype(float)
    union = math.log(6 * states * actions * horizon) - jnp.log(delta)
    growth = jnp.log(8 * math.e * (n + 1))
    return (union + states * growth) / n, (union + growth) / n


def uncertainty(
    transitions: Array | Dynamics,
    counts: Array,
    horizon: int,
    delta: ArrayLike = 0.1,
    scale: ArrayLike = 1.0,
    key: Array | None = None,
    allowed: Array | None = None,
) -> Uncertainty:
    """The reward-free uncertainty W of eq. (1), with its count term multiplied by `scale`."""
    dynamics = Dynamics.of(transitions)
    order = tie_order(key, *counts.shape[-2:], allowed=allowed)
    rate1, _ = confidence_rates(counts, horizon, delta)
    count_term = jnp.where(counts > 0, scale * 4 * horizon * rate1, 1)

    def backup(next_w: Array, h: Array, count_term: Array) -> Array:
        return jnp.minimum(1, count_term + dynamics.expect(h, next_w).ravel())

    plan = greedy_sweep(backup, order, dynamics, horizon, count_term)
    return Uncertainty(plan.q, plan.policy, plan.values[0])


def identification_error(start_w: Array, start: Array) -> Array:
    """3 sqrt(rho W) + rho W. Algorithm 2 stops once it is at most sigma beta / 8."""
    chex.assert_equal_shape([start_w, start])
    mean = (start * start_w).sum()
    return 3 * square_root(mean) + mean


def value_bounds(
    transitions: Array | Dynamics,
    rewards: Array,
    counts: Array,
    horizon: int,
    delta: ArrayLike = 0.1,
    scale: ArrayLike = 1.0,
    reward_bounds: tuple[ArrayLike, ArrayLike] = (0.0, 1.0),
    key: Array | None = None,
    allowed: Array | None = None,
) -> Bounds:
    """Q_up (eq. 3), Q_low (eq. 17) and the gap bound G (eq. 4), in one backward sweep.

    `scale` multiplies the count terms and the (V_up - V_low) / H term. Rewards outside [0, 1]
    stretch the caps and the 1 / n terms by their range, widened to hold the 0 paid after an ending.
    """
    dynamics = Dynamics.of(transitions)
    order = tie_order(key, *counts.shape[-2:], allowed=allowed)
    floor = horizon * jnp.minimum(reward_bounds[0], 0)
    cap = horizon * jnp.maximum(reward_bounds[1], 0)
    rate1, rate2 = confidence_rates(counts, horizon, delta)
    # At an unvisited pair, an infinite term sends each bound to its limit at any scale.
    linear = jnp.where(counts > 0, scale * horizon * (cap - floor) * rate1, jnp.inf)

    def backup(
        following: tuple[Array, ...], h: Array, reward: Array, ended: Array, *rates: Array
    ) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        v_upper, v_lower, next_gap = following
        linear, root_rate = rates
        upper, variance = next_moments(dynamics, h, v_upper, ended)
        lower, root = dynamics.expect(h, v_lower).ravel(), square_root(variance) * root_rate

        bonus = 3 * root + 14 * linear + scale / horizon * (upper - lower)
        q_upper = jnp.minimum(cap, reward + upper + bonus)
        q_lower = jnp.maximum(floor, reward + lower - bonus)

        def gap(own: Array, carried: Array) -> Array:
            return jnp.minimum(cap - floor, own + (1 + 3 / horizon) * carried)

        tables = settled((q_upper, q_lower, 6 * root + 35 * linear))
        q_upper, q_lower, own = (table.reshape(order.rank.shape) for table in tables)
        v_upper, action = greedy(q_upper, order)
        # Only the policy's G is carried back, so a caller that drops the table never computes it.
        v_gap = gap(of_actions(own, action), dynamics.expect_of(h, next_gap, action))
        values = together(v_upper, order.best(q_lower), v_gap)
        return values, (q_upper.T, q_lower.T, gap(own, dynamics.expect(h, next_gap)).T, action)

    last = (jnp.zeros(order.rank.shape[1]),) * 3
    tables = rewards, dynamics.ended, linear, jnp.sqrt(rate2) * scale
    first, (q_upper, q_lower, gap, policy) = scan_stages(backup, last, dynamics, horizon, *tables)
    return Bounds(q_upper, q_lower, gap, policy, first[2])


def total_variation(first: Array | Dynamics, second: Array | Dynamics) -> Array:
    """Distance between two models at each pair: arrays [..., S] or two estimates of one model."""
    if not isinstance(first, Dynamics):
        chex.assert_equal_shape_suffix([first, second], 1)
        return jnp.abs(first - jnp.asarray(second)).sum(-1) / 2
    assert isinstance(second, Dynamics)
    moved = first.edges.total(jnp.abs(first.probability - second.probability))
    return (moved + jnp.abs(first.ended - second.ended)) / 2


def shift_test(source: Array | Dynamics, target: Array | Dynamics, separation: ArrayLike) -> Array:
    """The pairs whose estimates differ by more than half the separation beta (eq. 2)."""
    return total_variation(source, target) > separation / 2


def abandons_source(
    separation: ArrayLike, reachability: ArrayLike, epsilon: ArrayLike, states: int, horizon: int
) -> Array:
    """Algorithm 1's gate: finding the shift would cost more than learning without the source."""
    return jnp.less_equal(reachability * separation, epsilon * math.sqrt(states / horizon))
