"""A one-step model of a task with vector states: a baseline from sources, plus a correction.

States are columns [d, N] in the task's own units. The K = d + 1 outputs are the change of each
coordinate, then the reward.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.models.approximator import Examples
from jaxrl_transfer.models.endings import NEVER, Endings
from jaxrl_transfer.models.regression import Inputs, Regression, taken
from jaxrl_transfer.models.reservoir import Reservoir
from jaxrl_transfer.models.scaling import Scaling
from jaxrl_transfer.ops import sampling
from jaxrl_transfer.ops.lanes import when
from jaxrl_transfer.ops.ridge import matmul

MEAN = np.zeros(1, np.int32)
"""As `draws`, the posterior mean alone."""


class Frame(PyTree):
    """The units and range of some data.

    Attributes:
        states, outputs: Their moments, [d] and [K].
        least, greatest: [K] of each coordinate, then of the reward.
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
        values = jnp.stack([jnp.c_[obs, rows.reward] for obs in (rows.obs, rows.next_obs)])
        least, greatest = (
            jnp.where(seen.any(), sign * jnp.where(seen, sign * values, -jnp.inf).max((0, 1)), 0)
            for sign in (-1, 1)
        )
        # Next states, since the first ones of short episodes may all be the same.
        both = Scaling.of(jnp.c_[rows.next_obs, _outputs(rows).T], rows.weight)
        states, outputs = (Scaling(both.mean[at], both.variance[at]) for at in np.s_[:size, size:])
        return cls(states, outputs, least, greatest, (rows.terminated & seen[:, 0]).any())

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
        return world.replace(regression=regression.replace(noise=world._expected_noise()))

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
            Examples(inputs, labels, rows.weight * kept), regression_key, effort
        )

        steps = rows.obs.T, jax.nn.one_hot(rows.action, self.actions, axis=0), rows.next_obs.T
        endings = when(
            frame.ends,
            lambda: self.endings.fit(
                endings_key,
                self._standard(*steps),
                rows.terminated,
                rows.weight,
                self._odds(*steps),
            ),
            self.endings,
        )
        return self.replace(regression=regression, endings=endings, rows=rows.weight.sum())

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
        return self.outcome(uniform, points, action, outputs, self.ending_reward(draws)[0])

    def outcome(
        self, uniform: Array, points: Array, action: Array, outputs: Array, ending_reward: Array
    ) -> Step:
        """The step whose predicted `outputs` [K, N] are known, from `uniform` draws [K, N]."""
        noise = self.noise[:-1, None] * sampling.normal(uniform[:-1])
        # Some room beyond the data, where the target may go, but not enough to overflow.
        least, greatest = self.frame.least[:-1, None], self.frame.greatest[:-1, None]
        room = greatest - least
        moved = jnp.clip(points + outputs[:-1] + noise, least - room, greatest + room)
        ended = uniform[-1] < self.ending_chance(points, action, moved)
        return Step(moved, self.plausible(outputs[-1] + ended * ending_reward), ended)

    def plausible(self, reward: Array) -> Array:
        """Kept to the range seen, so that a plan cannot live on an extrapolated reward."""
        return jnp.clip(reward, self.frame.least[-1], self.frame.greatest[-1])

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
