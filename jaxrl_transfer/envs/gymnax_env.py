"""A gymnax environment as an `Env`."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError, missing_extra, unknown
from jaxrl_transfer.core.protocols import Env
from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.core.space import Space

_STATES: dict[str, Any] = {
    "CartPole": lambda x: {"x": x[0], "x_dot": x[1], "theta": x[2], "theta_dot": x[3]},
    "MountainCar": lambda x: {"position": x[0], "velocity": x[1]},
    "ContinuousMountainCar": lambda x: {"position": x[0], "velocity": x[1]},
    "Pendulum": lambda x: {"theta": jnp.arctan2(x[1], x[0]), "theta_dot": x[2]},
    "Acrobot": lambda x: {
        "joint_angle1": jnp.arctan2(x[1], x[0]),
        "joint_angle2": jnp.arctan2(x[3], x[2]),
        "velocity_1": x[4],
        "velocity_2": x[5],
    },
}
"""The state behind an observation, for gymnax's classic control classes."""


class GymnaxEnv(Env):
    """A gymnax environment with flat observations. The horizon is its only time limit.

    Attributes:
        id: Its registered name, or the environment itself.
        grid: [A, ...] the continuous action that each number stands for; None for its own actions.
    """

    params: dict[str, Array]
    id: Any = static()
    horizon: int = static()
    num_actions: int = static()
    num_states: int | None = static()
    obs_shape: tuple[int, ...] = static()
    grid: Array | None = None
    bounds: Array | None = None

    @classmethod
    def of(cls, id: Any, params: Any, horizon: int, levels: Space | None) -> Self:
        """If `levels` is a grid, continuous actions are put on it."""
        env = registered(id) if isinstance(id, str) else id
        actions, observations = env.action_space(params), env.observation_space(params)
        count, grid, bounds = int(getattr(actions, "n", 0)), None, None
        if levels and levels.columns[0].is_grid:
            count = levels.size
            grid = jnp.asarray(np.stack([*map(levels.decode, range(count))]), float)
        elif not count:
            bounds = jnp.stack(bounds_of(actions))
        obs, _ = jax.eval_shape(env.reset, jax.random.key(0), params)
        if not hasattr(obs, "shape"):
            raise UserError(f"{id} has nested observations. Learners need one array.")
        finite = hasattr(observations, "n") and obs.size == 1
        states, shape = (int(observations.n), ()) if finite else (None, (math.prod(obs.shape),))
        leaves = {name: jnp.asarray(value) for name, value in numbers_of(params).items()}
        return cls(leaves, id, horizon, count, states, shape, grid, bounds)

    @property
    def spec(self) -> Spec:
        sizes = self.horizon, self.num_actions, self.num_states, self.obs_shape
        return Spec(*sizes, action_bounds=self.bounds)

    def with_parameters(self, **values: Any) -> Self:
        numbers = [k for k, x in self.params.items() if not x.ndim and x.dtype.kind == "f"]
        for name in values.keys() - numbers:
            raise unknown(f"real parameter of {self.id}:", name, numbers)
        params = self.params | values
        follows = values.keys() & {"masscart", "masspole", "length"}
        return self.replace(params=params | (derived(self._env, params, values) if follows else {}))

    def state_at(self, obs: Array) -> Any:
        kind = type(self._env)
        if not kind.__module__.startswith("gymnax.") or kind.__name__ not in _STATES:
            return None
        return self.reset(jax.random.key(0))[0].replace(**_STATES[kind.__name__](obs))

    def reset(self, key: Array) -> tuple[Any, Array]:
        env = self._env
        obs, state = (env.reset_env if is_bare(env) else env.reset)(key, self._env_params)
        return state, self._flat(obs)

    def step(
        self, key: Array, state: Any, action: Array, h: Array
    ) -> tuple[Any, Array, Array, Array]:
        env = self._env
        # `step_env` is gymnax's `step` without the auto-reset, which hides the last observation.
        step = env.step_env if is_bare(env) else functools.partial(self._own_step, h)
        obs, moved, reward, terminated, _ = step(
            key, state, action if self.grid is None else self.grid[action], self._env_params
        )
        terminated = jnp.asarray(terminated, bool).reshape(())
        # Steps after the end are padding. Holding the state keeps them from overflowing.
        state = jax.tree.map(lambda old, new: jnp.where(terminated, old, new), state, moved)
        return state, self._flat(obs), jnp.asarray(reward, float).reshape(()), terminated

    def _own_step(self, h: Array, *arguments: Any) -> tuple[Any, ...]:
        """`step_env` from a `step` of its own. If a reset could leak in, the reward is NaN."""
        obs, state, reward, *flags, info = self._env.step(*arguments)
        last = info.get("final_observation")
        if getattr(last, "shape", None) != obs.shape or not (flags[1:] or "truncated" in info):
            raise cannot_run(self.id)
        if not flags[1:]:  # the one flag of gymnax 0.x is for either ending
            flags = [flags[0] & (info["terminated"] | ~info["truncated"]), info["truncated"]]
        terminated, truncated = flags
        goes_on = jnp.isclose(obs, last, 1e-4, 1e-6).all() & jnp.logical_not(truncated)
        sound = goes_on | terminated | truncated & (h == self.horizon - 1)
        return last, state, jnp.where(sound, reward, jnp.nan), terminated, info

    @property
    def _env(self) -> Any:
        return registered(self.id) if isinstance(self.id, str) else self.id

    @property
    def _env_params(self) -> Any:
        return self._env.default_params.replace(**self.params)

    def _flat(self, obs: Array) -> Array:
        return jnp.asarray(obs, jnp.int32 if self.num_states else float).reshape(self.obs_shape)


def numbers_of(params: Any) -> dict[str, Any]:
    """Every numeric parameter. A plain table of them is what the sweep hashes."""
    paths = jax.tree.leaves_with_path(params)
    return {path[0].name: leaf for path, leaf in paths if len(path) == 1}


def derived(env: Any, values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """CartPole's dynamics read two numbers that gymnax does not derive from masses and length."""
    if getattr(env, "name", None) != "CartPole-v1":  # under any wrapper or id
        return {}
    found = {
        "total_mass": values["masscart"] + values["masspole"],
        "polemass_length": values["masspole"] * values["length"],
    }
    return {name: value for name, value in found.items() if name not in changes}


def bounds_of(box: Any) -> tuple[Array, Array]:
    low, high = (jnp.broadcast_to(jnp.float32(x), box.shape) for x in (box.low, box.high))
    return low, high


def is_bare(env: Any) -> bool:
    """Whether its `step` and `reset` are gymnax's own, with no wrapper or override."""
    from gymnax.environments.environment import Environment

    methods = [getattr(method, "__func__", None) for method in (env.step, env.reset)]
    return methods == [Environment.step, Environment.reset]


def cannot_run(name: str) -> UserError:
    return UserError(
        f"{name} has a wrapper or its own step, which cannot be told from its auto-reset. The step "
        'must return info["final_observation"], changed just as the observation is, must not '
        "truncate before the horizon, and must not give a reward of NaN."
    )


@functools.cache
def registered(name: str) -> Any:
    try:
        import gymnax
    except ImportError:
        raise missing_extra("gymnax") from None
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    with jax.ensure_compile_time_eval():  # it is kept, so it must hold no tracer
        return gymnax.make(name)[0]
