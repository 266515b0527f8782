"""Finite-horizon dynamic programming.

`transitions` is an array [S, A, S] or [H, S, A, S], or a `Dynamics`. A table over pairs is [S, A]
or [H, S, A]. With a `key`, ties are broken by a random order of each state's actions, which favours
none; without one, the lowest action wins. `allowed` [S, A] limits the choice in each state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.device import lanes
from jaxrl_transfer.ops.device.edges import Dynamics, at_stage
from jaxrl_transfer.ops.device.sampling import bits


class Plan(NamedTuple):
    q: Array  # [H, S, A]
    values: Array  # [H, S]
    policy: Array  # [H, S]


def backward_induction(
    transitions: Array | Dynamics,
    rewards: Array,
    horizon: int,
    discount: ArrayLike = 1.0,
    key: Array | None = None,
    allowed: Array | None = None,
) -> Plan:
    """Optimal values and a greedy policy."""

    def plan(transitions: Any, rewards: Array, discount: Array, key: Any, allowed: Any) -> Plan:
        dynamics = Dynamics.of(transitions)
        order = tie_order(key, *dynamics.edges.pairs[1:], allowed=allowed)

        def backup(values: Array, h: Array, reward: Array) -> Array:
            return reward + discount * dynamics.expect(h, values).ravel()

        return greedy_sweep(backup, order, dynamics, horizon, rewards)

    more: Any = rewards, discount, key, allowed
    if isinstance(transitions, Dynamics):
        return plan(transitions, *more)
    return lanes.in_cache(plan, transitions, *more)


def evaluate_policy(
    transitions: Array | Dynamics, rewards: Array, policy: Array, discount: ArrayLike = 1.0
) -> Array:
    """[H, S] values of a `policy`: actions [H, S], or each action's probability [H, S, A]."""
    dynamics, policy = Dynamics.of(transitions), jnp.asarray(policy)
    chex.assert_shape(policy, (None, *dynamics.edges.pairs[1 : max(policy.ndim, 2)]))
    states = jnp.arange(policy.shape[1])

    def backup(values: Array, h: Array, reward: Array) -> tuple[Array, Array]:
        reward = reward.reshape(-1, len(states))
        if policy.ndim == 3:
            q = reward + discount * dynamics.expect(h, values)
            values = jnp.where(policy[h].T != 0, policy[h].T * q, 0).sum(0)
        else:
            following = dynamics.expect_of(h, values, policy[h])
            values = reward[policy[h], states] + discount * following
        return values, values

    return scan_stages(backup, jnp.zeros(len(states)), dynamics, len(policy), rewards)[1]


def greedy_sweep(
    backup: Callable[..., Array],
    order: "Order | Callable[[Array], Order]",
    dynamics: Dynamics,
    horizon: int,
    *tables: Array,
) -> Plan:
    """The plan that is greedy in the values [A x S] of `backup(next_values, h, *tables)`."""

    def step(values: Array, h: Array, *tables: Array) -> tuple[Array, Plan]:
        q = lanes.stored(backup(values, h, *tables)).reshape(-1, len(values))
        values, action = greedy(q, order(h) if callable(order) else order)
        return values, Plan(q.T, values, action)

    return scan_stages(step, jnp.zeros(dynamics.edges.pairs[1]), dynamics, horizon, *tables)[1]


def scan_stages(
    backup: Callable[..., tuple[Any, Any]],
    last: Any,
    dynamics: Dynamics,
    horizon: int,
    *tables: Array,
) -> tuple[Any, Any]:
    """Scan `backup(carry, h, *tables)` from the last step to the first.

    It gets each table as [A x S]: a CPU vectorises one long row twice as well as A short ones.
    """
    pairs = dynamics.edges.pairs[1:]
    chex.assert_shape(tables, (..., *pairs))
    staged = [jnp.asarray(table).reshape(-1, *pairs).mT for table in tables]
    staged = lanes.settled([lanes.stored(table.reshape(len(table), -1)) for table in staged])
    chex.assert_shape([*staged, dynamics.ended], ({1, horizon}, ...))

    def step(carry: Any, h: Array) -> tuple[Any, Any]:
        carry, row = backup(carry, h, *(at_stage(table, h) for table in staged))
        return carry if isinstance(carry, tuple) else lanes.settled(carry), row

    return lanes.scan(step, last, np.arange(horizon, dtype=np.int32), reverse=True)


def next_moments(dynamics: Dynamics, h: Array, values: Array, ended: Array) -> tuple[Array, Array]:
    """[A x S] mean and variance of the next value, where `ended` is the chance of none."""
    # Centred first: in float32, E[V^2] - E[V]^2 loses the variance when V is near its cap.
    centre = values[0]
    mean, square = (x.ravel() for x in dynamics.moments(h, values - centre))
    mean -= ended * centre
    variance = square + ended * centre**2 - mean**2
    return mean + centre, jnp.maximum(variance, 0)


def masked_argmax(values: Array, allowed: Array | None = None, key: Array | None = None) -> Array:
    """[...] the best action of `values` [..., A], among those that are `allowed` [..., A]."""
    actions = values.shape[-1]
    rows = jnp.reshape(values, (-1, actions))
    if allowed is not None:
        chex.assert_axis_dimension(allowed, -1, actions)
        allowed = jnp.broadcast_to(allowed, values.shape).reshape(rows.shape)
    return greedy(rows.T, tie_order(key, *rows.shape, allowed=allowed))[1].reshape(
        values.shape[:-1]
    )


def uniform_action(key: Array, allowed: Array) -> Array:
    """[...] any of the actions that are `allowed` [..., A], with equal chance."""
    return masked_argmax(jnp.zeros(allowed.shape), allowed, key)


class Order(NamedTuple):
    """How each state chooses among equal values, and what it may not choose at all."""

    rank: Array  # [A, S] distinct and not negative. The low bits of each name its action.
    allowed: Array | None  # [A, S]

    def best(self, q: Array) -> Array:
        """[S] the greatest allowed entry of `q` [A, S]."""
        return lanes.over_actions(
            jnp.maximum, q if self.allowed is None else jnp.where(self.allowed, q, -jnp.inf)
        )

    def shuffled(self, h: Array) -> "Order":
        """Another order for each step."""
        low = _action_bits(self.rank)
        mixed = (self.rank & ~low) * (2 * h * 0x9E3779 + 1).astype(jnp.int32)
        return self._replace(rank=mixed & 0x7FFFFFFF | self.rank & low)


def tie_order(
    key: Array | None, states: int, actions: int, *, allowed: Array | None = None
) -> Order:
    """A random order, or with no key the lowest action first. `allowed` is [S, A]."""
    action = jnp.arange(actions, dtype=jnp.int32)[:, None]
    if key is None:
        rank = jnp.broadcast_to(actions - action, (actions, states))
    else:
        rank = bits(key, (actions, states)).astype(jnp.int32)
    if allowed is not None:
        chex.assert_shape(allowed, (states, actions))
        allowed = jnp.asarray(allowed, bool).T
    return Order((rank << actions.bit_length() | action) & 0x7FFFFFFF, allowed)


def greedy(q: Array, order: Order) -> tuple[Array, Array]:
    """The best allowed value [S] and action [S] of `q` [A, S].

    Every choice of an action in the package ends here.
    """
    best, low = order.best(q), _action_bits(q)
    # XLA may compute q twice and round it differently, so that no entry equals `best`. Those below
    # it therefore rank by their shortfall, whose bits as an integer keep its order.
    shortfall = jnp.asarray(jnp.abs(best - q), jnp.float32).view(jnp.int32)
    rank = jnp.where(q >= best, order.rank, ~shortfall & ~low | order.rank & low)
    if order.allowed is not None:
        rank = jnp.where(order.allowed, rank, jnp.iinfo(jnp.int32).min)
    return best, lanes.over_actions(jnp.maximum, rank) & low


def _action_bits(by_action: Array) -> int:
    return 2 ** len(by_action).bit_length() - 1
