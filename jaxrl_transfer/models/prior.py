"""What all pairs together say of any one of them. It changes slowly, so is seldom refitted.

A pair has two quantities, on an axis of 2: its reward, and the value of the state that it leads to
under one reference value function, the probe. For each, one `Effects` says what is usual at a pair
of the target, and one for each source says how the target has shifted from it.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.models.counts import Counts, EmpiricalModel
from jaxrl_transfer.models.effects import Effects, design, smooth_basis
from jaxrl_transfer.models.posterior import mean_where

USUAL_CONCENTRATION, USUAL_NOVELTY, USUAL_WEIGHT = 0.3, 0.2, 3.0
"""`Prior.concentration` and `novelty` before any data, and how many pairs that is worth."""
SHIFT_GUESS = 0.1
"""The variance of a pair's own shift before any data, as a share of how much pairs differ."""
ROUNDS = 3
"""Of `Effects.improved` in one refit."""
ROUNDING = 1e-6
"""Rewards that differ by this share of their size count as equal."""


def data_sets(model: EmpiricalModel, reliability: Array) -> Counts:
    """The target, then the K guides that it may follow, on a leading axis.

    The guides are the sources and, if there are several, their pool. With none, one is empty.
    """
    sets = Counts.of(model, slice(None))  # type: ignore[arg-type]
    if len(model.visits) == 2:
        return sets
    pool = Counts.pooled(model, jnp.append(0, reliability))
    tables = [jax.tree.leaves(x.replace(edges=None)) for x in (sets, pool)]
    return Counts(model.edges, *(jnp.vstack([x, y[None]]) for x, y in zip(*tables, strict=True)))


def next_value_moments(sets: Counts, values: Array) -> tuple[Array, Array]:
    """[1 + K, T, S, A] mean and mean square, over each pair's visits, of `values` [T, S + 1]."""
    powers, stages = jnp.stack([values, values**2]), jnp.arange(len(values))

    def sums(moves: Array, values: Array) -> Array:
        return jax.lax.map(lambda h: sets.edges.expect(moves, h, values[h, :-1]).T, stages)

    total = jax.vmap(jax.vmap(sums, (0, None)), (None, 0))(sets.moves, powers)
    total += sets.endings * powers[:, None, :, -1:, None]
    mean, square = total / jnp.where(sets.visits > 0, sets.visits, 1)
    return mean, square


class Noise(NamedTuple):
    """A prior for the variance of one visit, with leading axes for sets and quantities."""

    variance: Array
    weight: Array

    @classmethod
    def fit(cls, visits: Array, mean: Array, variance: Array) -> "Noise":
        """Where pairs' means hardly differ, their variances are taken not to: rare events."""
        repeated = visits > 1
        variance *= visits / jnp.where(repeated, visits - 1, 1)
        centred = mean - mean_where(repeated, mean)[..., None, None, None]
        error = variance / jnp.maximum(visits, 1)
        pooled, deviation, observed, error = mean_where(
            repeated, jnp.stack([variance, jnp.sqrt(variance), centred**2, error])
        )
        alike = pooled / (jnp.maximum(observed - error, 1e-4 * pooled) + 1e-30)
        # A mean of deviations, not of variances, so that a few wild pairs do not set it.
        return cls(deviation**2 + (pooled - deviation**2) * alike / (alike + 10), 1 + alike)

    def of_mean(self, visits: Array, variance: Array) -> Array:
        """The variance of each pair's mean."""
        prior, weight = (x[..., None, None, None] for x in self)
        one = (visits * variance + weight * prior) / (jnp.maximum(visits - 1, 0) + weight)
        return one / jnp.where(visits > 0, visits, 1)


class Prior(PyTree):
    """Rewards are in standard units here: (reward - `level`) / `spread`.

    Attributes:
        extent: From the least mean reward to the greatest, when this was fitted.
        concentration: A Dirichlet prior's mass: large where pairs have many outcomes.
        landing: [S + 1] where pairs lead, on average. The last outcome is termination.
        locality: How much of its state's value a move keeps: 1 on a large grid, 0 if moves jump.
        novelty: The share of a pair that is only near its source which goes to new outcomes.
        probe: [T, S + 1] the reference values, with mean 0 and variance 1 under `landing`.
        stride: The deviation of the probe after a move, given the state before it. It is the
            unit of the second quantity.
        noise: [1 + K, 2] for each data set and quantity.
        effects: [1 + K, 2] what is usual, then the shift from each guide.
        reliability: [M] each source's weight in their pool.
        basis: [S, LANDMARKS] for smooth effects.
    """

    level: Array
    spread: Array
    extent: Array
    concentration: Array
    landing: Array
    locality: Array
    novelty: Array
    probe: Array
    stride: Array
    noise: Noise
    effects: Effects
    reliability: Array
    basis: Array

    @classmethod
    def unfitted(cls, model: EmpiricalModel, spec: Spec) -> Self:
        """One that knows the rewards' units and no more."""
        stages, states, _ = pairs = model.edges.pairs
        reliability = jnp.ones(len(model.visits) - 1)
        guides = max(len(reliability) + (len(reliability) > 1), 1)
        variance = jnp.full((1 + guides, 2), SHIFT_GUESS).at[0].set(1)
        return cls(
            *_reward_units(model),
            concentration=jnp.float32(USUAL_CONCENTRATION),
            landing=jnp.full(states + 1, 1 / states).at[-1].set(0),
            locality=jnp.float32(1),
            novelty=jnp.float32(USUAL_NOVELTY),
            probe=jnp.zeros((stages, states + 1)),
            stride=jnp.float32(1),
            noise=Noise(jnp.zeros_like(variance), jnp.ones_like(variance)),
            effects=jax.vmap(jax.vmap(lambda x: Effects.unfitted(pairs, x)))(variance),
            reliability=reliability,
            basis=smooth_basis(spec.features, states),
        )

    def is_outgrown(self, model: EmpiricalModel) -> Array:
        """Whether rewards have come that are of another size than those it was fitted to."""
        return _extent(model) > 4 * self.extent + ROUNDING * jnp.abs(self.level)

    def standardised(self, values: Array) -> tuple[Array, Array]:
        """`values` [T, S] as a probe [T, S + 1], and their deviation [T, 1]."""
        values = jnp.pad(values, [(0, 0), (0, 1)])
        size = jnp.where(self.landing > 0, jnp.abs(values), 0).max(1, keepdims=True)
        values = jnp.where(self.landing > 0, values - (self.landing * values).sum(1)[:, None], 0)
        deviation = jnp.sqrt((self.landing * values**2).sum(1, keepdims=True))
        return jnp.where(deviation > 1e-5 * size, values / (deviation + 1e-30), 0), deviation

    def refitted(self, model: EmpiricalModel, values: Array, probability: Array) -> Self:
        """Fitted further, to a probe of `values` [T, S] and a `Mixture`'s `probability`."""
        sets = data_sets(model, self.reliability)
        visits, seen = sets.visits, sets.visits > 0
        (same, near, _), follows = probability.sum(2).swapaxes(0, 1), probability[:, :, 0].sum(1)
        # How far each set speaks for the target's rewards and moves at each pair.
        say = jnp.stack([follows, same + near], 1) * ~seen[0]
        say = jnp.vstack([jnp.ones_like(say[:1]), say]) * seen[:, None]

        level, spread, extent = _reward_units(model)
        prior = self.replace(level=level, spread=spread, extent=extent)
        prior = prior.replace(landing=_landing(sets, say[:, 1]))
        probe = prior.standardised(values)[0]
        after, square = next_value_moments(sets, probe)
        before = probe[:, :-1, None]
        kept, held, reached = (
            (say[:, 1] * x).sum() / (say[:, 1].sum() + 1)
            for x in (before * after, before**2, square)
        )
        locality = jnp.clip(kept / (held + 1e-6), 0, 1)
        stride = jnp.sqrt(jnp.maximum(reached - 2 * locality * kept + locality**2 * held, 1e-4))
        prior = prior.replace(
            concentration=_concentration(Counts.of(model), self.concentration),
            locality=locality,
            novelty=_novelty(sets, near),
            probe=probe,
            stride=stride,
            reliability=_reliability(probability, seen[0] & seen[1:], len(self.reliability)),
        )

        mean, variance = prior._quantities(sets, after, square)
        noise = Noise.fit(visits[:, None], mean, variance)
        # Until the target repeats itself, only the sources say how noisy it is.
        noise = noise._replace(variance=noise.variance.at[0].max(noise.variance[-1]))
        error = noise.of_mean(visits[:, None], variance)
        given_guide = (seen[0] & seen[1:]) / (probability.sum((1, 2)) + 1e-30)
        taking_part = jnp.stack([follows, near], 1) * given_guide[:, None]
        effects = prior._fitted_effects(mean, error, say, taking_part, seen)
        return prior.replace(noise=noise, effects=effects)

    def effect_errors(self, key: Array, sets: Counts) -> Array:
        """[1 + K, 2, T, S, A] a draw of all the shared effects, less their means."""
        mean, _ = self._quantities(sets, *next_value_moments(sets, self.probe))
        keys = jax.random.split(key, mean.shape[:2])
        columns = self._columns(mean, sets.visits > 0)
        return jax.vmap(jax.vmap(Effects.error, (0, 0, None)))(self.effects, keys, columns)

    def _quantities(self, sets: Counts, after: Array, square: Array) -> tuple[Array, Array]:
        """[1 + K, 2, T, S, A] mean and variance over each pair's visits, in standard units."""
        moved = (after - self.locality * self.probe[:, :-1, None]) / self.stride
        rewards = (sets.reward - self.level) / self.spread, sets.reward_variance / self.spread**2
        moves = moved, jnp.maximum(square - after**2, 0) / self.stride**2
        mean, variance = (jnp.stack(pair, 1) for pair in zip(rewards, moves, strict=True))
        return mean, variance

    def _columns(self, mean: Array, seen: Array) -> Array:
        """[1 + K, T, S, A, C] for each `Effects`. What is usual cannot depend on a source."""
        mean = mean.at[:, 1].set(
            mean[:, 1] * self.stride + self.locality * self.probe[:, :-1, None]
        )
        seen = seen.at[0].set(False)[:, None]
        centred = jnp.where(seen, mean - mean_where(seen, mean)[..., None, None, None], 0)
        return jax.vmap(design, (None, 0, 0))(self.basis, *centred.swapaxes(0, 1))

    def _fitted_effects(
        self, mean: Array, error: Array, say: Array, taking_part: Array, seen: Array
    ) -> Effects:
        columns = self._columns(mean, seen)
        novelty = jnp.array([0, 1]).reshape(2, 1, 1, 1) * self.novelty
        total = say.sum(0)
        share = say / jnp.maximum(total, 1e-30)
        # The target's own visits are worth no more than a source's, where the two agree.
        noises = jnp.vstack([(share * error).sum(0)[None], error[0] + error[1:]])
        weights = jnp.vstack([jnp.minimum(total, 1)[None], taking_part])
        robust = jnp.zeros(mean.shape[:2], bool).at[1:, 0].set(True)
        real = 1 - jnp.minimum(mean_where(weights[0], noises[0]), 0.9)
        guess = jnp.full(robust.shape, SHIFT_GUESS).at[0].set(1) * real
        improve = jax.vmap(jax.vmap(Effects.improved, (0, None, 0, 0, 0, 0, 0)))

        def one_round(_: Array, effects: Effects) -> Effects:
            guides = mean[1:] + novelty * (effects.mean[0] - mean[1:])
            usual = (share * jnp.vstack([mean[:1], guides + effects.mean[1:]])).sum(0)
            labels = jnp.vstack([usual[None], mean[0] - guides])
            return improve(effects, columns, labels, noises, weights, guess, robust)

        effects = jax.lax.fori_loop(0, ROUNDS, one_round, self.effects)
        # No move leads beyond the best or the worst state, or values could grow without end.
        guides = mean[1:, 1] + self.novelty * (effects.mean[0, 1] - mean[1:, 1])
        base = jnp.vstack([jnp.zeros_like(guides[:1]), guides])
        base += self.locality * self.probe[:, :-1, None] / self.stride
        least, most = (f(self.probe, 1)[:, None, None] / self.stride for f in (jnp.min, jnp.max))
        moves = jnp.clip(effects.mean[:, 1], least - base, most - base)
        return effects.replace(mean=effects.mean.at[:, 1].set(moves))


def _extent(model: EmpiricalModel) -> Array:
    seen = model.visits > 0
    least = jnp.where(seen, model.reward, jnp.inf).min()
    return jnp.maximum(jnp.where(seen, model.reward, -jnp.inf).max() - least, 0)


def _reward_units(model: EmpiricalModel) -> tuple[Array, Array, Array]:
    """The target's usual reward, how much pairs differ within a data set, and their extent."""
    seen = model.visits > 0
    levels = mean_where(seen, model.reward)
    level = levels[seen.any((1, 2, 3)).argmax()]
    squares = jnp.where(seen, (model.reward - levels[:, None, None, None]) ** 2, 0)
    extent = _extent(model)
    spread = jnp.maximum(jnp.sqrt(squares.sum() / jnp.maximum(seen.sum(), 1)), 1e-4 * extent)
    # Where every reward is the same, rounding is no scale to go by.
    flat = extent <= ROUNDING * jnp.abs(level)
    return level, jnp.where(flat, jnp.where(level == 0, 1, 0.01 * jnp.abs(level)), spread), extent


def _landing(sets: Counts, say: Array) -> Array:
    """[S + 1] the mean of the pairs' outcome distributions, and one more that is flat on states."""
    edges, (stages, states, _) = sets.edges, sets.edges.pairs
    share = say / jnp.where(sets.visits > 0, sets.visits, 1)
    moves = (jax.vmap(edges.spread)(share) * sets.moves).sum(0)

    def total(values: Array) -> Array:
        return jax.lax.map(lambda h: edges.expect(moves, h, values), jnp.arange(stages)).sum()

    arrivals = jnp.append(
        jax.grad(total)(jnp.zeros(states)) + 1 / states, (share * sets.endings).sum()
    )
    return arrivals / arrivals.sum()


def _concentration(counts: Counts, last: Array) -> Array:
    """Match the number of new outcomes: after n visits, one comes with chance c / (c + n)."""
    outcomes = counts.edges.total(jnp.minimum(counts.moves, 1)) + jnp.minimum(counts.endings, 1)
    novel = jnp.maximum(outcomes - 1, 0).sum() + USUAL_WEIGHT * USUAL_CONCENTRATION
    chances = jnp.log1p(jnp.maximum(counts.visits - 1, 0) / (last + 0.5)).sum()
    return novel / (chances + USUAL_WEIGHT)


def _novelty(sets: Counts, near: Array) -> Array:
    """The mean share of a near pair's visits that went where its guide never did."""
    elsewhere = jax.vmap(sets.edges.total)(jnp.where(sets.moves[1:] > 0, 0, sets.moves[0]))
    elsewhere += jnp.where(sets.endings[1:] > 0, 0, sets.endings[0])
    weight = near * (sets.visits[0] > 0) * (sets.visits[1:] > 0)
    shares = (weight * elsewhere / jnp.maximum(sets.visits[0], 1e-30)).sum()
    return (shares + USUAL_WEIGHT * USUAL_NOVELTY) / (weight.sum() + USUAL_WEIGHT)


def _reliability(probability: Array, compared: Array, sources: int) -> Array:
    """[M] how often each source holds where it is the guide, beside the one that holds most."""
    holds, guides = probability[:sources, :2, 0].sum(1), probability[:sources].sum((1, 2))
    rate = ((holds * compared[:sources]).sum((1, 2, 3)) + 1e-3) / (
        (guides * compared[:sources]).sum((1, 2, 3)) + 2e-3
    )
    return (rate / rate.max(initial=0)) ** 4
