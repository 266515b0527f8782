"""A label for each pair, as effects that many pairs share and a part that is the pair's own.

It is one grouped ridge regression. Its weights are the same for every set of labels, so it is
linear in them: a reward and the move that earns it are smoothed alike, and cannot disagree.
Effects by state are summed out, so a round costs pairs x features^2 however many states there are.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.grouped_ridge import GroupedRidge, updated_variances
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device import linear_algebra
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.device.sampling import normal, uniforms
from jaxrl_transfer.ops.dirichlet import mean_where
from jaxrl_transfer.ops.scaling import Scaling

# Sizes, which bound the cost of a refit.
COARSE, FINE = 3, 6
"""Smooth functions of the state, in two groups."""
WAVES, MOST_ACTIONS = 3, 32
"""Smooth functions of the action's number, and actions that have an effect of their own."""
TRAITS = 4
"""Features that say what a pair was like in a source."""
GROUPS = 8


def smooth_basis(features: Array | None, states: int) -> Array:
    """[COARSE + FINE, S] a pivoted Cholesky factor of a Matern 3/2 kernel, coarsest row first."""
    x = jnp.arange(states) if features is None else features
    x = x.reshape(states, -1).astype(float)
    x = Scaling.of(x, jnp.ones(states))(x) / x.shape[1] ** 0.5

    def add(row: Array, basis: Array) -> Array:
        left = 1 - (basis**2).sum(0)
        pivot = left.argmax()
        distance = jnp.sqrt(((x - x[pivot]) ** 2).sum(1))
        column = (1 + distance) * jnp.exp(-distance) - (basis * basis[:, pivot, None]).sum(0)
        return basis.at[row].set(column * jax.lax.rsqrt(left[pivot].clip(1e-4)))

    basis = jax.lax.fori_loop(0, COARSE + FINE, add, jnp.zeros((COARSE + FINE, states)))
    return basis - basis.mean(1, keepdims=True)


def _action_factors(actions: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each feature is a function of the action [F, A] times a row [F] of [1, basis], in a group."""
    own = min(actions, MOST_ACTIONS)
    angles = np.outer(np.arange(1, min(actions, WAVES + 1)), np.arange(actions) + 0.5) / actions
    waves = np.cos(np.pi * angles) * 2**0.5 / np.arange(1, len(angles) + 1)[:, None]
    one, each = np.ones((1, actions)), np.eye(own)[:, np.arange(actions) * own // actions]
    coarse, fine = np.split(1 + np.arange(COARSE + FINE), [COARSE])
    groups: list[tuple[np.ndarray, Any]] = [(one, [0]), (each, [0]), (waves, [0])]
    groups += [(of_action, rows) for of_action in (one, waves) for rows in (coarse, fine)]
    features = [(f, row, g) for g, (fs, rows) in enumerate(groups) for f in fs for row in rows]
    of_action, row, group = map(np.array, zip(*features, strict=True))
    return of_action.astype(np.float32), row, np.append(group, [len(groups)] * TRAITS)


def design(basis: Array, traits: Array, actions: int) -> Array:
    """[F, T, A, S] features, given a source's `traits` [TRAITS, P]."""
    of_action, row, _ = _action_factors(actions)
    traits = traits.reshape(TRAITS, -1, actions, basis.shape[1])
    of_state = jnp.pad(basis, [(1, 0), (0, 0)], constant_values=1)[row]
    products = of_action[:, None, :, None] * of_state[:, None, None]
    return jnp.vstack([jnp.broadcast_to(products, (len(row), *traits.shape[1:])), traits])


def updated_scale(
    scale: Array, part: Array, total: Array, squares: Array, weight: Array, guess: Array | float
) -> Array:
    """MacKay's update for the `scale` of one `part` of the `total` variance of held-out errors."""
    say = weight * part / total
    return updated_variances(scale * (say * squares / total).sum(), say.sum(), guess, 1)


class Effects(PyTree):
    """A fit to R sets of labels over P pairs, in units in which pairs differ by about 1.

    Attributes:
        variances: [GROUPS + 2] of each group, of the effects by state, and of a pair's own part.
        mean: [R, P] what the other pairs say of each pair.
        variance: [P] of that prediction's error, own part included.
        root: [F, F] whose transpose times itself is the covariance of the coefficients.
        precision: [P] of each label, given the shared effects.
    """

    variances: Array
    mean: Array
    variance: Array
    root: Array
    precision: Array

    @classmethod
    def unfitted(cls, sets: int, pairs: int, actions: int, variance: Array) -> Self:
        zero, features = jnp.zeros(pairs), len(_action_factors(actions)[2])
        mean, root = jnp.zeros((sets, pairs)), jnp.zeros((features, features))
        return cls(jnp.full(GROUPS + 2, variance), mean, zero + variance, root, zero)

    def improved(
        self,
        features: Array,
        labels: Array,
        noise: Array,
        weight: Array,
        guess: float,
        share: float,
    ) -> Self:
        """One round: solve at the present variances, then update those.

        Args:
            labels: [R, P] each pair's estimates.
            noise, weight: [P] their variance, and how far, from 0 to 1, the pair takes part.
            guess, share: Where the data says little, the own part's variance is `guess`, and each
                group's is this share of the own part's.
        """
        count, *shape = features.shape
        group = _action_factors(shape[1])[2]
        by_state, own = self.variances[-2:]
        precision = weight / (own + noise)
        # A common effect may be of any size, so it is shrunk only by as much as luck explains.
        centre = mean_where(precision, labels)[:, None]
        centre *= (1 - 1 / (precision.sum() * (centre**2).mean() + 1e-30)).clip(0)
        table = jnp.vstack([features, (labels - centre).reshape(-1, *shape)])
        within, state_variance = _less_state_effects(table, precision, by_state)
        table, within = (x.reshape(len(x), -1) for x in (table, within))
        gram = matmul(within * precision, table[:count].T)
        # No effect is known better than rounding allows, so that the matrix always factors.
        prior = 1 / (1 / self.variances[group] + 1e-4 * matmul(table[:count] ** 2, precision))
        fit = GroupedRidge.fit(gram[:count], gram[count:], prior, linear_algebra)
        residual = within[count:] - matmul(fit.mean, within[:count])
        variance = (matmul(fit.root, within[:count]) ** 2).sum(0)
        variance += jnp.broadcast_to(state_variance, shape).ravel()
        leverage = jnp.minimum(precision * variance, 0.99)
        held_out, variance = residual / (1 - leverage), variance / (1 - leverage)

        size, directions = fit.evidence(group == np.arange(GROUPS)[:, None])
        state_effects = by_state * (precision * residual).reshape(-1, *shape).sum(2)
        size = jnp.append(size, (state_effects**2).sum() / len(labels))
        directions = jnp.append(directions, (leverage.sum() - fit.determined.sum()).clip(0))
        own = updated_scale(own, own, own + variance + noise, (held_out**2).mean(0), weight, guess)
        variances = jnp.append(updated_variances(size, directions, share * own, 1), own)
        return type(self)(variances, labels - held_out, own + variance, fit.root, precision)

    def error(self, key: Array, features: Array) -> Array:
        """[P] a draw of the shared effects, less their mean."""
        coefficients = matmul(normal(uniforms(key, self.root.shape[:1])(0)), self.root)
        effects = (coefficients[:, None, None, None] * features).sum(0)
        error, variance = _less_state_effects(effects, self.precision, self.variances[-2])
        return (error + jnp.sqrt(variance) * normal(uniforms(key, variance.shape)(1))).ravel()


def _less_state_effects(table: Array, precision: Array, variance: Array) -> tuple[Array, Array]:
    """What effects by state, of this prior `variance`, leave of [..., T, A, S]; and their own."""
    precision = precision.reshape(table.shape[-3:])
    variance = 1 / (1 / variance + precision.sum(1, keepdims=True))
    return table - variance * (precision * table).sum(-2, keepdims=True), variance
