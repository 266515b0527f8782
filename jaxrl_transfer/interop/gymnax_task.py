"""Tasks made of a gymnax environment, run inside the jitted loop."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.errors import UserError, unknown
from jaxrl_transfer.core.protocols import FixedTask, Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.core.runtime import in_32_bits
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.envs.gymnax_env import (
    GymnaxEnv,
    bounds_of,
    cannot_run,
    derived,
    is_bare,
    numbers_of,
    registered,
)
from jaxrl_transfer.loop.rollout import random_actions, rollout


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
            if not is_bare(registered(self.id)) and any(map(_goes_wrong, (target, *sources))):
                raise cannot_run(self.id)
        if len({jax.tree.structure(env) for env in (target, *sources)}) > 1:
            raise UserError(f"The sources of {self.id} must have the same spaces as the target.")
        return FixedTask(target, stack(sources) if sources else None)

    def _env(self, changes: Mapping[str, Any]) -> GymnaxEnv:
        env = registered(self.id)
        params = env.default_params.replace(**self._values(env, changes))
        actions, grid = env.action_space(params), None
        if self.action_levels is not None:
            if hasattr(actions, "n"):
                raise UserError(f"{self.id} has discrete actions, so leave action_levels out.")
            grid = Space.grid(*bounds_of(actions), self.action_levels)
        return GymnaxEnv.of(self.id, params, self.horizon, grid)

    def _values(self, env: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Every numeric parameter. A plain table of them is what the sweep hashes."""
        values = numbers_of(env.default_params)
        limit = "max_steps_in_episode"
        values[limit] = max(self.horizon, values.get(limit, 0))
        for name, value in changes.items():
            if name not in values:
                raise unknown(f"parameter of {self.id}:", name, values)
            values[name] = _like(values[name], value, f"{self.id}'s {name}")
        if values[limit] < self.horizon:
            raise UserError(f"The task's horizon is the time limit. Set it, not {limit}.")
        values |= derived(env, values, changes)
        return values


@jax.jit
def _goes_wrong(env: GymnaxEnv) -> Array:
    """Whether an episode of random actions has a reward of NaN."""
    actions = random_actions(jax.random.key(0), env.spec)
    return jnp.isnan(rollout(jax.random.key(1), env, lambda obs, h: actions[h]).reward).any()


def _like(default: Any, value: Any, key: str) -> Any:
    """`value` with the type and shape of a parameter's default."""
    default = np.asarray(default)
    hint: Any = {"b": bool, "i": int, "u": int}.get(default.dtype.kind, float)
    for size in reversed(default.shape):
        hint = tuple[(hint,) * size]  # type: ignore[misc]
    value = settings.checked(value, hint, key)
    return np.array(value) if default.ndim else value
