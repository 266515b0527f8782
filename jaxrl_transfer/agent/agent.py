"""Any learner, driven one step or one episode at a time from ordinary Python."""

import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.agent import migrations
from jaxrl_transfer.core import catalog, settings, storage
from jaxrl_transfer.core.data import FIRST_CAPACITY, Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, FixedTask, Learner, Source, Task
from jaxrl_transfer.loop.growth import grown_capacity
from jaxrl_transfer.loop.rollout import Stream, learner_keys, policy_table, stream_key
from jaxrl_transfer.loop.run import Run, all_finite

Names = int | Sequence[str | int]
"""How many there are, counted from 0, or a name for each."""


class Agent:
    """A learner with its state. Call `act`, then `observe`; it learns as each episode ends.

    Given the same seed and data, it does exactly what `run` does.

    Args:
        learner: A `Learner`, or the name of one.
        horizon: The most steps in an episode.
        states: For a finite task. Otherwise give `obs_shape`.
        logs: One for each source: paths, DataFrames or Minari datasets, with these names.
        spec_fields: `by_stage`, `reward_bounds` and `features`, as in `Spec`.

    Attributes:
        state: The learner's state.
        episodes: How many have ended.
        step: The next step of the current episode, from 0.
    """

    spec: Spec
    seed: int

    def __init__(
        self,
        learner: Learner | str = "adaptive",
        *,
        horizon: int,
        actions: Names,
        states: Names | None = None,
        obs_shape: Sequence[int] | None = None,
        logs: Sequence[Any] = (),
        seed: int = 0,
        **spec_fields: Any,
    ) -> None:
        learner = catalog.make_learner(learner) if isinstance(learner, str) else learner
        if (states is None) == (obs_shape is None):
            raise UserError("Give either states, for a finite task, or obs_shape.")
        if learner.uses_known_ratio:
            raise UserError("Logs do not hold the true density ratio. Choose an estimated one.")
        self._states = None if states is None else _Numbering("state", states)
        self._actions = _Numbering("action", actions)
        spec = _checked_spec(horizon, self._actions, self._states, obs_shape, **spec_fields)
        sources = Transitions.empty(spec, (0, 0))
        if logs := [*logs] if isinstance(logs, list | tuple) else [logs]:
            names = self._states and self._states.names, self._actions.names
            source = catalog.find("source", "logs", catalog.SOURCES)(logs, *names)
            sources = source.load(FixedTask(_Unmodelled(spec))).rows
        self._begin(learner, spec, sources, _whole(seed, "seed", 0), episodes=0)
        key = stream_key(self.seed, Stream.LEARNER)
        self.state = _init(learner, key, spec, sources)
        while (needed := self._needed_capacity()) > self.spec.capacity:
            self.spec = spec.replace(capacity=needed)  # the first try left source rows out
            self.state = _init(learner, key, self.spec, sources)

    @classmethod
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
        task, seed = task.load(), _whole(int(seed), "seed", 0)
        run = Run(learner, task, source and source.load(task), seed)
        sources = jax.eval_shape(Run.source_data, run)
        capacity = run.most_slots(episodes)
        spec = run.environments()[0].spec.replace(capacity=capacity)
        if lane is not None:
            lanes = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(state)}
            if len(lanes) > 1 or not 0 <= lane < min(lanes):
                raise UserError(f"This state has no lane {lane}.")
            state = jax.tree.map(lambda leaf: leaf[lane], state)
        agent = cls.__new__(cls)
        agent._states = _Numbering("state", spec.num_states) if spec.num_states else None
        agent._actions = _Numbering("action", spec.num_actions)
        agent._begin(learner, spec, sources, seed, episodes)
        shapes = [[x.shape for x in jax.tree.leaves(tree)] for tree in (state, agent._template())]
        if shapes[0] != shapes[1]:
            raise UserError(
                "This state does not come from a run with these arguments. "
                "If the run was under vmap, give `lane`."
            )
        agent._restore(storage.named_leaves(state))
        agent._make_room()
        return agent

    def _begin(
        self, learner: Learner, spec: Spec, sources: Transitions, seed: int, episodes: int
    ) -> None:
        self.learner, self.spec, self.seed, self.episodes = learner, spec, seed, episodes
        self._source_shapes = jax.eval_shape(lambda rows: rows, sources)
        self._new_episode()

    def _new_episode(self) -> None:
        self._rows: Any = jax.tree.map(np.array, Transitions.empty(self.spec, (self.spec.horizon,)))
        self._rows.step[:] = np.arange(self.spec.horizon)
        self.step, self._awaiting_outcome = 0, False
        self._table: np.ndarray | None = None

    def act(self, state: Any) -> Any:
        """The action to take now. It may explore; `recommend` does not."""
        obs = self._encode(state)
        last = self._rows.next_obs[self.step - 1]
        if self.step and not np.allclose(obs, last, rtol=1e-4 * (self._states is None), atol=1e-6):
            raise UserError(
                f"The state {state!r} is not the one that the last step led to. "
                "If a new episode has begun, call end_episode() first."
            )
        when = self.seed, self.episodes + 1, self.step
        action = int(_act(self.learner, self.state, obs, *when, self.spec.horizon))
        self._rows.obs[self.step], self._rows.action[self.step] = obs, action
        self._awaiting_outcome = True
        return self._actions.name(action)

    def observe(
        self,
        reward: float,
        next_state: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        action: Any = None,
    ) -> bool:
        """Record what followed `act`. Returns whether the episode is over.

        Args:
            terminated: The task ended, so nothing would have followed.
            truncated: The episode was cut short, as by a time limit.
            action: What was really done, if not what `act` said.
        """
        if not self._awaiting_outcome:
            raise UserError("Call act(state) before each observe().")
        rows, h = self._rows, self.step
        taken = rows.action[h] if action is None else self._actions.number(action)
        outcome = taken, _reward(reward), self._encode(next_state), bool(terminated)
        rows.action[h], rows.reward[h], rows.next_obs[h], rows.terminated[h] = outcome
        rows.weight[h] = 1
        self.step, self._awaiting_outcome = h + 1, False
        over = bool(terminated or truncated) or self.step == self.spec.horizon
        if over:
            self.end_episode()
        return over

    def observe_episode(
        self,
        states: Sequence[Any],
        actions: Sequence[Any],
        rewards: Sequence[float],
        terminated: bool = False,
    ) -> None:
        """Learn from a whole episode, whoever chose its actions. `states` includes the last one."""
        steps = len(actions)
        if self.step:
            raise UserError("An episode is under way. Call end_episode() first.")
        if (len(states), len(rewards)) != (steps + 1, steps) or steps > self.spec.horizon:
            raise UserError(
                f"An episode needs up to {self.spec.horizon} actions, as many rewards and one more "
                f"state, not {steps} actions, {len(rewards)} rewards and {len(states)} states."
            )
        obs = [self._encode(state) for state in states]
        taken, paid = [*map(self._actions.number, actions)], [*map(_reward, rewards)]
        if steps:
            rows = self._rows
            rows.obs[:steps], rows.next_obs[:steps] = obs[:-1], obs[1:]
            rows.action[:steps], rows.reward[:steps], rows.weight[:steps] = taken, paid, 1
            rows.terminated[steps - 1], self.step = terminated, steps
        self.end_episode()

    def end_episode(self) -> None:
        """Learn from the steps so far, as an episode that was cut short, and start a new one."""
        rows, steps = self._rows, self.step
        self._new_episode()
        if not steps:
            return
        state, finite = _update(self.learner, self.seed, self.episodes + 1, self.state, rows)
        if not finite:
            raise UserError("This episode made the learner's state non-finite, and was not kept.")
        self.state, self.episodes = state, self.episodes + 1
        self._make_room()

    def recommend(self, state: Any, step: int = 0) -> Any:
        """The best known action in this state at this step. It changes nothing."""
        obs, step = self._encode(state), _whole(step, "step", 0, self.spec.horizon - 1)
        if self._states is None:
            return self._actions.name(int(_recommend(self.learner, self.state, obs, step)))
        if self._table is None:  # a recommendation may plan, so it is made once for all states
            grid = self._states.size, self.spec.horizon
            self._table = np.asarray(_recommend_all(self.learner, self.state, *grid))
        return self._actions.name(int(self._table[step, obs]))

    @property
    def stopped(self) -> bool:
        """Whether the learner wants no more data. Further episodes then change nothing."""
        return bool(self.learner.stopped(self.state))

    def save(self, path: str | Path) -> None:
        """Write everything needed to go on, even in the middle of an episode."""
        spec = self.spec
        header = {
            "learner": catalog.learner_name(self.learner),
            "settings": settings.plain(self.learner),
            "spec": settings.plain(spec.replace(features=None, reward_bounds=None)),
            "states": self._states and (self._states.names or self._states.size),
            "actions": self._actions.names or self._actions.size,
            "sources": self._source_shapes.weight.shape,
            "sources_have": [
                x for x in ("step", "ratio") if getattr(self._source_shapes, x) is not None
            ],
            "progress": [self.seed, self.episodes, self.step, self._awaiting_outcome],
        }
        optional = {"features": spec.features, "reward_bounds": spec.reward_bounds}
        arrays = {name: np.asarray(x) for name, x in optional.items() if x is not None}
        arrays |= storage.named_leaves({"state": self.state, "rows": self._rows})
        storage.save(Path(path), arrays, {"agent": header})

    @classmethod
    def load(cls, path: str | Path, learner: Learner | None = None) -> Self:
        """An agent that `save` wrote. Give `learner` if it was a class of your own."""
        arrays, content = storage.load(Path(path))
        if (header := content.get("agent")) is None:
            raise UserError(f"{path} is not a saved agent.")
        if learner is None:
            if header["learner"] is None:
                raise UserError(f"{path} holds a learner of your own. Pass it as `learner`.")
            learner = migrations.stored_learner(
                content["format"], header["learner"], header["settings"]
            )
        optional = {name: arrays.get(name) for name in ("features", "reward_bounds")}
        spec = Spec(**header["spec"] | optional | {"obs_shape": tuple(header["spec"]["obs_shape"])})
        sources = jax.eval_shape(lambda: Transitions.empty(spec, tuple(header["sources"])))
        sources = sources.replace(
            step=sources.step if "step" in header["sources_have"] else None,
            ratio=sources.reward if "ratio" in header["sources_have"] else None,
        )
        agent = cls.__new__(cls)
        agent._states = header["states"] and _Numbering("state", header["states"])
        agent._actions = _Numbering("action", header["actions"])
        seed, episodes, step, awaiting_outcome = header["progress"]
        agent._begin(learner, spec, sources, seed, episodes)
        stored = storage.restore({"rows": agent._rows}, arrays)
        state = storage.section(arrays, "['state']")
        agent.state = migrations.stored_state(content["format"], learner, agent._template(), state)
        agent._rows = jax.tree.map(np.array, stored["rows"])
        agent.step, agent._awaiting_outcome = step, awaiting_outcome
        return agent

    def _encode(self, state: Any) -> np.ndarray:
        if self._states is not None:
            return np.asarray(self._states.number(state), np.int32)
        try:
            obs = np.asarray(state, self._rows.obs.dtype)
        except (TypeError, ValueError):
            obs = np.array(np.nan)
        if obs.shape != self.spec.obs_shape or not np.isfinite(obs).all():
            raise UserError(
                f"A state must be finite numbers of shape {self.spec.obs_shape}, not {state!r}."
            )
        return obs

    def _needed_capacity(self) -> int:
        """Enough for one more episode."""
        used = self.learner.slots_used(self.state)
        needed = 0 if used is None else int(used) + self.spec.horizon
        return grown_capacity(self.spec.capacity, needed)

    def _make_room(self) -> None:
        if (needed := self._needed_capacity()) > self.spec.capacity:
            self.spec = self.spec.replace(capacity=needed)
            self._restore(storage.named_leaves(self.state))

    def _template(self) -> Any:
        key = stream_key(self.seed, Stream.LEARNER)
        return jax.eval_shape(_init, self.learner, key, self.spec, self._source_shapes)

    def _restore(self, arrays: dict[str, Any]) -> None:
        self.state = jax.device_put(storage.restore(self._template(), arrays))


class _Numbering:
    """The user's states or actions, and the numbers that a learner knows them by."""

    def __init__(self, kind: str, given: Any) -> None:
        self.kind, self.names = kind, None
        if isinstance(given, numbers.Real | str):
            self.size = _whole(given, f"{kind}s", 1)
            return
        plain = [name.item() if isinstance(name, np.generic) else name for name in given]
        self.names = settings.checked(plain, tuple[str | int, ...], f"{kind}s")
        self.size, self._numbers = len(plain), {name: at for at, name in enumerate(self.names)}
        if len(self._numbers) != self.size or not self.size:
            raise UserError(f"{kind}s must list at least one name, and none twice.")

    def name(self, number: int) -> Any:
        if not 0 <= number < self.size:
            raise UserError(f"The learner chose {self.kind} {number}, which does not exist.")
        return number if self.names is None else self.names[number]

    def number(self, name: Any) -> int:
        name = name.item() if getattr(name, "shape", None) == () else name
        if self.names is None:
            return _whole(name, self.kind, 0, self.size - 1)
        if not isinstance(name, str | numbers.Real) or name not in self._numbers:
            raise UserError(f"{name!r} is not one of the agent's {self.kind}s.")
        return self._numbers[name]


class _Unmodelled(Env):
    """A live system, of which only the spec is known."""

    known: Spec

    @property
    def spec(self) -> Spec:
        return self.known


def _checked_spec(
    horizon: int,
    actions: _Numbering,
    states: _Numbering | None,
    obs_shape: Sequence[int] | None,
    by_stage: bool = False,
    reward_bounds: tuple[float, float] | None = None,
    features: ArrayLike | None = None,
) -> Spec:
    spec = Spec(
        _whole(horizon, "horizon", 1, 10_000),
        actions.size,
        states.size if states else None,
        settings.checked(obs_shape or (), tuple[int, ...], "obs_shape", limits={"least": 1}),
        settings.checked(by_stage, bool, "by_stage"),
        capacity=FIRST_CAPACITY,
    )
    if reward_bounds is not None:
        least, greatest = settings.checked(reward_bounds, tuple[float, float], "reward_bounds")
        if least > greatest:
            raise UserError(f"reward_bounds must be (least, greatest), not {reward_bounds}.")
        spec = spec.replace(reward_bounds=jnp.array([least, greatest]))
    if features is not None:
        table = np.asarray(features, float)
        if table.ndim != 2 or len(table) != spec.num_states or not np.isfinite(table).all():
            raise UserError("features must be finite, with one row for each state.")
        spec = spec.replace(features=jnp.asarray(table))
    return spec


def _whole(value: Any, name: str, least: int, most: int | None = None) -> int:
    return settings.checked(value, int, name, limits={"least": least, "most": most})


def _reward(value: Any) -> float:
    value = value.item() if getattr(value, "size", None) == 1 else value
    return settings.checked(float(value) if isinstance(value, bool) else value, float, "reward")


@jax.jit
def _init(learner: Learner, key: Array, spec: Spec, sources: Transitions) -> Any:
    # Strong types, as after loading from a file, so that one program serves every update.
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)), learner.init(key, spec, sources)
    )


@jax.jit(static_argnames="horizon")
def _act(
    learner: Learner, state: Any, obs: Array, seed: Array, episode: Array, h: Array, horizon: int
) -> Array:
    return learner.act(learner_keys(seed, episode, horizon)[h + 1], state, obs, h)


@jax.jit
def _update(
    learner: Learner, seed: Array, episode: Array, state: Any, rows: Transitions
) -> tuple[Any, Array]:
    rows = rows.replace(weight=rows.weight * ~learner.stopped(state))
    state = learner.update(learner_keys(seed, episode, len(rows.weight))[0], state, rows)
    return state, all_finite(state)


@jax.jit
def _recommend(learner: Learner, state: Any, obs: Array, h: Array) -> Array:
    return learner.recommend(state)(obs, h)


@jax.jit(static_argnames=("states", "horizon"))
def _recommend_all(learner: Learner, state: Any, states: int, horizon: int) -> Array:
    return policy_table(learner.recommend(state), states, horizon)
