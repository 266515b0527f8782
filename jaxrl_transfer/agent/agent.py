"""Any learner, driven one step or one episode at a time from ordinary Python."""

import collections
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_transfer.agent import saving
from jaxrl_transfer.agent.checks import (
    Elements,
    checked_actions,
    checked_flag,
    checked_name,
    checked_reward,
    checked_shape,
    checked_space,
    checked_spec,
    whole,
)
from jaxrl_transfer.agent.masks import Masks, declared_mask, listed_mask
from jaxrl_transfer.agent.open_episodes import Episode, EpisodeId
from jaxrl_transfer.agent.simulators import simulation_for
from jaxrl_transfer.agent.stepping import Stepper
from jaxrl_transfer.core import catalog, sizes, storage
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner, Source, Task
from jaxrl_transfer.core.runtime import in_32_bits, one_blas_thread
from jaxrl_transfer.core.simulator import Simulation, Simulator
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.loop.run import Run, check_actions


class Agent:
    """A learner with its state. Call `act`, then `observe`; it learns as each episode ends.

    Given the same seed and data, it does exactly what `run` does. Threads may share one, and
    `act` and `recommend` use the last plan while another thread learns.

    Args:
        learner: A `Learner`, or the name of one. By default `adaptive`, or `residual` for vectors.
        horizon: The most steps in an episode.
        states, actions: A count, a list of names, or {column: either of those}. A column of the
            states may be `float`. For states that are arrays of numbers, give `obs_shape`.
        action_bounds: (low, high) of continuous actions, in place of `actions`.
        allowed: {state: [actions]} for the states that allow only some, or a table [S, A].
        logs: One for each source: paths, DataFrames or Minari datasets, with these names.
        simulator: Beside the logs, or in their place.
        columns: {role: header or headers}, for logs whose headers are not the usual ones.
        spec_fields: `by_stage`, `reward_bounds` and `features`, as in `Spec`.
    """

    states: Space
    actions: Space
    _lock: threading.Lock
    _learning: threading.RLock

    def __init__(
        self,
        learner: Learner | str | None = None,
        *,
        horizon: int,
        actions: Elements | None = None,
        action_bounds: Any = None,
        states: Elements | None = None,
        obs_shape: Sequence[int] | None = None,
        allowed: Any = None,
        logs: Sequence[Any] = (),
        simulator: Simulator | None = None,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        seed: int = 0,
        **spec_fields: Any,
    ) -> None:
        if (states is None) == (obs_shape is None):
            raise UserError("Give either states, for a finite task, or obs_shape.")
        shape = None if obs_shape is None else checked_shape(obs_shape)
        states = checked_space(states, "state") if shape is None else Space.vector(shape)
        seed, actions = whole(seed, "seed", 0), checked_actions(actions, action_bounds)
        spec = checked_spec(horizon, states, actions, **spec_fields)
        spec = spec.replace(obs_shape=shape or spec.obs_shape)
        masks = Masks()
        if allowed is not None:
            masks.declared = declared_mask(allowed, states, actions)
            spec = spec.replace(allowed=jnp.asarray(masks.declared))
        if learner is None:
            learner = "adaptive" if spec.num_states else "residual"
        chosen: Learner = catalog.make_learner(learner) if isinstance(learner, str) else learner
        if chosen.uses_known_ratio:
            raise UserError("Logs do not hold the true density ratio. Choose an estimated one.")
        check_actions(chosen, spec)
        simulation = None if simulator is None else simulation_for(simulator, spec, states, actions)
        if logs := [*logs] if isinstance(logs, list | tuple) else [logs]:
            sources, states = _read_rows(logs, chosen, spec, states, actions, columns)
        else:
            sources = Transitions.empty(spec, (0, 0))
        with one_blas_thread():
            stepper = Stepper.start(chosen, spec, sources, seed, simulation)
        self._hold(saving.Contents(stepper, states, actions, masks))

    @classmethod
    @in_32_bits
    def from_run(
        cls,
        state: Any,
        learner: Learner,
        task: Task,
        source: Source | None = None,
        *,
        seed: SupportsInt = 0,
        episodes: int,
        lane: int | None = None,
    ) -> Self:
        """Go on from the state that `run` returned for these arguments.

        Args:
            lane: Which entry to take, if the run was under `vmap`. `seed` is that entry's seed.
        """
        task, seed, episodes = task.load(), whole(seed, "seed", 0), whole(episodes, "episodes", 1)
        run = Run(learner, task, source and source.load(task), seed)
        sources, capacity = jax.eval_shape(Run.source_data, run), run.most_slots(episodes)
        sizes.check_product(2**31 - 1, steps=capacity)
        spec = run.environments()[0].spec.replace(capacity=capacity)
        if lane is not None:
            lanes = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(state)}
            if len(lanes) > 1 or not 0 <= lane < min(lanes):
                raise UserError(f"This state has no lane {lane}.")
            state = jax.tree.map(lambda leaf: leaf[lane], state)
        simulation = run.source.simulation(run.environments()[1]) if run.source else None
        if simulation and learner.with_simulator(simulation) is None:
            simulation = None
        template = Stepper(learner, spec, sources, seed, 0, simulation).template()
        shapes = [[x.shape for x in jax.tree.leaves(tree)] for tree in (state, template)]
        if shapes[0] != shapes[1]:
            raise UserError(
                "This state does not come from a run with these arguments. "
                "If the run was under vmap, give `lane`."
            )
        arrays = storage.named_leaves(state)
        return cls.from_stored(
            learner, spec, sources, arrays, seed=seed, episodes=episodes, simulation=simulation
        )

    @classmethod
    def from_stored(
        cls,
        learner: Learner,
        spec: Spec,
        source_shapes: Transitions,
        arrays: Mapping[str, Any],
        *,
        version: int = storage.FORMAT_VERSION,
        seed: int,
        episodes: int,
        simulation: Simulation | None = None,
    ) -> Self:
        """Go on from one run's state, as a sweep stores it.

        Args:
            spec: The task's, with the capacity that the state has.
            source_shapes: Of the source rows that the run began with.
            arrays: Named by their paths in the learner's state.
            version: The format that they were stored in.
        """
        stepper = Stepper(learner, spec, source_shapes, int(seed), int(episodes), simulation)
        saving.restore(stepper, version, dict(arrays))
        return cls.of(stepper, spec.states, spec.actions)

    @classmethod
    def of(cls, stepper: Any, states: Space, actions: Space) -> Self:
        """Around a learner that already has its state."""
        allowed = stepper.spec.allowed
        masks = Masks(None if allowed is None else np.asarray(allowed))
        return cls.__new__(cls)._hold(saving.Contents(stepper, states, actions, masks))

    @classmethod
    def load(
        cls, path: str | Path, learner: Learner | None = None, *, simulator: Simulator | None = None
    ) -> Self:
        """An agent that `save` wrote. No file holds code, so give again any that was your own.

        Args:
            learner: If it was, or held, an object of your own.
            simulator: If it had one. Without it, it acts and keeps real steps, and does not plan.
        """
        self = cls.__new__(cls)._hold(saving.read(Path(path), learner))
        if simulator is not None:
            if (before := getattr(self._stepper, "simulation", None)) is None:
                raise UserError(f"{path} was made with no simulator. Give it to a new Agent.")
            given = simulation_for(simulator, self.spec, self.states, self.actions)
            if set(given.ranges) != set(before.ranges):
                raise UserError(f"{path} was made with other ranges: {before.ranges}.")
            self._stepper.simulation = given.replace(ranges=before.ranges)
        return self

    def save(self, path: str | Path) -> None:
        """Write everything needed to go on, open episodes included. Replaces only an agent."""
        with self._learning:
            while True:
                self._learn()
                with self._lock:
                    if not self._ended:
                        return saving.write(Path(path), self._contents)

    def act(
        self, state: Any, *, allowed: Iterable[Any] | None = None, episode: EpisodeId = None
    ) -> Any:
        """The action to take now. It may explore; `recommend` does not.

        Args:
            allowed: The actions that this one decision may choose from.
            episode: Text or a whole number, to keep several episodes open at once.
        """
        obs, name = self._encode(state), _episode_id(episode)
        with self._lock:
            current = self._open.get(name) or Episode(self._next_number(), [obs])
            _check_turn(current, name, state, obs)
            left = self._left(state, obs, allowed)
            self._contents.begun = max(self._contents.begun, current.number)
        action = self._stepper.act(obs, current.number, current.step, left)  # it may compile
        with self._lock:
            current = self._open.setdefault(name, current)
            _check_turn(current, name, state, obs)
            current.states[-1] = obs
            current.actions.append(action)
        return self.actions.decode(action)

    def observe(
        self,
        reward: float,
        next_state: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        *,
        action: Any = None,
        episode: EpisodeId = None,
    ) -> bool:
        """Record what followed `act`. Returns whether the episode is over.

        Args:
            next_state: It may be left out if the task ended.
            terminated: The task ended, so nothing would have followed.
            truncated: The episode was cut short, as by a time limit.
            action: What was really done, if not what `act` said.
            episode: As given to `act`.
        """
        name, terminated = _episode_id(episode), checked_flag(terminated, "terminated")
        truncated = checked_flag(truncated, "truncated")
        with self._lock:
            current = self._open.get(name)
            if current is None or not current.awaits_outcome:
                forgot_id = name is None and self._open.keys() - {None}
                hint = " Give observe the episode=ID that act had." if forgot_id else ""
                raise UserError(
                    f"Call act({_given(name, 'state')}) before each observe({_given(name)}).{hint}"
                )
            taken = current.actions[-1] if action is None else self.actions.encode(action, "action")
            paid = checked_reward(reward)
            obs = self._last(next_state, current.states[-1], terminated)
            self.learner.check_rewards(self.spec, paid, "The target")
            over = terminated or truncated or current.step + 1 == self.spec.horizon
            current.actions[-1] = taken
            current.rewards.append(paid)
            current.states.append(obs)
            if over:
                self._end(self._open.pop(name), terminated)
        if over:
            self._learn()
        return over

    def end_episode(self, episode: EpisodeId = None) -> None:
        """Learn from the steps so far, as cut short. An action with no outcome yet is dropped."""
        name = _episode_id(episode)
        with self._lock:
            if name in self._open:
                self._end(self._open.pop(name), terminated=False)
            elif name is not None:
                raise UserError(f"No episode {name!r} is open.")
        self._learn()

    def observe_episode(
        self,
        states: Sequence[Any],
        actions: Sequence[Any],
        rewards: Sequence[float],
        terminated: bool = False,
    ) -> None:
        """Learn from a whole episode, whoever chose its actions.

        `states` includes the one that it led to, which may be left out if the task ended.
        """
        steps, terminated = len(actions), checked_flag(terminated, "terminated")
        states = [*states, *[None] * (terminated and len(states) == steps > 0)]
        if self.step:
            raise UserError("An episode is under way. Call end_episode() first.")
        if (len(states), len(rewards)) != (steps + 1, steps) or steps > self.spec.horizon:
            raise UserError(
                f"An episode needs up to {self.spec.horizon} actions, as many rewards and one more "
                f"state, not {steps} actions, {len(rewards)} rewards and {len(states)} states."
            )
        taken = [self.actions.encode(action, "action") for action in actions]
        visited = [*map(self._encode, states[:-1])]
        visited.append(self._last(states[-1], visited[-1] if visited else None, terminated))
        given = Episode(0, visited, taken, [*map(checked_reward, rewards)])
        self.learner.check_rewards(self.spec, np.array(given.rewards), "The target")
        with self._lock:
            self._open.pop(None, None)  # this is the outcome of any first act
            self._end(given, terminated)
        self._learn()

    def observe_log(
        self, log: Any, columns: Mapping[str, str | Sequence[str]] | None = None
    ) -> None:
        """Learn from a log of this task, of any length, and plan once."""
        rows, states = _read_rows(
            [log], self.learner, self.spec, self.states, self.actions, columns
        )
        rows = jax.tree.map(lambda column: column[0], rows)
        first = 0 if rows.step is None else int(rows.weight[rows.step == 0].sum())
        with self._learning, one_blas_thread():
            self._learn()
            self.states = self._contents.states = states
            self._stepper.learn_log(rows, first or math.ceil(rows.weight.sum() / self.spec.horizon))

    def observe_allowed(self, state: Any, allowed: Iterable[Any]) -> None:
        """Record the actions that a finite state offers, for a task that reveals them as it goes.

        From now on the state allows those that it has ever offered, in planning too.
        """
        if not self.states.is_finite:
            raise UserError("With vector states, give allowed=[actions] to each act.")
        obs, masks = self._encode(state), self._contents.masks
        if masks.offered is None:  # compile a narrowed decision, before another thread needs one
            self._stepper.act(obs, 0, 0, np.zeros(self.actions.size, bool))
        with self._lock:
            is_news = masks.offer(obs, self._narrowed(state, obs, allowed), self.states.size)
        if is_news:
            with self._learning:
                self._stepper.plan_within(masks.table)

    def recommend(self, state: Any, step: int = 0, *, allowed: Iterable[Any] | None = None) -> Any:
        """The best known action in this state at this step. It changes nothing."""
        obs, step = self._encode(state), whole(step, "step", 0, self.spec.horizon - 1)
        with self._lock:
            left = self._left(state, obs, allowed)
        return self.actions.decode(self._stepper.recommend(obs, step, left))

    @property
    def learner(self) -> Learner:
        return self._stepper.learner

    @property
    def spec(self) -> Spec:
        return self._stepper.spec

    @property
    def state(self) -> Any:
        """The learner's state."""
        return self._stepper.state

    @property
    def seed(self) -> int:
        return self._stepper.seed

    @property
    def episodes(self) -> int:
        """How many have ended."""
        return self._stepper.episodes

    @property
    def step(self) -> int:
        """The next step of the episode that has no id, from 0."""
        return current.step if (current := self._open.get(None)) else 0

    @property
    def open_episodes(self) -> dict[EpisodeId, int]:
        """The next step of each episode that has begun and not ended, oldest first."""
        with self._lock:
            return {name: episode.step for name, episode in self._open.items()}

    @property
    def stopped(self) -> bool:
        """Whether the learner wants no more data. Further episodes then change nothing."""
        return bool(self.learner.stopped(self.state))

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The learner's own figures, as a run would record them now."""
        return self._stepper.diagnostics()

    def _hold(self, contents: saving.Contents) -> Self:
        self._contents, self._stepper, self._open = contents, contents.stepper, contents.open
        self.states, self.actions = contents.states, contents.actions
        # `_lock` is held briefly, for the open episodes. `_learning` is held long, and taken first.
        self._lock, self._learning = threading.Lock(), threading.RLock()
        self._ended: collections.deque[Transitions] = collections.deque()
        return self

    def __getstate__(self) -> saving.Contents:  # a lock cannot be copied
        return self._contents

    __setstate__ = _hold

    def _encode(self, state: Any) -> Any:
        return self.states.encode(state, "state")

    def _last(self, state: Any, before: Any, terminated: bool) -> Any:
        """The code of the state that a step led to. Nothing follows an ending, so it needs none."""
        return before if terminated and state is None else self._encode(state)

    def _next_number(self) -> int:
        return max(self._contents.begun, self.episodes) + 1

    def _left(self, state: Any, obs: Any, allowed: Iterable[Any] | None) -> np.ndarray | None:
        """[A] what this decision may choose from; None for all."""
        if allowed is None:
            return self._contents.masks.row(obs)
        return self._narrowed(state, obs, allowed)

    def _narrowed(self, state: Any, obs: Any, allowed: Iterable[Any]) -> np.ndarray:
        row, declared = listed_mask(allowed, self.actions, state), self._contents.masks.declared
        if declared is not None and not (row := row & declared[obs]).any():
            raise UserError(f"The state {state!r} allows none of these actions.")
        return row

    def _end(self, episode: Episode, terminated: bool) -> None:
        if episode.step:
            self._ended.append(episode.rows(self.spec, terminated))

    def _learn(self) -> None:
        """From each episode that has ended. One whose plan is interrupted waits for the next."""
        with self._learning, one_blas_thread():
            while self._ended:
                try:
                    self._stepper.learn(self._ended[0])
                except Exception:
                    self._ended.popleft()
                    raise
                self._ended.popleft()


def _check_turn(current: Episode, name: EpisodeId, state: Any, obs: Any) -> None:
    if current.awaits_outcome:
        raise UserError(
            f"The last act({_given(name)}) still awaits its outcome. Call observe, or "
            "end_episode to drop it. If decisions overlap, give each its own episode=ID."
        )
    if not current.is_at(obs):
        raise UserError(
            f"The state {state!r} is not the one that the last step led to. "
            f"If a new episode has begun, call end_episode({_given(name)}) first."
        )


def _episode_id(episode: Any) -> EpisodeId:
    return None if episode is None else checked_name(episode, "An episode's id")


def _given(name: EpisodeId, *first: str) -> str:
    """The arguments of a call for this episode, as a message shows them."""
    return ", ".join(first if name is None else [*first, f"episode={name!r}"])


def _read_rows(
    logs: Sequence[Any], learner: Learner, spec: Spec, states: Space, actions: Space, columns: Any
) -> tuple[Transitions, Space]:
    """Rows [M, N] on the host, and the states, whose columns take the logs' names if need be."""
    from jaxrl_transfer.logs import reading, roles, rows  # pandas is slow to import

    read = reading.read_logs(logs, columns, spec.horizon, spec.by_stage)
    found, facts = rows.to_rows(read, spec, states, actions)
    for each in facts:
        each.check(learner, spec)
    names = list(read[0].states)
    is_new = (
        not states.is_named
        and not roles.is_usual(names[0])
        and len(names) == len(states.columns) > 1
    )
    return found, states.named(names) if is_new else states
