"""Exact measures of how two tabular tasks differ (Qu et al., definitions 1, 2, assumption 1)."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.ops.planning import tie_order

ROUNDING = 1e-6
"""Distances up to this are float32 rounding, not a shift."""


def total_variation(target: TabularMDP, source: TabularMDP) -> Array:
    """[T, S, A] distance between next-state distributions. Termination is one outcome."""

    def joined(of_target: Array, of_source: Array) -> Array:
        pairs = jnp.broadcast_shapes(of_target.shape[:-1], of_source.shape[:-1])
        both = [jnp.broadcast_to(x, (*pairs, x.shape[-1])) for x in (of_target, of_source)]
        return jnp.concatenate(both, -1)

    outcome = joined(*(jnp.where(mdp.terminated, -1, mdp.successor) for mdp in (target, source)))
    mass = joined(target.probability, -source.probability)
    outcome, mass = jax.lax.sort((outcome, mass), num_keys=1)
    # The running sum at the end of each run of equal outcomes gives that outcome's difference.
    last = jnp.diff(outcome, append=len(target.start)) != 0
    ends = jax.lax.cummax(jnp.where(last, jnp.arange(last.shape[-1]), -1), axis=3)
    running = jnp.where(ends < 0, 0, jnp.take_along_axis(jnp.cumsum(mass, -1), ends, -1))
    return jnp.abs(jnp.diff(running, prepend=0.0)).sum(-1) / 2


def shifted_set(target: TabularMDP, source: TabularMDP) -> Array:
    """[T, S, A] mask of the pairs whose transitions differ: the paper's B."""
    return total_variation(target, source) > ROUNDING


def separation(target: TabularMDP, source: TabularMDP) -> Array:
    """The least distance over the shifted set, beta; 1 if nothing is shifted."""
    distance = total_variation(target, source)
    return jnp.where(distance > ROUNDING, distance, 1).min()


def reachability(mdp: TabularMDP) -> Array:
    """Sigma: over states, the least of the best chance that a policy is there at one step."""
    dynamics, states = mdp.dynamics, len(mdp.start)
    order = tie_order(None, states, mdp.spec.num_actions, allowed=mdp.allowed)

    def chance(goal: Array, arrival: Array) -> Array:
        def backup(back: Array, values: Array) -> Array:
            return order.best(dynamics.expect(arrival - 1 - back, values))

        at_goal = jax.nn.one_hot(goal, states, dtype=mdp.start.dtype)
        return (mdp.start * jax.lax.fori_loop(0, arrival, backup, at_goal)).sum()

    def best_chance(goal: Array) -> Array:
        return jax.lax.map(lambda arrival: chance(goal, arrival), jnp.arange(mdp.horizon)).max()

    return jax.lax.map(best_chance, jnp.arange(states), batch_size=64).min()
