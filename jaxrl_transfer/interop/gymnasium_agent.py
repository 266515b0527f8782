"""An `Agent` on any Gymnasium environment with discrete actions, stepped from Python."""

import math
from typing import Any

import numpy as np

from jaxrl_transfer.agent.agent import Agent
from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.core.protocols import Learner

try:
    from gymnasium import spaces
except ImportError:
    raise missing_extra("gymnasium") from None

MOST_STATES = 1_000_000
"""A product of discrete parts with more states than this is given to the learner as a vector."""


def agent_for(
    env: Any, learner: Learner | str = "adaptive", *, horizon: int | None = None, **options: Any
) -> Agent:
    """An agent that fits this environment's spaces. `options` go to `Agent`.

    The horizon defaults to the environment's time limit.
    """
    horizon = horizon or (env.spec and env.spec.max_episode_steps)
    if not horizon:
        raise UserError("This environment has no time limit, so give a horizon.")
    return Agent(learner, horizon=horizon, **_sizes(env), **options)


def play(agent: Agent, env: Any, episodes: int, learn: bool = True) -> np.ndarray:
    """The return of each episode: training ones, or with `learn=False` the recommended policy's.

    Each reset is seeded from the agent's seed and episode count, so a run can be resumed exactly.
    Evaluation has seeds of its own, and leaves the agent as it was.
    """
    spec = agent.spec
    own: Any = {"states": spec.num_states} if spec.num_states else {"obs_shape": spec.obs_shape}
    if (own := own | {"actions": spec.num_actions}) != _sizes(env):
        raise UserError(f"The agent has {own}, but the environment has {_sizes(env)}.")
    if learn:
        agent.end_episode()  # one that was interrupted must not run on across a reset

    def encode(obs: Any) -> Any:
        space = env.observation_space
        return _number(space, obs) if spec.num_states else spaces.flatten(space, obs)

    returns = np.zeros(episodes)
    for index in range(episodes):
        entropy = [agent.seed, learn, agent.episodes if learn else index]
        obs = encode(env.reset(seed=int(np.random.SeedSequence(entropy).generate_state(1)[0]))[0])
        for step in range(spec.horizon):
            action = agent.act(obs) if learn else agent.recommend(obs, step)
            obs, reward, terminated, truncated, _ = env.step(_action(env.action_space, action))
            obs = encode(obs)
            returns[index] += reward
            if learn:
                agent.observe(reward, obs, terminated, truncated)
            if terminated or truncated:
                break
    return returns


def _sizes(env: Any) -> dict[str, Any]:
    if not isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete):
        raise UserError(f"Learners need discrete actions, not {env.action_space}.")
    space, actions = env.observation_space, _count(env.action_space)
    states = _count(space)
    if states and (states <= MOST_STATES or isinstance(space, spaces.Discrete)):
        return {"states": states, "actions": actions}
    if not space.is_np_flattenable:
        raise UserError(f"Observations from {space} cannot be made into a vector.")
    return {"obs_shape": (spaces.flatdim(space),), "actions": actions}


def _count(space: Any) -> int:
    """How many elements a space of discrete parts has; 0 for any other space."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return math.prod(space.nvec.ravel().tolist())
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return math.prod(_count(space[key]) for key in _keys(space))
    return 0


def _keys(space: Any) -> Any:
    return range(len(space)) if isinstance(space, spaces.Tuple) else space.keys()


def _number(space: Any, element: Any) -> int:
    """An element's place in such a space, from 0, with the last part changing fastest."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys = _keys(space)
        digits: Any = [_number(space[key], element[key]) for key in keys]
        sizes: Any = [_count(space[key]) for key in keys]
    else:
        digits = np.ravel(np.subtract(element, space.start))
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    try:
        return int(np.ravel_multi_index(tuple(digits), tuple(sizes)))
    except (TypeError, ValueError):
        raise UserError(f"The observation {element!r} is outside {space}.") from None


def _action(space: Any, number: int) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(space.start) + number
    return space.start + np.reshape(np.unravel_index(number, space.nvec.ravel()), space.shape)
