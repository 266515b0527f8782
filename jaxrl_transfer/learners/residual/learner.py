"""Transfer on vector states: fit and correct a simulator, or a model of logs, and plan in it."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core import stages
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner, Policy, Preferences
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.core.simulator import Simulation
from jaxrl_transfer.learners.residual import tuning
from jaxrl_transfer.learners.residual.floor import RULE
from jaxrl_transfer.learners.residual.planning import plan
from jaxrl_transfer.learners.residual.policy import PPO
from jaxrl_transfer.learners.residual.reservoir import task_actions
from jaxrl_transfer.learners.residual.state import ResidualState
from jaxrl_transfer.learners.residual.worlds import Simulated, World, play
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.device.lanes import unbatched_on_cpu
from jaxrl_transfer.ops.planning import masked_argmax
from jaxrl_transfer.ops.scaling import coordinates

MOST_COORDINATES, MOST_ACTIONS = 128, 1024
FIRST_SURVEY, SURVEY = (64, 64), (32, 256)
"""Lanes and steps: of random actions with many parameters, then of a plan, which goes further."""
SIMULATOR_ARMS = "fitted", "randomised", "nominal"


class Residual(Learner):
    """For vector states: a simulator or a model of logs, corrected by real steps, and a policy."""

    trains_networks: ClassVar[bool] = True
    heeds_allowed: ClassVar[bool] = True
    takes_continuous_actions: ClassVar[bool] = True
    runs_in_stages: ClassVar[bool] = True
    cache: ClassVar[tuple[str, ...]] = (
        ".has_new_logs",
        ".error",
        ".model",
        ".untrained",
        ".critic",
        ".value_unit",
        ".floor",
    )

    transfer: Literal["residual", "fitted", "randomised", "nominal", "pooled", "none", "source"] = (
        setting(
            "residual",
            doc="Fit and correct. With a simulator: only fit it, randomise it, or leave it. "
            "With logs alone: pool all rows, ignore the sources, or ignore the target.",
            static=True,
        )
    )
    simulate: bool = setting(True, doc="Whether to use a simulator that is given.", static=True)
    discount: float | None = setting(
        None, doc="For planning. By default 1 - 1 / horizon, and 0.99 at most.", least=0, below=1
    )
    rounds: int | None = setting(
        None, doc="Of planning, 2,048 simulated steps each. Default: 4 H, in 40 to 120.", least=1
    )
    caution: float = setting(
        0.5, doc="How soon an imagined episode halts where the model is in doubt.", least=0
    )
    exploration: float = setting(
        1.0, doc="Scales the first random actions, and the search for a first reward.", least=0
    )
    landmarks: int = setting(
        64, doc="The size of the correction's kernel part.", static=True, least=4, most=1024
    )
    draws: int = setting(4, doc="Models in the ensemble.", static=True, least=1, most=1024)
    hidden: tuple[int, ...] = setting(
        (64, 64), doc="Each network's hidden layers.", static=True, least=1, most=8192
    )
    learning_rate: float = setting(0.001, doc="The policy's, for Adam.", above=0)
    memory: int = setting(
        16_384,
        doc="Rows kept of the target and of each source. Past that, a fair sample.",
        static=True,
        least=16,
        most=2**22,
    )

    @property
    def is_unit_free(self) -> bool:
        return True

    def with_simulator(self, simulation: Simulation) -> Learner:
        if not self.simulate or self.transfer not in ("residual", *SIMULATOR_ARMS):
            return self
        ranges = () if self.transfer == "nominal" else simulation.ranges
        return Simulating(**vars(self), simulation=simulation.replace(ranges=ranges))

    def init(self, key: Array, spec: Spec, sources: Transitions) -> ResidualState:
        self._check(spec, sources)
        return _by_lane(Residual._init, self, key, spec, sources)

    def update(self, key: Array, state: ResidualState, episode: Transitions) -> ResidualState:
        return _by_lane(Residual._update, self, key, state, episode)

    def update_many(self, key: Array, state: ResidualState, rows: Transitions) -> ResidualState:
        return self.update(key, state, rows)

    def add_sources(self, state: ResidualState, sources: Transitions) -> ResidualState:
        key = jax.random.fold_in(jax.random.key(0), state.episodes)
        return state if state.memory.logs is None else state.with_logs(key, sources)

    def rebuild(self, key: Array, state: ResidualState, rows: Transitions | None) -> ResidualState:
        count = (len(logs.priority) - 1) // self.memory if (logs := state.memory.logs) else 0
        fresh = self._blank(key, state.spec, count).replace(memory=state.memory)
        if rows is not None:  # if they were pooled, the first stand for the sources too
            real, sources = 0, np.arange(1, count + 1) % len(rows.weight)
            real, sources = (jax.tree.map(lambda x, at=at: x[at], rows) for at in (real, sources))
            fresh = self.add_sources(fresh, sources).with_real(key, real, RULE)[0]
        fresh = self._refitted(key, self._started(key, fresh), 1.0)
        return fresh.replace(episodes=state.episodes, samples=state.samples)

    def act(self, key: Array, state: ResidualState, obs: Array, h: Array) -> Array:
        if state.spec.action_bounds is None:
            return _best(state.spec, obs, self.preferences(key, state, True)(obs, h), key)
        actor = state.floor[self._playing(state)].actor
        uniform = sampling.uniforms(key, (1, len(actor.params[1])))(0)
        drawn = actor.draw(state.spec, _point(state, obs), uniform, self._strays(key, state, h))
        return task_actions(state.spec, drawn)[0]

    def recommend(self, state: ResidualState) -> Policy:
        actor, spec = state.floor[state.floor.recommended].actor, state.spec
        if spec.action_bounds is None:
            return lambda obs, h: _best(spec, obs, actor(_point(state, obs))[0])
        return lambda obs, h: task_actions(spec, actor(_point(state, obs)))[0]

    def preferences(self, key: Array, state: ResidualState, exploring: bool) -> Preferences:
        actor = state.floor[self._playing(state) if exploring else state.floor.recommended].actor

        def scores(obs: Array, h: Array) -> Array:
            own = actor(_point(state, obs))[0]
            strays = exploring & self._strays(key, state, h)
            return jnp.where(strays, sampling.uniforms(key, own.shape)(0), own)

        return scores

    def diagnostics(self, key: Array, state: ResidualState) -> dict[str, Array]:
        floor = state.floor
        best, rule = floor[floor.recommended], floor[RULE]
        return {
            "model_error": jnp.where(state.error > 0, state.error, jnp.nan),
            "real_episodes": best.episodes.astype(jnp.int32),
            "real_return": best.earned / best.episodes,
            "simulated_return": jnp.where(best.exists, best.promise, jnp.nan),
            "rule_return": rule.earned / rule.episodes,
            "recommends_rule": (floor.recommended == RULE).astype(jnp.int32),
        }

    def _check(self, spec: Spec, sources: Transitions) -> None:
        if spec.num_states and spec.features is None:
            raise UserError(
                'residual needs states that are vectors, or `features` for each. Use "adaptive".'
            )
        if spec.by_stage:
            raise UserError(
                "residual cannot serve a task that differs by stage. Put the step in the state."
            )
        shape = spec.obs_shape if spec.features is None else spec.features.shape[1:]
        if math.prod(shape) > MOST_COORDINATES:
            raise UserError(
                f"residual takes states of at most {MOST_COORDINATES} numbers, not "
                f'{math.prod(shape):,}. Use "rwt-dqn".'
            )
        if (actions := spec.num_actions or math.prod(spec.action_shape)) > MOST_ACTIONS:
            raise UserError(f"residual takes at most {MOST_ACTIONS:,} actions, not {actions:,}.")
        if self.transfer == "source" and not len(sources.weight):
            raise UserError('transfer = "source" needs source data, and this run has none.')
        if self.transfer in SIMULATOR_ARMS and self._simulation is None:
            raise UserError(
                f'transfer = "{self.transfer}" needs a simulator, and this run has none.'
            )

    @property
    def _heeds_target(self) -> bool:
        return self.transfer not in ("source", "nominal", "randomised")

    @property
    def _simulation(self) -> Simulation | None:
        return None

    def _playing(self, state: ResidualState) -> Array:
        return state.playing() if self._heeds_target else state.floor.recommended

    def _strays(self, key: Array, state: ResidualState, h: Array) -> Array:
        trials = self.exploration * tuning.TRIALS * self._heeds_target
        return sampling.uniforms(key, ())(1) * (trials + state.samples + h) < trials

    def _rounds(self, spec: Spec) -> Any:
        return min(max(4 * spec.horizon, 40), tuning.ROUNDS) if self.rounds is None else self.rounds

    def _model_steps(self, spec: Spec, share: Any) -> Array:
        return _whole(share * tuning.MODEL_STEPS * self._rounds(spec))

    def _blank(self, key: Array, spec: Spec, sources: int) -> ResidualState:
        settings = Residual(**{x.name: getattr(self, x.name) for x in fields(Residual)})
        parameters = len(self._simulation.ranges) if self._simulation else None
        return ResidualState.create(key, settings, spec, sources, parameters)

    def _init(self, key: Array, spec: Spec, sources: Transitions) -> ResidualState:
        blank_key, start_key, *_ = _split(key)
        state = self.add_sources(self._blank(blank_key, spec, len(sources.weight)), sources)
        return self._started(start_key, state)

    def _update(self, key: Array, state: ResidualState, episode: Transitions) -> ResidualState:
        store_key, learn_key, *_ = _split(key)
        state, news = state.with_real(store_key, episode, self._playing(state))
        if self.transfer == "source":
            return stages.branch(
                state.has_new_logs, lambda: self._started(key, state), lambda: state
            )
        return self._refitted(learn_key, state, jnp.maximum(news, tuning.LEAST_EFFORT))

    def _started(self, key: Array, state: ResidualState) -> ResidualState:
        """With a baseline, any log's rule, and a plan, from the sources alone."""
        survey_key, rule_key, fit_key, plan_key, again_key = _split(key)
        simulation, spec = self._simulation, state.spec
        if not (state.memory.logs if simulation is None else simulation.is_at_hand):
            return state
        state = self._surveyed(survey_key, state, 1.0, *FIRST_SURVEY).in_units_of_its_rows()
        steps = self._model_steps(spec, 1.0)
        if state.memory.logs is not None:
            state = state.with_rule(rule_key, steps)
        if simulation is None:
            state = state.with_baseline(fit_key, steps)
        # An arm that will never plan again gets as much as the others have after one episode.
        effort = tuning.FIRST_EFFORT + (not self._heeds_target)
        state = self._planned(plan_key, state, self._world(state, 1.0), effort)
        if simulation is None or not self._heeds_target:
            return state
        state = self._surveyed(again_key, state, 1.0, *SURVEY).in_units_of_its_rows()
        return state.with_baseline(fit_key, steps)

    def _refitted(self, key: Array, state: ResidualState, effort: Any) -> ResidualState:
        """With parameters, a correction and a new plan, from the real rows."""
        survey_key, context_key, fit_key, plan_key, _ = _split(key)
        simulation, spec = self._simulation, state.spec
        if not self._heeds_target or not (simulation is None or simulation.is_at_hand):
            return state
        refit: Any = tuning.LEAST_EFFORT
        if simulation is not None:
            state = self._surveyed(
                survey_key, state.identified(context_key), tuning.SURVEY_SPREAD, *SURVEY
            )
        elif state.memory.logs is None:  # the real rows are all that it has
            state, refit = state.in_units_of_its_rows(), effort
        stages.tell("Fitting the model")
        state = state.with_baseline(fit_key, self._model_steps(spec, refit)).identified(context_key)
        world = self._world(state, tuning.PLAN_SPREAD)
        if self.transfer != "residual" or state.pools:
            return self._planned(plan_key, state, world, effort)
        if not isinstance(world, Simulated):
            state = state.corrected(None)[0]
            return self._planned(plan_key, state, self._imagined(state), effort)
        is_exact = world.simulation.can_set_obs
        state, moves = state.corrected(world.reached(key, state.real_rows()) if is_exact else None)
        world = world.replace(model=state.model, is_corrected=True)
        # A simulator that cannot be put in a state cannot be moved as it should be. Its model can.
        return stages.branch(
            not is_exact and moves,
            lambda: self._planned(plan_key, state, self._imagined(state), effort),
            lambda: self._planned(plan_key, state, world, effort),
        )

    def _surveyed(
        self, key: Array, state: ResidualState, spread: float, lanes: int, steps: int
    ) -> ResidualState:
        """With more rows of any simulator, from the newest plan, around the fitted parameters."""
        if self._simulation is None:
            return state
        stages.tell("Running the simulator")
        world = Simulated(state.spec, state.model, self._simulation, spread)
        unit = world.parameters(key, lanes)
        rows = play(key, world, state.newest_actor(), world.opened(key, unit), steps, 1.0)[1]
        return state.with_simulated(key, rows, unit)

    def _world(self, state: ResidualState, spread: float) -> World:
        if self._simulation is None:
            return self._imagined(state)
        working = state.working_parameters()
        return Simulated(state.spec, state.model, self._simulation, spread, working)

    def _imagined(self, state: ResidualState) -> World:
        return state.imagined(self._discount(state.spec), self.caution)

    def _discount(self, spec: Spec) -> Any:
        return (
            min(1 - 1 / spec.horizon, tuning.DISCOUNT) if self.discount is None else self.discount
        )

    def _planned(
        self, key: Array, state: ResidualState, world: World, effort: Any
    ) -> ResidualState:
        spec, rates = state.spec, (self.learning_rate, self.exploration)
        ppo = PPO(spec, self._discount(spec), *rates, state.typical_reward())
        rounds = _whole(effort * self._rounds(spec))
        floor, critic = plan(key, world, ppo, state.floor, state.untrained, state.critic, rounds)
        return state.replace(floor=floor, critic=critic, value_unit=ppo.value_unit)


class Simulating(Residual):
    """`residual` with a simulator."""

    simulation: Simulation = Simulation(())

    @property
    def _simulation(self) -> Simulation:
        return self.simulation

    def diagnostics(self, key: Array, state: ResidualState) -> dict[str, Array]:
        fitted = self.simulation.values(state.model.members.context.mean(0))
        return super().diagnostics(key, state) | {f"fitted_{k}": x for k, x in fitted.items()}


def _by_lane(method: Callable[..., ResidualState], *arguments: Any) -> ResidualState:
    """On a CPU a batch of lanes gains nothing, and planning would magnify its other rounding."""
    if stages.is_driven():
        return method(*arguments)
    traced_once = jax.jit(method)
    return unbatched_on_cpu(lambda arguments: traced_once(*arguments), arguments)


@stages.stage()
def _split(key: Array) -> list[Array]:
    return sampling.split(key, 5)


def _whole(count: Any) -> Array:
    return jnp.ceil(count).astype(jnp.int32)


def _point(state: ResidualState, obs: Array) -> Array:
    return coordinates(state.spec.features, jnp.asarray(obs)[None])


def _best(spec: Spec, obs: Array, scores: Array, key: Array | None = None) -> Array:
    return masked_argmax(scores, None if spec.allowed is None else spec.allowed[obs], key)
