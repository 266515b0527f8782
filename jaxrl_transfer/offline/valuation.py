"""The compiled programs behind `fit` and `evaluate` on finite states.

Tables over pairs are [H, A, S], as backups give them. With a discount, H is 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.core.runtime import program
from jaxrl_transfer.ops.device.edges import at_stage
from jaxrl_transfer.ops.dirichlet import Model
from jaxrl_transfer.ops.planning import greedy, tie_order

BLOCK = 30


class Sweeps(PyTree):
    """Dynamic programming over a horizon, or with a discount to a fixed point.

    Attributes:
        rounds: The backups that reach the fixed point; None if there is a horizon.
    """

    horizon: int = static()
    discount: Any
    rounds: Any

    def q(self, model: Model, value: Callable[[Array, Array], Array]) -> Array:
        """Action values, where `value(h, q)` gives each state's value [S]."""

        def backup(later: Array, h: Array) -> tuple[Array, Array]:
            q = self.backup(model, h, later)
            return value(h, q), q

        return self._scan(backup, jnp.zeros(model.rewards.shape[1]), reverse=True)

    def backup(self, model: Model, h: Array, later: Array) -> Array:
        return at_stage(model.rewards, h).T + self.discount * model.dynamics.expect(h, later)

    def values(self, model: Model, policy: Array) -> tuple[Array, Array]:
        """[H, S] values of a policy, and its action values."""
        q = self.q(model, lambda h, q: (at_stage(policy, h) * q).sum(0))
        return (policy * q).sum(1), q

    def best(self, model: Model, allowed: Array) -> tuple[Array, Array]:
        """The best policy among the actions `allowed` [T, A, S], and its [H, S] values."""
        order = tie_order(None, *model.rewards.shape[1:])
        q = self.q(model, lambda h, q: order._replace(allowed=at_stage(allowed, h)).best(q))
        choose = jax.vmap(lambda q, allowed: greedy(q, order._replace(allowed=allowed)))
        values, _, chosen = choose(q, jnp.broadcast_to(allowed, q.shape))
        return chosen.astype(float), values

    def visits(self, model: Model, policy: Array, start: Array) -> Array:
        """The chance of each pair at each step or, with a discount, its discounted visits."""

        def advance(present: Array, h: Array) -> tuple[Array, Array]:
            pairs = at_stage(policy, h) * present
            (arrived,) = jax.vjp(lambda values: model.dynamics.expect(h, values), start)[1](pairs)
            return arrived if self.rounds is None else start + self.discount * arrived, pairs

        return self._scan(advance, start, reverse=False)

    def _scan(self, step: Callable[[Array, Array], Any], first: Array, reverse: bool) -> Array:
        if self.rounds is None:
            return jax.lax.scan(step, first, jnp.arange(self.horizon), reverse=reverse)[1]
        h = jnp.int32(0)
        carry = first, jnp.zeros(jax.eval_shape(step, first, h)[1].shape)
        return jax.lax.fori_loop(0, self.rounds, lambda _, x: step(x[0], h), carry)[1][None]


@program
def believe(model: ops.EmpiricalModel, spec: Spec) -> ops.Mixture:
    return ops.Mixture.of(model, spec)


mean_model = program(ops.Mixture.mean)


@program
def shared_shift(posterior: ops.Mixture) -> Array:
    """[T, A, S] the shared part of the rewards' shift from the source that needs least of one."""
    shifts = posterior.reward_shift.mT
    if not len(shifts):
        return jnp.zeros(shifts.shape[1:])
    return shifts[shifts.var((1, 2, 3)).argmin()]


@program
def plan(model: Model, tried: Array, penalty: Array, sweeps: Sweeps) -> Array:
    """The best policy among the actions `tried` [T, A, S], when each costs its `penalty` more."""
    model = model._replace(rewards=model.rewards - penalty.mT)
    return sweeps.best(model, tried | ~tried.any(1, keepdims=True))[0]


class Course(NamedTuple):
    """How a policy fares in one model."""

    values: Any  # [H, S]
    q: Any  # [H, A, S]
    visits: Any  # [H, A, S]


@program
def follow(model: Model, policy: Array, bonus: Array, start: Array, sweeps: Sweeps) -> Course:
    """With `bonus` [H, A, S] added to the rewards."""
    model = model._replace(rewards=model.rewards + bonus.mT)
    return Course(*sweeps.values(model, policy), sweeps.visits(model, policy, start))


class Draws(NamedTuple):
    """What D posterior draws say of two policies. All but the first field are their means."""

    values: Any  # [D, 2, S] from the first step
    regret: Any  # of the first policy
    parts: Any  # [A, S] of that regret, which may be negative
    variance: Any  # [H, A, S] of each pair's reward and next value


@program
def draw_values(
    posterior: ops.Mixture, policies: Array, usual: Course, start: Array, sweeps: Sweeps, block: int
) -> Draws:
    """One block of draws. `usual` is the first policy's course in the mean model."""
    later = usual.values
    if sweeps.rounds is None:
        later = jnp.pad(later[1:], [(0, 1), (0, 0)])
    # An untried action that looks better than the policy's is believed no better than it.
    believed = jnp.minimum(usual.q, usual.values[:, None])

    def add_draw(totals: Any, index: Array) -> tuple[Any, Array]:
        model = posterior.sample(jax.random.fold_in(jax.random.key(0), index))
        ideal, ideal_values = sweeps.best(model, jnp.ones_like(believed[:1], bool))
        own = jax.vmap(lambda policy: sweeps.values(model, policy)[0][0])(policies)
        # The best policy gains by visiting more often the pairs that are better than believed, and
        # less often those that are worse (the simulation lemma). That gives each pair its part.
        extra = sweeps.visits(model, ideal, start) - usual.visits
        drawn = jax.lax.map(lambda x: sweeps.backup(model, *x), (jnp.arange(len(later)), later))
        regret = (start * (ideal_values[0] - own[0])).sum()
        terms = regret, (extra * (drawn - believed)).sum(0), (drawn - usual.q) ** 2
        return jax.tree.map(lambda total, term: total + term / BLOCK, totals, terms), own

    zeros = jnp.zeros(()), jnp.zeros_like(believed[0]), jnp.zeros_like(believed)
    means, values = jax.lax.scan(add_draw, zeros, block * BLOCK + jnp.arange(BLOCK))
    return Draws(values, *means)
