"""Stages I and II of `rwt-kernel` (eqs. 7 and 8) in each form of ridge regression.

There is a regression for each stage and action, stacked as [T, A]. Whatever has an entry for each
side holds the target's first. With one side there is no baseline, and the correction is all of Q.
A joint fit adds the baseline's posterior covariance to the correction's kernel, which makes the two
stages one regression on all the data.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.models.kernel_prior import Prior
from jaxrl_transfer.models.memory import Memory
from jaxrl_transfer.ops.edges import at_stage
from jaxrl_transfer.ops.kernels import squared_distance
from jaxrl_transfer.ops.ridge import (
    DualRidge,
    FeatureRidge,
    TableRidge,
    least_noise,
    matmul,
    nystrom_map,
    second_moment,
)


class Points(NamedTuple):
    features: Array  # [P, n, F]
    variance: Array  # [P, n] the prior variance that the form does not get from the features

    @property
    def flat(self) -> Array:
        return self.features.reshape(len(self.features), -1)


class Form(PyTree):
    """The factored regressions. They depend on where the data is, and not on its labels."""

    joint: bool = static()
    priors: tuple[Prior, ...]
    baseline: Any
    correction: Any

    def rebuild(self, memory: Memory, weight: Array) -> Self:
        """Factored afresh, for these priors and `weight` [n, C]."""
        raise NotImplementedError

    def observe(self, memory: Memory, weight: Array, episode: Transitions, slots: Array) -> Self:
        """The same as `rebuild` after one more target episode, where that can be done faster."""
        return self.rebuild(memory, weight)

    def solve(self, memory: Memory, h: Array, weight: Array, labels: Array) -> Array:
        """The coefficients [A, ...] of baseline plus correction, for labels [n, C] at step `h`."""
        raise NotImplementedError

    def embed(self, obs: Array) -> Any:
        """Observations [P, ...] as `predict` and `variances` take them."""
        raise NotImplementedError

    def predict(self, coefficients: Array, points: Any) -> Array:
        """[A, P]"""
        flat = coefficients.reshape(len(coefficients), -1)
        return matmul(points.flat, flat.T).T

    def variances(self, h: Array, points: Any) -> Array:
        """[n, A, P] posterior variances. In a joint fit, the first is the whole estimate's."""
        raise NotImplementedError

    def ahead(self, memory: Memory) -> Any:
        """The points whose values the labels need."""
        return self.embed(memory.next_obs)

    def behind(self, memory: Memory) -> Points:
        """Each slot's own observation."""
        return self.embed(memory.obs)

    def next_values(self, memory: Memory, values: Array) -> tuple[Array, Array]:
        """From values at the points `ahead`: each slot's next value [C], and their mean."""
        live = memory.filled & ~memory.terminated
        values = jnp.where(live, values, 0)
        return values, values.sum() / jnp.maximum(live.sum(), 1)

    def staying_values(self, memory: Memory, values: Array, coefficients: Array) -> Array:
        """[C] about what each slot's next value would be if the state stayed as it was."""
        best = jnp.where(memory.filled, self.predict(coefficients, self.behind(memory)).max(0), 0)
        return best - best.sum() / jnp.maximum(memory.size, 1) + self.next_values(memory, values)[1]

    def information_gain(self) -> Array:
        return self.correction.information_gain.sum()

    def effective_dimension(self) -> Array:
        fits = self.correction if self.baseline is None else self.baseline
        return _each(lambda fit: fit.effective_dimension)(fits).sum()

    def _at(self, h: Array) -> Any:
        return jax.tree.map(lambda x: at_stage(x, h), (self.baseline, self.correction))


class TableForm(Form):
    """Exact on a finite task, from each pair's count and label sum. Coefficients are Q itself."""

    states: int = static()

    def rebuild(self, memory: Memory, weight: Array) -> Self:
        states, stages = jnp.arange(self.states), jnp.arange(memory.stages)
        counts = jax.vmap(lambda h: memory.by_pair(memory.at_step(weight, h)), out_axes=1)(stages)
        grams = [prior.gram(states, states) for prior in self.priors]
        floor = least_noise(self.states, sum(jnp.diagonal(gram).max() for gram in grams))

        def fit(*counts: Array) -> tuple[TableRidge | None, TableRidge]:
            baseline, gram = None, grams[0]
            if len(counts) > 1:
                baseline = TableRidge.fit(grams[1], counts[1], self.priors[1].ridge)
                gram = gram + baseline.covariance if self.joint else gram
            return baseline, TableRidge.fit(gram, counts[0], self.priors[0].ridge, floor)

        baseline, correction = _each(fit)(*counts)
        return self.replace(baseline=baseline, correction=correction)

    def observe(self, memory: Memory, weight: Array, episode: Transitions, slots: Array) -> Self:
        def add_row(fits: TableRidge, row: Transitions) -> tuple[TableRidge, None]:
            group = row.step if memory.stages > 1 else 0, row.action
            return fits.update(row.obs, row.weight, group), None

        return self.replace(correction=jax.lax.scan(add_row, self.correction, episode)[0])

    def solve(self, memory: Memory, h: Array, weight: Array, labels: Array) -> Array:
        sums, (baseline, correction) = memory.by_pair(weight * labels), self._at(h)
        predict = jax.vmap(TableRidge.predict)
        if baseline is None:
            return predict(correction, sums[0])
        base = predict(baseline, sums[1])
        return base + predict(correction, sums[0] - correction.weight * base)

    def embed(self, obs: Array) -> Array:
        return obs

    def predict(self, coefficients: Array, points: Any) -> Array:
        return coefficients[:, points]

    def variances(self, h: Array, points: Any) -> Array:
        states = jnp.arange(self.states)[points]
        stage = h if len(self.correction.weight) > 1 else 0
        fits = [fit for fit in (self.correction, self.baseline) if fit is not None]
        return jnp.stack([fit.covariance[stage, :, states, states].T for fit in fits]).clip(0)

    def ahead(self, memory: Memory) -> slice:
        return slice(None)

    def next_values(self, memory: Memory, values: Array) -> tuple[Array, Array]:
        return jnp.where(memory.terminated, 0, values[memory.next_obs]), values.mean()

    def staying_values(self, memory: Memory, values: Array, coefficients: Array) -> Array:
        return values[memory.obs]


class DualForm(Form):
    """Exact on any task, with a coefficient for each slot and kernel.

    Attributes:
        obs: [C, ...] the observation in each slot.
        gram: [C, C] the baseline's kernel between them.
    """

    obs: Array | None = None
    gram: Array | None = None

    def rebuild(self, memory: Memory, weight: Array) -> Self:
        grams = [prior.gram(memory.obs, memory.obs) for prior in self.priors]
        scale = sum(jnp.where(memory.filled, jnp.diagonal(gram), 0).max() for gram in grams)

        def fit(*weights: Array) -> tuple[DualRidge | None, DualRidge]:
            baseline, gram = None, grams[0]
            if len(weights) > 1:
                baseline = DualRidge.fit(grams[1], weights[1], self.priors[1].ridge)
                if self.joint:
                    whitened = baseline.whiten(grams[1])
                    gram += grams[1] - matmul(whitened, whitened.T)
            floor = least_noise((weights[0] > 0).sum(), scale)
            return baseline, DualRidge.fit(gram, weights[0], self.priors[0].ridge, floor)

        baseline, correction = _each(fit)(*_grouped(memory, weight, memory.step, memory.action))
        return self.replace(
            baseline=baseline, correction=correction, obs=memory.obs, gram=grams[-1]
        )

    def solve(self, memory: Memory, h: Array, weight: Array, labels: Array) -> Array:
        def solve(baseline: DualRidge | None, correction: DualRidge) -> Array:
            if baseline is None:
                return correction.solve(labels[0])[None]
            assert self.gram is not None
            base = baseline.solve(labels[1])
            rest = correction.solve(labels[0] - matmul(self.gram, base))
            if self.joint:
                base += rest - baseline.solve(matmul(self.gram, rest))
            return jnp.stack([rest, base])

        return jax.vmap(solve)(*self._at(h))

    def embed(self, obs: Array) -> Points:
        assert self.obs is not None
        return Points(
            jnp.stack([prior.gram(obs, self.obs) for prior in self.priors], 1),
            jnp.stack([prior.diagonal(obs) for prior in self.priors], 1),
        )

    def variances(self, h: Array, points: Points) -> Array:
        def variances(baseline: DualRidge | None, correction: DualRidge) -> Array:
            cross, diagonal = points.features[:, 0], points.variance[:, 0]
            if baseline is None:
                return correction.variance(cross, diagonal)[None]
            assert self.gram is not None
            source_cross = points.features[:, 1]
            source = baseline.variance(source_cross, points.variance[:, 1])
            if self.joint:
                cross += source_cross - matmul(baseline.solve(source_cross), self.gram)
                diagonal += source
            return jnp.stack([correction.variance(cross, diagonal), source])

        return jax.vmap(variances, out_axes=1)(*self._at(h))


class FeatureForm(Form):
    """Nyström features of each kernel, side by side. An episode's cost is linear in the data.

    Attributes:
        landmarks: [L, ...] observations that span the data.
        maps: [n, L, L] from each kernel's values at the landmarks to its features.
        here: Each slot's observation, embedded.
        there: Its next observation.
        moments: [n, T, A, n * L, n * L] each side's second moments.
    """

    size: int = static()
    landmarks: Array | None = None
    maps: Any = None
    here: Any = None
    there: Any = None
    moments: Any = None

    def rebuild(self, memory: Memory, weight: Array) -> Self:
        points = self.priors[0].standardise(memory.obs)
        landmarks = memory.obs[_farthest_points(points, memory.filled, self.size)]
        maps = jnp.stack([nystrom_map(prior.gram(landmarks, landmarks)) for prior in self.priors])
        form = self.replace(landmarks=landmarks, maps=maps)
        here = form.embed(memory.obs)
        moments = _moments(here, _grouped(memory, weight, memory.step, memory.action))
        return form.replace(here=here, there=form.embed(memory.next_obs), moments=moments)._factor()

    def observe(self, memory: Memory, weight: Array, episode: Transitions, slots: Array) -> Self:
        here = self.embed(episode.obs)
        added = _moments(here, _grouped(memory, episode.weight, episode.step, episode.action))
        here, there = jax.tree.map(
            lambda old, new: old.at[slots].set(new, mode="drop"),
            (self.here, self.there),
            (here, self.embed(episode.next_obs)),
        )
        return self.replace(here=here, there=there, moments=self.moments.at[0].add(added))._factor()

    def solve(self, memory: Memory, h: Array, weight: Array, labels: Array) -> Array:
        taken = memory.action == jnp.arange(memory.num_actions)[:, None]
        totals = jnp.where(taken[:, None], weight * labels, 0)
        sums = matmul(totals, self.here.flat)

        def solve(baseline: Any, correction: FeatureRidge, sums: Array, moment: Array) -> Array:
            if baseline is None:
                return correction.solve(sums[0])
            base = jnp.pad(baseline.solve(sums[1, self.size :]), (self.size, 0))
            rest = correction.solve((sums[0] - matmul(moment, base))[: len(correction.root)])
            return base.at[: len(rest)].add(rest)

        baseline, correction = self._at(h)
        return jax.vmap(solve)(baseline, correction, sums, at_stage(self.moments[0], h))

    def embed(self, obs: Array) -> Points:
        assert self.landmarks is not None
        sides = zip(self.priors, self.maps, strict=True)
        features = jnp.stack([matmul(p.gram(obs, self.landmarks), map_) for p, map_ in sides], 1)
        diagonal = jnp.stack([prior.diagonal(obs) for prior in self.priors], 1)
        return Points(features, jnp.maximum(diagonal - (features**2).sum(-1), 0))

    def variances(self, h: Array, points: Points) -> Array:
        baseline, correction = self._at(h)
        sides = correction.root.shape[-1] // self.size
        features = points.features[:, :sides].reshape(len(points.features), -1)
        variances = [_feature_variance(correction, features) + points.variance[:, :sides].sum(1)]
        if baseline is not None:
            variances += [
                _feature_variance(baseline, points.features[:, 1]) + points.variance[:, 1]
            ]
        return jnp.stack(variances)

    def ahead(self, memory: Memory) -> Points:
        return self.there

    def behind(self, memory: Memory) -> Points:
        return self.here

    def information_gain(self) -> Array:
        held = self.baseline.information_gain.sum() if self.joint and self.baseline else 0
        return super().information_gain() - held

    def unexplained_variance(self, memory: Memory) -> Array:
        """The share of the prior's variance at the data that the features miss."""
        missed = jnp.where(memory.filled[:, None], self.here.variance, 0).sum()
        total = missed + jnp.where(memory.filled[:, None], self.here.flat**2, 0).sum()
        return missed / jnp.where(total > 0, total, 1)

    def _factor(self) -> Self:
        own, ridge = slice(self.size, None), self.priors[0].ridge

        def fit(*moments: Array) -> tuple[FeatureRidge | None, FeatureRidge]:
            baseline, moment = None, moments[0][: self.size, : self.size]
            if len(moments) > 1:
                baseline = FeatureRidge.from_moment(moments[1][own, own], self.priors[1].ridge)
                if self.joint:
                    moment = moments[0].at[own, own].add(baseline.moment * (ridge / baseline.ridge))
            return baseline, FeatureRidge.from_moment(moment, ridge)

        baseline, correction = _each(fit)(*self.moments)
        return self.replace(baseline=baseline, correction=correction)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for each stage and action."""
    return jax.vmap(jax.vmap(function))


def _grouped(memory: Memory, weight: Array, step: Any, action: Array) -> Array:
    """[..., T, A, N] each regression's part of `weight` [..., N]."""
    own = action == jnp.arange(memory.num_actions)[None, :, None]
    if memory.stages > 1:
        own = own & (step == jnp.arange(memory.stages)[:, None, None])
    return weight[..., None, None, :] * own


def _moments(points: Points, weights: Array) -> Array:
    """[..., n * L, n * L] for each of `weights` [..., P]."""
    moment = functools.partial(second_moment, points.flat)
    return jnp.vectorize(moment, signature="(p)->(f,f)")(weights)


def _feature_variance(fits: FeatureRidge, features: Array) -> Array:
    return jax.vmap(FeatureRidge.variance, (0, None))(fits, features)


def _farthest_points(points: Array, usable: Array, count: int) -> Array:
    """[count] indices, each of the usable point farthest from those before it."""

    def choose(distance: Array, _: None) -> tuple[Array, Array]:
        index = distance.argmax()
        return jnp.minimum(distance, squared_distance(points, points[index])), index

    return jax.lax.scan(choose, jnp.where(usable, jnp.inf, -1), length=count)[1]
