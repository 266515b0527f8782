"""Transfer on vector states: correct the sources' one-step model, and plan in the result."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner, Policy, Preferences
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.learners.residual.planner import CAREFUL, CURIOUS, Planner
from jaxrl_transfer.learners.residual.reservoir import Reservoir
from jaxrl_transfer.learners.residual.world import Frame, World
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.device.lanes import unbatched_on_cpu, when
from jaxrl_transfer.ops.planning import masked_argmax
from jaxrl_transfer.ops.scaling import coordinates

MOST_COORDINATES = 128
STARTS = 2048
"""Stored states from which imagined episodes begin."""
OWN_STARTS = 0.5
"""The share of them that is kept for the target, however few its rows."""
LEAST_EFFORT = 0.15


class ResidualState(PyTree):
    """Attributes:
    target: The rows that the correction is fitted on. When pooling, the sources' too.
    sources: Stacked [M], or None if there are no baselines.
    values: The planner's network.
    samples: Target steps seen.
    arrivals: How often further source rows have come.
    """

    spec: Spec
    target: Reservoir
    sources: Reservoir | None
    world: World
    values: Any
    episodes: Array
    samples: Array
    arrivals: Array


class Residual(Learner):
    """For vector states: a model of the sources, corrected by the target, and a plan made in it."""

    heeds_allowed: ClassVar[bool] = True

    transfer: Literal["residual", "pooled", "none", "source"] = setting(
        "residual",
        doc="Correct the sources' model, fit one to all rows, ignore the sources, or the target.",
        static=True,
    )
    discount: float | None = setting(
        None, doc="For planning. By default 1 - 1 / horizon, and 0.99 at most.", least=0, below=1
    )
    rounds: int | None = setting(
        None, doc="Of planning, 2,048 imagined steps each. Default: 2 H, in 50 to 100.", least=1
    )
    caution: float = setting(
        0.5, doc="What a step far from the data costs the plan, in typical rewards.", least=0
    )
    exploration: float = setting(
        1.0, doc="Scales the prize for doubtful steps, and the first random actions.", least=0
    )
    landmarks: int = setting(
        192, doc="The size of each model's kernel part.", static=True, least=4, most=1024
    )
    draws: int = setting(16, doc="Posterior models kept.", static=True, least=1, most=1024)
    hidden: tuple[int, ...] = setting(
        (64, 64), doc="The value network's hidden layers.", static=True, least=1, most=8192
    )
    learning_rate: float = setting(0.005, doc="The value network's, for Adam.", above=0)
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

    def init(self, key: Array, spec: Spec, sources: Transitions) -> ResidualState:
        self._check(spec, sources)
        return _by_lane(Residual._init, self, key, spec, sources)

    def update(self, key: Array, state: ResidualState, episode: Transitions) -> ResidualState:
        return _by_lane(Residual._update, self, key, state, episode)

    def update_many(self, key: Array, state: ResidualState, rows: Transitions) -> ResidualState:
        return self.update(key, state, rows)

    def _init(self, key: Array, spec: Spec, sources: Transitions) -> ResidualState:
        store_key, fit_key, network_key, plan_key = sampling.split(key, 4)
        target, stored = Reservoir.create(spec, self.memory), None
        uses_sources = self.transfer != "none" and len(sources.weight) > 0
        if uses_sources and self.transfer != "pooled":
            stored = jax.tree.map(lambda x: jnp.stack([x] * len(sources.weight)), target)
        zero = jnp.int32(0)
        state = ResidualState(spec, target, stored, None, None, zero, zero, zero)  # type: ignore[arg-type]
        if uses_sources:
            state = self._stored(store_key, state, sources)
        frame = Frame.of(_all_rows(state))
        world = self._unfitted(spec, frame, self._baselines(fit_key, state))
        if uses_sources and self.transfer == "pooled":
            world = world.fit(fit_key, state.target, frame)
        state = state.replace(world=world)
        state = state.replace(values=self.planner(state).init(network_key))
        return self._planned(plan_key, state, 1.0) if uses_sources else state

    def _update(self, key: Array, state: ResidualState, episode: Transitions) -> ResidualState:
        added = episode.weight.sum(dtype=jnp.int32)
        state = state.replace(episodes=state.episodes + 1, samples=state.samples + added)
        if self.transfer == "source":
            return state
        store_key, fit_key, plan_key = sampling.split(key, 3)
        state = state.replace(target=state.target.add(store_key, state.spec, episode))
        # Later episodes change the model less, and the search and the plan go on where they were.
        news = added / jnp.maximum(state.samples, 1)
        effort = jnp.maximum(jnp.maximum(2 / (state.episodes + 1), news), LEAST_EFFORT)
        world = state.world.fit(fit_key, state.target, Frame.of(_all_rows(state)), effort**2)
        return self._planned(plan_key, state.replace(world=world), effort)

    def add_sources(self, state: ResidualState, sources: Transitions) -> ResidualState:
        if self.transfer == "none" or (self.transfer != "pooled" and state.sources is None):
            return state
        state = state.replace(arrivals=state.arrivals + 1)
        key = jax.random.fold_in(jax.random.key(0), state.arrivals)
        store_key, fit_key, plan_key = sampling.split(key, 3)
        state = self._stored(store_key, state, sources)
        if state.sources is None:
            return state
        assert state.world.baselines is not None

        def refitted() -> ResidualState:
            frame, baselines = Frame.of(_all_rows(state)), self._baselines(fit_key, state)
            if self.transfer != "source":  # the update that follows fits the rest
                return state.replace(world=state.world.replace(baselines=baselines))
            world = self._unfitted(state.spec, frame, baselines)
            return self._planned(plan_key, state.replace(world=world), 1.0)

        rows = jax.vmap(lambda data: data.sample()[0].weight.sum())(state.sources)
        return when((rows > 1.25 * state.world.baselines.rows).any(), refitted, state)

    def act(self, key: Array, state: ResidualState, obs: Array, h: Array) -> Array:
        return _best(state.spec, obs, self.preferences(key, state, True)(obs, h), key)

    def recommend(self, state: ResidualState) -> Policy:
        return lambda obs, h: _best(state.spec, obs, self._action_values(state, obs, CAREFUL))

    def preferences(self, key: Array, state: ResidualState, exploring: bool) -> Preferences:
        if not exploring or self.transfer == "source":
            return lambda obs, h: self._action_values(state, obs, CAREFUL)

        def explore(obs: Array, h: Array) -> Array:
            q = self._action_values(state, obs, CURIOUS, 1 + state.episodes % self.draws)
            # Until each action has been tried a few times, its effect cannot be told from a drift.
            trials = self.exploration * len(q)
            uniform = sampling.uniforms(key, (len(q) + 1,))(1)
            return jnp.where(uniform[0] * (trials + state.samples + h) < trials, uniform[1:], q)

        return explore

    def planner(self, state: ResidualState) -> Planner:
        spec, discount = state.spec, self.discount
        if discount is None:  # a reward for ever is then worth one for a whole episode
            discount = min(1 - 1 / spec.horizon, 0.99)
        rates = discount, self.caution, self.exploration, self.learning_rate
        return Planner(spec, state.world, self.hidden, *rates)

    def _action_values(
        self, state: ResidualState, obs: Array, head: int, draw: ArrayLike = 0
    ) -> Array:
        point = coordinates(state.spec.features, jnp.asarray(obs)[None])[0]
        return self.planner(state).action_values(state.values, point, head, draw)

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
        if self.transfer == "source" and not len(sources.weight):
            raise UserError('transfer = "source" needs source data, and this run has none.')

    def _stored(self, key: Array, state: ResidualState, sources: Transitions) -> ResidualState:
        if state.sources is None:
            return state.replace(target=state.target.add(key, state.spec, sources.flatten()))
        keys = jnp.stack(sampling.split(key, len(sources.weight)))
        add = jax.vmap(Reservoir.add, (0, 0, None, 0))
        return state.replace(sources=add(state.sources, keys, state.spec, sources))

    def _unfitted(self, spec: Spec, frame: Frame, baselines: World | None = None) -> World:
        return World.create(frame, spec.num_actions, self.landmarks, self.draws, baselines)

    def _baselines(self, key: Array, state: ResidualState) -> World | None:
        if state.sources is None:
            return None

        def fit(source: tuple[Array, Reservoir]) -> World:
            frame = Frame.of(source[1].sample()[0])
            return self._unfitted(state.spec, frame).fit(*source, frame)

        keys = jnp.stack(sampling.split(key, len(state.sources.priority)))
        return jax.lax.map(fit, (keys, state.sources))

    def _planned(self, key: Array, state: ResidualState, effort: ArrayLike) -> ResidualState:
        start_key, plan_key = sampling.split(key)
        planner, rows = self.planner(state), _all_rows(state)
        own = jnp.where(jnp.arange(len(rows.weight)) < self.memory, rows.weight, 0)
        mass = (1 - OWN_STARTS) * rows.weight / rows.weight.sum().clip(1)
        mass = jnp.cumsum(mass + OWN_STARTS * own / own.sum().clip(1))
        picks = jnp.searchsorted(mass, sampling.uniforms(start_key, (STARTS,))(0) * mass[-1])
        full = min(max(2 * state.spec.horizon, 50), 100) if self.rounds is None else self.rounds
        rounds = jnp.ceil(effort * full).astype(jnp.int32)
        starts = rows.obs[picks].T, picks < self.memory
        return state.replace(values=planner.improve(plan_key, state.values, *starts, rounds))


def _by_lane(method: Callable[..., ResidualState], *arguments: Any) -> ResidualState:
    """On a CPU a batch of lanes gains nothing, and planning would magnify its other rounding."""
    traced_once = jax.jit(method)
    return unbatched_on_cpu(lambda arguments: traced_once(*arguments), arguments)


def _all_rows(state: ResidualState) -> Transitions:
    """The target's, then every source's."""
    rows = state.target.sample()[0]
    if state.sources is None:
        return rows
    others = jax.vmap(lambda data: data.sample()[0])(state.sources).flatten()
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, others)


def _best(spec: Spec, obs: Array, scores: Array, key: Array | None = None) -> Array:
    return masked_argmax(scores, None if spec.allowed is None else spec.allowed[obs], key)
