"""An `Agent` on any Gymnasium environment, stepped from Python."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_transfer.agent.agent import Agent
from jaxrl_transfer.agent.checks import whole
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.interop.gymnasium_spaces import action_space, offered, spaces, state_space

if TYPE_CHECKING:
    import pandas as pd

MOST_EPISODES = 100_000_000


def agent_for(
    env: Any,
    learner: Learner | str | None = None,
    *,
    horizon: int | None = None,
    action_levels: int | None = None,
    **options: Any,
) -> Agent:
    """An agent that fits this environment's spaces. `options` go to `Agent`.

    Args:
        horizon: By default, the environment's time limit.
        action_levels: Puts continuous actions on a grid, with this many values of each coordinate.
    """
    if isinstance(env, str):
        raise UserError(f"agent_for takes an environment, such as gymnasium.make({env!r}).")
    horizon = _checked_horizon(env, horizon)
    actions = action_space(env.action_space, action_levels)
    states = state_space(env.observation_space)
    return Agent(learner, horizon=horizon, actions=actions, states=states, **options)


def play(
    agent: Agent,
    env: Any,
    episodes: int,
    learn: bool = True,
    *,
    action_levels: int | None = None,
    action_mask: bool = True,
) -> np.ndarray:
    """The return of each episode: training ones, or with `learn=False` the recommended policy's.

    Each reset is seeded from the agent's seed and episode count, so a run can be resumed exactly.
    Evaluation has seeds of its own, and leaves the agent as it was.

    Args:
        action_levels: As in `agent_for`. By default, as many as the agent has.
        action_mask: Whether to keep to the `action_mask` or `admissible_actions` in `info`.
    """
    horizon = _checked_horizon(env, agent.spec.horizon)
    returns = np.zeros(whole(episodes, "episodes", 0, MOST_EPISODES))
    actions = action_space(env.action_space, action_levels, agent.actions.size)
    if not actions.matches(agent.actions):
        raise UserError(
            f"The agent has {agent.actions.told} actions, but the environment has {actions.told}."
        )
    to_state = _state_reader(agent, env.observation_space)
    to_agent = _translator(actions, agent.actions, "action")
    to_env = _translator(agent.actions, actions, "action")

    def choose(state: Any, step: int, info: dict[str, Any]) -> Any:
        numbers = offered(info, actions) if action_mask and actions.is_finite else None
        allowed = None if numbers is None else [to_agent(actions.decode(int(x))) for x in numbers]
        if not learn:
            return agent.recommend(state, step, allowed=allowed)
        if allowed is not None and agent.states.is_finite:
            agent.observe_allowed(state, allowed)
        return agent.act(state, allowed=allowed)

    if learn:
        agent.end_episode()  # one that was interrupted must not run on across a reset
    for index in range(len(returns)):
        obs, info = env.reset(seed=_seed(agent.seed, learn, agent.episodes if learn else index))
        state = to_state(obs)
        for step in range(horizon):
            obs, reward, terminated, truncated, info = env.step(to_env(choose(state, step, info)))
            state = to_state(obs)
            returns[index] += np.asarray(reward).item()
            if learn:
                agent.observe(reward, state, terminated, truncated)
            if terminated or truncated:
                break
    return returns


def record(
    env: Any,
    policy: Callable[[Any], Any] | Agent | None,
    episodes: int,
    *,
    horizon: int | None = None,
    seed: int = 0,
) -> "pd.DataFrame":
    """A log of `policy(observation)`, of an agent's recommendation, or with None of random actions.

    Args:
        horizon: The most steps in an episode. By default, the environment's time limit.
    """
    import pandas as pd  # slow to import

    if not (policy is None or callable(policy) or isinstance(policy, Agent)):
        raise UserError(f"policy must be a function of the observation, not {policy!r}.")
    horizon = _checked_horizon(
        env, horizon or (policy.spec.horizon if isinstance(policy, Agent) else None)
    )
    states, actions = state_space(env.observation_space), action_space(env.action_space, None)
    env.action_space.seed(whole(seed, "seed", 0))

    def cells(role: str, space: Space, element: Any) -> dict[str, Any]:
        """As plain numbers, since an environment may write over its observation."""
        if space.is_finite and space.form is None:
            return {role: space.decode(space.encode(element, role))}
        code = space.encode(element, role)
        return {role: code} if space.is_finite else {f"{role}_{k}": x for k, x in enumerate(code)}

    rows = []
    for episode in range(whole(episodes, "episodes", 1, MOST_EPISODES)):
        obs = env.reset(seed=_seed(seed, 2, episode))[0]
        for step in range(horizon):
            if isinstance(policy, Agent):
                action = policy.recommend(obs, step)
            else:
                action = policy(obs) if policy else env.action_space.sample()
            row = cells("state", states, obs) | cells("action", actions, action)
            obs, reward, terminated, truncated, _ = env.step(action)
            row |= {"reward": np.asarray(reward, float).item()} | cells("next_state", states, obs)
            rows.append({"episode": episode, "step": step, **row, "terminated": bool(terminated)})
            if terminated or truncated:
                break
    return pd.DataFrame(rows)


def _seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def _checked_horizon(env: Any, horizon: int | None) -> int:
    if hasattr(env, "num_envs"):
        raise UserError(
            "This is a vector environment. Give one from gymnasium.make, or step its copies "
            "yourself, each with its own episode=ID in act and observe."
        )
    limit = _time_limit(env)
    if horizon is None:
        if limit is None:
            raise UserError("This environment has no time limit, so give a horizon.")
        return limit
    if limit is not None and limit < whole(horizon, "horizon", 1):
        raise UserError(
            f"This environment stops after {limit} steps, but the agent would plan for {horizon}. "
            f"Give horizon={limit}, or max_episode_steps={horizon} to gymnasium.make."
        )
    return horizon


def _time_limit(env: Any) -> int | None:
    """The shortest of all. `env.spec` has only the outermost, and is None if not registered."""
    limits, layer = [], env
    while layer is not None:
        limits.append(getattr(layer, "_max_episode_steps", None))
        layer = getattr(layer, "env", None)
    declared = env.spec.max_episode_steps if env.spec else None
    return min(filter(None, limits), default=declared)


def _state_reader(agent: Agent, space: Any) -> Callable[[Any], Any]:
    own, states = agent.states, state_space(space)
    if own.coding == "cells":  # it reads each observation by its columns
        return lambda obs: obs
    if own.is_finite and states.is_finite and own.size == states.size:
        return _translator(states, own, "state")
    if own.is_finite or own.width != states.width:
        has = f"{own.size} states" if own.is_finite else f"shape {agent.spec.obs_shape}"
        raise UserError(f"The agent has {has}, but the environment has {space}.")
    return lambda obs: spaces.flatten(space, obs)


def _translator(source: Space, target: Space, kind: str) -> Callable[[Any], Any]:
    """From one side's names to the other's: the same name if both have all, else the same place."""
    if source.form is None and target.form is None:
        first, second = (side.columns[0].levels or () for side in (source, target))
        source = target if first == second or set(first) == set(second) else source
    return lambda element: target.decode(source.encode(element, kind))
