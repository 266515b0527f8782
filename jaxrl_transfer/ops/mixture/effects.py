"""A number for each pair, as effects that many pairs share and a part that is the pair's own.

It is a Gaussian regression with a variance for each kind of effect, fitted by MacKay's updates.
Effects by state are summed out, so a round costs pairs x columns^2 however many states there are.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.grouped_ridge import GroupedRidge, updated_variances
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device import linear_algebra
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.device.sampling import normal, uniforms
from jaxrl_transfer.ops.scaling import Scaling

LANDMARKS = 8
"""Smooth effects are sums of this many bumps over the states' coordinates."""
MOST_ACTIONS = 32
"""Beyond this many, neighbouring actions share an effect."""
DESTINATIONS = np.array([-1.5, -0.5, 0.5, 1.5], np.float32)
"""Centres of the bumps over how good a place a pair led to in the source, in deviations."""
KINDS = "common", "proportional", "destination", "action", "smooth", "smooth by action"
KIND_GUESS = 0.1
"""Until the data says otherwise, each kind has this share of the variance of a pair's own part."""


def smooth_basis(features: Array | None, states: int) -> Array:
    """[S, LANDMARKS] bumps around states that lie far apart. With no features, over their order."""
    x = jnp.arange(states) if features is None else features
    x = x.reshape(states, -1).astype(float)
    x = Scaling.of(x, jnp.ones(states))(x) / x.shape[1] ** 0.5

    def farthest(nearest: Array, _: None) -> tuple[Array, Array]:
        squared = ((x - x[nearest.argmax()]) ** 2).sum(1)
        return jnp.minimum(nearest, squared), squared

    nearest, squared = jax.lax.scan(farthest, 1e3 + (x**2).sum(1), length=LANDMARKS)
    bumps = jnp.exp(-squared.T / jnp.clip(32 * nearest.mean(), 0.3, 4))
    bumps -= bumps.mean(0)
    return bumps * jax.lax.rsqrt((bumps**2).sum(1).mean() + 1e-6)


def design(basis: Array, reward: Array, destination: Array) -> Array:
    """[T x S, A, C] columns, given a source's centred rewards and next values [T, S, A]."""
    actions = reward.shape[-1]
    groups = min(actions, MOST_ACTIONS)
    order = np.linspace(-1.5, 1.5, actions, dtype=np.float32)[:, None]
    blocks = (
        np.ones(1, np.float32),
        jnp.stack([reward, destination], -1),
        jnp.exp(-((destination[..., None] - DESTINATIONS) ** 2) / 2) - 0.45,
        np.eye(groups, dtype=np.float32)[np.arange(actions) * groups // actions],
        basis[:, None],
        basis[:, None] * order,
    )
    columns = [jnp.broadcast_to(x, (*reward.shape, x.shape[-1])) for x in blocks]
    return jax.lax.collapse(jnp.concatenate(columns, -1), 0, 2)


def _kind_of_column(actions: int) -> np.ndarray:
    sizes = 1, 2, len(DESTINATIONS), min(actions, MOST_ACTIONS), LANDMARKS, LANDMARKS
    return np.arange(len(KINDS)).repeat(sizes)


class Effects(PyTree):
    """A fit over P = T x S x A pairs, in units in which pairs differ by about 1.

    Attributes:
        variances: [len(KINDS) + 2] of each kind of effect, of those by state, and of the own part.
        mean, variance: [P] what the other pairs say of each pair, own part included.
        shared: [P] the sum of the shared effects, given all pairs.
        root: [C, C] whose transpose times itself is the covariance of the columns' coefficients.
        precision: [P] of each label, given the shared effects.
    """

    variances: Array
    mean: Array
    variance: Array
    shared: Array
    root: Array
    precision: Array

    @classmethod
    def unfitted(cls, pairs: tuple[int, int, int], variance: Array) -> Self:
        columns, zero = len(_kind_of_column(pairs[2])), jnp.zeros(math.prod(pairs))
        variances = variance * jnp.array([0.5] * (len(KINDS) + 1) + [1])
        return cls(variances, zero, zero + variance, zero, jnp.zeros((columns, columns)), zero)

    def improved(
        self, columns: Array, labels: Array, noise: Array, weight: Array, guess: Array, tail: Array
    ) -> Self:
        """One round: solve at the present variances, then update those.

        Args:
            labels, noise, weight: [P] each pair's estimate, that estimate's variance, and how far,
                from 0 to 1, the pair takes part.
            guess: The own part's variance where the data says little. It is worth one pair.
            tail: Degrees of freedom of a Student's t, by which pairs far out count for less.
        """
        measured = weight >= 0.5 * weight.max()
        usual = 1 / (tail + (labels - self.mean) ** 2 / (self.variance + noise))
        weight *= jnp.minimum(usual * weight.sum() / ((weight * usual).sum() + 1e-30), 1)
        kind = _kind_of_column(columns.shape[1])
        by_state, own = self.variances[-2:]
        precision = weight / (own + noise)
        # A common effect may be of any size, so one that is beyond doubt is taken out first.
        total = precision.sum() + 1e-12
        centre = (precision * labels).sum() / total
        centre *= 1 - 1 / (1 + (total * centre**2 / 9) ** 2)

        table = jnp.concatenate([columns, (labels - centre).reshape(len(columns), -1, 1)], -1)
        within, state_variance = _less_state_effects(table, precision, by_state)
        table, within = (x.reshape(len(labels), -1) for x in (table, within))
        gram = matmul(table.T * precision, within)
        # No effect is known better than rounding allows, so that the matrix always factors.
        rounding = 1e-4 * matmul(precision, table[:, :-1] ** 2)
        prior = 1 / (1 / (self.variances[kind] + (kind == 0) * centre**2) + rounding)
        fit = GroupedRidge.fit(gram[:-1, :-1], gram[:-1, -1], prior, linear_algebra)
        coefficients, root, fixed = fit
        residual = within[:, -1] - matmul(within[:, :-1], coefficients)
        doubt = (matmul(within[:, :-1], root.T) ** 2).sum(1)
        doubt += state_variance.repeat(columns.shape[1])
        leverage = jnp.minimum(precision * doubt, 0.99)

        size, directions = fit.evidence(kind == np.arange(len(KINDS))[:, None])
        kept = own / (own + noise)
        state_effect = by_state * (precision * residual).reshape(len(columns), -1).sum(1)
        own_size = (weight * (kept * residual) ** 2).sum()
        own = updated_variances(own_size, (kept * (weight - leverage).clip(0)).sum(), guess, 1)
        size = jnp.append(size, (state_effect**2).sum())
        directions = jnp.append(directions, (leverage.sum() - fixed.sum()).clip(0))

        # Trends level off: no pair is expected to go beyond all those that have been measured.
        shared, mean = labels - residual, labels - residual / (1 - leverage)
        least, most = (
            shared.min(where=measured, initial=1e9),
            shared.max(where=measured, initial=-1e9),
        )
        beyond = mean - mean.clip(least, most)
        return type(self)(
            jnp.append(updated_variances(size, directions, KIND_GUESS * own, 1), own),
            mean - beyond,
            own + doubt / (1 - leverage) + (beyond / 2) ** 2,
            shared.clip(least, most),
            root,
            precision,
        )

    def error(self, key: Array, columns: Array) -> Array:
        """[P] a draw of the shared effects, less their mean."""
        of_columns = matmul(normal(uniforms(key, self.root.shape[:1])(0)), self.root)
        error, variance = _less_state_effects(
            matmul(columns, of_columns)[..., None], self.precision, self.variances[-2]
        )
        of_states = jnp.sqrt(variance) * normal(uniforms(key, variance.shape)(1))
        return (error[..., 0] + of_states[:, None]).ravel()


def _less_state_effects(table: Array, precision: Array, variance: Array) -> tuple[Array, Array]:
    """What effects by state of this prior `variance` leave of `table`, and their own variance."""
    precision = precision.reshape(*table.shape[:2], 1)
    variance = 1 / (1 / variance + precision.sum(1, keepdims=True))
    return table - variance * (precision * table).sum(1, keepdims=True), variance.ravel()
