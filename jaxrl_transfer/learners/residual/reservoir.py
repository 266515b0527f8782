"""A fixed number of rows that stand for all those seen, however many that is."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import coordinates

RARE_PRIORITY = 32.0
"""How much likelier a row that begins or ends an episode is to be kept."""


class Rows(NamedTuple):
    """Steps [N] as the networks take them. A row of weight 0 holds only zeros."""

    obs: Array  # [d] coordinates
    action: Array  # [A] one-hot, or between -1 and 1
    reward: Array
    next_obs: Array
    terminated: Array
    weight: Array
    context: Array  # [C] the simulator's parameters, or one-hot for the source
    first: Array  # whether it begins an episode
    earned: Array  # that episode's return

    @classmethod
    def of(cls, spec: Spec, rows: Transitions, context: Array) -> Self:
        """From rows in which each episode is one run, with a `context` [C] or [N, C]."""
        obs, next_obs = (coordinates(spec.features, x) for x in (rows.obs, rows.next_obs))
        used, size = rows.weight > 0, len(obs)
        follows = (obs == jnp.roll(next_obs, 1, 0)).all(1) & jnp.roll(used & ~rows.terminated, 1)
        first = ~follows.at[0].set(False) if rows.step is None else rows.step == 0
        episode = jnp.cumsum(first) - first[0]
        earned = jax.ops.segment_sum(jnp.where(used, rows.reward, 0), episode, size)[episode]
        return cls(
            obs,
            action_features(spec, rows.action),
            rows.reward,
            next_obs,
            rows.terminated,
            rows.weight.astype(float),
            jnp.broadcast_to(context, (size, context.shape[-1])),
            first,
            earned,
        ).cleared()

    def cleared(self) -> Self:
        return jax.tree.map(lambda x: jnp.where(self.weight > 0, x.T, jnp.zeros_like(x.T)).T, self)

    def take(self, index: Array | slice) -> Self:
        return jax.tree.map(lambda x: x[index], self)


def joined(*parts: Rows) -> Rows:
    return jax.tree.map(lambda *columns: jnp.concatenate(columns), *parts)


def action_features(spec: Spec, action: Array) -> Array:
    """[N, A] from a task's own actions [N, ...]."""
    if spec.action_bounds is None:
        return jax.nn.one_hot(action, spec.num_actions)
    low, high = spec.action_bounds
    return (2 * (action - low) / (high - low) - 1).reshape(len(action), -1)


def task_actions(spec: Spec, features: Array) -> Array:
    """The inverse of `action_features`."""
    if spec.action_bounds is None:
        return features.argmax(-1)
    low, high = spec.action_bounds
    return jnp.clip(low + (features.reshape(-1, *low.shape) + 1) / 2 * (high - low), low, high)


def spread_evenly(weight: Array, count: int) -> Array:
    """[count] rows, each as often as its `weight` [N] asks."""
    mass = jnp.cumsum(weight)
    return jnp.searchsorted(mass, (jnp.arange(count) + 0.5) / count * mass[-1])


class Reservoir(PyTree):
    """The rows of highest random priority, highest first (priority sampling).

    Its size is fixed, so that a learner's programs compile once and an update's cost has a bound.

    Attributes:
        rows: [C + 1] The last is only a threshold.
        priority: [C + 1] 0 in an empty slot.
    """

    rows: Rows
    priority: Array

    @classmethod
    def create(cls, spec: Spec, size: int, contexts: int) -> Self:
        rows = Rows.of(spec, Transitions.empty(spec, (1,)), jnp.zeros(contexts))
        return cls(jax.tree.map(lambda x: x.repeat(size + 1, 0), rows), jnp.zeros(size + 1))

    def add(self, key: Array, rows: Rows) -> Self:
        priority = _importance(rows) / sampling.uniforms(key, rows.weight.shape)(0)
        priority = jnp.append(self.priority, jnp.where(rows.weight > 0, priority, 0))
        order = jnp.argsort(-priority)[: len(self.priority)]
        return type(self)(joined(self.rows, rows).take(order), priority[order])

    def sample(self) -> Rows:
        """[C] Each weight is the number of visits, of all those seen, that its row stands for."""
        rows = self.rows.take(slice(-1))
        stands_for = jnp.maximum(self.priority[-1] / _importance(rows), 1)
        return rows._replace(weight=rows.weight * stands_for)


def _importance(rows: Rows) -> Array:
    return jnp.where(rows.terminated | rows.first, RARE_PRIORITY, 1.0)
