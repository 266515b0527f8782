"""The kernels and ridges of `rwt-kernel`: as given, or else by marginal likelihood."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.learners.rwt.memory import Memory, MergedMemory
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.evidence import Sample, evidence_step
from jaxrl_transfer.ops.kernels import WITHOUT_LENGTH, Kernel, gram, gram_diagonal
from jaxrl_transfer.ops.ridge import DualRidge
from jaxrl_transfer.ops.scaling import Scaling, coordinates

LADDER = (0.125, 0.25, 0.5, 1.0, 2.0)
"""A term with no length becomes one at each of these, in units of the states' spread.

The data then shares out the variance. Unlike a single length, that has no poor local optimum to
fall into, and the rough part stays until the data rules it out.
"""
FIT_POINTS = 128
"""The most points of one action and side that the likelihood is computed on."""
FIT_STEPS = 4
"""Fixed-point updates in one fit. Each fit starts from the last."""
GUESS_WEIGHT = 2.0


class KernelPrior(PyTree):
    """One regression's kernel over observations, and its ridge.

    Attributes:
        terms: Kernels of variance 1.
        standardised: For each term, whether its length is in the units of `scaling`.
        free: For each of `variances`, whether it is fitted.
        variances: [J + 1] one for each term, then the ridge.
    """

    terms: tuple[Kernel, ...]
    standardised: tuple[bool, ...] = static()
    free: tuple[bool, ...] = static()
    variances: Array
    features: Array | None
    scaling: Scaling

    @classmethod
    def create(
        cls,
        kernel: Kernel | tuple[Kernel, ...] | None,
        ridge: float | None,
        spec: Spec,
        exact: bool,
    ) -> Self:
        """`exact` says that the form of regression can tell every state from every other."""
        has_coordinates = spec.features is not None or not spec.num_states
        if kernel is None:
            kernel = (Kernel("constant"),) + (Kernel(),) * has_coordinates
            kernel += (Kernel("one-hot"),) * exact
        size = math.prod(spec.obs_shape if spec.features is None else spec.features.shape[1:])
        terms: list[tuple[Kernel, bool, Any]] = []
        for term in (kernel,) if isinstance(kernel, Kernel) else kernel:
            if term.kind not in WITHOUT_LENGTH and not has_coordinates:
                raise UserError(f"A {term.kind} kernel needs states with features. Use one-hot.")
            open_length = term.kind not in WITHOUT_LENGTH and term.length is None
            lengths: list[Any] = [term.length]
            if open_length:
                lengths = [size**0.5 * rung for rung in ((1,) if term.kind == "linear" else LADDER)]
            for length in lengths:
                leaf: Any = None if length is None else jnp.asarray(length, float)
                unit = term.replace(length=leaf, variance=None)
                terms.append((unit, open_length, term.variance))
        units, standardised, given = zip(*terms, strict=True)
        free = tuple(variance is None for variance in (*given, ridge))
        variances = jnp.array([1.0 if x is None else x for x in (*given, ridge)], float)
        scaling = Scaling(jnp.zeros(size), jnp.ones(size))
        return cls(units, standardised, free, variances, spec.features, scaling)

    @property
    def ridge(self) -> Array:
        return self.variances[-1]

    @property
    def length(self) -> Array:
        """The geometric mean of the terms' lengths, by variance, in the task's own units."""
        logs, weights = [jnp.zeros(())], [jnp.zeros(())]
        for index, term in enumerate(self.terms):
            if term.length is not None:
                unit = self.scaling.unit if self.standardised[index] else 1
                logs.append(jnp.log(jnp.asarray(term.length) * unit).mean())
                weights.append(self.variances[index])
        total = jnp.stack(weights).sum()
        mean = (jnp.stack(logs) * jnp.stack(weights)).sum() / total
        return jnp.where(total > 0, jnp.exp(mean), 0)

    def standardise(self, obs: Array) -> Array:
        return self.scaling(coordinates(self.features, obs))

    def standardised_on(self, obs: Array, weight: Array) -> Self:
        return self.replace(scaling=Scaling.of(coordinates(self.features, obs), weight))

    def guess(self, label_variance: Array) -> Array:
        """[J + 1] variances that share `label_variance` evenly, where they are free."""
        return jnp.where(jnp.array(self.free), label_variance / len(self.free), self.variances)

    def parts(self, x: Array, y: Array) -> list[Array]:
        """Each term's Gram matrix between observations."""
        inputs = zip(self.terms, self._inputs(x), self._inputs(y), strict=True)
        return [gram(*arguments) for arguments in inputs]

    def gram(self, x: Array, y: Array) -> Array:
        return self._weighted(self.parts(x, y))

    def diagonal(self, x: Array) -> Array:
        return self._weighted(list(map(gram_diagonal, self.terms, self._inputs(x))))

    def refit(self, obs: Array, sample: Sample, label_variance: Array, *known: Any) -> Self:
        """A few updates on observations [G, P, ...]. See `evidence_step` for `known`."""
        if not any(self.free):
            return self
        terms = jax.vmap(lambda obs: jnp.stack(self.parts(obs, obs)))(obs)
        guess = self.guess(label_variance)

        def step(_: Array, variances: Array) -> Array:
            fitted = evidence_step(variances, terms, sample, guess, GUESS_WEIGHT, *known)
            return jnp.where(jnp.array(self.free), fitted, variances)

        return self.replace(variances=jax.lax.fori_loop(0, FIT_STEPS, step, self.variances))

    def _weighted(self, parts: list[Array]) -> Array:
        first, *rest = (self.variances[index] * part for index, part in enumerate(parts))
        return sum(rest, first)

    def _inputs(self, obs: Array) -> list[Array]:
        # One-hot compares the observations themselves, since two states may share features.
        raw, standard = coordinates(self.features, obs), self.standardise(obs)
        return [
            obs.reshape(len(obs), -1) if term.kind == "one-hot" else standard if scaled else raw
            for term, scaled in zip(self.terms, self.standardised, strict=True)
        ]


def refit_priors(
    priors: tuple[KernelPrior, ...],
    points: Array,
    samples: Sample,
    label_variance: Array,
    joint: bool,
) -> tuple[KernelPrior, ...]:
    """The baseline's prior from the sources' labels, then the correction's from what it leaves.

    `priors`, `points` [n, G, P, ...] and `samples` have an entry for each side.
    """
    source, target = (jax.tree.map(lambda x, i=i: x[i], samples) for i in (0, -1))
    baseline = priors[0].refit(points[0], source, label_variance)
    if len(priors) == 1:
        return (baseline,)

    def explain(at: Array, source_at: Array, source: Sample) -> tuple[Array, Array]:
        fit = DualRidge.fit(baseline.gram(source_at, source_at), source.weight, baseline.ridge)
        whitened = fit.whiten(baseline.gram(at, source_at))
        mean = matmul(fit.whiten(source.labels), whitened.T)
        return mean, baseline.gram(at, at) - matmul(whitened, whitened.T)

    mean, covariance = jax.vmap(explain)(points[1], points[0], source)
    known = (covariance, jax.vmap(baseline.diagonal)(points[1]).max()) if joint else ()
    target = target.replace(labels=target.labels - mean)
    return baseline, priors[1].refit(points[1], target, label_variance, *known)


def choose_sample(
    key: Array, memory: Memory, weight: Array, labels: Array, variance: Array
) -> tuple[Array, Sample]:
    """Up to `FIT_POINTS` observations [n, A, P, ...] of each side and action, with their labels.

    Args:
        weight: [n, C] of each side.
        labels: [O, n, C] at several steps.
        variance: [n, C] of the rewards within each slot.
    """
    rows = memory.rows
    if isinstance(memory, MergedMemory):
        counts, sums = (memory.by_pair(x).sum(-3) for x in (weight, weight * labels))
        obs, means = jnp.arange(counts.shape[-1]), sums / jnp.maximum(counts, 1)
        deviation = labels - means[:, :, rows.action, rows.obs]
        scatter = memory.by_pair(weight * (variance + (deviation**2).mean(0))).sum(-3)
    else:
        taken = rows.action == jnp.arange(memory.num_actions)[:, None]
        obs, counts = rows.obs, weight[:, None] * taken
        means = jnp.broadcast_to(labels[:, :, None], (len(labels), *counts.shape))
        scatter = counts * variance[:, None]
    # The states that the target has visited come first, since the correction is judged on them.
    priority = (counts > 0) * (1 + (counts[-1] > 0) + jax.random.uniform(key, (len(obs),)))
    _, chosen = jax.lax.top_k(priority, min(FIT_POINTS, len(obs)))
    counts, scatter = (jnp.take_along_axis(x, chosen, -1) for x in (counts, scatter))
    means = jnp.take_along_axis(means, chosen[None], -1)
    return obs[chosen], Sample(counts, jnp.moveaxis(means, 0, 2), scatter)
