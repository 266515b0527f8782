"""What all pairs together say of any one of them. It changes slowly, so is seldom refitted.

A pair has two quantities, on an axis of 2: its reward, and the value of the state that it leads to
under one reference value function, the probe. For each, one `Effects` says what is usual at a pair
of the target, and one for each source says how the target has shifted from it.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.dirichlet import mean_where
from jaxrl_transfer.ops.mixture.effects import Effects, design, smooth_basis
from jaxrl_transfer.ops.mixture.guides import DataSets

USUAL_CONCENTRATION, USUAL_NOVELTY, USUAL_WEIGHT = 0.3, 0.2, 3.0
"""`Prior.concentration` and `novelty` before any data, and how many pairs that is worth."""
SHIFT_GUESS = 0.1
"""The variance of a pair's own shift before any data, as a share of how much pairs differ."""
TAIL = 3.0
"""Degrees of freedom of the Student's t that keeps a few changed rewards out of a shared shift."""
ENOUGH_VISITS = 50.0
"""In judging what is usual, a data set counts for this many visits of a pair at most."""
ROUNDS = 3
"""Of `Effects.improved` in one refit."""
ROUNDING = 1e-6
"""Rewards that differ by this share of their size count as equal."""


class Noise(NamedTuple):
    """A prior for the variance of one visit. Its fields end in an axis of 1, for the pairs."""

    variance: Array
    weight: Array

    @classmethod
    def fit(cls, visits: Array, mean: Array, variance: Array) -> "Noise":
        """Where pairs' means hardly differ, their variances are taken not to: rare events."""
        repeated = visits > 1
        error = variance / jnp.where(repeated, visits - 1, 1)
        centred = mean - mean_where(repeated, mean)[..., None]
        pooled, deviation, observed, expected = (
            mean_where(repeated, x)[..., None]
            for x in (visits * error, jnp.sqrt(visits * error), centred**2, error)
        )
        # Few pairs cannot show that they are alike.
        least = expected / jnp.sqrt(repeated.sum(-1, keepdims=True) + 1)
        alike = pooled / (jnp.maximum(observed - expected, least) + 1e-30)
        # A mean of deviations, not of variances, so that a few wild pairs do not set it.
        return cls(deviation**2 + (pooled - deviation**2) * alike / (alike + 10), 1 + alike)

    def of_mean(self, visits: Array, variance: Array) -> Array:
        """The variance of each pair's mean."""
        squares = visits * variance + self.weight * self.variance
        freedom = jnp.maximum(visits - 1, 0) + self.weight
        return squares / (freedom * jnp.where(visits > 0, visits, 1))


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
        guides = len(reliability) + (len(reliability) != 1)
        variance = np.array([[1, 1], *[[0.1, 0.1]] * guides], np.float32)
        return cls(
            *_reward_units(model),
            concentration=jnp.float32(USUAL_CONCENTRATION),
            landing=jnp.asarray(np.append(np.full(states, 1 / states), 0), float),
            locality=jnp.float32(1),
            novelty=jnp.float32(USUAL_NOVELTY),
            probe=jnp.zeros((stages, states + 1)),
            stride=jnp.float32(1),
            noise=Noise(jnp.zeros((*variance.shape, 1)), jnp.ones((*variance.shape, 1))),
            effects=jax.vmap(jax.vmap(lambda x: Effects.unfitted(pairs, x)))(variance),
            reliability=reliability,
            basis=smooth_basis(spec.features, states),
        )

    def is_outgrown(self, model: EmpiricalModel) -> Array:
        """Whether rewards have come that are of another size than those it was fitted to."""
        return _extent(model) > 4 * self.extent + ROUNDING * jnp.abs(self.level)

    def outdated_if(self, flag: Array) -> Self:
        """One that any model has outgrown, where `flag` holds."""
        return self.replace(extent=jnp.where(flag, -1e30, self.extent))

    def refitted(self, model: EmpiricalModel, values: Array, probability: Array) -> Self:
        """Fitted further, to a probe of `values` [T, S] and a `Mixture`'s `probability`."""
        sets = DataSets.of(model, self.reliability)
        seen, moves = sets.visits > 0, probability.sum(2)
        follows, near = probability[:, :, 0].sum(1), moves[:, 1]
        # How far each set speaks for the target's rewards and moves at each pair.
        say = jnp.stack([follows, moves[:, 0] + near], 1)
        say = jnp.pad(say, [(1, 0), (0, 0), (0, 0)], constant_values=1) * seen[:, None]
        # How far each pair shows a guide's shared shift, were that guide the one.
        given_guide = (seen[0] & seen[1:]) / (moves.sum(1) + 1e-30)
        rewards = follows * given_guide
        # Pairs that are all in equal doubt count in full, or a shift could never prove itself.
        rewards = jnp.minimum(rewards / (mean_where(rewards, rewards)[:, None] + 1e-30), 1)
        showing = jnp.stack([rewards, near * given_guide], 1)

        landing = _landing(sets, say[:, 1])
        probe = _standardised(values, landing)
        before, (after, square) = sets.by_state(probe), sets.next_value_moments(probe)
        kept, held, reached = (
            mean_where(say[:, 1], x, None) for x in (before * after, before**2, square)
        )
        locality = jnp.clip(kept / (held + 1e-6), 0, 1)
        level, spread, extent = _reward_units(model)
        holding = (probability[:, 0, 0] + 0.1 * probability[:, 1, 0]) * given_guide
        holds = mean_where(seen[0] & seen[1:], holding) + 1e-3
        prior = self.replace(
            level=level,
            spread=spread,
            extent=extent,
            concentration=_concentration(Counts.of(model), self.concentration),
            landing=landing,
            locality=locality,
            novelty=_novelty(sets, near * (seen[0] & seen[1:])),
            probe=probe,
            stride=jnp.sqrt(jnp.maximum(reached - 2 * locality * kept + locality**2 * held, 1e-4)),
            reliability=(holds / holds.max())[: len(self.reliability)] ** 4,
        )
        return prior._with_effects(sets, say, showing)

    def perturbed(self, key: Array, sets: DataSets) -> Self:
        """With the shared effects drawn from their posterior."""
        keys = jax.random.split(key, self.effects.mean.shape[:2])
        error = jax.vmap(jax.vmap(Effects.error, (0, 0, None)))(
            self.effects, keys, self._columns(sets)
        )
        mean, shared = self.effects.mean + error, self.effects.shared + error
        return self.replace(effects=self.effects.replace(mean=mean, shared=shared))

    def _columns(self, sets: DataSets) -> Array:
        """For each set's `Effects`. What is usual in the target cannot depend on a source."""
        seen = (sets.visits > 0) & (np.arange(len(sets.visits)) > 0)[:, None]
        tables = (sets.reward - self.level) / self.spread, sets.next_value_moments(self.probe)[0]
        centred = (jnp.where(seen, x - mean_where(seen, x)[:, None], 0) for x in tables)
        return jax.vmap(design, (None, 0, 0))(self.basis, *map(sets.table, centred))

    def _with_effects(self, sets: DataSets, say: Array, showing: Array) -> Self:
        after, square = sets.next_value_moments(self.probe)
        staying = self.locality * sets.by_state(self.probe)
        units = jnp.stack([self.spread, self.stride])[:, None]
        mean = jnp.stack([sets.reward - self.level, after - staying], 1) / units
        mean = jnp.where(sets.visits[:, None] > 0, mean, 0)
        variance = jnp.stack([sets.reward_variance, (square - after**2).clip(0)], 1) / units**2
        noise = Noise.fit(sets.visits[:, None], mean, variance)
        # Until the target repeats itself, only the sources say how noisy it is.
        noise = noise._replace(variance=noise.variance.at[0].max(noise.variance[-1]))
        error = noise.of_mean(sets.visits[:, None], variance)

        share = say * jnp.minimum(sets.visits, ENOUGH_VISITS)[:, None]
        share /= jnp.maximum(share.sum(0), 1e-30)
        errors = jnp.vstack([(share**2 * error).sum(0)[None], error[0] + error[1:]])
        weights = jnp.vstack([jnp.minimum(say.sum(0), 1)[None], showing])
        real = 1 - jnp.minimum(mean_where(weights[0], errors[0]), 0.9)
        is_shift = (np.arange(len(mean)) > 0)[:, None]
        guess = jnp.where(is_shift, SHIFT_GUESS, 1) * real
        tail = jnp.where(is_shift & [True, False], TAIL, 1e6)
        columns, novelty = self._columns(sets), np.array([[0], [1]]) * self.novelty
        improve = jax.vmap(jax.vmap(Effects.improved, (0, None, 0, 0, 0, 0, 0)))

        def unshifted(effects: Effects) -> Array:
            """[1 + K, 2, P] what each set's effects are added to."""
            return is_shift[..., None] * (mean + novelty * (effects.mean[0] - mean))

        def one_round(_: Array, effects: Effects) -> Effects:
            base = unshifted(effects)
            usual = (share * jnp.where(is_shift[..., None], base + effects.mean, mean)).sum(0)
            labels = jnp.where(is_shift[..., None], mean[0] - base, usual)
            return improve(effects, columns, labels, errors, weights, guess, tail)

        effects = jax.lax.fori_loop(0, ROUNDS, one_round, self.effects)
        # No move leads beyond the best or the worst state, or values could grow without end.
        base = unshifted(effects)[:, 1] + staying / self.stride
        least, most = (x / self.stride - base for x in (self.probe.min(), self.probe.max()))
        limited = effects.mean.at[:, 1].set(effects.mean[:, 1].clip(least, most))
        return self.replace(noise=noise, effects=effects.replace(mean=limited))


def _extent(model: EmpiricalModel) -> Array:
    seen = model.visits > 0
    least = jnp.where(seen, model.reward, jnp.inf).min()
    return jnp.maximum(jnp.where(seen, model.reward, -jnp.inf).max() - least, 0)


def _reward_units(model: EmpiricalModel) -> tuple[Array, Array, Array]:
    """The target's usual reward, how much pairs differ within a data set, and their extent."""
    seen, reward = (x.reshape(len(x), -1) for x in (model.visits > 0, model.reward))
    levels = mean_where(seen, reward)
    level, extent = levels[seen.any(1).argmax()], _extent(model)
    spread = jnp.sqrt(mean_where(seen, (reward - levels[:, None]) ** 2, None)).clip(1e-4 * extent)
    # Where every reward is the same, rounding is no scale to go by.
    flat = extent <= ROUNDING * jnp.abs(level)
    return level, jnp.where(flat, jnp.where(level == 0, 1, 0.01 * jnp.abs(level)), spread), extent


def _landing(sets: DataSets, say: Array) -> Array:
    """[S + 1] the mean of the pairs' outcome distributions, and of one flat on the known states."""
    stages, states, _ = sets.edges.pairs
    counts = sets.pooled(say / jnp.where(sets.visits > 0, sets.visits, 1))

    def total(values: Array) -> Array:
        backups = jax.lax.map(
            lambda h: sets.edges.expect(counts.moves, h, values), np.arange(stages)
        )
        return backups.sum()

    known = sets.table(sets.visits > 0).any((0, 1, 3)) | ~sets.visits.any()
    arrivals = jax.grad(total)(jnp.zeros(states)) + known / known.sum()
    arrivals = jnp.append(arrivals, counts.endings.sum())
    return arrivals / arrivals.sum()


def _standardised(values: Array, landing: Array) -> Array:
    """`values` [T, S] as a probe [T, S + 1]: all zero if they differ only by rounding."""
    values = jnp.pad(values, [(0, 0), (0, 1)])
    mean = (landing * values).sum(1, keepdims=True)
    values = jnp.where(landing > 0, values - mean, 0)
    deviation = jnp.sqrt((landing * values**2).sum(1, keepdims=True))
    return jnp.where(deviation > 1e-5 * jnp.abs(mean), values / (deviation + 1e-30), 0)


def _concentration(counts: Counts, last: Array) -> Array:
    """Match the number of new outcomes: after n visits, one comes with chance c / (c + n)."""
    outcomes = counts.edges.total(jnp.minimum(counts.moves, 1)) + jnp.minimum(counts.endings, 1)
    novel = jnp.maximum(outcomes - 1, 0).sum() + USUAL_WEIGHT * USUAL_CONCENTRATION
    chances = jnp.log1p(jnp.maximum(counts.visits - 1, 0) / (last + 0.5)).sum()
    return novel / (chances + USUAL_WEIGHT)


def _novelty(sets: DataSets, near: Array) -> Array:
    """The mean share of a `near` [K, P] pair's visits that went where its guide never did."""
    moves = jax.vmap(sets.edges.total)(jnp.where(sets.moves[1:] > 0, 0, sets.moves[0]))
    elsewhere = moves.reshape(near.shape) + jnp.where(sets.endings[1:] > 0, 0, sets.endings[0])
    shares = (near * elsewhere / jnp.maximum(sets.visits[0], 1e-30)).sum()
    return (shares + USUAL_WEIGHT * USUAL_NOVELTY) / (near.sum() + USUAL_WEIGHT)
