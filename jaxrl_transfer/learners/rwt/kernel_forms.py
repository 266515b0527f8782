"""Kernel ridge regression in each of its forms, factored for every stage and action.

Whatever has an entry for each side holds the baseline's first, and its last has the target's data.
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
from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.learners.rwt.forms import Backups, Form, Later, PairForm, Table, slot_backups
from jaxrl_transfer.learners.rwt.kernel_prior import KernelPrior
from jaxrl_transfer.learners.rwt.memory import Memory, Sides
from jaxrl_transfer.models.approximator import Approximator, Examples, TwoStages
from jaxrl_transfer.ops.device.edges import at_stage
from jaxrl_transfer.ops.device.lanes import any_lane
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.kernels import squared_distance
from jaxrl_transfer.ops.ridge import (
    DualRidge,
    FeatureRidge,
    TableRidge,
    least_noise,
    nystrom_map,
    second_moment,
)

BLOCK = 1024
"""Slots whose widths are computed at once. Blocks that are still empty are skipped."""


class KernelForm(Form):
    """`fits` has a stack [T, A] of ridge regressions for each of `priors`."""

    joint: bool = static()
    priors: tuple[KernelPrior, ...]
    fits: tuple[Any, ...]

    def rebuild(self, memory: Any, weight: Array) -> Self:
        """Factored afresh, for these priors and `weight` [n, C]."""
        raise NotImplementedError

    def observe(self, memory: Any, weight: Array, episode: Transitions, slots: Array) -> Self:
        """The same as `rebuild` after one more target episode, where that can be done faster."""
        return self.rebuild(memory, weight)

    def width(self, side: int, h: Array, points: Any) -> Array:
        """[A, P] a width in eq. 9. In a joint fit, the last side's is the whole estimate's."""
        raise NotImplementedError

    def over_ahead(self, memory: Any, compute: Callable[[Any], Array]) -> Array:
        """[..., P] `compute(points)` at the points ahead, with zeros for those not in use."""
        return compute(self.ahead(memory)[1])

    def information_gain(self) -> Array:
        return self.fits[-1].information_gain.sum()

    def effective_dimension(self) -> Array:
        return _each(lambda fit: fit.effective_dimension)(self.fits[0]).sum()

    def _at(self, h: Array) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: at_stage(x, h), self.fits)


class KernelTable(Table):
    """A table whose entries inform each other. `ridge` is a `TableRidge` for each action."""

    def fit(self, examples: Examples) -> Self:
        sums = examples.weight * examples.labels
        return self.replace(coefficients=jax.vmap(TableRidge.predict)(self.ridge, sums))


class TableForm(KernelForm, PairForm):
    """Exact on a finite task."""

    def rebuild(self, memory: Any, weight: Array) -> Self:
        states = jnp.arange(memory.edges.pairs[1])
        grams = [prior.gram(states, states) for prior in self.priors]
        floor = least_noise(len(states), sum(jnp.diagonal(gram).max() for gram in grams))

        def fit(*counts: Array) -> tuple[TableRidge, ...]:
            baseline = TableRidge.fit(grams[0], counts[0], self.priors[0].ridge)
            if len(counts) == 1:
                return (baseline,)
            gram = grams[1] + baseline.covariance.T if self.joint else grams[1]
            return baseline, TableRidge.fit(gram, counts[1], self.priors[1].ridge, floor)

        return self.replace(fits=_each(fit)(*memory.by_pair(weight)))

    def observe(self, memory: Any, weight: Array, episode: Transitions, slots: Array) -> Self:
        def add_row(fits: TableRidge, row: Transitions) -> tuple[TableRidge, None]:
            group = row.step if memory.stages > 1 else 0, row.action
            return fits.update(row.obs, row.weight, group), None

        return self.replace(
            fits=(*self.fits[:-1], jax.lax.scan(add_row, self.fits[-1], episode)[0])
        )

    def two_stages(self, h: Array) -> TwoStages:
        return TwoStages.of(map(KernelTable, self._at(h)))

    def width(self, side: int, h: Array, points: Any) -> Array:
        return at_stage(_each(TableRidge.width)(self.fits[side]), h)[:, points]


class Points(NamedTuple):
    """P observations, with an entry for each side's kernel."""

    features: tuple[Array, ...]  # [P, F]
    variance: tuple[Array, ...]  # [P] the prior variance that the form does not get from those


class KernelSum(Approximator):
    """Weighted sums of the features of `Points`, with coefficients [kernels, A, F]."""

    ridge: Any
    coefficients: Any = None

    def predict(self, inputs: Points) -> Array:
        pairs = zip(inputs.features, self.coefficients, strict=False)
        first, *rest = (matmul(features, coefficients.T).T for features, coefficients in pairs)
        return sum(rest, first)


class SlotForm(KernelForm):
    """A form for any task. `here` and `there` are each slot's observation and the next one."""

    basis: Any = None
    here: Any = None
    there: Any = None

    def predict(self, coefficients: Array, points: Points) -> Array:
        return KernelSum(None, coefficients).predict(points)

    def ahead(self, memory: Memory) -> tuple[Array, Points, Later]:
        slots, size = self.there.features[0].shape
        nothing = Later(jnp.zeros(slots), jnp.zeros((len(self.priors), memory.num_actions, size)))
        return memory.rows.next_obs, self.there, nothing

    def over_ahead(self, memory: Memory, compute: Callable[[Any], Array]) -> Array:
        slots = len(memory.filled)
        if slots <= BLOCK:
            return jnp.where(memory.filled, compute(self.there), 0)

        def block(start: Any) -> Points:
            return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, BLOCK), self.there)

        def add_block(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            start, found = carry
            more = compute(block(start))
            return start + BLOCK, jax.lax.dynamic_update_slice_in_dim(found, more, start, -1)

        empty = jnp.zeros((*jax.eval_shape(compute, block(0)).shape[:-1], slots))
        _, found = jax.lax.while_loop(
            lambda carry: any_lane(carry[0] < memory.size), add_block, (jnp.int32(0), empty)
        )
        return jnp.where(memory.filled, found, 0)

    def by_slot(self, memory: Memory, sides: Sides, h: Array, later: Later) -> Backups:
        live = memory.filled & ~memory.rows.terminated
        next_value = jnp.where(live, later.values, 0)
        mean = next_value.sum() / jnp.maximum(live.sum(), 1)
        best = jnp.where(memory.filled, self.predict(later.coefficients, self.here).max(0), 0)
        staying = best - best.sum() / jnp.maximum(memory.size, 1) + mean
        return slot_backups(memory, sides, h, self.here, next_value, staying, mean)

    def _spanned_by(self, basis: Any, memory: Memory) -> Self:
        form, rows = self.replace(basis=basis), memory.rows
        return form.replace(here=form.embed(rows.obs), there=form.embed(rows.next_obs))


class DualSum(KernelSum):
    """A coefficient for each slot. A joint correction also moves those of its `baseline`."""

    side: int = static(default=0)
    baseline: DualRidge | None = None

    def fit(self, examples: Examples) -> Self:
        solve = jax.vmap(DualRidge.solve)
        own = solve(self.ridge, jnp.broadcast_to(examples.labels, examples.weight.shape))
        moved = jnp.zeros_like(own)
        if self.baseline is not None:
            moved = own - solve(self.baseline, matmul(own, examples.inputs.features[0]))
        return self.replace(coefficients=jnp.stack([moved, own][1 - self.side :]))


class DualForm(SlotForm):
    """Exact on any task. The basis is every slot's observation."""

    def rebuild(self, memory: Memory, weight: Array) -> Self:
        form = self._spanned_by(memory.rows.obs, memory)
        grams = form.here.features
        scale = sum(jnp.where(memory.filled, x, 0).max() for x in form.here.variance)

        def fit(*weights: Array) -> tuple[DualRidge, ...]:
            baseline = DualRidge.fit(grams[0], weights[0], self.priors[0].ridge).inverted()
            if len(weights) == 1:
                return (baseline,)
            whitened, floor = baseline.whiten(grams[0]), least_noise((weights[1] > 0).sum(), scale)
            gram = grams[1] + (grams[0] - matmul(whitened, whitened.T)) if self.joint else grams[1]
            return baseline, DualRidge.fit(gram, weights[1], self.priors[1].ridge, floor).inverted()

        return form.replace(fits=_each(fit)(*_grouped(memory, weight, memory.rows)))

    def two_stages(self, h: Array) -> TwoStages:
        first, *rest = self._at(h)
        moved = first if self.joint else None
        return TwoStages.of([DualSum(first), *(DualSum(fit, None, 1, moved) for fit in rest)])

    def embed(self, obs: Array) -> Points:
        return Points(
            tuple(prior.gram(obs, self.basis) for prior in self.priors),
            tuple(prior.diagonal(obs) for prior in self.priors),
        )

    def width(self, side: int, h: Array, points: Points) -> Array:
        def width(*fits: DualRidge) -> Array:
            cross, diagonal = points.features[side], points.variance[side]
            if side and self.joint:
                shared = points.features[0]
                cross += shared - matmul(fits[0].solve(shared), self.here.features[0])
                diagonal += fits[0].variance(shared, points.variance[0])
            return fits[side].width(cross, diagonal)

        return jax.vmap(width)(*self._at(h))


class FeatureSum(KernelSum):
    """A coefficient for each feature of the kernels that it `reads`."""

    reads: tuple[int, ...] = static(default=(0,))

    def fit(self, examples: Examples) -> Self:
        totals = examples.weight * examples.labels
        sums = jnp.hstack([matmul(totals, examples.inputs.features[i]) for i in self.reads])
        solved = jnp.stack(
            jnp.split(jax.vmap(FeatureRidge.solve)(self.ridge, sums), len(self.reads), 1)
        )
        return self.replace(coefficients=jnp.pad(solved, [(self.reads[0], 0), (0, 0), (0, 0)]))


class FeatureForm(SlotForm):
    """Nyström features of each kernel. An episode's cost is linear in the data.

    The basis is `landmarks` observations that span the data, and each kernel's map from its values
    at them to its features.
    """

    landmarks: int = static(default=1)

    def rebuild(self, memory: Memory, weight: Array) -> Self:
        obs = memory.rows.obs
        obs = obs[_farthest_points(self.priors[0].standardise(obs), memory.filled, self.landmarks)]
        maps = tuple(nystrom_map(prior.gram(obs, obs)) for prior in self.priors)
        form = self._spanned_by((obs, maps), memory)
        fits: list[FeatureRidge] = []
        for side, weights in enumerate(_grouped(memory, weight, memory.rows)):
            moment, ridge = form._moments(side, form.here, weights), self.priors[side].ridge
            if side and self.joint:
                held = fits[0].moment * (ridge / fits[0].noise[..., None, None])
                moment = moment.at[..., : self.landmarks, : self.landmarks].add(held)
            fits.append(_factored(moment, ridge))
        return form.replace(fits=tuple(fits))

    def observe(self, memory: Memory, weight: Array, episode: Transitions, slots: Array) -> Self:
        new = self.embed(episode.obs), self.embed(episode.next_obs)
        here, there = jax.tree.map(
            lambda old, new: old.at[slots].set(new, mode="drop"), (self.here, self.there), new
        )
        added = self._moments(len(self.fits) - 1, new[0], _grouped(memory, episode.weight, episode))
        last = _factored(self.fits[-1].moment + added, self.priors[-1].ridge)
        return self.replace(here=here, there=there, fits=(*self.fits[:-1], last))

    def two_stages(self, h: Array) -> TwoStages:
        fits = enumerate(self._at(h))
        return TwoStages.of(FeatureSum(fit, None, self._reads(side)) for side, fit in fits)

    def embed(self, obs: Array) -> Points:
        landmarks, maps = self.basis
        features, missed = [], []
        for prior, map_ in zip(self.priors, maps, strict=True):
            features.append(matmul(prior.gram(obs, landmarks), map_))
            missed.append(jnp.maximum(prior.diagonal(obs) - (features[-1] ** 2).sum(-1), 0))
        return Points(tuple(features), tuple(missed))

    def width(self, side: int, h: Array, points: Points) -> Array:
        fits, missed = self._at(h)[side], sum(points.variance[i] for i in self._reads(side))
        width = jax.vmap(FeatureRidge.width, (0, None))(fits, self._features(side, points))
        return jnp.sqrt(width**2 + missed / fits.noise[:, None])

    def information_gain(self) -> Array:
        held = self.joint and len(self.fits) > 1
        return super().information_gain() - held * self.fits[0].information_gain.sum()

    def unexplained_variance(self, memory: Memory) -> Array:
        """The share of the prior's variance at the data that the features miss."""
        missed = jnp.where(memory.filled, sum(self.here.variance), 0).sum()
        held = jnp.where(memory.filled[:, None], jnp.hstack(self.here.features) ** 2, 0).sum()
        return missed / jnp.where(missed + held > 0, missed + held, 1)

    def _reads(self, side: int) -> tuple[int, ...]:
        return (0, 1) if side and self.joint else (side,)

    def _features(self, side: int, points: Points) -> Array:
        return jnp.hstack([points.features[i] for i in self._reads(side)])

    def _moments(self, side: int, points: Points, weights: Array) -> Array:
        """[T, A, F, F] for `weights` [T, A, P]."""
        return _each(functools.partial(second_moment, self._features(side, points)))(weights)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for each stage and action."""
    return jax.vmap(jax.vmap(function))


def _factored(moments: Array, ridge: Array) -> FeatureRidge:
    return _each(lambda moment: FeatureRidge.from_moment(moment, ridge).inverted())(moments)


def _grouped(memory: Memory, weight: Array, rows: Transitions) -> Array:
    """[..., T, A, N] each regression's part of `weight` [..., N]."""
    own = rows.action == jnp.arange(memory.num_actions)[None, :, None]
    if memory.stages > 1:
        own = own & (rows.step == jnp.arange(memory.stages)[:, None, None])
    return weight[..., None, None, :] * own


def _farthest_points(points: Array, usable: Array, count: int) -> Array:
    """[count] indices, each of the usable point farthest from those before it."""

    def choose(distance: Array, _: None) -> tuple[Array, Array]:
        index = distance.argmax()
        return jnp.minimum(distance, squared_distance(points, points[index])), index

    return jax.lax.scan(choose, jnp.where(usable, jnp.inf, -1), length=count)[1]
