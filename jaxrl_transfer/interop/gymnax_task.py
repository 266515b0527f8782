"""gymnax environments, run inside the jitted loop."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.data import Spec, stack
from jaxrl_transfer.core.errors import UserError, missing_extra, unknown
from jaxrl_transfer.core.protocols import Env, FixedTask, Task
from jaxrl_transfer.core.pytree import setting, static
from jaxrl_transfer.core.runtime import in_32_bits
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.loop.rollout import rollout


class GymnaxEnv(Env):
    """A gymnax environment with flat observations. The horizon is its only time limit.

    Attributes:
        grid: [A, ...] the continuous action that each number stands for; None if they are discrete.
    """

    params: dict[str, Array]
    id: str = static()
    horizon: int = static()
    num_actions: int = static()
    num_states: int | None = static()
    obs_shape: tuple[int, ...] = static()
    grid: Array | None = None

    @property
    def spec(self) -> Spec:
        return Spec(self.horizon, self.num_actions, self.num_states, self.obs_shape)

    def reset(self, key: Array) -> tuple[Any, Array]:
        env = _make(self.id)
        obs, state = (env.reset_env if _is_bare(env) else env.reset)(key, self._env_params)
        return state, self._flat(obs)

    def step(
        self, key: Array, state: Any, action: Array, h: Array
    ) -> tuple[Any, Array, Array, Array]:
        env = _make(self.id)
        # `step_env` is gymnax's `step` without the auto-reset, which hides the last observation.
        step = env.step_env if _is_bare(env) else functools.partial(self._own_step, h)
        obs, moved, reward, terminated, _ = step(
            key, state, action if self.grid is None else self.grid[action], self._env_params
        )
        terminated = jnp.asarray(terminated, bool).reshape(())
        # Steps after the end are padding. Holding the state keeps them from overflowing.
        state = jax.tree.map(lambda old, new: jnp.where(terminated, old, new), state, moved)
        return state, self._flat(obs), jnp.asarray(reward, float).reshape(()), terminated

    def _own_step(self, h: Array, *arguments: Any) -> tuple[Any, ...]:
        """`step_env` from a `step` of its own. If a reset could leak in, the reward is NaN."""
        obs, state, reward, *flags, info = _make(self.id).step(*arguments)
        last = info.get("final_observation")
        if getattr(last, "shape", None) != obs.shape or not (flags[1:] or "truncated" in info):
            raise _cannot_run(self.id)
        if not flags[1:]:  # the one flag of gymnax 0.x is for either ending
            flags = [flags[0] & (info["terminated"] | ~info["truncated"]), info["truncated"]]
        terminated, truncated = flags
        goes_on = jnp.isclose(obs, last, 1e-4, 1e-6).all() & jnp.logical_not(truncated)
        sound = goes_on | terminated | truncated & (h == self.horizon - 1)
        return last, state, jnp.where(sound, reward, jnp.nan), terminated, info

    @property
    def _env_params(self) -> Any:
        return _make(self.id).default_params.replace(**self.params)

    def _flat(self, obs: Array) -> Array:
        return jnp.asarray(obs, jnp.int32 if self.num_states else float).reshape(self.obs_shape)


class GymnaxTask(Task):
    """A gymnax environment, shifted through its parameters."""

    id: str = setting(doc='A registered id, such as "CartPole-v1".', static=True)
    horizon: int = setting(
        doc="Steps in an episode; replaces the time limit.", static=True, least=1, most=10_000
    )
    target: dict[str, Any] | None = setting(
        None, doc="The target's changes to the default EnvParams.", static=True
    )
    sources: tuple[dict[str, Any], ...] = setting((), doc="The same for each source.", static=True)
    action_levels: int | None = setting(
        None, doc="Puts each continuous action on a grid of this many levels.", static=True, least=2
    )

    @in_32_bits
    def load(self) -> FixedTask:
        with jax.ensure_compile_time_eval():  # `run` may be under a jit of its own
            target, *sources = map(self._env, (self.target or {}, *self.sources))
            if not _is_bare(_make(self.id)) and any(map(_goes_wrong, (target, *sources))):
                raise _cannot_run(self.id)
        if len({jax.tree.structure(env) for env in (target, *sources)}) > 1:
            raise UserError(f"The sources of {self.id} must have the same spaces as the target.")
        return FixedTask(target, stack(sources) if sources else None)

    def _env(self, changes: Mapping[str, Any]) -> GymnaxEnv:
        env = _make(self.id)
        from gymnax.environments import spaces

        values = self._values(env, changes)
        params = env.default_params.replace(**values)
        actions, observations = env.action_space(params), env.observation_space(params)
        grid = None
        if isinstance(actions, spaces.Box):
            low, high = (np.broadcast_to(x, actions.shape) for x in (actions.low, actions.high))
            levels = Space.grid(low, high, self.action_levels)
            grid = jnp.asarray(np.stack([*map(levels.decode, range(levels.size))]), float)
        elif self.action_levels is not None:
            raise UserError(f"{self.id} has discrete actions, so leave action_levels out.")
        obs, _ = jax.eval_shape(env.reset, jax.random.key(0), params)
        if not hasattr(obs, "shape"):
            raise UserError(f"{self.id} has nested observations. Learners need one array.")
        finite = isinstance(observations, spaces.Discrete) and obs.size == 1
        states, shape = (int(observations.n), ()) if finite else (None, (math.prod(obs.shape),))
        leaves = {name: jnp.asarray(value) for name, value in values.items()}
        count = int(actions.n) if grid is None else len(grid)
        return GymnaxEnv(leaves, self.id, self.horizon, count, states, shape, grid)

    def _values(self, env: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Every numeric parameter. A plain table of them is what the sweep hashes."""
        paths = jax.tree.leaves_with_path(env.default_params)
        values = {path[0].name: leaf for path, leaf in paths if len(path) == 1}
        limit = "max_steps_in_episode"
        values[limit] = max(self.horizon, values.get(limit, 0))
        for name, value in changes.items():
            if name not in values:
                raise unknown(f"parameter of {self.id}:", name, values)
            values[name] = _like(values[name], value, f"{self.id}'s {name}")
        if values[limit] < self.horizon:
            raise UserError(f"The task's horizon is the time limit. Set it, not {limit}.")
        if getattr(env, "name", None) == "CartPole-v1":  # under any wrapper or id
            # Its dynamics read these two, which gymnax does not derive from the masses and length.
            derived = {
                "total_mass": values["masscart"] + values["masspole"],
                "polemass_length": values["masspole"] * values["length"],
            }
            values |= {name: value for name, value in derived.items() if name not in changes}
        return values


def _is_bare(env: Any) -> bool:
    """Whether its `step` and `reset` are gymnax's own, with no wrapper or override."""
    from gymnax.environments.environment import Environment

    methods = [getattr(method, "__func__", None) for method in (env.step, env.reset)]
    return methods == [Environment.step, Environment.reset]


@jax.jit
def _goes_wrong(env: GymnaxEnv) -> Array:
    """Whether an episode of random actions has a reward of NaN."""
    actions = jax.random.randint(jax.random.key(0), (env.horizon,), 0, env.num_actions)
    return jnp.isnan(rollout(jax.random.key(1), env, lambda obs, h: actions[h]).reward).any()


def _cannot_run(name: str) -> UserError:
    return UserError(
        f"{name} has a wrapper or its own step, which cannot be told from its auto-reset. The step "
        'must return info["final_observation"], changed just as the observation is, must not '
        "truncate before the horizon, and must not give a reward of NaN."
    )


def _like(default: Any, value: Any, key: str) -> Any:
    """`value` with the type and shape of a parameter's default."""
    default = np.asarray(default)
    hint: Any = {"b": bool, "i": int, "u": int}.get(default.dtype.kind, float)
    for size in reversed(default.shape):
        hint = tuple[(hint,) * size]  # type: ignore[misc]
    value = settings.checked(value, hint, key)
    return np.array(value) if default.ndim else value


@functools.cache
def _make(name: str) -> Any:
    try:
        import gymnax
    except ImportError:
        raise missing_extra("gymnax") from None
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    with jax.ensure_compile_time_eval():  # it is kept, so it must hold no tracer
        return gymnax.make(name)[0]
