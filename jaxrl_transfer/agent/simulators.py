"""A user's `Simulator` as copies that a learner can run, checked against the agent's spaces."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env
from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.core.runtime import in_32_bits
from jaxrl_transfer.core.simulator import Simulation, Simulator, checked_ranges
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.envs.gymnax_env import GymnaxEnv
from jaxrl_transfer.loop.simulation import PureSimulation

TRIES = 32
"""Sets of parameters with which a simulator must fail before it is refused."""


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """It is compared by identity, so that it can be a static field."""

    simulator: Simulator
    horizon: int
    states: Space
    actions: Space

    def pure(self, made: Any) -> Env | None:
        """What `make` gave, if it is in JAX."""
        if isinstance(made, tuple) and len(made) == 2 and hasattr(made[0], "default_params"):
            return GymnaxEnv.of(*made, self.horizon, self.actions)
        return made if isinstance(made, Env) else None


@in_32_bits
def simulation_for(simulator: Any, spec: Spec, states: Space, actions: Space) -> Simulation:
    if not isinstance(simulator, Simulator):
        raise UserError(f"simulator must be a Simulator(make, ranges), not {simulator!r}.")
    if states.is_finite:
        raise UserError("A simulator needs states that are vectors. Give a log of it, from record.")
    given, ranges = (
        Given(simulator, spec.horizon, states, actions),
        checked_ranges(simulator.ranges),
    )
    points = np.random.default_rng(0).uniform(-1, 1, (TRIES, len(ranges)))
    failure = None
    for unit in [0 * points[0], *points]:
        values = Simulation(ranges).values(unit.tolist())
        try:
            made = simulator.make(**values)
            if (env := given.pure(made)) is not None:
                return _checked_pure(MadeSimulation(ranges, None, given), env.spec, spec)
            _check_host(made, simulator.make(**values), given)
            return HostSimulation(ranges, given)
        except UserError:
            raise
        except Exception as error:
            failure = failure or (values, error)
    assert failure
    raise UserError(
        f"The simulator failed with all parameters tried. With {failure[0]}: {failure[1]!r}"
    ) from failure[1]


class MadeSimulation(PureSimulation):
    given: Given = static()

    def env(self, unit: Any) -> Any:
        return self.given.pure(self.given.simulator.make(**self.values(unit)))

    def state_at(self, unit: Any, obs: Any) -> Any:
        simulator = self.given.simulator
        if simulator.set_obs is None:
            return super().state_at(unit, obs)
        shaped = obs.reshape(self.env(unit).spec.obs_shape)
        return simulator.set_obs(simulator.make(**self.values(unit)), shaped)


def _checked_pure(simulation: MadeSimulation, own: Spec, spec: Spec) -> MadeSimulation:
    if np.prod(own.obs_shape) != np.prod(spec.obs_shape) or own.num_states:
        raise _mismatch("observations", f"shape {own.obs_shape}", f"shape {spec.obs_shape}")
    _check_actions(own.actions, spec.actions)
    try:
        jax.eval_shape(simulation.open, jax.random.key(0), np.zeros((1, len(simulation.ranges))))
    except jax.errors.JAXTypeError as error:
        raise UserError(
            "make must take a JAX simulator's parameters as traced numbers: no float() or `if`."
        ) from error
    return simulation


class Copies(list[Any]):
    """Environments, with None for one that could not be made."""


class HostSimulation(Simulation):
    """Anything with Gymnasium's `reset` and `step`."""

    on_host: ClassVar[bool] = True

    given: Given = static()

    @property
    def can_set_obs(self) -> bool:
        return self.given.simulator.set_obs is not None

    def open(self, key: Any, unit: Any) -> tuple[Any, Any]:
        copies = Copies([None] * len(unit))
        for at, row in enumerate(np.asarray(unit).tolist()):
            with _forgiven():
                copies[at] = self.given.simulator.make(**self.values(row))
        weakref.finalize(copies, _close, list(copies))
        obs = np.full((len(copies), self.given.states.width), np.nan, np.float32)
        return self.reset(jax.random.key_data(key), copies, obs, np.ones(len(copies), bool))

    def step(self, key: Any, copies: Any, action: Any) -> tuple[Any, ...]:
        states, decode = self.given.states, self.given.actions.decode
        obs, reward = np.full((len(copies), states.width), np.nan), np.zeros(len(copies))
        ended, cut = np.zeros((2, len(copies)), bool)
        for at, (env, code) in enumerate(zip(copies, np.asarray(action).tolist(), strict=True)):
            try:  # `_forgiven` would cost as much as a small simulator's step
                if env is not None:
                    seen, paid, ended[at], cut[at], _ = env.step(decode(code))
                    reward[at : at + 1], obs[at] = paid, _coded(states, seen)
            except Exception as error:
                _warn(error)
        with np.errstate(over="ignore"):
            return copies, obs.astype(np.float32), reward.astype(np.float32), ended, cut

    def set_obs(self, copies: Any, obs: Any) -> Any:
        set_obs: Any = self.given.simulator.set_obs
        shaped = np.array(obs, float).reshape(len(obs), *_shape(self.given.states))
        for at in np.flatnonzero(np.isfinite(obs).all(1)):
            with _forgiven():
                set_obs(copies[at], shaped[at])
        return copies

    def reset(self, key: Any, copies: Any, obs: Any, which: Any) -> tuple[Any, Any]:
        obs = np.array(obs)
        for at in np.flatnonzero(which).tolist():
            obs[at] = np.nan
            if copies[at] is not None:
                with _forgiven():
                    seen = copies[at].reset(seed=(int(key[0]) + at) % 2**31)[0]
                    obs[at] = _coded(self.given.states, seen)
        return copies, obs


def _check_host(env: Any, another: Any, given: Given) -> None:
    if not (hasattr(env, "reset") and hasattr(env, "step")) or hasattr(env, "default_params"):
        raise UserError(
            "make must give a Gymnasium environment, gymnax's (env, params) or an Env, "
            f"not {env!r}."
        )
    if getattr(env, "unwrapped", env) is getattr(another, "unwrapped", another):
        raise UserError("make must give a new environment each time, and gave the same one twice.")
    actions, space = given.actions, getattr(env, "action_space", None)
    if hasattr(space, "low") and not actions.columns[0].is_grid:
        _check_actions(Space.box(space.low, space.high), actions)  # type: ignore[union-attr]
    elif np.ndim(count := getattr(space, "n", ())) == 0:
        _check_actions(Space.of(int(count)), actions)  # type: ignore[arg-type]
    obs = env.reset(seed=0)[0]
    try:
        code = _coded(given.states, obs)
    except UserError:
        raise _mismatch(
            "observations", f"such as {obs!r}", f"{given.states.width} numbers"
        ) from None
    if given.simulator.set_obs:
        given.simulator.set_obs(env, code.astype(float).reshape(_shape(given.states)))
    action = actions.decode(0 if actions.is_finite else np.mean(actions.bounds, 0))  # type: ignore[arg-type]
    obs, reward, _, _, _ = env.step(action)
    if not np.isfinite(np.append(_coded(given.states, obs), reward)).all():
        raise ValueError("its first step was not finite")
    _close([env, another])


def _coded(states: Space, obs: Any) -> np.ndarray:
    is_code = isinstance(obs, np.ndarray) and obs.size == states.width
    return obs.ravel() if is_code else states.encode(obs, "state")


def _check_actions(own: Space, wanted: Space) -> None:
    if not own.matches(wanted):
        raise _mismatch("actions", own.told, wanted.told)


def _mismatch(what: str, own: str, wanted: str) -> UserError:
    return UserError(f"The simulator's {what} ({own}) are not the agent's ({wanted}).")


def _shape(states: Space) -> list[int]:
    return (states.form or {}).get("shape", [-1]) if not any(states.sizes) else [-1]


@contextlib.contextmanager
def _forgiven() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn(error)


def _warn(error: Exception) -> None:
    """By its type alone, so that Python shows it once."""
    warnings.warn(
        f"The simulator raised {type(error).__name__}. Such steps are left out.", stacklevel=1
    )


def _close(copies: list[Any]) -> None:
    for env in copies:
        with contextlib.suppress(Exception):
            env.close()
