"""Simulators in JAX, and the source that lets a learner run its task with other parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Source, Task
from jaxrl_transfer.core.pytree import setting, static
from jaxrl_transfer.core.simulator import Ranges, Simulation, checked_ranges
from jaxrl_transfer.loop.learner_source import LearnerSource
from jaxrl_transfer.loop.sources import MOST_EPISODES, Uniform
from jaxrl_transfer.ops.device import sampling


class PureSimulation(Simulation):
    """Copies of an `Env`, which are their parameters, states and steps."""

    nominal: Any

    def env(self, unit: Array) -> Env:
        return self.nominal.with_parameters(**self.values(unit))

    def state_at(self, unit: Array, obs: Array) -> Any:
        env = self.env(unit)
        return env.state_at(obs.reshape(env.spec.obs_shape))

    @property
    def can_set_obs(self) -> bool:
        def state() -> Any:
            unit = jnp.zeros(len(self.ranges))
            return self.state_at(unit, jnp.zeros(self.env(unit).spec.obs_shape))

        return jax.eval_shape(state) is not None

    def open(self, key: Any, unit: Any) -> tuple[Any, Any]:
        states, obs = jax.vmap(lambda key, unit: self.env(unit).reset(key))(_keys(key, unit), unit)
        states = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), states)
        return (unit, states, jnp.zeros(len(unit), jnp.int32)), _flat(obs)

    def step(self, key: Any, copies: Any, action: Any) -> tuple[Any, ...]:
        unit, states, h = copies
        step = jax.vmap(lambda unit, *arguments: self.env(unit).step(*arguments))
        moved, obs, reward, ended = step(unit, _keys(key, unit), states, action, h)
        outcome = _flat(obs), reward.astype(float), ended.astype(bool), jnp.zeros(len(h), bool)
        return (unit, _like(moved, states), h + 1), *outcome

    def set_obs(self, copies: Any, obs: Any) -> Any:
        unit, states, h = copies
        return unit, _like(jax.vmap(self.state_at)(unit, obs), states), h

    def reset(self, key: Any, copies: Any, obs: Any, which: Any) -> tuple[Any, Any]:
        fresh = self.open(sampling.split(key)[1], copies[0])
        return jax.tree.map(lambda *x: jax.vmap(jnp.where)(which, *x), fresh, (copies, obs))


def _keys(key: Array, unit: Array) -> Array:
    return jax.random.wrap_key_data(sampling.bits(key, (len(unit), 2)))


def _flat(obs: Array) -> Array:
    return obs.reshape(len(obs), -1).astype(float)


def _like(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype).reshape(y.shape), new, old)


class SimulatorSource(Source):
    """The first source task as a simulator. Learners that cannot run one get only its episodes."""

    ranges: dict[str, Any] | None = setting(
        None, doc="{parameter = [low, high]} that a learner may run it with.", static=True
    )
    episodes: int = setting(
        0, doc="Logged in each source as it is.", static=True, least=0, most=MOST_EPISODES
    )
    learner: str | dict[str, Any] | None = setting(
        None, doc='Who plays them, as for collect = "learner". By default, chance.', static=True
    )

    def validate(self) -> None:
        checked_ranges(self.ranges or {})
        if self.learner is not None:
            if not self.episodes:
                raise UserError("A learner needs episodes to play.")
            LearnerSource(self.learner, self.episodes).validate()

    def load(self, task: Task) -> Source:
        logs = (
            LearnerSource(self.learner, self.episodes) if self.learner else Uniform(self.episodes)
        )
        return Simulated(
            checked_ranges(self.ranges or {}), logs.load(task) if self.episodes else None
        )


class Simulated(Source):
    """A `SimulatorSource` that has been loaded."""

    ranges: Ranges = static()
    logs: Source | None

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        if self.logs is not None:
            return self.logs.collect(key, sources)
        return Transitions.empty(self.simulation(sources).nominal.spec, (0, 0))

    def simulation(self, sources: Env | None) -> PureSimulation:
        if sources is None:
            raise UserError('collect = "simulator" needs a source task, and this task has none.')
        return PureSimulation(self.ranges, jax.tree.map(lambda x: x[0], sources))
