"""What a backward sweep needs of its regressions, and the simplest: a table."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.learners.rwt.memory import Sides
from jaxrl_transfer.models.approximator import Approximator, Examples, TwoStages
from jaxrl_transfer.ops.device.edges import at_stage


class Later(NamedTuple):
    """The fit at the next step."""

    values: Array  # [P] at the points ahead
    coefficients: Array


class Backups(NamedTuple):
    """What one step's labels are made of, at N inputs. Arrays that have sides lead with them."""

    inputs: Any
    weight: Array  # [n, A, N]
    reward: Array
    ratio: Array
    next_value: Array
    staying_value: Array  # about what the next value would be if the state stayed as it was
    mean_value: Array


class Form(PyTree):
    """A regression for each stage and action. It depends on where the data is, not on labels."""

    def two_stages(self, h: Array) -> TwoStages:
        """Step `h`'s approximators. The baseline's `coefficients` add to the other's first."""
        raise NotImplementedError

    def embed(self, obs: Array) -> Any:
        """Observations [P, ...] as `predict` takes them."""
        raise NotImplementedError

    def predict(self, coefficients: Array, points: Any) -> Array:
        """[A, P]"""
        raise NotImplementedError

    def ahead(self, memory: Any) -> tuple[Any, Any, Later]:
        """The observations whose values the labels need, as points too, and a fit of zero."""
        raise NotImplementedError

    def by_slot(self, memory: Any, sides: Sides, h: Array, later: Later) -> Backups:
        raise NotImplementedError

    def backups(self, memory: Any, sides: Sides) -> Callable[[Array, Later], Backups]:
        """The same as `by_slot`, or merged if that is less work at each step."""
        return lambda h, later: self.by_slot(memory, sides, h, later)


class Table(Approximator):
    """A value [A, S] for each pair, shrunk towards zero. Its examples come merged by pair."""

    ridge: Any
    coefficients: Any = None

    def fit(self, examples: Examples) -> Self:
        share = examples.weight / (examples.weight + self.ridge)
        return self.replace(coefficients=share * examples.labels)

    def predict(self, inputs: Any) -> Array:
        return self.coefficients[:, inputs]


class PairForm(Form):
    """Any form on a finite task that reads each pair's count and mean label. Coefficients are Q."""

    def embed(self, obs: Array) -> Array:
        return obs

    def predict(self, coefficients: Array, points: Any) -> Array:
        return coefficients[:, points]

    def ahead(self, memory: Any) -> tuple[Any, Any, Later]:
        q = jnp.zeros((memory.num_actions, memory.edges.pairs[1]))
        return slice(None), slice(None), Later(q[0], q)

    def by_slot(self, memory: Any, sides: Sides, h: Array, later: Later) -> Backups:
        rows, values = memory.rows, later.values
        next_value = jnp.where(rows.terminated, 0, values[rows.next_obs])
        return slot_backups(memory, sides, h, rows.obs, next_value, values[rows.obs], values.mean())

    def backups(self, memory: Any, sides: Sides) -> Callable[[Array, Later], Backups]:
        aligned = sides.weight * sides.ratio
        sums = memory.by_pair(jnp.stack([sides.weight, sides.weight * sides.reward, aligned]))
        sums = jnp.moveaxis(sums, 2, 0)

        def at(h: Array, later: Later) -> Backups:
            weight, paid, mass = at_stage(sums, h)
            ahead = jax.vmap(memory.expect, (0, None), 1)(aligned, later.values)
            reward, ratio = (x / jnp.maximum(weight, 1) for x in (paid, mass))
            next_value = at_stage(ahead, h) / jnp.where(mass > 0, mass, 1)
            values = later.values
            return Backups(slice(None), weight, reward, ratio, next_value, values, values.mean())

        return at


class CountForm(PairForm):
    """One-hot features, with a ridge for each side."""

    ridges: tuple[Any, ...]

    def two_stages(self, h: Array) -> TwoStages:
        return TwoStages.of(map(Table, self.ridges))


def slot_backups(
    memory: Any, sides: Sides, h: Array, inputs: Any, next_value: Array, *centres: Array
) -> Backups:
    """Backups whose inputs are the slots, each of which labels the action that it took."""
    taken = memory.rows.action == jnp.arange(memory.num_actions)[:, None]
    weight = jnp.where(taken, memory.at_step(sides.weight, h)[:, None], 0)
    next_value = jnp.broadcast_to(next_value, sides.reward.shape)
    return Backups(inputs, weight, sides.reward, sides.ratio, next_value, *centres)
