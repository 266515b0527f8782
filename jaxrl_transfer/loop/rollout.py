"""One episode, the keys behind it, and the value of a policy."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Policy
from jaxrl_transfer.envs.tabular import TabularMDP
from jaxrl_transfer.ops import lanes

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


def learner_keys(seed: ArrayLike, episode: ArrayLike, horizon: int) -> Array:
    """An episode's key for the update, then one for each step's action."""
    return jax.random.split(stream_key(seed, Stream.LEARNER, episode), horizon + 1)


def policy_table(policy: Policy, states: int, horizon: int) -> Array:
    """[H, S] the policy's action at each step and state."""
    return jax.vmap(jax.vmap(policy, (0, None)), (None, 0))(jnp.arange(states), jnp.arange(horizon))


def rollout(key: Array, env: Env, act: Callable[[Array, Array], Array]) -> Transitions:
    """One episode [H] with actions `act(obs, h)`. Rows after a termination have weight 0."""
    spec, horizon = env.spec, env.spec.horizon
    keys = jax.random.split(key, horizon + 1)

    def step(carry: tuple[Any, ...], inputs: tuple[Array, Array]) -> tuple[Any, Transitions]:
        (state, obs, alive), (key, h) = carry, inputs
        action = jnp.asarray(act(obs, h), jnp.int32)
        if action.ndim:
            raise UserError(f"An action must be one integer, not an array of shape {action.shape}.")
        state, next_obs, reward, terminated = env.step(key, state, action, h)
        # Indexing never raises under jit, so a state or action that does not exist fails the run.
        exists = (action >= 0) & (action < spec.num_actions)
        if spec.num_states:
            exists &= (jnp.minimum(obs, next_obs) >= 0) & (
                jnp.maximum(obs, next_obs) < spec.num_states
            )
        if spec.allowed is not None:
            exists &= spec.allowed[obs, action]
        reward = jnp.where(alive, jnp.where(exists, reward, jnp.nan), 0).astype(float)
        terminated = jnp.asarray(terminated, bool)
        weight = alive.astype(jnp.int32)
        row = Transitions(obs, action, reward, next_obs, terminated, h, weight, jnp.zeros(()))
        return (state, next_obs, alive & ~terminated), row

    first = *env.reset(keys[0]), jnp.bool_(True)
    scan: Any = lanes.scan if isinstance(env, TabularMDP) else jax.lax.scan
    return scan(step, first, (keys[1:], jnp.arange(horizon, dtype=jnp.int32)))[1]


def policy_value(key: Array, env: Env, policy: Policy) -> Array:
    """The expected return: exact on a tabular task, else a Monte Carlo estimate."""
    if isinstance(env, TabularMDP):
        return env.value(policy_table(policy, len(env.start), env.horizon))
    keys = jax.random.split(key, EVALUATION_EPISODES)
    return jax.vmap(lambda key: rollout(key, env, policy).reward.sum())(keys).mean()
