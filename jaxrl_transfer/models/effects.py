"""A number for each pair, as effects that many pairs share and a part that is the pair's own.

It is a Gaussian regression with a variance for each kind of effect, fitted by MacKay's updates.
Effects by state are summed out, so a round costs pairs x columns^2 however many states there are.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.models.scaling import Scaling
from jaxrl_transfer.ops.ridge import matmul
from jaxrl_transfer.ops.sampling import normal, uniforms

LANDMARKS = 8
"""Smooth effects are sums of this many bumps over the states' coordinates."""
MOST_ACTIONS = 32
"""Beyond this many, neighbouring actions share an effect."""
DESTINATIONS = np.array([-1.5, -0.5, 0.5, 1.5], np.float32)
"""Centres of the bumps over how good a place a pair led to in the source, in deviations."""
KINDS = "common", "proportional", "destination", "action", "smooth", "smooth by action"
TAIL = 3.0
"""Degrees of freedom of the Student's t that keeps a few changed pairs out of a shared shift."""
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
    """[T, S, A, C] columns, given a source's standardised rewards and next values [T, S, A]."""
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
    return jnp.concatenate([jnp.broadcast_to(x, (*reward.shape, x.shape[-1])) for x in blocks], -1)


def _kind_of_column(actions: int) -> np.ndarray:
    sizes = 1, 2, len(DESTINATIONS), min(actions, MOST_ACTIONS), LANDMARKS, LANDMARKS
    return np.arange(len(KINDS)).repeat(sizes)


class Effects(PyTree):
    """A fit, in units in which pairs differ by about 1.

    Attributes:
        variances: [len(KINDS) + 2] of each kind of effect, of those by state, and of the own part.
        mean, variance: [T, S, A] what the other pairs say of each pair, own part included.
        shared: [T, S, A] the sum of the shared effects, given all pairs.
        root: [C, C] whose transpose times itself is the covariance of the columns' coefficients.
        pull, state_variance: [T, S, A] each label's weight in its state's effect, and [T, S, 1]
            that effect's variance given the coefficients.
    """

    variances: Array
    mean: Array
    variance: Array
    shared: Array
    root: Array
    pull: Array
    state_variance: Array

    @classmethod
    def unfitted(cls, pairs: tuple[int, int, int], variance: Array) -> Self:
        columns, zero = len(_kind_of_column(pairs[2])), jnp.zeros(pairs)
        variances = variance * jnp.array([KIND_GUESS] * (len(KINDS) + 1) + [1])
        root = jnp.zeros((columns, columns))
        return cls(variances, zero, zero + variance, zero, root, zero, zero[..., :1])

    def improved(
        self,
        columns: Array,
        labels: Array,
        noise: Array,
        weight: Array,
        guess: Array,
        robust: Array,
    ) -> Self:
        """One round: solve at the present variances, then update those.

        Args:
            labels, noise, weight: [T, S, A] each pair's estimate, that estimate's variance, and
                how far, from 0 to 1, the pair takes part.
            guess: The own part's variance where the data says little. It is worth one pair.
            robust: Whether pairs that the last round found far out count for less.
        """
        labels = jnp.where(weight > 0, labels, 0)
        usual = 1 / (TAIL + (labels - self.mean) ** 2 / (self.variance + noise))
        usual *= weight.sum() / ((weight * usual).sum() + 1e-30)
        weight *= jnp.where(robust, jnp.minimum(usual, 1), 1)
        kind = _kind_of_column(labels.shape[-1])
        prior, by_state, own = self.variances.at[0].set(1)[kind], *self.variances[-2:]
        precision = weight / (own + noise)
        # A common effect may be of any size, so one that is beyond doubt is taken out first.
        total = precision.sum() + 1e-12
        centre = (precision * labels).sum() / total
        centre *= 1 - 1 / (1 + total * centre**2) ** 2

        table = jnp.concatenate([columns, labels[..., None] - centre], -1)
        state_variance = 1 / (1 / by_state + precision.sum(-1, keepdims=True))
        pull = precision * state_variance
        within = table - (pull[..., None] * table).sum(-2, keepdims=True)
        weighted, table, within = (
            x.reshape(labels.size, -1) for x in (precision[..., None] * table, table, within)
        )
        gram = matmul(weighted.T, within)
        rounding = 1e-5 * (weighted * table).sum(0)[:-1]
        prior = 1 / (1 / prior + rounding)
        root = _inverse_root(gram[:-1, :-1] + jnp.diag(1 / prior))
        coefficients = (root * (root * gram[:-1, -1]).sum(1, keepdims=True)).sum(0)
        residual = (within * jnp.append(-coefficients, 1)).sum(1).reshape(labels.shape)
        doubt = (matmul(within[:, :-1], root.T) ** 2).sum(1).reshape(labels.shape) + state_variance
        leverage = jnp.minimum(precision * doubt, 0.99)

        # Each variance is the squared size of its part over the directions that the data fixes.
        fixed = jnp.maximum(1 - (root**2).sum(0) / prior, 0)
        of_kind = kind == np.arange(len(KINDS))[:, None]
        kept = own / (own + noise)
        state_effect = by_state * (precision * residual).sum(-1)
        own_size = (weight * (kept * residual) ** 2).sum()
        own = (own_size + guess) / ((kept * (weight - leverage).clip(0)).sum() + 1)
        size = jnp.append((of_kind * coefficients**2).sum(1), (state_effect**2).sum())
        directions = jnp.append((of_kind * fixed).sum(1), (leverage.sum() - fixed.sum()).clip(0))
        variances = jnp.append((size + KIND_GUESS * own) / (directions + 1), own)
        return type(self)(
            variances,
            labels - residual / (1 - leverage),
            own + doubt / (1 - leverage),
            labels - residual,
            root,
            pull,
            state_variance,
        )

    def error(self, key: Array, columns: Array) -> Array:
        """[T, S, A] a draw of the shared effects, less their mean."""
        of_columns = normal(uniforms(key, self.root.shape[:1])(0))
        of_states = normal(uniforms(key, self.state_variance.shape)(1))
        error = (columns * matmul(of_columns, self.root)).sum(-1)
        error -= (self.pull * error).sum(-1, keepdims=True)
        return error + jnp.sqrt(self.state_variance) * of_states


def _inverse_root(matrix: Array) -> Array:
    """The inverse of a Cholesky factor, by elimination: LAPACK would take the lanes one by one."""
    size = len(matrix)

    def eliminate(k: Array, rows: Array) -> Array:
        row = rows[k] * jax.lax.rsqrt(jnp.maximum(rows[k, k], 1e-6 * matrix[k, k]))
        below = jnp.where(jnp.arange(size) > k, row[:size], 0)
        return jnp.where(jnp.arange(size)[:, None] == k, row, rows - below[:, None] * row)

    return jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))[:, size:]
