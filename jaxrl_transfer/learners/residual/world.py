"""A one-step model of a task with vector states: a baseline from sources, plus a correction.

States are columns [d, N] in the task's own units. The K = d + 1 outputs are the change of each
coordinate, then the reward.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.learners.residual.regression import Inputs, Regression, taken
from jaxrl_transfer.learners.residual.reservoir import Reservoir
from jaxrl_transfer.learners.residual.termination import NEVER, Endings
from jaxrl_transfer.models.approximator import Examples
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.device.lanes import when
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.scaling import Scaling

MEAN: Any = np.zeros(1, np.int32)
"""As `draws`, the posterior mean alone."""


class Frame(PyTree):
    """The units and range of some data.

    Attributes:
        states, outputs: Their moments, [d] and [K].
        least, greatest: [K] limits on each coordinate, then on the reward, for imagined steps.
            `World` sets those of the reward.
        ends: Whether any episode ended.
    """

    states: Scaling
    outputs: Scaling
    least: Array
    greatest: Array
    ends: Array

    @classmethod
    def of(cls, rows: Transitions) -> Self:
        seen, size = (rows.weight > 0)[:, None], rows.obs.shape[1]
        # Next states, since the first ones of short episodes may all be the same.
        both = Scaling.of(jnp.c_[rows.next_obs, _outputs(rows).T], rows.weight)
        states, outputs = (Scaling(both.mean[at], both.variance[at]) for at in np.s_[:size, size:])

        limits = jnp.where(seen.any(), _extent(rows.next_obs, seen, 0), 0)
        # A limit that was reached exactly, from different places, is a wall. Past any other there
        # is room, where the target may go.
        first, last = _extent(rows.obs, seen & (rows.next_obs == limits[:, None]), 1)
        room = jnp.where(first < last, 0, limits[1] - limits[0] + states.unit)
        least, greatest = jnp.pad(limits + room * jnp.array([[-1], [1]]), [(0, 0), (0, 1)])
        return cls(states, outputs, least, greatest, (rows.terminated & seen[:, 0]).any())

    def inside(self, points: Array) -> Array:
        """States [..., d, N] kept to their limits."""
        return jnp.clip(points, self.least[:-1, None], self.greatest[:-1, None])

    def wall(self, points: Array) -> Array:
        """[d, N] 1 at an upper limit and -1 at a lower one, where a step was cut short; else 0."""
        return 1 * (points >= self.greatest[:-1, None]) - (points <= self.least[:-1, None])

    def plausible(self, reward: Array) -> Array:
        return jnp.clip(reward, self.least[-1], self.greatest[-1])

    def standard(self, points: Array) -> Array:
        return (points - self.states.mean[:, None]) / self.states.unit[:, None]


class Step(NamedTuple):
    points: Array  # [d, N] the next states
    reward: Array  # [N]
    ended: Array  # [N]


class World(PyTree):
    """A source's baseline is itself a `World`, with no baselines, fitted on that source alone.

    The correction's hints are each baseline's drift (its mean over actions) and each baseline's
    effect of the action. A few rows can then say that a motor is weaker or wired backwards, or that
    a source is of no use.

    Attributes:
        baselines: Stacked [M], or None.
        rows: The visits that it was fitted on. A baseline with none is ignored.
    """

    frame: Frame
    regression: Regression
    endings: Endings
    baselines: "World | None"
    rows: Array

    @classmethod
    def create(
        cls, frame: Frame, actions: int, landmarks: int, draws: int, baselines: Self | None = None
    ) -> Self:
        """The mean of the baselines, with nothing fitted."""
        outputs = len(frame.least)
        sources, dimensions = 0 if baselines is None else len(baselines.rows), outputs - 1
        # Hints come in the order (drift or effect, source, output), then whether the step ended.
        own = np.tile(np.eye(outputs, dtype=bool), sources)
        ended = np.where(np.arange(outputs) == dimensions, 3, -1)
        groups = np.c_[np.where(own, 0, 2), np.where(own, 1, 2), ended]
        regression = Regression(
            tuple(map(tuple, groups.tolist())),
            (0.1, 1.0, 1e-4, 1.0),
            dimensions,
            jnp.full(dimensions, dimensions**0.5, float),
            jnp.zeros((dimensions, landmarks)),
            jnp.zeros((1 + draws, actions, outputs, 1 + dimensions + landmarks)),
            jnp.zeros((1 + draws, *groups.shape)),
            jnp.zeros(outputs),
        )
        world = cls(
            frame, regression, Endings.create(dimensions, actions), baselines, jnp.zeros(())
        )
        return world.replace(
            frame=world._with_reward_limits(jnp.zeros(0), jnp.zeros(0, bool)),
            regression=regression.replace(noise=world._expected_noise()),
        )

    def fit(self, key: Array, data: Reservoir, frame: Frame, effort: ArrayLike = 1.0) -> Self:
        """Fitted afresh to `data`, in the units of `frame`. See `Regression.fit` for `effort`."""
        self = self.replace(frame=frame)
        regression_key, endings_key = sampling.split(key)
        rows, kept = data.sample()
        base, hints = self._baseline(rows.obs.T, MEAN)
        base, hints = (taken(x[0], rows.action) for x in (base, hints))
        base = base.at[-1].add(rows.terminated * self._baseline_ending_reward(MEAN))
        inputs = Inputs(
            frame.standard(rows.obs.T), rows.action, jnp.vstack([hints, rows.terminated])
        )
        labels = (_outputs(rows) - base) / frame.outputs.unit[:, None]
        regression = self.regression.replace(noise=self._expected_noise()).fit(
            Examples(inputs, labels, rows.weight * kept),
            regression_key,
            effort,
            jnp.pad(frame.wall(rows.next_obs.T), [(0, 1), (0, 0)]),
        )

        steps = rows.obs.T, jax.nn.one_hot(rows.action, self.actions, axis=0), rows.next_obs.T
        endings = when(
            frame.ends,
            lambda: self.endings.fit(endings_key, self._standard(*steps), rows, self._odds(*steps)),
            self.endings,
        )
        rewards = base[-1] + regression.predict(inputs)[-1] * frame.outputs.unit[-1]
        frame = self._with_reward_limits(rewards, rows.weight > 0)
        return type(self)(frame, regression, endings, self.baselines, rows.weight.sum())

    @property
    def actions(self) -> int:
        return self.regression.weights.shape[-3]

    @property
    def draws(self) -> int:
        """Posterior draws are numbered from 1 to this. Number 0 is the posterior mean."""
        return self.regression.weights.shape[-4] - 1

    @property
    def noise(self) -> Array:
        """[K] the deviation of each output around its prediction."""
        return self.regression.noise * self.frame.outputs.unit

    def predict(self, points: Array, draws: Array = MEAN) -> Array:  # type: ignore[assignment]
        """[n, A, K, N] the outputs of a step that does not end, in each of `draws` [n]."""
        base, hints = self._baseline(points, draws)
        return base + self._correction(points, hints, draws)

    def correction(self, points: Array, draws: Array = MEAN) -> Array:  # type: ignore[assignment]
        """[n, A, K, N] the part of `predict` that the baselines' mean does not give."""
        return self._correction(points, self._baseline(points, draws)[1], draws)

    def ending_reward(self, draws: Array = MEAN) -> Array:  # type: ignore[assignment]
        """[n] what an ending adds to its step's reward."""
        own = self.regression.gains[draws, -1, -1] * self.frame.outputs.unit[-1]
        return self._baseline_ending_reward(draws) + own

    def ending_chance(self, points: Array, action: Array, next_points: Array) -> Array:
        """[N]"""
        steps = points, jax.nn.one_hot(action, self.actions, axis=0), next_points
        odds = self._odds(*steps) + self.endings(*self._standard(*steps))
        return jnp.where(self.frame.ends, jax.nn.sigmoid(jnp.clip(odds, -30, 30)), 0)

    def step(self, key: Array, points: Array, action: Array, draw: ArrayLike = 0) -> Step:
        """A random step from each state, in one posterior draw. Its reward is the expected one."""
        draws = jnp.reshape(draw, 1)
        outputs = taken(self.predict(points, draws)[0], action)
        uniform = sampling.uniforms(key, outputs.shape)(0)
        luck = sampling.normal(uniform[:-1]), uniform[-1]
        return self.outcome(*luck, points, action, outputs, self.ending_reward(draws)[0])

    def outcome(
        self,
        normal: Array,
        uniform: Array,
        points: Array,
        action: Array,
        outputs: Array,
        ending_reward: Array,
    ) -> Step:
        """The step with predicted `outputs` [K, N], given `normal` [d, N] and `uniform` [N]."""
        moved = self.frame.inside(points + outputs[:-1] + self.noise[:-1, None] * normal)
        ended = uniform < self.ending_chance(points, action, moved)
        return Step(moved, self.frame.plausible(outputs[-1] + ended * ending_reward), ended)

    def _with_reward_limits(self, fitted: Array, seen: Array) -> Frame:
        """The frame, with the range of these rewards [N] and the baselines'.

        A plan would gladly live on a reward that is only extrapolation, or noise.
        """
        if (others := self.baselines) is not None:
            fitted = jnp.concatenate(
                [fitted, others.frame.least[:, -1], others.frame.greatest[:, -1]]
            )
            seen = jnp.concatenate([seen, others.rows > 0, others.rows > 0])
        least, greatest = jnp.where(seen.any(), _extent(fitted, seen, 0), 0)
        frame = self.frame
        return frame.replace(
            least=frame.least.at[-1].set(least), greatest=frame.greatest.at[-1].set(greatest)
        )

    def _standard(self, points: Array, chosen: Array, moved: Array) -> tuple[Array, Array, Array]:
        return self.frame.standard(points), chosen, self.frame.standard(moved)

    def _correction(self, points: Array, hints: Array, draws: Array) -> Array:
        own = self.regression.every_action(self.frame.standard(points), draws)
        if self.baselines is not None:
            own += matmul(self.regression.gains[draws, None, :, :-1], hints)
        return own * self.frame.outputs.unit[:, None]

    def _mixed(self, values: Array, otherwise: ArrayLike) -> Array:
        """The mean of `values` [M, ...] over the baselines that have data."""
        assert self.baselines is not None
        used = (self.baselines.rows > 0).reshape(-1, *[1] * (values.ndim - 1))
        mean = jnp.where(used, values, 0).sum(0) / jnp.maximum(used.sum(), 1)
        return jnp.where(used.any(), mean, otherwise)

    def _baseline(self, points: Array, draws: Array) -> tuple[Array, Array]:
        """The baselines' mean prediction [n, A, K, N], and the hints [n, A, 2 M K, N]."""
        centre, unit = self.frame.outputs.mean[:, None], self.frame.outputs.unit[:, None]
        shape = len(draws), self.actions, len(centre), points.shape[1]
        if self.baselines is None:
            return jnp.broadcast_to(centre, shape), jnp.zeros((*shape[:2], 0, shape[3]))
        each = jax.vmap(lambda world: world.predict(points, draws))(self.baselines)
        used = (self.baselines.rows > 0).reshape(-1, 1, 1, 1, 1)
        standard = jnp.where(used, (each - centre) / unit, 0)
        drift = jnp.broadcast_to(standard.mean(2, keepdims=True), standard.shape)
        return self._mixed(each, centre), jnp.concatenate([*drift, *(standard - drift)], 2)

    def _baseline_ending_reward(self, draws: Array) -> Array:
        if self.baselines is None:
            return jnp.zeros(len(draws))
        return self._mixed(jax.vmap(lambda world: world.ending_reward(draws))(self.baselines), 0)

    def _odds(self, points: Array, chosen: Array, moved: Array) -> Array:
        """[N] the baselines' log odds of an ending, small enough for the target to overturn."""
        if self.baselines is None:
            return jnp.full(points.shape[1], NEVER)
        steps = points, chosen.argmax(0), moved
        chance = self._mixed(jax.vmap(lambda w: w.ending_chance(*steps))(self.baselines), 0)
        return jnp.clip(jax.scipy.special.logit(chance), NEVER, -NEVER)

    def _expected_noise(self) -> Array:
        """[K] in standard units, before any data of its own."""
        if self.baselines is None:
            return jnp.full(len(self.frame.least), 0.01, float)
        unit = self.frame.outputs.unit
        return self._mixed(jax.vmap(lambda world: world.noise)(self.baselines) / unit, 0.01)


def _outputs(rows: Transitions) -> Array:
    return jnp.vstack([(rows.next_obs - rows.obs).T, rows.reward])


def _extent(values: Array, counted: Array, axis: int) -> Array:
    """[2, ...] the least and the greatest of the values that are counted."""
    least = jnp.where(counted, values, jnp.inf).min(axis, initial=jnp.inf)
    return jnp.stack([least, jnp.where(counted, values, -jnp.inf).max(axis, initial=-jnp.inf)])
