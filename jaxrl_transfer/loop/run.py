"""One learner on one task, from a seed to its scores. Everything here can be traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Learner, Source, Stretch, Task
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.core.runtime import in_32_bits
from jaxrl_transfer.core.sizes import check_product, check_spec
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.loop.rollout import Stream, learner_key, policy_value, rollout, stream_key
from jaxrl_transfer.ops.device.lanes import any_lane, by_device, when


def all_finite(tree: Any, xp: Any = jnp) -> Array:
    return xp.array([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def check_actions(learner: Learner, spec: Spec) -> None:
    if bool(spec.num_actions) == (spec.action_bounds is not None):
        raise UserError("The task's Spec must give either num_actions or action_bounds.")
    if not spec.num_actions and not learner.takes_continuous_actions:
        raise UserError(
            f"This task has continuous actions, which {type(learner).__name__} cannot take. Use "
            '"residual", or put them on a grid with action_levels.'
        )
    if spec.allowed is not None and not learner.heeds_allowed:
        raise UserError(
            f"This task forbids some actions. {type(learner).__name__} must choose among "
            "`spec.allowed`, as with `ops.masked_argmax`, and then set `heeds_allowed = True`."
        )


class Total(PyTree):
    """A compensated sum: plain float32 is off by 1% after a million additions."""

    rounded: Array
    error: Array

    def add(self, term: Array) -> "Total":
        corrected = term + self.error
        rounded = self.rounded + corrected
        return Total(rounded, corrected - (rounded - self.rounded))


class Progress(PyTree):
    """All that a run carries between episodes, apart from the episode number."""

    state: Any
    played: Array
    samples: Array
    reward: Total
    regret: Total


Position = tuple[Progress, Array]
"""A run's progress, and the episodes behind it."""


class Run(PyTree):
    """A learner, a loaded task and source, and the seed that they share."""

    learner: Learner
    task: Task
    source: Source | None
    seed: ArrayLike

    def key(self, stream: Stream, episode: ArrayLike = 0) -> Array:
        return stream_key(self.seed, stream, episode)

    def environments(self) -> tuple[Env, Env | None]:
        return jax.tree.map(jnp.asarray, self.task.build(self.key(Stream.TASK)))

    def equipped(self) -> "Run":
        """With a learner that has any simulator which the source gives."""
        simulation = self.source and self.source.simulation(self.environments()[1])
        learner = simulation and self.learner.with_simulator(simulation)
        return self.replace(learner=learner or self.learner)

    def collected(self) -> Transitions:
        """The source rows that the run starts with, which are the same for every learner."""
        target, sources = self.environments()
        if self.source is None:
            return Transitions.empty(target.spec, (0, 0))
        return self.source.collect(self.key(Stream.SOURCE), sources)

    def source_data(self, episode: Array | None = None) -> Transitions | None:
        """The learner's first source rows, or those that arrive with `episode`."""
        if episode is None:
            return self._for_learner(self.collected())
        key, sources = self.key(Stream.SOURCE, episode), self.environments()[1]
        rows = self.source.collect_more(key, sources, episode) if self.source else None
        return self._for_learner(rows) if rows else None

    def _for_learner(self, rows: Transitions) -> Transitions:
        if self.source is None or not self.learner.uses_known_ratio:
            return rows
        return rows.replace(ratio=_known_ratio(*self.environments(), rows))

    def slots_an_episode(self) -> int:
        """The most storage that one episode can take, with the source rows that come with it."""
        more, spec = jax.eval_shape(
            lambda run: (run.source_data(jnp.int32(1)), run.environments()[0].spec), self
        )
        return spec.horizon + (0 if more is None else more.weight.size)

    def most_slots(self, episodes: int) -> int:
        """Storage that cannot fill in this many episodes."""
        return (
            jax.eval_shape(Run.source_data, self).weight.size + episodes * self.slots_an_episode()
        )

    def start(self, capacity: int, collected: Transitions | None = None) -> Progress:
        """The run before its first episode, with this many slots of growing storage."""
        spec = self.environments()[0].spec.replace(capacity=capacity)
        if not spec.num_states and not spec.obs_shape:
            raise UserError("The task's Spec must give num_states, or obs_shape for vectors.")
        check_spec(spec)
        check_actions(self.learner, spec)
        sources = self._for_learner(collected or self.collected())
        state = self.equipped().learner.init(self.key(Stream.LEARNER), spec, sources)
        zero = Total(jnp.zeros(()), jnp.zeros(()))
        return Progress(state, jnp.int32(0), jnp.int32(0), zero, zero)

    def advance(
        self, progress: Progress, episode: Array, until: Array, checkpoints: Array, capacity: int
    ) -> tuple[Progress, Array, dict[str, Array]]:
        """Go on from `episode` to `until`, or until storage is nearly full.

        Returns the new progress, the episode reached, and scores [C] for the rising `checkpoints`
        [C]; those past the episode reached are zero. Under `vmap`, leave the three counters
        unbatched: the loops then stay plain loops.
        """
        self = self.equipped()
        target, _ = self.environments()
        margin = self.slots_an_episode()
        plan = target.plan() if isinstance(target, TabularMDP) else None
        shortfall = None if plan is None else plan.values[..., None] - plan.q

        def has_room(progress: Progress) -> Array:
            used = self.learner.slots_used(progress.state)
            return jnp.bool_(True) if used is None else ~any_lane(used + margin > capacity)

        def learning(progress: Progress) -> Array:
            return any_lane(~self.learner.stopped(progress.state))

        def to_checkpoint(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            progress, episode, index, scores = carry
            stop = jnp.minimum(checkpoints[index], until)
            progress, episode = self._play_while(
                lambda now, episode: (episode < stop) & has_room(now) & learning(now),
                (progress, episode),
                target,
                shortfall,
            )
            episode = jnp.where(learning(progress), episode, stop)
            row = self._score(progress, episode, target, plan)
            scores = jax.tree.map(lambda column, x: column.at[index].set(x), scores, row)
            return progress, episode, index + (episode == checkpoints[index]), scores

        def unfinished(carry: tuple[Any, ...]) -> Array:
            progress, episode, index, _ = carry
            can_go_on = has_room(progress) | ~learning(progress)
            return (episode < until) & (index < len(checkpoints)) & can_go_on

        row = jax.eval_shape(self._score, progress, episode, target, plan)
        scores = jax.tree.map(lambda x: jnp.zeros(len(checkpoints), x.dtype), row)
        progress, episode, _, scores = jax.lax.while_loop(
            unfinished, to_checkpoint, (progress, episode, jnp.int32(0), scores)
        )
        return progress, episode, scores

    def _play_while(
        self, going: Callable[..., Array], first: Position, target: Env, shortfall: Array | None
    ) -> Position:
        """Play episodes until `going` fails or, on an accelerator, the learner changes phase."""

        @jax.named_scope("episodes")  # by which a profile, or a count of kernels, finds them
        def loop(at: Position, update: Any, holds: Callable[[Any], Any]) -> Position:
            return jax.lax.while_loop(
                lambda at: going(*at) & holds(at[0].state),
                lambda at: (self._play(at[0], at[1] + 1, update, target, shortfall), at[1] + 1),
                at,
            )

        def plainly(at: Position) -> Position:
            return loop(at, self.learner.update, lambda state: True)

        def through(stretch: Stretch, at: Position) -> Position:
            progress, episode = loop(at, stretch.update, lambda s: ~any_lane(~stretch.holds(s)))
            if finish := stretch.finish:
                key, state = (
                    learner_key(self.seed, episode),
                    progress.state,
                )
                left = (episode > at[1]) & ~stretch.holds(state)
                progress = progress.replace(state=when(left, lambda: finish(key, state), state))
            return progress, episode

        def in_stretches(at: Position) -> Position:
            for stretch in stretches:
                at = through(stretch, at)

            def mixed(state: Any) -> Array:
                return jnp.array([any_lane(~stretch.holds(state)) for stretch in stretches]).all()

            return loop(at, self.learner.update, mixed)

        stretches = self.learner.stretches
        return (
            by_device(first, cpu=plainly, accelerator=in_stretches) if stretches else plainly(first)
        )

    def _play(
        self, progress: Progress, episode: Array, update: Any, target: Env, shortfall: Array | None
    ) -> Progress:
        learner, state = self.learner, progress.state
        rows = rollout(
            self.key(Stream.ENVIRONMENT, episode),
            target,
            lambda obs, h: learner.act(learner_key(self.seed, episode, h + 1), state, obs, h),
        )
        # A lane that has stopped still rolls out beside the others, but its rows count for nothing.
        playing = ~learner.stopped(state)
        rows = rows.replace(weight=rows.weight * playing)
        if (more := self.source_data(episode)) is not None:
            state = learner.add_sources(state, more.replace(weight=more.weight * playing))
        regret = 0 if shortfall is None else shortfall[rows.step, rows.obs, rows.action]
        updated = update(learner_key(self.seed, episode), state, rows)
        if jax.tree.structure(updated) != jax.tree.structure(state):  # type: ignore[operator]
            raise UserError("update must return a state with the same structure as init's.")
        return Progress(
            updated,
            progress.played + playing,
            progress.samples + rows.weight.sum(dtype=jnp.int32),
            progress.reward.add((rows.weight * rows.reward).sum()),
            progress.regret.add((rows.weight * regret).sum().astype(float)),
        )

    def _score(
        self, progress: Progress, episode: Array, target: Env, plan: Any
    ) -> dict[str, Array]:
        # Keyed by episodes played, so that a stopped learner's rows stay frozen.
        value_key, diagnostics_key = jax.random.split(self.key(Stream.EVALUATION, progress.played))
        value = policy_value(value_key, target, self.learner.recommend(progress.state))
        optimal = regret = jnp.full((), jnp.nan)
        if isinstance(target, TabularMDP):
            optimal, regret = (target.start * plan.values[0]).sum(), progress.regret.rounded
        scores = {
            "episode": episode,
            "played": progress.played,
            "samples": progress.samples,
            "reward": progress.reward.rounded,
            "reward_error": progress.reward.error,
            "value": value,
            "regret": regret,
            "gap": jnp.maximum(optimal - value, 0),
            "optimal_value": optimal,
            "failed": ~all_finite((progress, value)),
        }
        if (bounds := target.spec.reward_bounds) is not None:  # an episode may end at any step
            scores["least_value"] = jnp.minimum(bounds[0], target.spec.horizon * bounds[0])
            scores["greatest_value"] = jnp.maximum(bounds[1], target.spec.horizon * bounds[1])
        diagnostics = self.learner.diagnostics(diagnostics_key, progress.state)
        if taken := sorted(diagnostics.keys() & {*scores, "return", "seed", "learner"}):
            raise UserError(f"A diagnostic cannot be named {taken[0]!r}: a score has that name.")
        return scores | diagnostics


def _known_ratio(target: Env, sources: Env | None, rows: Transitions) -> Array:
    if sources is None:
        raise UserError("A known density ratio needs the source tasks, and this task has none.")

    def ratio(source: Env, row: Transitions) -> Array:
        h = jnp.int32(0) if row.step is None else row.step
        edge = row.obs, row.action, row.next_obs, h
        log_ratio = target.log_density(*edge) - source.log_density(*edge)
        return jnp.where(row.weight > 0, jnp.exp(log_ratio), 1)

    return jax.vmap(jax.vmap(ratio, (None, 0)))(sources, rows)


def with_returns(scores: dict[str, Any], xp: Any = jnp) -> dict[str, Any]:
    """Replace running sums [..., C] by `return`, the mean since the checkpoint before.

    `xp` is the array module: `jax.numpy` when tracing, or NumPy for stored scores.
    """
    scores = dict(scores)
    played, reward, error = (
        xp.diff(scores.pop(name), prepend=0) for name in ("played", "reward", "reward_error")
    )
    return scores | {"return": xp.where(played > 0, (reward + error) / played.clip(1), xp.nan)}


def spaced_checkpoints(checkpoints: int | Sequence[int], episodes: int) -> np.ndarray:
    """Rising episode numbers that end at `episodes`: this many, or these ones."""
    if isinstance(checkpoints, int):
        count = min(checkpoints, episodes)
        return np.arange(1, count + 1) * episodes // count
    return np.array(sorted({*(at for at in checkpoints if at < episodes), episodes}))


@in_32_bits
def run(
    learner: Learner,
    task: Task,
    source: Source | None = None,
    *,
    seed: ArrayLike = 0,
    episodes: int,
    checkpoints: int | Sequence[int] = 50,
) -> tuple[Any, dict[str, Array]]:
    """Train one learner on one task, giving its last state and a curve [C] for each score.

    `jit` it, and `vmap` it over the seed or over any setting that is not static. Storage is sized
    for the worst case, so long runs on large tasks are faster through `run_sweep`.
    """
    if isinstance(seed, int) and not 0 <= seed < 2**31:
        raise UserError(f"A seed must be from 0 to {2**31 - 1}, not {seed}.")
    check_product(2**31 - 1, episodes=episodes)
    if episodes < 1 or np.min(checkpoints, initial=1) < 1:
        raise UserError("episodes and checkpoints must be at least 1.")
    task = task.load()
    lane = Run(learner, task, source and source.load(task), seed)
    if lane.source:
        lane.source.check(learner, task)
    stops = jnp.asarray(spaced_checkpoints(checkpoints, episodes), jnp.int32)
    return _run(lane, stops, min(lane.most_slots(episodes), 2**31 - 1))


@jax.jit(static_argnames="capacity")
def _run(lane: Run, stops: Array, capacity: int) -> tuple[Any, dict[str, Array]]:
    progress, _, scores = lane.advance(
        lane.start(capacity), jnp.int32(0), stops[-1], stops, capacity
    )
    return progress.state, with_returns(scores)
