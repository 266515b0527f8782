"""One episode, the keys behind it, and the value of a policy."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Policy
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.ops.device import lanes

EVALUATION_EPISODES = 100
"""Rollouts behind `value` on a task with no model."""


class Stream(enum.IntEnum):
    """Separate randomness, so that all learners at one seed meet the same task and data."""

    TASK = 0
    SOURCE = 1
    ENVIRONMENT = 2
    LEARNER = 3
    EVALUATION = 4


def stream_key(seed: ArrayLike, stream: Stream, episode: ArrayLike = 0) -> Array:
    """Episodes count from 1, and 0 is for set-up. Neither checkpoints nor resuming move a key."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(stream)), episode)


def learner_key(seed: ArrayLike, episode: ArrayLike, number: ArrayLike = 0) -> Array:
    """An episode's key for the update, which is number 0, or for its step `number - 1`."""
    return jax.random.fold_in(stream_key(seed, Stream.LEARNER, episode), number)


def policy_table(policy: Policy, states: int, horizon: int) -> Array:
    """[H, S] the policy's action at each step and state."""
    return jax.vmap(jax.vmap(policy, (0, None)), (None, 0))(jnp.arange(states), jnp.arange(horizon))


def random_actions(key: Array, spec: Spec) -> Array:
    """[H, ...] uniform draws."""
    if spec.num_actions:
        return jax.random.randint(key, (spec.horizon,), 0, spec.num_actions)
    return jax.random.uniform(key, (spec.horizon, *spec.action_shape), float, *spec.action_bounds)


def rollout(key: Array, env: Env, act: Callable[[Array, Array], Array]) -> Transitions:
    """One episode [H] with actions `act(obs, h)`. Rows after a termination have weight 0."""
    spec, steps = env.spec, jnp.asarray(np.arange(env.spec.horizon, dtype=np.int32))
    keys = jax.random.split(key, spec.horizon + 1)

    def choose(obs: Array, h: Array) -> Array:
        if not spec.num_actions:
            return jnp.asarray(act(obs, h), float).reshape(spec.action_shape)
        action = jnp.asarray(act(obs, h), jnp.int32)
        if action.ndim:
            raise UserError(f"An action must be one integer, not an array of shape {action.shape}.")
        return action

    walk: Any = _walk_edges if type(env).step is TabularMDP.step else _walk
    obs, action, reward, next_obs, terminated = walk(env, keys, steps, choose)
    # Indexing never raises under jit, so a state or action that does not exist fails the run.
    low, high = (0, spec.num_actions - 1) if spec.num_actions else spec.action_bounds
    exists = ((action >= low) & (action <= high)).reshape(spec.horizon, -1).all(1)
    if spec.num_states:
        exists &= (jnp.minimum(obs, next_obs) >= 0) & (jnp.maximum(obs, next_obs) < spec.num_states)
    if spec.allowed is not None:
        exists &= spec.allowed[obs, action]
    alive = steps <= jnp.where(terminated, steps, spec.horizon).min()
    reward = jnp.where(alive, jnp.where(exists, reward, jnp.nan), 0).astype(float)
    weight, variance = alive.astype(jnp.int32), jnp.zeros(spec.horizon)
    return Transitions(obs, action, reward, next_obs, terminated, steps, weight, variance)


def _walk(env: Env, keys: Array, steps: Array, choose: Policy) -> tuple[Array, ...]:
    def step(carry: tuple[Any, Array], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        (state, obs), (key, h) = carry, inputs
        action = choose(obs, h)
        state, next_obs, reward, terminated = env.step(key, state, action, h)
        return (state, next_obs), (obs, action, reward, next_obs, jnp.asarray(terminated, bool))

    state, obs = env.reset(keys[0])
    return jax.lax.scan(step, (state, obs), (keys[1:], steps))[1]


def _walk_edges(mdp: TabularMDP, keys: Array, steps: Array, choose: Policy) -> tuple[Array, ...]:
    """The same, with all that need not wait for the step before taken out of the loop."""

    def step(obs: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        chance, h = inputs
        action = choose(obs, h)
        edge = mdp.edge(chance, obs, action, h)
        return mdp.outcome(edge)[0], (action, edge)

    first, (chances, noise) = mdp.reset(keys[0])[1], jax.vmap(mdp.luck)(keys[1:])
    action, edge = lanes.scan(step, first, (chances, steps))[1]
    next_obs, reward, terminated = mdp.outcome(edge, noise)
    return jnp.append(first, next_obs[:-1]), action, reward, next_obs, terminated


def policy_value(key: Array, env: Env, policy: Policy) -> Array:
    """The expected return: exact on a tabular task, else a Monte Carlo estimate."""
    if isinstance(env, TabularMDP):
        return env.value(policy_table(policy, len(env.start), env.horizon))
    keys = jax.random.split(key, EVALUATION_EPISODES)
    return jax.vmap(lambda key: rollout(key, env, policy).reward.sum())(keys).mean()
