"""The contract that every learner keeps, as checks to run on your own.

Call `check_learner(MyLearner())`, or give each of `CHECKS` its own test. A check that does not
apply to a learner raises `unittest.SkipTest`, which test runners report as a skip.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.data import Transitions, stack
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import FixedTask, Learner, Source, Task
from jaxrl_transfer.core.runtime import in_32_bits
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.loop import growth
from jaxrl_transfer.loop.rollout import Stream, learner_key, rollout
from jaxrl_transfer.loop.run import Progress, Run
from jaxrl_transfer.loop.sources import Uniform
from jaxrl_transfer.ops.counts import MOST_DENSE_STATES

SHORT = 6
"""Episodes in a comparison: one flipped near-tie changes all that follows, so keep it short."""
CAPACITY = 4096


def tiny_task() -> Any:
    """Three states in a row. Left pays a little now; right pays more at the end, then ends."""

    def corridor(slip: float) -> TabularMDP:
        successor = [[[0, 0], [1, 0]], [[0, 1], [2, 1]], [[1, 2], [2, 2]]]
        reward = np.array([[0.05, 0.0], [0.0, 0.0], [0.0, 1.0]])[..., None]
        return TabularMDP.create(
            5,
            np.array(successor),
            np.array([1 - slip, slip]),
            reward,
            np.array([1.0, 0.0, 0.0]),
            terminated=reward == 1,
            reward_bounds=(0, 1),
            features=[[0], [1], [2]],
        )

    return FixedTask(corridor(0.1), stack([corridor(0.15)]))


def wide_task() -> Any:
    """Too many states for dense counts, and pairs with many successors, so that storage grows."""
    rng, states, reached = np.random.default_rng(0), MOST_DENSE_STATES + 1, 12
    mdp = TabularMDP.create(
        5,
        np.arange(reached),
        rng.dirichlet(np.full(reached, 10), (states, 2)),
        rng.random((states, 2, 1)),
        (np.arange(states) < reached) / reached,
        reward_bounds=(0, 1),
        features=rng.random((states, 2)),
    )
    return FixedTask(mdp, stack([mdp]))


class Trial:
    """A learner on a task, with the compiled programs that the checks share.

    Args:
        episodes: How long the learner may take to come within `tolerance` of the optimum.
        full_precision: Whether matrix products must avoid a GPU's TF32. A network's need not.
        seeds, unit_episodes: The runs, and their length, over which units are compared.
    """

    def __init__(
        self,
        learner: Learner,
        task: Task | None = None,
        source: Source | None = None,
        episodes: int = 400,
        tolerance: float = 0.05,
        full_precision: bool = True,
        seeds: int = 64,
        unit_episodes: int = 40,
    ) -> None:
        task = (task or tiny_task()).load()
        self.run = Run(learner, task, (source or Uniform(50)).load(task), 0)
        self.episodes, self.tolerance, self.full_precision = episodes, tolerance, full_precision
        self.seeds, self.unit_episodes = seeds, unit_episodes
        self.traces = 0
        self.start = jax.jit(Run.start, static_argnums=1)
        self._advance = jax.jit(self._counted_advance, static_argnums=4)

    def play(
        self, stop: int, run: Run | None = None, progress: Any = None, capacity: int = CAPACITY
    ) -> tuple[Progress, dict[str, Array]]:
        """Play up to episode `stop`, from the start or from `progress`."""
        run = jax.tree.map(jnp.asarray, run or self.run)
        progress = progress or self.start(run, capacity)
        # Strong types, as after loading from a file, so that one program serves every call.
        progress = jax.tree.map(np.asarray, progress)
        return self._advance(run, progress, np.int32(progress.played), np.int32(stop), capacity)

    def _counted_advance(
        self, run: Run, progress: Progress, episode: Array, stop: Array, capacity: int
    ) -> tuple[Progress, dict[str, Array]]:
        self.traces += 1
        progress, _, scores = run.advance(progress, episode, stop, stop[None], capacity)
        return progress, scores

    @functools.cached_property
    def two_lanes(self) -> Any:
        """A short run of two seeds under `vmap`, traced."""
        lanes = jax.vmap(lambda seed: _short_run(self.run.replace(seed=seed)))
        return jax.jit(lanes).trace(jnp.array([5, 0]))

    @functools.cached_property
    def update(self) -> Callable[..., Any]:
        return jax.jit(self.run.learner.update)

    @functools.cached_property
    def episode(self) -> Callable[[Any, Array], tuple[Array, Transitions]]:
        """The update key and the rows of one numbered episode from a state."""
        run = self.run

        def play(state: Any, number: Array) -> tuple[Array, Transitions]:
            target, _ = run.environments()
            return learner_key(run.seed, number), rollout(
                run.key(Stream.ENVIRONMENT, number),
                target,
                lambda obs, h: run.learner.act(learner_key(run.seed, number, h + 1), state, obs, h),
            )

        return jax.jit(play)


def state_keeps_its_shape(trial: Trial) -> None:
    before = jax.eval_shape(lambda run: run.start(CAPACITY).state, trial.run)
    after = trial.play(SHORT)[0].state
    chex.assert_trees_all_equal_shapes_and_dtypes(before, after)


def scan_equals_python_loop(trial: Trial) -> None:
    state = trial.start(jax.tree.map(jnp.asarray, trial.run), CAPACITY).state
    for number in range(1, SHORT + 1):
        state = jax.tree.map(np.asarray, state)
        key, rows = trial.episode(state, jnp.int32(number))
        state = trial.update(key, state, rows)
    _assert_close(state, trial.play(SHORT)[0].state)


def lane_equals_lone_run(trial: Trial) -> None:
    lanes = trial.two_lanes.lower().compile()(jnp.array([5, 0]))[0]
    _assert_close(jax.tree.map(lambda x: x[1], lanes), trial.play(SHORT)[0])


def resuming_changes_nothing(trial: Trial) -> None:
    half, _ = trial.play(SHORT)
    resumed = trial.play(2 * SHORT, progress=storage.restore(half, storage.named_leaves(half)))
    jax.tree.map(np.testing.assert_array_equal, resumed, trial.play(2 * SHORT))


def more_capacity_changes_nothing(trial: Trial) -> None:
    """A run that starts nearly full and is then given room equals one that always had it."""
    learner = trial.run.learner

    def grows(run: Run) -> bool:
        state = jax.eval_shape(lambda run: run.start(CAPACITY).state, run)
        return jax.eval_shape(learner.slots_used, state) is not None

    if not grows(trial.run) and not grows((trial := Trial(learner, wide_task())).run):
        raise SkipTest("Its storage does not grow.")
    run = jax.tree.map(jnp.asarray, trial.run)
    roomy = trial.start(run, CAPACITY)
    tight = int(growth.slots_needed(learner, roomy.state, 2 * run.slots_an_episode()))
    grown = growth.grown(trial.play(SHORT, capacity=tight)[0], roomy)
    _assert_close(trial.play(2 * SHORT, progress=grown)[1], trial.play(2 * SHORT)[1])


def padding_changes_nothing(trial: Trial) -> None:
    state = jax.tree.map(np.asarray, trial.play(SHORT)[0].state)
    key, rows = trial.episode(state, jnp.int32(SHORT + 1))
    kept = jnp.arange(len(rows.weight)) < 2
    rows = rows.replace(weight=rows.weight * kept)
    scrambled = rows.replace(
        action=jnp.where(kept, rows.action, rows.action == 0),
        reward=jnp.where(kept, rows.reward, 99.0),
        terminated=rows.terminated ^ ~kept,
    )

    def outcome(rows: Transitions) -> Any:
        """Scores, not states, are compared: a buffer may keep padding that it never reads."""
        progress = trial.play(SHORT)[0].replace(state=trial.update(key, state, rows))
        return trial.play(2 * SHORT, progress=progress)[1]

    _assert_close(outcome(rows), outcome(scrambled))


def changed_leaf_does_not_retrace(trial: Trial) -> None:
    """New numbers need no new program, so a float is static only if it cannot be traced."""
    learner = trial.run.learner
    trial.play(1)
    traces = trial.traces
    nudged = jax.tree.map(lambda x: x * 0.9 if isinstance(x, float) else x, learner)
    trial.play(2, trial.run.replace(learner=nudged, seed=1))
    assert trial.traces == traces
    values = {field.name: getattr(learner, field.name) for field in dataclasses.fields(learner)}
    for field in dataclasses.fields(learner):
        if field.metadata.get("static") and isinstance(values[name := field.name], float):
            as_leaf = {"__annotations__": {name: float}, name: dataclasses.field(kw_only=True)}
            loosened = type("Loosened", (type(learner),), as_leaf)(**values)
            with contextlib.suppress(TypeError):  # as JAX raises where it needs the number itself
                jax.eval_shape(_short_run, trial.run.replace(learner=loosened))
                raise AssertionError(f"{name} changes no shape or code path. Drop its static=True.")


def seeds_differ(trial: Trial) -> None:
    first, second = (trial.play(SHORT, trial.run.replace(seed=seed))[0].state for seed in (0, 1))
    assert not jax.tree.all(jax.tree.map(np.array_equal, first, second))


def lowers_for_a_gpu(trial: Trial) -> None:
    """No host callback, which would stall the device, and no product at reduced precision."""
    text = trial.two_lanes.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert not trial.full_precision or all("[HIGHEST, HIGHEST]" in line for line in products)


def keeps_to_allowed_actions(trial: Trial) -> None:
    """With the prize forbidden, and going back from the middle, it finds the best that is left."""
    base = tiny_task()
    allowed = jnp.array([[1, 1], [0, 1], [1, 0]], bool)
    task = FixedTask(
        base.target.replace(allowed=allowed), base.sources.replace(allowed=allowed[None])
    )
    masked = Trial(trial.run.learner, task, episodes=trial.episodes)
    if not trial.run.learner.heeds_allowed:
        with np.testing.assert_raises_regex(UserError, "forbids some actions"):
            masked.play(1)
        return
    _, scores = masked.play(trial.episodes)  # a forbidden action fails the run
    assert not scores["failed"][0] and scores["gap"][0] <= 0.05, scores


def units_do_not_matter(trial: Trial) -> None:
    """For a learner that says so: other units leave its regret within 15%, if no episode ends."""
    if not trial.run.learner.is_unit_free:
        raise SkipTest("It does not claim to be free of units.")
    base = tiny_task()

    def in_units(scale: float, offset: float) -> Task:
        def convert(mdp: Any) -> TabularMDP:
            endless = jnp.zeros_like(mdp.terminated)
            reward = scale * mdp.reward + offset
            return mdp.replace(reward=reward, terminated=endless, reward_bounds=None)

        return FixedTask(convert(base.target), convert(base.sources))

    endless = Trial(trial.run.learner, in_units(1, 0), Uniform(5))

    def regret(scale: float, offset: float) -> Any:
        run = endless.run.replace(task=in_units(scale, offset))
        runs = [endless.play(trial.unit_episodes, run.replace(seed=x)) for x in range(trial.seeds)]
        return np.mean([scores["regret"] for _, scores in runs]) / scale

    usual = regret(1, 0)
    for units in ((1, -1000), (1e4, 1e5), (1e-3, 0)):
        np.testing.assert_allclose(regret(*units), usual, 0.15, err_msg=f"{units=}")


def solves_the_task(trial: Trial) -> None:
    _, scores = trial.play(trial.episodes)
    assert scores["episode"][0] == trial.episodes and not scores["failed"][0]
    assert scores["gap"][0] <= trial.tolerance, f"the gap is {scores['gap'][0]}"


CHECKS = (
    state_keeps_its_shape,
    scan_equals_python_loop,
    lane_equals_lone_run,
    resuming_changes_nothing,
    more_capacity_changes_nothing,
    padding_changes_nothing,
    changed_leaf_does_not_retrace,
    seeds_differ,
    lowers_for_a_gpu,
    keeps_to_allowed_actions,
    units_do_not_matter,
    solves_the_task,
)


@in_32_bits
def check_learner(learner: Learner, **trial_settings: Any) -> None:
    """Run each check that applies, raising `AssertionError` at the first failure. See `Trial`."""
    trial = Trial(learner, **trial_settings)
    for check in CHECKS:
        with contextlib.suppress(SkipTest):
            check(trial)


def _short_run(run: Run) -> tuple[Any, ...]:
    stop = jnp.int32(SHORT)
    return run.advance(run.start(CAPACITY), jnp.int32(0), stop, stop[None], CAPACITY)


def _assert_close(actual: Any, expected: Any) -> None:
    for (path, got), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(got, wanted, 2e-3, 2e-4, err_msg=jax.tree_util.keystr(path))
