"""Fit a sum of kernels' variances, and the noise, by marginal likelihood."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.grouped_ridge import updated_variances
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.ridge import DualRidge, least_noise


class Sample(PyTree):
    """G independent groups of P points, with O sets of labels that count as one between them.

    Attributes:
        weight: [G, P] samples at each point.
        labels: [G, O, P] their mean.
        scatter: [G, P] their summed squared deviation from it, averaged over the O sets.
    """

    weight: Array
    labels: Array
    scatter: Array


def evidence_step(
    variances: Array,
    terms: Array,
    sample: Sample,
    guess: Array,
    guess_weight: float,
    known: Array | float = 0.0,
    known_scale: Array | float = 0.0,
) -> Array:
    """One of MacKay's fixed-point updates, whose limit is a maximum of the marginal likelihood.

    Each variance becomes the squared size of its part of the fit over the number of directions in
    which the data determines that part.

    Args:
        variances: [J + 1] one for each term, then the noise's, which is the ridge.
        terms: [G, J, P, P] each term's Gram matrix at variance 1.
        guess: [J + 1] the variances to keep where the data says little.
        guess_weight: How many observations the guess is worth.
        known: [G, P, P] any further covariance of the labels.
        known_scale: The size of the numbers that `known` was computed from.
    """
    noise = variances[-1]
    grams = (variances[:-1, None, None] * terms).sum(1) + known

    def group(gram: Array, terms: Array, weight: Array, labels: Array) -> tuple[Array, Array]:
        floor = least_noise(len(weight), jnp.diagonal(gram).max() + known_scale)
        fit = DualRidge.fit(gram, weight, noise, floor).inverted()
        coefficients, root = fit.solve(labels), fit.factor.lower * fit.scale
        outer = matmul(coefficients.T, coefficients) / len(labels)
        both = jnp.stack([outer, matmul(root.T, root)])
        of_terms = matmul(both.reshape(2, -1), terms.reshape(len(terms), -1).T)
        of_noise = (jnp.diagonal(both, 0, 1, 2) / jnp.maximum(weight, 1)).sum(-1, keepdims=True)
        size, directions = jnp.maximum(jnp.concatenate([of_terms, of_noise], 1), 0) * variances
        return size * variances, directions

    size, directions = (
        x.sum(0) for x in jax.vmap(group)(grams, terms, sample.weight, sample.labels)
    )
    size = size.at[-1].add(sample.scatter.sum())
    directions = directions.at[-1].add(jnp.maximum(sample.weight - 1, 0).sum())
    return updated_variances(size, directions, guess, guess_weight)
