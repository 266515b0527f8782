"""What all pairs together say of any one of them. It changes slowly, so is seldom refitted.

A pair's Bellman label is its reward plus the value of where it leads. One regression of the labels
says what is usual at a pair of the target, and one for each source says how the target has shifted.
"""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.counts import EmpiricalModel
from jaxrl_transfer.ops.device.lanes import by_device
from jaxrl_transfer.ops.device.linear_algebra import inverse_factor, matmul
from jaxrl_transfer.ops.dirichlet import mean_where
from jaxrl_transfer.ops.mixture.effects import TRAITS, Effects, design, smooth_basis, updated_scale
from jaxrl_transfer.ops.mixture.tuning import Tuning

STEPS, ROUNDS = 8, 3
"""The most steps whose labels are regressed, and MacKay's updates in one refit."""
ROUNDING = 1e-6
"""Rewards that differ by this share of their size count as equal."""


def flat(table: Array) -> Array:
    """[..., P] floats from [..., T, S, A], in the order of a backup, which a CPU vectorises."""
    turned, actions = table.mT.astype(float), table.shape[-1]
    if actions <= 64:  # a CPU would turn it again in each use, were it not stored by a product
        stored = functools.partial(matmul, jnp.eye(actions))
        turned = by_device(turned, cpu=stored, accelerator=jnp.asarray)
    return jax.lax.collapse(turned, table.ndim - 3)


def unflat(pairs: Array, model: EmpiricalModel) -> Array:
    stages, states, actions = model.edges.pairs
    return pairs.reshape(*pairs.shape[:-1], stages, actions, states).mT


class Prior(PyTree):
    """For D data sets and R sets of labels. The first set is the last step's: the reward alone.

    Labels are in standard units, which is less `level` and over `spread`.

    Attributes:
        extent: From the least mean reward to the greatest, when this was fitted.
        concentration: A Dirichlet prior's mass: large where pairs have many outcomes.
        near: [M, 2, T, S, A] a shifted pair's mass on each of its source's outcomes, and on all.
        landing: [S + 1] where pairs lead, on average. The last outcome is termination.
        locality: How much of its state's value a move keeps: 1 on a large grid, 0 if moves jump.
        directions: [T, R - 1, S] which write any values as a sum of those behind the labels.
        noise: [2, P] the variance of one visit's reward, and of its next value.
        effects: [D] what is usual, then the shift from each source.
        reward_share: [D] the share of each one's variance that is the reward's.
        basis, traits: Of the regressions' features.
    """

    level: Array
    spread: Array
    extent: Array
    concentration: Array
    near: Array
    landing: Array
    locality: Array
    directions: Array
    noise: Array
    effects: Effects
    reward_share: Array
    basis: Array
    traits: Array

    @classmethod
    def unfitted(cls, model: EmpiricalModel, spec: Spec, tuning: Tuning) -> Self:
        """One that knows the rewards' level and no more."""
        sets, stages, states, actions = model.visits.shape
        pairs, one = math.prod(model.edges.pairs), jnp.ones(())
        labels = 2 if stages > 1 else max(min(spec.horizon, STEPS), 2)
        level = mean_where(model.visits > 0, model.reward.astype(float), None)
        unfitted = jax.vmap(lambda variance: Effects.unfitted(labels, pairs, actions, variance))
        return cls(
            level=level,
            spread=_unit(_extent(model), level),
            extent=-one,
            concentration=one,
            near=jnp.zeros((sets - 1, 2, *model.edges.pairs)),
            landing=jnp.asarray(np.append(np.full(states, 1 / states), 0), float),
            locality=one,
            directions=jnp.zeros((stages, labels - 1, states)),
            noise=jnp.zeros((2, pairs)),
            effects=unfitted(jnp.full(sets, tuning.own_guess).at[0].set(1)),
            reward_share=jnp.ones(sets),
            basis=smooth_basis(spec.features, states),
            traits=jnp.zeros((sets, TRAITS, pairs)),
        )

    def is_outgrown(self, model: EmpiricalModel) -> Array:
        """Whether rewards have come that are of another size than those it was fitted to."""
        return (self.extent < 0) | (_extent(model) > 2 * self.extent + ROUNDING * abs(self.level))

    def worth(self, visits: Array, tuning: Tuning) -> tuple[Array, Array]:
        """The variance [P] of a visit's label, and the visits [D, P] that a prediction is worth."""
        variance = self.effects.variance * self.reward_share.clip(1)[:, None]
        # Outcomes not yet seen make a label noisier than its visits show.
        noise = jnp.maximum(self.noise.sum(0), self.concentration * variance[0])
        # A pair whose visits differ more than usual may also differ more from its prediction.
        usual = jnp.minimum(noise, mean_where(visits[0] > 0, noise) + ROUNDING * noise)
        of_moves = (1 - self.noise[0] / noise) / tuning.most_worth
        worth = 1 / (variance / usual + (1 / visits).at[0].set(0) + of_moves)
        return noise, worth

    def refitted(self, model: EmpiricalModel, values: Array, holds: Array, tuning: Tuning) -> Self:
        """Fitted further to a plan's `values` [H, S], and the chance [M, P] that a source holds."""
        visits, actions = flat(model.visits), model.edges.pairs[2]
        seen = visits > 0
        say = jnp.vstack([seen[:1], holds * seen[1:]])
        landing = _landing(model, say / visits.clip(1))
        values = _next_values(values, *self.directions.shape[:2])
        values -= (landing * values).sum(-1, keepdims=True)
        values *= landing > 0

        # The first set's values are all zero, so it is counted and not computed.
        sets = values.shape[1] + 1
        squares = (values**2).sum(1, keepdims=True)
        means = _next_sums(model, jnp.hstack([values, squares])) / visits.clip(1)[:, None]
        after, scatter = means[:, :-1], (means[:, -1] - (means[:, :-1] ** 2).sum(1)).clip(0) / sets
        before = flat(values[..., :-1, None].swapaxes(0, 1).repeat(actions, -1))
        kept, held = ((say[:, None] * before * x).sum() + 1e-30 for x in (after, before))
        locality = jnp.clip(kept / held, 0, 1)

        reward, variance = _tamed(seen, flat(model.reward), flat(model.reward_variance))
        levels = mean_where(seen, reward)
        level = levels[seen.any(1).argmax()]
        moves = jnp.pad(after - locality * before, [(0, 0), (1, 0), (0, 0)])
        labels = seen[:, None] * ((reward - level)[:, None] + moves)
        centred = labels - mean_where(seen[:, None], labels)[..., None]
        spread = _unit(jnp.sqrt(mean_where(say, (centred**2).mean(1), None)), level)

        # A shift may follow what a pair paid in the source, how widely, and where it led.
        following = unflat(after.mean(1), model)
        of_state = mean_where(unflat(seen, model), following)[..., None] + 0 * following
        columns = [reward, jnp.sqrt(variance), flat(following - of_state), flat(of_state)]
        traits = _standardised(jnp.stack(columns, 1), seen.at[0].set(False)[:, None], spread)
        outcomes = jax.vmap(model.edges.total)(model.moves.clip(max=1)) + model.endings.clip(max=1)
        concentration = _concentration(outcomes[0], model.visits[0], self.concentration)
        sharing = jnp.stack([outcomes.clip(1), jnp.ones_like(outcomes)], 1)[1:]
        prior = self.replace(
            level=level,
            spread=spread,
            extent=_extent(model),
            concentration=concentration,
            near=tuning.near * concentration / sharing,
            landing=landing,
            locality=locality,
            directions=jax.vmap(_directions, (0, None))(values / spread, landing),
            noise=_noise(visits, jnp.stack([variance, scatter]) / spread**2, say, tuning),
            traits=traits,
        )
        return prior._with_effects(labels / spread, visits, say, actions, tuning)

    def _with_effects(
        self, labels: Array, visits: Array, say: Array, actions: int, tuning: Tuning
    ) -> Self:
        features = jax.vmap(design, (None, 0, None))(self.basis, self.traits, actions)
        is_shift = (np.arange(len(visits)) > 0)[:, None]
        # Pairs that are all in equal doubt count in full, or a shift could never prove itself.
        weight = say * say[0]
        weight = jnp.minimum(weight / (mean_where(weight, weight)[:, None] + 1e-30), 1)
        weight = weight.at[0].set(say.max(0))
        improve = jax.vmap(Effects.improved, (0, 0, 0, 0, 0, None, None))

        # A source's luck is in its traits too, so would pass for a shift back to the mean.
        luck = (self.noise.sum(0) / visits.clip(1)).clip(max=1)[:, None]
        luck *= labels - mean_where(visits[:, None] > 0, labels)[..., None]
        shifts = labels[0] - (labels - luck)

        def one_round(_: Array, prior: Self) -> Self:
            # What is usual is read from the target's labels, and from the sources' once shifted.
            shifted = labels + is_shift[..., None] * prior.effects.mean
            worth = jnp.where(is_shift, say * prior.worth(visits, tuning)[1], visits)
            total = worth.sum(0).clip(1e-6)
            usual = (worth[:, None] * shifted).sum(0) / total
            targets = jnp.where(is_shift[..., None], shifts, usual)
            errors = jnp.where(is_shift, 1 / visits[0].clip(1) + 1 / visits.clip(1), 1 / total)
            noise, guesses = self.noise.sum(0) * errors, (tuning.own_guess, tuning.group_guess)
            effects = improve(prior.effects, features, targets, noise, weight, *guesses)

            part = prior.reward_share[:, None] * effects.variance
            squares = (targets - effects.mean)[:, 0] ** 2
            share = jax.vmap(updated_scale, (0, 0, 0, 0, 0, None))(
                prior.reward_share, part, part + self.noise[0] * errors, squares, weight, 1.0
            )
            return prior.replace(effects=effects, reward_share=share)

        return jax.lax.fori_loop(0, ROUNDS, one_round, self)


def _extent(model: EmpiricalModel) -> Array:
    seen = model.visits > 0
    least = model.reward.min(where=seen, initial=jnp.inf)
    return jnp.maximum(model.reward.max(where=seen, initial=-jnp.inf) - least, 0).astype(float)


def _unit(spread: Array, level: Array) -> Array:
    """`spread`, unless every reward is the same: rounding is no scale to go by."""
    return jnp.where(spread > ROUNDING * abs(level), spread, jnp.where(level == 0, 1, abs(level)))


def _tamed(seen: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Rewards' moments, held within twice the range that at least three pairs reach.

    So one wild reward tells the other pairs nothing, and a rare payment that several show does.
    """
    reach = jnp.where(seen, jnp.stack([mean, -mean]) + jnp.sqrt(variance), -jnp.inf).reshape(2, -1)
    for _ in range(2):  # far quicker than `top_k`, which sorts
        reach = reach.at[np.arange(2), reach.argmax(1)].set(-jnp.inf)
    high, low = reach.max(1)
    width = 2 * (high + low)
    tamed = mean.clip(-low - width, high + width), variance.clip(max=width**2)
    return jnp.where(width > 0, tamed[0], mean), jnp.where(width > 0, tamed[1], variance)


def _next_values(values: Array, stages: int, count: int) -> Array:
    """[T, count, S + 1] values that follow a step: its own, or of several if one table serves."""
    values = jnp.pad(values[1:], [(0, 1), (0, 1)])
    if stages > 1:
        return values[:, None]
    # Values change fastest near the end, so the steps are closer together there.
    turn, spare = np.arange(1, count + 1), len(values) - 1 - count
    left = turn + np.rint(spare * (turn / count) ** 2).astype(int)
    return values[None, (len(values) - 1 - left).clip(0)]


def _next_sums(model: EmpiricalModel, values: Array) -> Array:
    """[D, N, P] sums over each pair's visits of `values` [T, N, S + 1]."""

    def sums(moves: Array, values: Array) -> Array:
        stages = jnp.arange(len(values))
        return jax.lax.map(lambda h: model.edges.expect(moves, h, values[h, :-1]), stages).ravel()

    moved = jax.vmap(jax.vmap(sums, (None, 1)), (0, None))(model.moves.astype(float), values)
    return moved + flat(model.endings[:, None] * values[..., -1].T[..., None, None])


def _directions(values: Array, landing: Array) -> Array:
    """[N, S] the least-squares coordinates, under `landing`, along centred `values` [N, S + 1]."""
    gram = matmul(values * landing, values.T)
    ridge = 1e-4 * jnp.trace(gram) + ROUNDING
    root = inverse_factor(gram / ridge)
    return matmul(matmul(root.T, root), values * landing)[:, :-1] / ridge


def _landing(model: EmpiricalModel, weight: Array) -> Array:
    """[S + 1] the mean of the pairs' outcome distributions, and of one flat on the known states."""
    stages, states, _ = model.edges.pairs
    known = jnp.append(model.visits.any((0, 1, 3)) | ~model.visits.any(), False)
    flow = jax.grad(lambda values: (weight * _next_sums(model, values)[:, 0]).sum())
    arrivals = flow(jnp.zeros((stages, 1, states + 1))).sum((0, 1)) + known / known.sum()
    return arrivals / arrivals.sum()


def _noise(visits: Array, variance: Array, say: Array, tuning: Tuning) -> Array:
    """[2, P] from the `variance` [2, D, P] of each set's visits, shrunk to that of all pairs.

    A pair that has not yet shown a rare event is thus not taken to be free of it.
    """
    freedom = (visits - 1).clip(0)
    sample = variance * visits / freedom.clip(1)
    weight = say * freedom.clip(max=tuning.noise_weight)
    pooled = mean_where(weight.ravel(), sample.reshape(2, -1))
    pooled = jnp.maximum(pooled, mean_where(weight[0], sample[:, 0]))[:, None]
    weight = weight.at[0].set(freedom[0])
    # Where noise dwarfs how much pairs differ, as with rare payments, so does its own error.
    worth = tuning.noise_weight * (1 + pooled.sum())
    return ((weight * sample).sum(1) + worth * pooled) / (weight.sum(0) + worth)


def _standardised(traits: Array, seen: Array, spread: Array) -> Array:
    centred = seen * (traits - mean_where(seen, traits)[..., None])
    return centred * jax.lax.rsqrt(mean_where(seen, centred**2) + (spread / 100) ** 2)[..., None]


def _concentration(outcomes: Array, visits: Array, last: Array) -> Array:
    """Match the number of new outcomes: after n visits, one comes with chance c / (c + n)."""
    chances = jnp.log1p((visits - 1).clip(0) / (last + 0.5)).sum()
    return ((outcomes - 1).clip(0).sum() + 1) / (chances + 2)
