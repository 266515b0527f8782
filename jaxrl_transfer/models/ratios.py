"""Density ratios of transitions that are learned from features: uLSIF, KLIEP and a classifier."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.models.memory import Memory, coordinates, moments, spread
from jaxrl_transfer.ops import density_ratio
from jaxrl_transfer.ops.kernels import Kernel, gram
from jaxrl_transfer.ops.ridge import FeatureRidge, matmul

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
        centre, scale: [d] standardise states.
        drift: [A, d + 1, d] the source's mean step, as a linear function of the state.
        noise: [d] the scale of what that leaves.
        bumps: [BUMPS, d] surprises at which Gaussian features are centred.
    """

    method: str = static()
    centre: Array
    scale: Array
    drift: Array
    noise: Array
    bumps: Array
    coefficients: Array

    @classmethod
    def one(cls, method: str, spec: Spec, memory: Memory) -> Self:
        """The ratio before any target data."""
        if spec.num_states and spec.features is None:
            raise UserError(f'ratio = "{method}" needs states with features. Use "counts".')
        size = coordinates(spec.features, memory.obs[:1]).shape[1]
        if size > MOST_COORDINATES:
            raise UserError(
                f'ratio = "{method}" serves up to {MOST_COORDINATES} coordinates, and this task '
                f'has {size}. Use "one".'
            )
        zeros, ones = jnp.zeros(size), jnp.ones(size)
        drift = jnp.zeros((spec.num_actions, size + 1, size))
        blank = cls(method, zeros, ones, drift, ones, jnp.zeros((BUMPS, size)), zeros)
        count = blank._features(spec, memory, jnp.zeros(1, jnp.int32)).shape[1]
        return blank.replace(coefficients=jnp.zeros(count + 1).at[-1].set(method == "ulsif"))

    def __call__(self, spec: Spec, memory: Memory, slot: Array) -> Array:
        """[N] the ratio of the transitions in these slots."""
        score = density_ratio.linear(self.coefficients, self._features(spec, memory, slot))
        return jnp.clip(score if self.method == "ulsif" else jnp.exp(score), 0, LARGEST_RATIO)

    def refit(self, bits: Array, spec: Spec, memory: Memory, data_set: Array, ridge: float) -> Self:
        """Fitted afresh. Random `bits` [3, N] draw N target rows, and 2N from this source."""
        _, target = memory.draw(bits[0], 0, 0)
        _, source = memory.draw(bits[1:].ravel(), data_set, data_set)
        fit = self._standardised_on(spec, memory, source)
        source_weight, target_weight = density_ratio.matching_weights(
            fit._states(spec, memory.obs[source]),
            memory.action[source],
            fit._states(spec, memory.obs[target]),
            memory.action[target],
        )
        # Draws repeat rows, so they are worth fewer observations than there are of either.
        seen = memory.totals[0] * (memory.totals[data_set] > 0)
        coefficients = ESTIMATORS[self.method](
            fit._features(spec, memory, source),
            source_weight,
            fit._features(spec, memory, target),
            target_weight * seen / (seen + len(target)),
            ridge,
        )
        return fit.replace(coefficients=coefficients)

    def _standardised_on(self, spec: Spec, memory: Memory, slot: Array) -> Self:
        ones = jnp.ones(len(slot))
        mean, variance = moments(coordinates(spec.features, memory.obs[slot]), ones)
        fit = self.replace(centre=mean, scale=spread(mean, variance), noise=jnp.ones_like(mean))
        states, steps = fit._steps(spec, memory, slot)

        def drift(action: Array) -> Array:
            weight = ones * (memory.action[slot] == action)
            sums = matmul(steps.T * weight, states)
            return jax.vmap(FeatureRidge.fit(states, weight, 1e-3).solve)(sums).T

        fit = fit.replace(drift=jax.vmap(drift)(jnp.arange(spec.num_actions)))
        surprise = fit._surprise(spec, memory, slot)
        # Where steps are all but certain, what the drift leaves is its own error and not noise.
        variance = jnp.maximum((surprise**2).mean(0), 0.1 * (steps**2).mean(0))
        noise = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        return fit.replace(noise=noise, bumps=surprise[:BUMPS] / noise)

    def _states(self, spec: Spec, obs: Array) -> Array:
        return (coordinates(spec.features, obs) - self.centre) / self.scale

    def _steps(self, spec: Spec, memory: Memory, slot: Array) -> tuple[Array, Array]:
        """States [N, d + 1] with a constant appended, and the steps [N, d] taken from them."""
        before, after = (self._states(spec, obs[slot]) for obs in (memory.obs, memory.next_obs))
        return jnp.pad(before, ((0, 0), (0, 1)), constant_values=1), after - before

    def _surprise(self, spec: Spec, memory: Memory, slot: Array) -> Array:
        states, steps = self._steps(spec, memory, slot)
        usual = matmul(states, self.drift)[memory.action[slot], jnp.arange(len(slot))]
        return (steps - usual) / self.noise

    def _features(self, spec: Spec, memory: Memory, slot: Array) -> Array:
        """The surprise, its products with the context, and bumps. All are bounded."""
        surprise = self._surprise(spec, memory, slot)
        size = surprise.shape[1]
        context = jax.nn.one_hot(memory.action[slot], spec.num_actions) - 1 / spec.num_actions
        if size <= MOST_CONTEXT:
            context = jnp.hstack([context, self._states(spec, memory.obs[slot]).clip(-2, 2)])
        bounded = surprise.clip(-3, 3)
        # Scaled down, so that a shift that varies with the context takes more evidence.
        products = 0.2 * (bounded[:, :, None] * context[:, None]).reshape(len(slot), -1)
        bumps = gram(Kernel(length=(size / 2) ** 0.5), surprise, self.bumps)
        return jnp.hstack([bounded, products, bumps])
