"""A fixed number of rows that stand for all those seen, however many that is."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import coordinates

ENDING_PRIORITY = 32.0
"""How much likelier a row that ends an episode is to be kept. Such rows may be very rare."""


class Reservoir(PyTree):
    """The rows of highest random priority, highest first (priority sampling).

    Its size is fixed, so that a learner's programs compile once and an update's cost has a bound.

    Attributes:
        rows: [C + 1] with observations as coordinates [C + 1, d]. The last is only a threshold.
        priority: [C + 1] 0 in an empty slot.
    """

    rows: Transitions
    priority: Array

    @classmethod
    def create(cls, spec: Spec, size: int) -> Self:
        rows = _as_points(spec, Transitions.empty(spec, (size + 1,)))
        return cls(rows, jnp.zeros(size + 1))

    def add(self, key: Array, spec: Spec, rows: Transitions) -> Self:
        rows = _as_points(spec, rows)
        priority = _importance(rows) / sampling.uniforms(key, rows.weight.shape)(0)
        new = type(self)(rows, jnp.where(rows.weight > 0, priority, 0))
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), self, new)
        order = jnp.argsort(-both.priority)[: len(self.priority)]
        return jax.tree.map(lambda x: x[order], both)

    def sample(self) -> tuple[Transitions, Array]:
        """The rows [C], and the chance that a row which ends nothing is among them.

        Each weight is the number of visits, among all those seen, that the row stands for.
        """
        rows, threshold = jax.tree.map(lambda x: x[:-1], self.rows), self.priority[-1]
        weight = rows.weight * jnp.maximum(threshold / _importance(rows), 1)
        return rows.replace(weight=weight), 1 / jnp.maximum(threshold, 1)


def _importance(rows: Transitions) -> Array:
    return jnp.where(rows.terminated, ENDING_PRIORITY, 1.0)


def _as_points(spec: Spec, rows: Transitions) -> Transitions:
    """Rows [N] with coordinates for observations, and zeros in all their padding."""
    rows = Transitions(
        coordinates(spec.features, rows.obs),
        jnp.asarray(rows.action, jnp.int32),
        jnp.asarray(rows.reward, float),
        coordinates(spec.features, rows.next_obs),
        jnp.asarray(rows.terminated, bool),
        None,
        jnp.asarray(rows.weight, jnp.int32),
        jnp.asarray(rows.reward_variance, float),
    )
    return jax.tree.map(lambda x: jnp.where(rows.weight > 0, x.T, jnp.zeros_like(x.T)).T, rows)
