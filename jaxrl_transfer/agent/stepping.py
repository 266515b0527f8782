"""A learner with its state, called one compiled step at a time. It knows numbers, not names."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core import catalog, storage
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.runtime import jitted
from jaxrl_transfer.loop import growth
from jaxrl_transfer.loop.rollout import Stream, learner_key, policy_table, stream_key
from jaxrl_transfer.loop.run import all_finite, check_mask_is_heeded
from jaxrl_transfer.ops.planning import masked_argmax

TAKE_LOGS = ("adaptive", "psrl", "ucbvi", "residual")
"""Learners whose plan follows from all their data, however it was divided into episodes."""


@dataclasses.dataclass
class Stepper:
    """Attributes:
    source_shapes: Of the rows that `init` was given, which decide the state's shapes.
    episodes: How many it has learned from.
    """

    learner: Learner
    spec: Spec
    source_shapes: Transitions
    seed: int
    episodes: int = 0
    state: Any = None
    _table: tuple[Any, np.ndarray] | None = None

    @classmethod
    def start(cls, learner: Learner, spec: Spec, sources: Transitions, seed: int) -> Self:
        check_mask_is_heeded(learner, spec)
        state, capacity = growth.start_with_room(
            lambda slots: jitted(_init)(learner, seed, spec.replace(capacity=slots), sources),
            spec.capacity,
        )
        shapes = jax.eval_shape(lambda rows: rows, sources)
        return cls(learner, spec.replace(capacity=capacity), shapes, seed, state=state)

    def template(self, **spec_changes: Any) -> Any:
        """The shapes of the state."""
        spec = self.spec.replace(**spec_changes)
        return jitted(_init).eval_shape(self.learner, self.seed, spec, self.source_shapes)[0]

    def act(self, obs: Any, episode: int, step: int, left: np.ndarray | None) -> int:
        """The learner's own choice if it is among those `left` [A], else the best of them."""
        when = np.array([self.seed, episode, step], np.int32)
        action = self._existing(jitted(_act)(self.learner, self.state, obs, when))
        return action if left is None or left[action] else self._narrowed(obs, when, left, True)

    def recommend(self, obs: Any, step: int, left: np.ndarray | None) -> int:
        learner, state, spec = self.learner, self.state, self.spec
        if spec.num_states is None:
            action = self._existing(jitted(_recommend)(learner, state, obs, step))
        else:
            # A recommendation may plan, so it is made once for all states.
            if self._table is None or self._table[0] is not state:
                recommend_all = jitted(_recommend_all, "states", "horizon")
                table = recommend_all(learner, state, spec.num_states, spec.horizon)
                self._table = state, np.asarray(table)
            action = self._existing(self._table[1][step, obs])
        if left is None or left[action]:
            return action
        return self._narrowed(obs, np.array([self.seed, 0, step], np.int32), left, False)

    def learn(self, episode: Transitions) -> None:
        self._update(self.state, episode, 1)

    def learn_log(self, rows: Transitions, episodes: int) -> None:
        """Take in the rows [N] of many episodes, and plan once."""
        if catalog.learner_name(self.learner) not in TAKE_LOGS:
            raise UserError(
                f"Only {', '.join(TAKE_LOGS)} take a whole log at once. "
                "Give this learner each episode with observe_episode."
            )
        if catalog.learner_name(self.learner) == "residual":
            self.make_room(len(rows.weight))
            self._update(self.state, rows, episodes)
            return
        while True:  # most rows repeat an edge, so room for all would slow every later backup
            counted, needed = jitted(_count)(self.learner, self.state, rows)
            if not self._grow(needed):
                break
        if catalog.learner_name(self.learner) == "adaptive":  # an update only nudges its prior
            counted = jitted(_refit)(self.learner, counted)
        self._update(counted, Transitions.empty(self.spec, (self.spec.horizon,)), episodes)

    def diagnostics(self) -> dict[str, Any]:
        found = jitted(_diagnostics)(self.learner, self.state, self.seed, self.episodes)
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
            self.state = jax.tree.unflatten(jax.tree.structure(template), wanted)

    def _narrowed(self, obs: Any, when: np.ndarray, left: np.ndarray, exploring: bool) -> int:
        choose = jitted(_choose_among, "exploring")
        return int(choose(self.learner, self.state, obs, when, left, exploring))

    def _existing(self, action: Any) -> int:
        if not 0 <= (action := int(action)) < self.spec.num_actions:
            raise UserError(f"The learner chose action {action}, which does not exist.")
        return action

    def _update(self, state: Any, rows: Transitions, episodes: int) -> None:
        when = np.array([self.seed, self.episodes + 1], np.int32)
        update = jitted(_update, "horizon")
        state, finite, needed = update(self.learner, state, when, self.spec.horizon, rows)
        if not finite:
            raise UserError("This episode made the learner's state non-finite, and was not kept.")
        self.state, self.episodes = state, self.episodes + episodes
        self._grow(needed)

    def _grow(self, needed: Any) -> bool:
        capacity = growth.grown_capacity(self.spec.capacity, int(needed))
        if grows := capacity > self.spec.capacity:
            self.spec = self.spec.replace(capacity=capacity)
            self.state = growth.grown(self.state, self.template())
        return grows


def _init(learner: Learner, seed: Array, spec: Spec, sources: Transitions) -> tuple[Any, Array]:
    state = learner.init(stream_key(seed, Stream.LEARNER), spec, sources)
    return _strongly_typed(state), growth.slots_needed(learner, state, spec.horizon)


def _strongly_typed(state: Any) -> Any:
    """As after loading from a file, so that one program serves every update."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)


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
    learner: Learner, state: Any, when: Array, horizon: int, rows: Transitions
) -> tuple[Any, Array, Array]:
    rows = rows.replace(weight=rows.weight * ~learner.stopped(state))
    state = learner.update(learner_key(*when), state, rows)
    return _strongly_typed(state), all_finite(state), growth.slots_needed(learner, state, horizon)


def _count(learner: Learner, state: Any, rows: Transitions) -> tuple[Any, Array]:
    first = 0 if rows.step is None else rows.weight * (rows.step == 0)
    starts = state.starts.at[rows.obs].add(first)
    state = state.replace(model=state.model.add_rows(rows), starts=starts)
    return state, growth.slots_needed(learner, state, state.spec.horizon)


def _refit(learner: Any, state: Any) -> Any:
    return _strongly_typed(learner.from_counts(state))


def _diagnostics(learner: Learner, state: Any, seed: Array, episodes: Array) -> dict[str, Array]:
    _, key = jax.random.split(stream_key(seed, Stream.EVALUATION, episodes))
    return learner.diagnostics(key, state)


def _recommend(learner: Learner, state: Any, obs: Array, h: Array) -> Array:
    return learner.recommend(state)(obs, h)


def _recommend_all(learner: Learner, state: Any, states: int, horizon: int) -> Array:
    return policy_table(learner.recommend(state), states, horizon)
