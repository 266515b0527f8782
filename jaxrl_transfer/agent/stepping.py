"""A learner with its state, called one compiled step at a time. It knows numbers, not names."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core import stages, storage
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.progress import progress
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.runtime import in_32_bits, jitted
from jaxrl_transfer.core.simulator import Simulation
from jaxrl_transfer.loop import growth
from jaxrl_transfer.loop.rollout import Stream, learner_key, policy_table, stream_key
from jaxrl_transfer.loop.run import all_finite, check_actions
from jaxrl_transfer.ops.planning import masked_argmax


@dataclasses.dataclass
class Stepper:
    """Attributes:
    source_shapes: Of the rows that `init` was given, which decide the state's shapes.
    episodes: How many it has learned from.
    simulation: What the learner may run. It need not be at hand.
    _asked: The programs that have served decisions, each with its last arguments.
    """

    learner: Learner
    spec: Spec
    source_shapes: Transitions
    seed: int
    episodes: int = 0
    simulation: Simulation | None = None
    state: Any = None
    _table: tuple[Any, np.ndarray] | None = None
    _asked: dict[tuple[Any, ...], tuple[Any, ...]] = dataclasses.field(default_factory=dict)

    @classmethod
    @in_32_bits
    def start(
        cls,
        learner: Learner,
        spec: Spec,
        sources: Transitions,
        seed: int,
        simulation: Simulation | None = None,
    ) -> Self:
        check_actions(learner, spec)
        if type(learner).update_many is not Learner.update_many:  # others may draw rows by index
            sources = _padded(sources)
        self = cls(learner, spec, jax.eval_shape(lambda rows: rows, sources), seed, 0, simulation)
        self.state, capacity = growth.start_with_room(
            lambda slots: self._call(_init)(seed, spec.replace(capacity=slots), sources),
            spec.capacity,
        )
        self.spec = spec.replace(capacity=capacity)
        return self

    def template(self, **spec_changes: Any) -> Any:
        """The shapes of the state."""
        spec = self.spec.replace(**spec_changes)
        return jitted(_init).eval_shape(self._unequipped, self.seed, spec, self.source_shapes)[0]

    def act(self, obs: Any, episode: int, step: int, left: np.ndarray | None) -> Any:
        """The learner's own choice if it is among those `left` [A], else the best of them."""
        when, obs = np.array([self.seed, episode, step], np.int32), self._shaped(obs)
        action = self._existing(self._ask((_act,), self.state, obs, when))
        return action if left is None or left[action] else self._narrowed(obs, when, left, True)

    def recommend(self, obs: Any, step: int, left: np.ndarray | None) -> Any:
        state, spec, obs, table = self.state, self.spec, self._shaped(obs), self._table
        if spec.num_states is None:
            action = self._existing(self._ask((_recommend,), state, obs, step))
        else:
            # A recommendation may plan, so it is made once for all states.
            if table is None or table[0] is not state:
                program = _recommend_all, "states", "horizon"
                actions = self._ask(program, state, spec.num_states, spec.horizon)
                self._table = table = state, np.asarray(actions)
            action = self._existing(table[1][step, obs])
        if left is None or left[action]:
            return action
        return self._narrowed(obs, np.array([self.seed, 0, step], np.int32), left, False)

    def learn(self, episode: Transitions) -> None:
        self._learn(episode, 1, many=False)

    def learn_log(self, rows: Transitions, episodes: int) -> None:
        """Take in the rows [N] of many episodes, and plan once."""
        self.make_room(_new_slots(rows, self.spec))
        self._learn(_padded(rows), episodes, many=True)

    def restore(self, stored: storage.StoredState) -> None:
        """Go on from a stored state, whose cache is computed again if any of it is missing."""
        template, (arrays, rows) = self.template(), stored
        absent = self.learner.cache + (() if rows is None else (".memory",))
        self.state = jax.device_put(storage.restore(template, arrays, absent))
        if storage.named_leaves(template).keys() - arrays.keys():
            self.state = self._call(_rebuild)(self.seed, self.state, rows)
        self.make_room(self.spec.horizon)

    def diagnostics(self) -> dict[str, Any]:
        found = jitted(_diagnostics)(self._unequipped, self.state, self.seed, self.episodes)
        return {name: value.item() for name, value in found.items()}

    def make_room(self, rows: int) -> None:
        self._grow(growth.slots_needed(self.learner, self.state, rows))

    def plan_within(self, allowed: np.ndarray) -> None:
        """Have the learner plan with this mask [S, A] from its next update, if it can be told."""
        if not self.learner.heeds_allowed:
            return
        mask = jax.device_put(allowed)
        template = self.template(allowed=mask)
        leaves = storage.named_leaves(self.state)
        wanted = [
            mask if name.endswith("allowed") and like.shape == mask.shape else leaves.get(name)
            for name, like in storage.named_leaves(template).items()
        ]
        if all(leaf is not None for leaf in wanted):
            self.spec = self.spec.replace(allowed=mask)
            self._reshape(jax.tree.unflatten(jax.tree.structure(template), wanted))

    @property
    def _unequipped(self) -> Learner:
        """The learner with any simulator's ranges, and not the simulator itself."""
        return self._with(self.simulation and Simulation(self.simulation.ranges))

    def _with(self, simulation: Simulation | None) -> Learner:
        if simulation is None:
            return self.learner
        if (learner := self.learner.with_simulator(simulation)) is None:
            raise UserError(
                f'{type(self.learner).__name__} cannot run a simulator. Use "residual", or give '
                "it a log of the simulator, from record."
            )
        return learner

    def _call(self, function: Callable[..., Any], *static: str) -> Callable[..., Any]:
        """`function` of the learner and more, as one program or in the learner's own stages."""
        learner = self._with(self.simulation)
        if not learner.runs_in_stages:
            return functools.partial(jitted(function, *static), learner)
        return stages.driven(progress())(functools.partial(in_32_bits(function), learner))

    def _shaped(self, obs: Any) -> Any:
        return obs if self.spec.num_states else obs.reshape(self.spec.obs_shape)

    def _narrowed(self, obs: Any, when: np.ndarray, left: np.ndarray, exploring: bool) -> int:
        return int(self._ask((_choose_among, "exploring"), self.state, obs, when, left, exploring))

    def _ask(self, program: tuple[Any, ...], state: Any, *arguments: Any) -> Any:
        """`program` is a function, and the names of its static arguments."""
        self._asked[program] = arguments
        return jitted(*program)(self.learner, state, *arguments)

    def _reshape(self, state: Any) -> None:
        """Go on with a state of other shapes. It is compiled for here, so no decision waits."""
        for program, arguments in list(self._asked.items()):
            jitted(*program)(self.learner, state, *arguments)
        self.state = state

    def _existing(self, action: Any) -> Any:
        if not self.spec.num_actions:
            return np.asarray(action, float).ravel()
        if not 0 <= (action := int(action)) < self.spec.num_actions:
            raise UserError(f"The learner chose action {action}, which does not exist.")
        return action

    def _learn(self, rows: Transitions, episodes: int, many: bool) -> None:
        when = np.array([self.seed, self.episodes + 1], np.int32)
        update, horizon = self._call(_update, "horizon", "many"), self.spec.horizon
        if self.simulation and not self.simulation.is_at_hand:
            warnings.warn(
                "This agent was loaded without its simulator, so it keeps these steps and makes no "
                "new plan. Give `simulator` to Agent.load.",
                stacklevel=4,
            )
        state, finite, needed = update(self.state, when, rows, horizon, many)
        if not finite:
            raise UserError("This episode made the learner's state non-finite, and was not kept.")
        self.state, self.episodes = state, self.episodes + episodes
        self._grow(needed)

    def _grow(self, needed: Any) -> None:
        capacity = growth.grown_capacity(self.spec.capacity, int(needed))
        if capacity > self.spec.capacity:
            self.spec = self.spec.replace(capacity=capacity)
            self._reshape(jax.device_put(growth.grown(self.state, self.template())))


def _init(learner: Learner, seed: Array, spec: Spec, sources: Transitions) -> tuple[Any, Array]:
    state = learner.init(stream_key(seed, Stream.LEARNER), spec, sources)
    return _strongly_typed(state), growth.slots_needed(learner, state, spec.horizon)


@stages.stage()
def _strongly_typed(state: Any) -> Any:
    """As after loading from a file, so that one program serves every update."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)


def _padded(rows: Transitions) -> Transitions:
    """Rows [..., N] with N a power of two, so that logs of most lengths share their programs."""
    *before, count = rows.weight.shape
    spare = max(1 << (count - 1).bit_length(), 256) - count if 0 < count < 2**20 else 0

    def padded(column: Any) -> Any:
        return np.pad(column, [(0, spare * (at == len(before))) for at in range(column.ndim)])

    return jax.tree.map(padded, rows)


def _action_key(when: Array) -> Array:
    seed, episode, step = when
    return learner_key(seed, episode, step + 1)


def _act(learner: Learner, state: Any, obs: Array, when: Array) -> Array:
    return learner.act(_action_key(when), state, _strongly_typed(obs), when[2])


def _choose_among(
    learner: Learner, state: Any, obs: Array, when: Array, left: Array, exploring: bool
) -> Array:
    key = _action_key(when)
    preferences = learner.preferences(key, state, exploring)
    scores = jnp.zeros(len(left)) if preferences is None else preferences(obs, when[2])
    return masked_argmax(scores, left, jax.random.fold_in(key, len(left)))


def _update(
    learner: Learner, state: Any, when: Array, rows: Transitions, horizon: int, many: bool
) -> tuple[Any, Array, Array]:
    rows = rows.replace(weight=rows.weight * ~learner.stopped(state))
    state = (learner.update_many if many else learner.update)(learner_key(*when), state, rows)
    finite = all_finite(state, np if stages.is_driven() else jnp)
    return _strongly_typed(state), finite, growth.slots_needed(learner, state, horizon)


def _rebuild(learner: Learner, seed: Array, state: Any, rows: Transitions | None) -> Any:
    return _strongly_typed(learner.rebuild(stream_key(seed, Stream.LEARNER), state, rows))


def _new_slots(rows: Any, spec: Spec) -> int:
    """The most storage that these rows [N] can take. On a finite task, most repeat an edge."""
    if not (spec.num_states and spec.num_actions):
        return len(rows.weight)
    edges = np.stack([rows.obs, rows.action, rows.next_obs, *[rows.step] * spec.by_stage], 1)
    return len(np.unique(edges, axis=0))


def _diagnostics(learner: Learner, state: Any, seed: Array, episodes: Array) -> dict[str, Array]:
    _, key = jax.random.split(stream_key(seed, Stream.EVALUATION, episodes))
    return learner.diagnostics(key, state)


def _recommend(learner: Learner, state: Any, obs: Array, h: Array) -> Array:
    return learner.recommend(state)(obs, h)


def _recommend_all(learner: Learner, state: Any, states: int, horizon: int) -> Array:
    return policy_table(learner.recommend(state), states, horizon)
