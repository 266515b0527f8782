"""Where policies are trained and tried: in the corrected model, or in the corrected simulator."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.core.simulator import Simulation
from jaxrl_transfer.core.stages import stage
from jaxrl_transfer.learners.residual import tuning
from jaxrl_transfer.learners.residual.baseline import by_ending
from jaxrl_transfer.learners.residual.correction import nearness
from jaxrl_transfer.learners.residual.model import Member, Model
from jaxrl_transfer.learners.residual.policy import Actor, nearest_states
from jaxrl_transfer.learners.residual.reservoir import Rows, joined, spread_evenly, task_actions
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import Scaling, coordinates

STARTS = 1024
"""Stored states of each kind from which imagined episodes begin."""
MARGIN = 0.05
"""How far past the data's range an imagined state may go, as a share of that range."""
LONGEST_IMAGINED = 200


class Lanes(NamedTuple):
    """N episodes under way. Each member of the model has an equal run of them."""

    obs: Any
    step: Any
    copies: Any = None


class World(PyTree):
    spec: Spec
    model: Model

    @property
    def on_host(self) -> bool:
        return False

    def open(self, key: Array, count: int) -> Lanes:
        """About this many lanes, each at the start of an episode."""
        raise NotImplementedError

    def step(self, key: Array, lanes: Lanes, action: Any, own: Any) -> tuple[Lanes, Rows, Any]:
        """From actions as features and as the task's `own`: the steps, and which were cut short."""
        raise NotImplementedError

    def for_scoring(self) -> Self:
        """With whole episodes, and nothing added to their rewards."""
        return self

    def _lanes(self, count: int) -> int:
        return count + -count % len(self.model.members.context)


class Imagined(World):
    """Each lane follows one member's mean. It halts where they disagree more than on the data.

    Attributes:
        starts: [3 STARTS, d] first states, then any of the real system's, then any of the sources'.
        limits: [2, d + 1] on the coordinates, and on the reward of a step that goes on.
        ending_limits: [2] on an ending's reward. Infinite if none was seen.
        usual_doubt: The members' disagreement that 1% of stored rows exceed, if it is not tiny.
        halting_reward: What a halt pays: a poor reward for ever, or the worst ending if less.
    """

    starts: Array
    limits: Array
    ending_limits: Array
    usual_doubt: Array
    halting_reward: Array
    caution: Any
    is_scoring: Any = False

    @classmethod
    def of(
        cls, spec: Spec, model: Model, real: Rows, others: Rows | None, discount: Any, caution: Any
    ) -> Self:
        known = real if others is None else joined(real, others)
        firsts, is_real = (
            known.weight * known.first,
            jnp.arange(len(known.weight)) < len(real.weight),
        )
        kinds = firsts, known.weight * is_real, known.weight * ~is_real
        picks = [spread_evenly(jnp.where(x.any(), x, known.weight), STARTS) for x in kinds]
        sample = known.take(jnp.concatenate(picks))
        seen = known.weight > 0
        states = _extent(jnp.vstack([known.obs, known.next_obs]), jnp.tile(seen, 2)[:, None])
        states += MARGIN * (states - states[::-1])
        rewards = _extent(known.reward, seen & ~known.terminated)
        endings = _extent(known.reward, known.terminated)
        usual = Scaling.of(known.reward, known.weight)
        doubt = jnp.quantile(_doubt(model, model.reached(sample)), 0.99).clip(tuning.NOISE_FLOOR)
        halting = jnp.minimum((usual.mean - jnp.sqrt(usual.variance)) / (1 - discount), endings[0])
        # With nothing to gain or to lose, there is no reason to stay near the data.
        caution *= (rewards[0] < rewards[1]) | known.terminated.any()
        limits = jnp.c_[states, jnp.where(jnp.isfinite(rewards), rewards, 0)]
        return cls(spec, model, sample.obs, limits, endings, doubt, halting, caution)

    def for_scoring(self) -> Self:
        return self.replace(is_scoring=True)

    def open(self, key: Array, count: int) -> Lanes:
        picks = sampling.bits(key, (self._lanes(count),)) % STARTS
        return Lanes(self.starts[picks], jnp.zeros(len(picks), jnp.int32))

    def step(self, key: Array, lanes: Lanes, action: Any, own: Any) -> tuple[Lanes, Rows, Any]:
        model, spec, count = self.model, self.spec, len(action)
        ending, halting, restart, kind, pick = sampling.uniforms(key, (5, count))(0)
        rows = _rows(lanes.obs, action, jnp.zeros(count), lanes.obs, ending < 0, jnp.ones(count))
        every = model.reached(rows)
        free = every[jnp.arange(count) * len(every) // count, jnp.arange(count)]
        reached = jnp.clip(free, *self.limits[:, :-1])

        def outcome(member: Member, _: Any, rows: Rows, ending: Array) -> tuple[Array, Array]:
            odds, rewards = model.judged(member, rows, rows.next_obs)
            ended = (ending < jax.nn.sigmoid(odds)) & jnp.isfinite(self.ending_limits[0])
            rows = rows._replace(reward=by_ending(ended, rewards), terminated=ended)
            return rows.reward + model.added_reward(member, rows, rows.next_obs), ended

        reward, ended = _by_member(model, outcome, rows._replace(next_obs=reached), ending)
        reward = jnp.clip(
            reward, *jnp.where(ended, self.ending_limits[:, None], self.limits[:, -1:])
        )
        # Running through the data's edge is a doubt too. Drifting against it is not.
        overrun = (jnp.abs(free - reached) / model.baseline.units.change.unit).max(1)
        excess = _doubt(model, every) / self.usual_doubt - 1 + overrun
        halted = (halting < 2 * self.caution * excess) & ~ended & ~jnp.bool_(self.is_scoring)
        reward, ended = jnp.where(halted, self.halting_reward, reward), ended | halted
        if spec.num_states:
            reached = coordinates(spec.features, nearest_states(spec, reached))
        cut = (restart * min(spec.horizon, LONGEST_IMAGINED) < 1) & ~jnp.bool_(self.is_scoring)
        # Half of the episodes begin at a first state.
        start = (STARTS * (jnp.floor(4 * kind - 1).clip(0) + pick)).astype(jnp.int32)
        obs = jnp.where((ended | cut)[:, None], self.starts[start], reached)
        rows = rows._replace(reward=reward, next_obs=reached, terminated=ended)
        return lanes._replace(obs=obs), rows, cut


class Simulated(World):
    """Each lane has a copy of the simulator, whose steps may then be corrected.

    Attributes:
        spread: How far the copies' parameters lie from their member's, beyond its own doubt.
        working: [M, P] parameters with which the simulator has run; None to take any.
    """

    simulation: Simulation
    spread: Any
    working: Array | None = None
    is_corrected: bool = static(default=False)

    @property
    def on_host(self) -> bool:
        return self.simulation.on_host

    def parameters(self, key: Array, count: int) -> Array:
        return _parameters(key, self.model.members, self.spread, self._lanes(count))

    def open(self, key: Array, count: int) -> Lanes:
        unit = self.parameters(key, count)
        if self.working is not None:
            lanes = self.opened(key, unit)
            action = task_actions(self.spec, jnp.zeros((len(unit), self.model.baseline.actions)))
            _, obs, reward, *_ = self.simulation.step(key, lanes.copies, action)
            unit = _replace_failed(unit, obs, reward, self.working)
        return self.opened(key, unit)

    def opened(self, key: Array, unit: Array) -> Lanes:
        copies, obs = self.simulation.open(key, unit)
        return Lanes(obs, np.zeros(len(unit), np.int32), copies)

    def step(self, key: Array, lanes: Lanes, action: Any, own: Any) -> tuple[Lanes, Rows, Any]:
        simulation, xp = self.simulation, np if self.on_host else jnp
        copies, reached, reward, ended, cut = simulation.step(key, lanes.copies, own)
        ran = xp.isfinite(lanes.obs + reached).all(1) & xp.isfinite(reward)
        rows = _rows(lanes.obs, action, reward, reached, ended, ran.astype(np.float32))
        if self.is_corrected:
            moved, reward = map(xp.asarray, _corrected(self.model, rows, simulation.can_set_obs))
            rows = rows._replace(next_obs=moved, reward=reward)
            copies = simulation.set_obs(copies, moved) if simulation.can_set_obs else copies
        cut = cut | (lanes.step + 1 >= self.spec.horizon) | ~ran
        copies, obs = simulation.reset(key, copies, rows.next_obs, ended | cut)
        return Lanes(obs, xp.where(ended | cut, 0, lanes.step + 1), copies), rows, cut

    def reached(self, key: Array, rows: Rows) -> Array:
        """[E, N, d] where the simulator takes each row, with each member's parameters."""
        simulation, contexts = self.simulation, self.model.members.context

        def step(copies: Any, row: tuple[Any, ...]) -> tuple[Any, Any]:
            key, obs, action, wanted = row
            if self.on_host and not wanted:
                return copies, obs
            copies = simulation.reset(key, copies, obs, np.ones(len(contexts), bool))[0]
            return simulation.step(key, simulation.set_obs(copies, obs), action)[:2]

        own = task_actions(self.spec, rows.action)
        shared = (x[:, None].repeat(len(contexts), 1) for x in (rows.obs, own))
        inputs = _keys(key, len(own)), *shared, rows.weight > 0
        return _scan(self.on_host, step, self.opened(key, contexts).copies, inputs)[1].swapaxes(
            0, 1
        )


def play(
    key: Array, world: World, actor: Actor, lanes: Lanes, steps: int, noise: Any
) -> tuple[Lanes, Rows, Array]:
    """The lanes after so many steps, their rows [T, N], and which of those were cut short.

    Args:
        noise: Multiplies the policy's own.
    """
    return (_play if world.on_host else _play_compiled)(key, world, actor, lanes, steps, noise)


def _play(
    key: Array, world: World, actor: Actor, lanes: Lanes, steps: int, noise: Any
) -> tuple[Lanes, Rows, Array]:
    def step(lanes: Lanes, inputs: tuple[Array, Array]) -> tuple[Lanes, tuple[Rows, Array]]:
        chosen: Any = _act(world.spec, actor, lanes.obs, inputs[1], noise)
        chosen = map(np.asarray, chosen) if world.on_host else chosen
        drawn, action, own = chosen
        after, rows, cut = world.step(inputs[0], lanes, action, own)
        return after, (rows._replace(action=drawn, first=lanes.step == 0), cut)

    inputs = _luck(key, (steps, len(lanes.obs), len(actor.params[1])))
    lanes, (rows, cut) = _scan(world.on_host, step, lanes, inputs)
    return lanes, _cleared(rows), cut


_play_compiled = stage("steps")(_play)


def _scan(on_host: bool, step: Any, carry: Any, inputs: Any) -> Any:
    if not on_host:
        return jax.lax.scan(step, carry, inputs)
    outputs = []
    for row in zip(*map(np.asarray, inputs), strict=True):
        carry, output = step(carry, row)
        outputs.append(output)
    return carry, jax.tree.map(lambda *x: np.stack(x), *outputs)


@stage()
def _cleared(rows: Rows) -> Rows:
    return jax.vmap(Rows.cleared)(rows)


@stage()
def _act(spec: Spec, actor: Actor, obs: Array, uniform: Array, noise: Any) -> tuple[Array, ...]:
    drawn = actor.draw(spec, obs, uniform, noise)
    return drawn, drawn.clip(-1, 1), task_actions(spec, drawn)


def _keys(key: Array, count: int) -> Array:
    """As plain numbers, which Python can read as cheaply as JAX."""
    return sampling.bits(key, (count, 2))


@stage("shape")
def _luck(key: Array, shape: tuple[int, int, int]) -> tuple[Array, Array]:
    hold = np.resize(tuning.HOLDS, shape[1])
    steps, lanes = jnp.arange(shape[0])[:, None], jnp.arange(shape[1])
    return _keys(key, shape[0]), sampling.uniforms(key, shape)(1)[steps // hold * hold, lanes]


@stage("count")
def _parameters(key: Array, members: Member, spread: Any, count: int) -> Array:
    context, doubt = (x.repeat(count // len(x), 0) for x in (members.context, members.doubt))
    low, high = (jnp.clip(context + side * (spread + doubt), -1, 1) for side in (-1, 1))
    return low + (high - low) * sampling.uniforms(key, context.shape)(2)


@stage()
def _replace_failed(unit: Array, obs: Array, reward: Array, working: Array) -> Array:
    nearest = working[((unit[:, None] - working) ** 2).sum(2).argmin(1)]
    return jnp.where((jnp.isfinite(obs).all(1) & jnp.isfinite(reward))[:, None], unit, nearest)


@stage("moves")
def _corrected(model: Model, rows: Rows, moves: bool) -> tuple[Array, Array]:
    def correct(member: Member, network: Any, rows: Rows) -> tuple[Array, Array]:
        reached = rows.next_obs
        if moves:
            added = model.change(member, network, rows)[1]
            reached += model.baseline.units.change.unit * added
            # The simulator paid for where it went. Further from there, the judge knows better.
            went, put = (model.judged(member, rows, x)[1][:, 0] for x in (rows.next_obs, reached))
            rows = rows._replace(reward=put + (rows.reward - went) * nearness((added**2).mean(1)))
        return reached, rows.reward + model.added_reward(member, rows, reached)

    return _by_member(model, correct, rows)


def _by_member(model: Model, function: Any, *lanes: Any) -> Any:
    """`function(member, network, *lanes)` on each member's own run of the lanes."""
    members = len(model.members.context)
    runs = jax.tree.map(lambda x: x.reshape(members, len(x) // members, *x.shape[1:]), lanes)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), model.each(function, *runs))


def _rows(obs: Any, action: Any, reward: Any, reached: Any, ended: Any, weight: Any) -> Rows:
    return Rows(obs, action, reward, reached, ended, weight, obs[:, :0], ended, reward)


def _doubt(model: Model, reached: Array) -> Array:
    return (reached.std(0) / model.baseline.units.change.unit).mean(1) + 1e-9


def _extent(values: Array, counted: Array) -> Array:
    """[2, ...] the least and the greatest of the values that are counted."""
    least = values.min(0, where=counted, initial=jnp.inf)
    return jnp.stack([least, values.max(0, where=counted, initial=-jnp.inf)])
