"""Bayesian regression on a state and an action, whose freedom the evidence decides.

Each output is a sum of groups of features: a constant, a constant for each action, the state, a
smooth function of it, a smooth function for each action, and any hints that the caller gives. Every
group has its own prior variance in every output, set by the marginal likelihood (MacKay's updates).
A group that the data does not need shrinks to nothing, so that a simple change takes few rows.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.grouped_ridge import GroupedRidge, updated_variances
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.learners.residual import landmarks
from jaxrl_transfer.models.approximator import Approximator, Examples
from jaxrl_transfer.ops.device import linear_algebra, sampling
from jaxrl_transfer.ops.device.blocks import block_sum
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.kernels import squared_distance
from jaxrl_transfer.ops.ridge import FeatureRidge, least_noise, nystrom_map

PILOT = 1024
"""The first rows, on which landmarks and length scales are chosen."""
LEAST_VARIANCE = 1e-6
"""Of the noise, for labels in standard units. Float32 sums resolve no less."""
OUTLIER = 4.0
"""A row that misses by more than this many typical misses counts as if it missed by this many."""
PASSES = 3
EVIDENCE_STEPS = 5
OWN_GROUPS = 5


class Inputs(PyTree):
    """Attributes:
    points: [d, N] states in standard units.
    hints: [E, N] further features, each of which is expected to need a coefficient near 1 or 0.
    """

    points: Array
    action: Array
    hints: Array


class Regression(Approximator):
    """K outputs, with D posterior draws after the mean on the first axis of the coefficients.

    Attributes:
        hint_groups: [K][E] each hint's group in each output, from 0; -1 leaves it out.
        hint_variances: The prior variance from which each of those groups starts.
        robust: The first outputs, whose rare large misses are discounted. A jump that no smooth
            function fits, as at a wall, would otherwise bend the fit everywhere.
        lengths: [d] of the kernel.
        landmarks: [d, L]
        weights: [1 + D, A, K, 1 + d + L] on a constant, the state, and a bump at each landmark.
        gains: [1 + D, K, E] on the hints.
        noise: [K] the deviation of what is left unexplained. Before a fit, the guess at it.
    """

    hint_groups: tuple[tuple[int, ...], ...] = static()
    hint_variances: tuple[float, ...] = static()
    robust: int = static()
    lengths: Array
    landmarks: Array
    weights: Array
    gains: Array
    noise: Array

    def fit(
        self,
        examples: Examples,
        key: Array | None = None,
        effort: ArrayLike = 1.0,
        cut_off: ArrayLike = 0,
    ) -> Self:
        """From labels [K, N] in standard units and weights [N], in random order, padding last.

        Args:
            effort: The share of the search for length scales to make, from the present ones.
            cut_off: [K, N] 1 where a label is only a lower bound, and -1 where it is an upper one.
        """
        choice_key, search_key, draw_key = sampling.split(
            jax.random.key(0) if key is None else key, 3
        )
        pilot = _pilot(examples)
        scaled, count = pilot.inputs.points / self.lengths[:, None], self.landmarks.shape[1]
        chosen = landmarks.choose(choice_key, scaled, pilot.weight > 0, count)
        moves = _length_moves(len(self.lengths))
        trials = jnp.ceil(effort * len(moves) / 2).astype(jnp.int32)
        first = jnp.where(
            jnp.less(effort, 1), sampling.bits(search_key, ()) % len(moves), 0
        ).astype(jnp.int32)
        shape = *self.gains.shape[1::-1], sum(self._sizes) + self.gains.shape[-1]
        draws, guess = sampling.normal(sampling.uniforms(draw_key, shape)(0)), self.noise**2
        posterior = jax.vmap(_posterior, (None, None, None, 0, 0, 0, 0, 0))

        def refit(number: Array, carry: tuple[Self, Examples]) -> tuple[Self, Examples]:
            fit, weighted = carry
            weight = weighted.weight
            fit = fit._searched(_pilot(weighted), moves, first + number * trials, trials)
            whitener = fit._whitener()
            moment, sums, squares = fit._moments(whitener, weighted)
            coefficients, variance = posterior(
                self.hint_variances,
                moment,
                weight.sum(),
                sums,
                squares,
                self._groups(),
                guess,
                draws,
            )
            fit = fit._collapsed(whitener, coefficients.swapaxes(0, 1))
            fit = fit.replace(noise=jnp.sqrt(variance))
            predicted = fit.predict(examples.inputs)
            beyond = cut_off * (predicted - examples.labels) > 0
            labels = jnp.where(beyond, predicted, examples.labels)
            misses = jnp.abs(labels - predicted)
            counted = jnp.where(number == 0, examples.weight, weight)  # bounds may be most rows
            typical = 1.25 * matmul(misses, counted) / jnp.maximum(counted.sum(), 1e-9)
            size = (misses / (typical[:, None] + 1e-3))[: self.robust].max(0, initial=OUTLIER)
            return fit, Examples(examples.inputs, labels, examples.weight * (OUTLIER / size) ** 2)

        # Bounds hardly count until there is a fit to say what lies beyond them.
        bounded = jnp.broadcast_to(cut_off, examples.labels.shape).any(0)
        exact = examples.replace(weight=examples.weight * jnp.where(bounded, 1e-6, 1))
        start = self.replace(landmarks=chosen * self.lengths[:, None]), exact
        return jax.lax.fori_loop(0, PASSES, refit, start)[0]

    def predict(self, inputs: Inputs) -> Array:
        every = self.every_action(inputs.points, jnp.zeros(1, jnp.int32))[0]
        return taken(every, inputs.action) + matmul(self.gains[0], inputs.hints)

    def every_action(self, points: Array, draws: Array) -> Array:
        """[n, A, K, N] all but the hints' part, in each of `draws` [n]. Draw 0 is the mean."""
        weights, rows = self.weights[draws], 1 + len(points)
        flat = weights.reshape(-1, weights.shape[-1])
        total = matmul(flat[:, rows:], self._bumps(points)) + matmul(flat[:, 1:rows], points)
        return (total + flat[:, :1]).reshape(*weights.shape[:-1], -1)

    def _bumps(self, points: Array) -> Array:
        return landmarks.bumps(*(x / self.lengths[:, None] for x in (self.landmarks, points)))

    def _whitener(self) -> Array:
        """[L, L] turns bumps into features of unit prior. Feature j uses the first j + 1 alone."""
        # By differences: the rounding of `bumps` could leave this matrix indefinite.
        scaled = self.landmarks.T / self.lengths
        return nystrom_map(landmarks.kernel(squared_distance(scaled[:, None], scaled))).T

    @property
    def _sizes(self) -> list[int]:
        """Of the groups that are not hints, in the order of `_features`."""
        (dimensions, count), actions = self.landmarks.shape, self.weights.shape[1]
        return [1, actions, dimensions, count, actions * max(count // 3 // actions, 1)]

    def _features(self, whitener: Array, inputs: Inputs) -> Array:
        actions = self.weights.shape[1]
        chosen = jax.nn.one_hot(inputs.action, actions, axis=0)
        smooth = matmul(whitener, self._bumps(inputs.points))
        by_action = jax.lax.collapse(chosen[:, None] * smooth[: self._sizes[-1] // actions], 0, 2)
        one = jnp.ones_like(chosen[:1])
        return jnp.vstack([one, chosen, inputs.points, smooth, by_action, inputs.hints])

    def _groups(self) -> Array:
        """[K, G, F] whether each feature is in each group."""
        own = np.repeat(np.arange(OWN_GROUPS), self._sizes)
        hints = np.array(self.hint_groups, int)
        group = np.c_[np.tile(own, (len(hints), 1)), np.where(hints < 0, -1, OWN_GROUPS + hints)]
        return jax.nn.one_hot(group, OWN_GROUPS + len(self.hint_variances), axis=1)

    def _moments(self, whitener: Array, examples: Examples) -> tuple[Array, Array, Array]:
        """Weighted sums of features times features [F, F], labels times features, and labels²."""

        def sums(block: Examples) -> tuple[Array, Array, Array]:
            features = self._features(whitener, block.inputs)
            weighted, squares = (features * block.weight).T, block.weight * block.labels**2
            return matmul(features, weighted), matmul(block.labels, weighted), squares.sum(1)

        return block_sum(sums, examples, examples.weight)

    def _searched(self, pilot: Examples, moves: Array, first: Array, trials: Array) -> Self:
        """After trying some of the `moves` on the lengths, keeping each that is clearly better."""
        rows = pilot.weight.sum()
        scale = np.repeat([3, 3, 3, 1, 0.3, 3], [*self._sizes, self.gains.shape[-1]])

        def evidence(lengths: Array) -> Array:
            """With one prior for all outputs, each taking the noise level that suits it best."""
            candidate = self.replace(lengths=lengths)
            moment, sums, squares = candidate._moments(candidate._whitener(), pilot)
            moment, sums = scale[:, None] * moment * scale, scale * sums

            def at(ridge: Array) -> Array:
                fit = FeatureRidge.from_moment(moment, ridge)
                left = squares - (fit.whiten(sums) ** 2).sum(1) / ridge
                left = jnp.maximum(left, 0) + 1e-5 * squares + LEAST_VARIANCE * (rows + 1)
                return -(rows * jnp.log(left) + fit.information_gain) / 2

            return jax.lax.map(at, jnp.array([1e-4, 1e-2, 1.0])).max(0).sum()

        def attempt(trial: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            move = jnp.where(trial < 0, 1, moves[(first + trial) % len(moves)])
            lengths = jnp.clip(best[0] * move, 0.1, 100)
            score = evidence(lengths)
            better = score > best[1] + 2
            return jnp.where(better, lengths, best[0]), jnp.where(better, score, best[1])

        start = self.lengths, jnp.float32(-jnp.inf)
        return self.replace(lengths=jax.lax.fori_loop(-1, trials, attempt, start)[0])

    def _collapsed(self, whitener: Array, coefficients: Array) -> Self:
        """With `coefficients` [1 + D, K, F] turned into weights on the bumps themselves."""
        one, each, linear, smooth, by_action, gains = jnp.split(
            coefficients, np.cumsum(self._sizes), -1
        )
        by_action = by_action.reshape(*each.shape, -1)
        smooth = matmul(smooth, whitener)[:, :, None]
        smooth += matmul(by_action, whitener[: by_action.shape[-1]])
        linear = jnp.repeat(linear[:, :, None], each.shape[-1], 2)
        weights = jnp.concatenate([(one + each)[..., None], linear, smooth], -1)
        return self.replace(weights=weights.swapaxes(1, 2), gains=gains)


def taken(values: Array, action: Array) -> Array:
    """[..., K, N] each column's own action, from `values` [..., A, K, N]."""
    chosen = jnp.arange(values.shape[-3])[:, None, None] == action
    return jnp.where(chosen, values, 0).sum(-3)


def _posterior(
    hint_variances: tuple[float, ...],
    moment: Array,
    rows: Array,
    sums: Array,
    squares: Array,
    groups: Array,
    guess: Array,
    draws: Array,
) -> tuple[Array, Array]:
    """One output's coefficients [1 + D, F] and noise variance. `guess` counts as one row."""
    size = squares / jnp.maximum(rows, 1) + LEAST_VARIANCE
    # Where groups explain the data equally, as they do in a few rows, the hints win. What is
    # expected of them counts as one coefficient, so they stay in doubt until the data settles them.
    expected = jnp.append(jnp.full(OWN_GROUPS, size / 100), jnp.array(hint_variances))
    belief = np.where(np.arange(len(groups)) < OWN_GROUPS, 0.01, 1.0)

    def improve(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        priors, noise, _ = carry
        # No coefficient is known better than rounding allows, so that the matrix always factors.
        rounding = least_noise(len(moment), jnp.diagonal(moment)) / noise
        prior = matmul(priors, groups)
        prior /= 1 + prior * rounding
        fit = GroupedRidge.fit(moment / noise, sums / noise, prior, linear_algebra)
        shrunk = (fit.mean**2 / jnp.where(prior > 0, prior, 1)).sum()
        left = jnp.maximum(squares - (fit.mean * sums).sum() - noise * shrunk, 0)
        priors = updated_variances(*fit.evidence(groups), expected, belief)
        noise = updated_variances(left, jnp.maximum(rows - fit.determined.sum(), 0), guess, 1)
        deviations = matmul(draws, fit.root) * (jnp.arange(len(draws)) > 0)[:, None]
        return priors, noise + 1e-5 * size + LEAST_VARIANCE, fit.mean + deviations

    start = expected, size / 1000 + LEAST_VARIANCE, jnp.zeros(draws.shape)
    _, noise, coefficients = jax.lax.fori_loop(0, EVIDENCE_STEPS, improve, start)
    return coefficients, noise


def _pilot(examples: Examples) -> Examples:
    return jax.tree.map(lambda x: x[..., :PILOT], examples)


def _length_moves(dimensions: int) -> Array:
    """[T, d] factors to try on the length scales in turn: on all together, and on each alone."""
    each, together = np.eye(dimensions), np.ones((1, dimensions))
    powers = [-together, -together, together, 1.5 * each, -together, each, -each]
    return jnp.asarray(2.0 ** np.vstack([*powers, together / 2, -together / 2]), float)
