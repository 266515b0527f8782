"""Density ratios of transitions that are learned from features: uLSIF, KLIEP and a classifier."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.learners.rwt.memory import Memory
from jaxrl_transfer.ops import density_ratio
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.kernels import Kernel, gram
from jaxrl_transfer.ops.ridge import FeatureRidge
from jaxrl_transfer.ops.scaling import Scaling, coordinates

ESTIMATORS = {
    "ulsif": density_ratio.ulsif,
    "kliep": density_ratio.kliep,
    "classifier": density_ratio.classifier,
}
LARGEST_RATIO = 20.0
BUMPS = 16
MOST_CONTEXT = 8
"""With more coordinates than this, the shift may depend on the action but not on the state."""
MOST_COORDINATES = 256


class LearnedRatio(PyTree):
    """One source's ratio, as a function of the surprise: how far a step is from the usual one.

    Attributes:
        drift: [A, d + 1, d] the source's mean step, as a linear function of the state.
        noise: [d] the scale of what that leaves.
        bumps: [BUMPS, d] surprises at which Gaussian features are centred.
    """

    method: str = static()
    scaling: Scaling
    drift: Array
    noise: Array
    bumps: Array
    coefficients: Array

    @classmethod
    def one(cls, method: str, spec: Spec) -> Self:
        """The ratio before any target data."""
        if spec.num_states and spec.features is None:
            raise UserError(f'ratio = "{method}" needs states with features. Use "counts".')
        row = Transitions.empty(spec, (1,))
        size = coordinates(spec.features, row.obs).shape[1]
        if size > MOST_COORDINATES:
            raise UserError(
                f'ratio = "{method}" serves up to {MOST_COORDINATES} coordinates, and this task '
                f'has {size}. Use "one".'
            )
        zeros, ones = jnp.zeros(size), jnp.ones(size)
        drift = jnp.zeros((spec.num_actions, size + 1, size))
        blank = cls(method, Scaling(zeros, ones), drift, ones, jnp.zeros((BUMPS, size)), zeros)
        count = jax.eval_shape(blank._features, spec, row).shape[1]
        return blank.replace(coefficients=jnp.zeros(count + 1).at[-1].set(method == "ulsif"))

    def __call__(self, spec: Spec, rows: Transitions) -> Array:
        """[N] the ratio of each row's transition."""
        score = density_ratio.linear(self.coefficients, self._features(spec, rows))
        return jnp.clip(score if self.method == "ulsif" else jnp.exp(score), 0, LARGEST_RATIO)

    def refit(
        self, spec: Spec, source: Transitions, target: Transitions, seen: Array, ridge: float
    ) -> Self:
        """Fitted afresh to drawn rows. The target's are drawn from `seen` observations."""
        fit = self._standardised_on(spec, source)
        source_weight, target_weight = density_ratio.matching_weights(
            fit._states(spec, source.obs),
            source.action,
            fit._states(spec, target.obs),
            target.action,
        )
        # Draws repeat rows, so they are worth fewer observations than there are of either.
        target_weight *= seen / (seen + len(target_weight))
        samples = fit._features(spec, source), source_weight, fit._features(spec, target)
        return fit.replace(coefficients=ESTIMATORS[self.method](*samples, target_weight, ridge))

    def _standardised_on(self, spec: Spec, rows: Transitions) -> Self:
        scaling = Scaling.of(coordinates(spec.features, rows.obs), jnp.ones(len(rows.action)))
        fit = self.replace(scaling=scaling, noise=jnp.ones_like(self.noise))
        states, steps = fit._steps(spec, rows)

        def drift(action: Array) -> Array:
            weight = (rows.action == action).astype(float)
            return FeatureRidge.fit(states, weight, 1e-3).solve(matmul(steps.T * weight, states)).T

        fit = fit.replace(drift=jax.vmap(drift)(jnp.arange(spec.num_actions)))
        surprise = fit._surprise(spec, rows)
        # Where steps are all but certain, what the drift leaves is its own error and not noise.
        variance = jnp.maximum((surprise**2).mean(0), 0.1 * (steps**2).mean(0))
        noise = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        return fit.replace(noise=noise, bumps=surprise[:BUMPS] / noise)

    def _states(self, spec: Spec, obs: Array) -> Array:
        return self.scaling(coordinates(spec.features, obs))

    def _steps(self, spec: Spec, rows: Transitions) -> tuple[Array, Array]:
        """States [N, d + 1] with a constant appended, and the steps [N, d] taken from them."""
        before, after = self._states(spec, rows.obs), self._states(spec, rows.next_obs)
        return jnp.pad(before, ((0, 0), (0, 1)), constant_values=1), after - before

    def _surprise(self, spec: Spec, rows: Transitions) -> Array:
        states, steps = self._steps(spec, rows)
        return (
            steps - matmul(states, self.drift)[rows.action, jnp.arange(len(steps))]
        ) / self.noise

    def _features(self, spec: Spec, rows: Transitions) -> Array:
        """The surprise, its products with the context, and bumps. All are bounded."""
        surprise = self._surprise(spec, rows)
        size = surprise.shape[1]
        context = spec.actions.features(rows.action) - 1 / spec.num_actions
        if size <= MOST_CONTEXT:
            context = jnp.hstack([context, self._states(spec, rows.obs).clip(-2, 2)])
        bounded = surprise.clip(-3, 3)
        # Scaled down, so that a shift that varies with the context takes more evidence.
        products = 0.2 * (bounded[:, :, None] * context[:, None]).reshape(len(bounded), -1)
        bumps = gram(Kernel(length=(size / 2) ** 0.5), surprise, self.bumps)
        return jnp.hstack([bounded, products, bumps])


def refit_ratios(
    ratios: LearnedRatio, bits: Array, spec: Spec, memory: Memory, ridge: float
) -> tuple[LearnedRatio, Array]:
    """Each source's ratio fitted afresh, and `Memory.ratio` from them.

    Random `bits` [3, N] draw N rows of the target, and 2N of each source.
    """
    target = memory.read(*memory.draw(bits[0], from_sources=False))

    def refit(table: Array, source: tuple[LearnedRatio, Array]) -> tuple[Array, LearnedRatio]:
        ratio, data_set = source
        rows = memory.read(*memory.draw_from(bits[1:].ravel(), memory.data_set == data_set))
        ratio = ratio.refit(
            spec, rows, target, memory.totals[0] * (memory.totals[data_set] > 0), ridge
        )
        return jnp.where(memory.data_set == data_set, ratio(spec, memory.rows), table), ratio

    assert memory.ratio is not None
    sets = 1 + jnp.arange(memory.sources, dtype=jnp.int32)
    return jax.lax.scan(refit, memory.ratio, (ratios, sets))[::-1]
