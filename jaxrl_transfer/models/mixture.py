"""A posterior over the target: a shift that pairs share, then pairs that changed on their own.

At each pair, the target follows one guide: a source, or the pool of them. Its transitions are the
same as the guide's, near them, or new, and its reward is the guide's plus the shared shift, or new.
How common each of these 3 x 2 hypotheses is for each guide is learned across pairs.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.models import posterior
from jaxrl_transfer.models.counts import Counts, EmpiricalModel
from jaxrl_transfer.models.posterior import LumpedDynamics, Model, mean_where
from jaxrl_transfer.models.prior import ROUNDING, Prior, data_sets, next_value_moments
from jaxrl_transfer.ops.planning import Plan, backward_induction, evaluate_policy
from jaxrl_transfer.ops.sampling import normal, split, uniforms

NEAR_VISITS = 8.0
"""In telling the hypotheses apart, the most visits that a guide is worth at a pair near it."""
MOST_WORTH = 50.0
"""The most visits that a prediction from other pairs is worth."""
STATE_WEIGHT = 3.0
"""At a pair, the shares over all pairs are worth this many of its own state's other actions."""
FIRST_SHARES = np.array([[1.0, 0.2], [0.3, 0.1], [0.2, 0.3]], np.float32)
"""Pairs that are taken to have been seen under each hypothesis before any is."""
TOLERANCE = 0.01
"""Mean rewards within this share of how much pairs differ count as equal."""
SWEEPS, SHARE_UPDATES = 5, 8
"""Refits of the prior in `Mixture.of`, and rounds of expectation-maximisation after each."""
USUAL_HORIZON = 10
FLOOR = 0.0


class Doubt(NamedTuple):
    """[T, S, A] posterior variances, in standard units."""

    within: Array  # [2, ...] of the reward and of the next value, under the hypothesis that holds
    between: Array  # [2, ...] from not knowing which does
    unseen: Array  # of the probability that goes to outcomes never seen


class _Masses(NamedTuple):
    """[K, 3, T, S, A] what is added to the target's counts under each hypothesis."""

    trust: Array  # multiplies the guide's counts
    lump: Array  # made-up visits that go where a move usually does
    drift: Array  # what the shared effects add to the probe's sum over all these visits
    total: Array


class Mixture(PyTree):
    """The posterior given an `EmpiricalModel` of M sources, which make K guides.

    Attributes:
        shares: [K, 3, 2] how common each guide and hypothesis is.
        probability: [K, 3, 2, T, S, A] of each at each pair, where they sum to 1.
    """

    model: EmpiricalModel
    prior: Prior
    shares: Array
    probability: Array

    @classmethod
    def of(cls, model: EmpiricalModel, spec: Spec | None = None) -> Self:
        """Fit everything. The `spec` gives the horizon, features and allowed actions, if known."""
        stages, states, actions = model.edges.pairs
        spec = spec or Spec(stages if stages > 1 else USUAL_HORIZON, actions, states)

        def sweep(_: Array, mixture: Self) -> Self:
            dynamics, rewards = mixture.mean()
            rewards -= mixture.origin
            plan = backward_induction(dynamics, rewards, spec.horizon, allowed=spec.allowed)
            prior = mixture.prior.refitted(model, next_values(plan, stages), mixture.probability)
            return mixture.replace(prior=prior).weighed(SHARE_UPDATES)

        return jax.lax.fori_loop(0, SWEEPS, sweep, cls.unfitted(model, spec))

    @classmethod
    def unfitted(cls, model: EmpiricalModel, spec: Spec) -> Self:
        """The posterior before any evidence is weighed."""
        prior = Prior.unfitted(model, spec)
        guides = len(prior.noise.weight) - 1
        shares = jnp.tile(FIRST_SHARES / FIRST_SHARES.sum() / guides, (guides, 1, 1))
        return cls(model, prior, shares, shares[..., None, None, None] + 0 * model.reward[0])

    def weighed(self, rounds: int = 1) -> Self:
        """With the hypotheses weighed on the present counts, and their shares improved."""
        sets = self._sets
        mean, variance = self._reward_priors(sets)
        rewards = self._reward_evidence(sets, mean, variance)
        evidence = self._outcome_evidence(sets)[:, :, None] + rewards[:, None]
        shares, probability = _weigh(evidence, sets.visits > 0, self.shares, rounds)
        return self.replace(shares=shares, probability=probability)

    @property
    def changed(self) -> Array:
        """[M, T, S, A] probability that a pair's transitions or reward differ from a source's."""
        sets, prior = self._sets, self.prior
        mean, variance = self._reward_priors(sets, shifted=False)
        same = self._against_each_source(sets, mean, variance)[:, 0, 0]
        # A shared shift that is beyond doubt has moved even the pairs with too few visits to tell.
        shift, doubt = prior.effects.shared[1:, 0], prior.effects.variance[1:, 0]
        clear = jax.nn.sigmoid((shift**2 / (doubt + TOLERANCE**2) - 12) / 2)
        return jnp.clip(1 - same * (1 - clear[: len(same)]), 0, 1)

    @property
    def changed_alone(self) -> Array:
        """[M, T, S, A] probability that a pair differs from a source by more than most pairs do."""
        sets = self._sets
        same, near, _ = self._against_each_source(sets, *self._reward_priors(sets))[
            :, :, 0
        ].swapaxes(0, 1)
        common = mean_where(sets.visits[0] > 0, near)[:, None, None, None]
        return jnp.clip(1 - same - common * near, 0, 1)

    @property
    def novel(self) -> Array:
        """[T, S, A] probability that a pair differs from every source."""
        return self.changed.min(0, initial=1)

    @property
    def origin(self) -> Array:
        """A reward that may be taken from all others: the usual one, unless episodes end."""
        return jnp.where(self.prior.landing[-1] > 0, 0, self.prior.level)

    @property
    def reward_shift(self) -> Array:
        """[M, T, S, A] the shared part of the target's reward less each source's."""
        return self.prior.spread * self.prior.effects.shared[1 : len(self.model.visits), 0]

    def sample_reward_shift(self, key: Array) -> Array:
        """A draw of `reward_shift`, which gives an interval for any average of it."""
        errors = self.prior.effect_errors(key, self._sets)[1 : len(self.model.visits), 0]
        return self.reward_shift + self.prior.spread * errors

    def mean(self) -> Model:
        """The posterior-mean dynamics and rewards."""
        sets, prior = self._sets, self.prior
        masses = self._masses(sets, prior.effects.mean[:, 1])
        # Each hypothesis's mean is its counts over their total, so the mixture's is a pooling too.
        share = self.probability.sum(2) / masses.total
        counts = _pooled(sets, share.sum((0, 1)), (share * masses.trust).sum(1))
        lump, drift = ((share * x).sum((0, 1)) for x in (masses.lump, masses.drift))
        ended = counts.endings + lump * prior.landing[-1]
        dynamics = LumpedDynamics(sets.edges, counts.moves, ended, lump.mT, prior.landing[:-1])
        rewards = (self.probability.sum(1) * self._rewards(sets)[0]).sum((0, 1))
        return Model(
            self._local(dynamics, counts.endings, drift), prior.level + prior.spread * rewards
        )

    def doubt(self, probe: Array) -> Doubt:
        """Of each pair's reward, and of its next value under `probe` [T, S + 1]."""
        sets, prior = self._sets, self.prior
        masses = self._masses(sets, prior.effects.mean[:, 1])
        after, square = next_value_moments(sets, probe)
        usual = prior.locality * probe[:, :-1, None]
        stride = mean_where(
            sets.visits.sum(0) > 0,
            ((square - 2 * after * usual) * sets.visits).sum(0) / sets.visits.sum(0) + usual**2,
        )
        alignment = (prior.landing * prior.probe * probe).sum(1)[:, None, None]
        # A made-up visit varies as a real one does, and by what the other pairs leave unexplained.
        unexplained = prior.noise.variance[0, 1] + prior.effects.variance[0, 1]
        made_up = stride * (1 - alignment**2 * jnp.maximum(1 - unexplained, 0))
        drifted = usual + alignment * prior.stride * prior.effects.mean[0, 1]

        def over_visits(real: Array, lump: Array) -> Array:
            real *= sets.visits
            return (real[0] + masses.trust * real[1:, None] + masses.lump * lump) / masses.total

        mean = over_visits(after, drifted)
        within = (over_visits(square, drifted**2 + made_up) - mean**2).clip(0) / (masses.total + 1)
        mean += (
            alignment
            * (masses.drift - masses.lump * prior.stride * prior.effects.mean[0, 1])
            / masses.total
        )
        moves = self.probability.sum(2)
        parts = (
            _total_variance(self.probability.sum(1), *self._rewards(sets)[:2]),
            _total_variance(moves, mean, within),
        )
        unseen = (moves * masses.lump / masses.total / (masses.total + 1)).sum((0, 1))
        return Doubt(*(jnp.stack(x) for x in zip(*parts, strict=True)), unseen)

    def sample(self, key: Array) -> Model:
        """One draw of the shared effects, then of each pair's hypothesis, then of the pair."""
        dynamics_key, effects_key, pair_key = split(key, 3)
        sets, prior = self._sets, self.prior
        uniform = uniforms(pair_key, sets.edges.pairs)
        chosen, errors = (
            _choose(uniform(0), self.probability),
            prior.effect_errors(effects_key, sets),
        )

        mean, variance, shared = self._rewards(sets, errors[:, 0])
        rewards = (chosen.sum(1) * (mean + shared + jnp.sqrt(variance) * normal(uniform(1)))).sum(
            (0, 1)
        )

        # The lump's part that stays put stands for moves nearby, which differ from pair to pair.
        own = prior.locality * jnp.sqrt(prior.effects.variances[0, 1, -1]) * normal(uniform(2))
        masses = self._masses(sets, prior.effects.mean[:, 1] + errors[:, 1].at[0].add(own))
        chosen = chosen.sum(2)
        counts = _pooled(sets, jnp.ones_like(own), (chosen * masses.trust).sum(1))
        lump, drift = ((chosen * x).sum((0, 1)) for x in (masses.lump, masses.drift / masses.total))
        drawn = posterior.sample_dynamics(dynamics_key, counts, lump, prior.landing)
        assert drawn.focused is not None and drawn.outcome is not None
        lumped = drawn.scattered * prior.landing[-1] + drawn.focused * (
            drawn.outcome >= len(prior.basis)
        )
        return Model(
            self._local(drawn, drawn.ended - lumped.mT, drift), prior.level + prior.spread * rewards
        )

    def plan(self, horizon: int, allowed: Array | None = None) -> Plan:
        """The policy to recommend: greedy on the mean, among the actions that have any data."""
        tried = self.model.visits.sum(0) > 0
        return posterior.recommended_plan(self.mean(), tried, horizon, allowed)

    def sample_values(self, key: Array, policy: Array, draws: int = 200) -> Array:
        """[draws, S] posterior draws of the value of `policy` [H, S] from each first state."""

        def values(key: Array) -> Array:
            return evaluate_policy(*self.sample(key), policy)[0]

        return jax.lax.map(values, jax.random.split(key, draws))

    def value_interval(
        self, key: Array, policy: Array, start: Array, level: float = 0.9, draws: int = 200
    ) -> Array:
        """[2] central credible interval for the value of `policy` from the distribution `start`."""
        values = (self.sample_values(key, policy, draws) * start).sum(-1)
        return jnp.quantile(values, jnp.array([1 - level, 1 + level]) / 2)

    @property
    def _sets(self) -> Counts:
        return data_sets(self.model, self.prior.reliability)

    def _local(self, dynamics: LumpedDynamics, ended: Array, drift: Array) -> LumpedDynamics:
        """With the lump's local share kept where it is, and the shared effects added."""
        prior, focused = self.prior, dynamics.focused
        far = 1 - prior.locality
        return dynamics.replace(
            ended=ended + far * (dynamics.ended - ended),
            scattered=far * dynamics.scattered,
            focused=None if focused is None else far * focused,
            staying=prior.locality * (dynamics.scattered + (0 if focused is None else focused)),
            drift=drift.mT,
            direction=(prior.landing * prior.probe)[:, :-1],
        )

    def _masses(self, sets: Counts, effects: Array) -> _Masses:
        """`effects` [1 + K, T, S, A] are the usual next value, then each guide's shift."""
        prior, visits = self.prior, sets.visits[1:]
        worth = prior.noise.variance[0, 1] / prior.effects.variance[:, 1]
        usual = jnp.maximum(jnp.minimum(worth[0], MOST_WORTH), prior.concentration)
        trust, novel = self._near(visits, jnp.clip(worth[1:], NEAR_LEAST, MOST_WORTH))
        lump = usual + novel
        drift = lump * effects[0] + (trust * visits[:, None] + novel) * _NEAR * effects[1:, None]
        total = sets.visits[0] + trust * visits[:, None] + lump
        return _Masses(trust, lump, prior.stride * drift, total)

    def _near(self, visits: Array, worth: Array | float) -> tuple[Array, Array]:
        """[K, 3, T, S, A] the weight of a guide's visit, and the visits that go to new outcomes."""
        near = _NEAR * (worth / (worth + visits))[:, None]
        novelty = self.prior.novelty
        return _SAME + (1 - novelty) * near, novelty * near * visits[:, None]

    def _outcome_evidence(self, sets: Counts) -> Array:
        """[K, 3, T, S, A]"""
        target, (trust, novel) = Counts.of(self.model), self._near(sets.visits[1:], NEAR_VISITS)

        def under(tables: tuple[Array, ...], trust: Array, mass: Array) -> Array:
            return posterior.outcome_evidence(target, Counts(sets.edges, *tables), trust, mass)

        guides = tuple(table[1:] for table in jax.tree.leaves(sets.replace(edges=None)))
        mass = self.prior.concentration + novel
        return jax.vmap(jax.vmap(under, (None, 0, 0)))(guides, trust, mass)

    def _observed_rewards(self, sets: Counts) -> tuple[Array, Array]:
        """[1 + K, T, S, A] each set's mean reward and that mean's variance, in standard units."""
        prior = self.prior
        noise = jax.tree.map(lambda x: x[:, 0], prior.noise)
        error = noise.of_mean(sets.visits, sets.reward_variance / prior.spread**2)
        # Rewards that are noisy in a source, as where one is rare, are taken to be so here too.
        borrowed = (error * sets.visits)[-1] / jnp.maximum(sets.visits[0], 1)
        error = error.at[0].max(borrowed * 10 / (10 + sets.visits[0]))
        return (sets.reward - prior.level) / prior.spread, error

    def _reward_priors(
        self, sets: Counts, shifted: bool = True, errors: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """[K, 2, T, S, A] mean and variance of a pair's reward before its own target visits."""
        observed, error = self._observed_rewards(sets)
        mean, variance = self.prior.effects.mean[:, 0] + errors, self.prior.effects.variance[:, 0]
        guide, doubt = observed[1:] + shifted * mean[1:], error[1:] + shifted * variance[1:]
        gain = (sets.visits[1:] > 0) * variance[0] / (variance[0] + doubt)
        gain = gain[:, None] * _FOLLOWS
        return mean[0] + gain * (guide - mean[0])[:, None], variance[0] * (1 - gain)

    def _rewards(self, sets: Counts, errors: Array | None = None) -> tuple[Array, Array, Array]:
        """[K, 2, T, S, A] posterior mean and variance, and what shared `errors` add."""
        observed, error = (table[0] for table in self._observed_rewards(sets))
        mean, variance = self._reward_priors(sets)
        kept = jnp.where(sets.visits[0] > 0, error / (error + variance + 1e-12), 1)
        moved = 0 * mean if errors is None else self._reward_priors(sets, errors=errors)[0] - mean
        return observed + kept * (mean - observed), kept * variance, kept * moved

    def _reward_evidence(self, sets: Counts, mean: Array, variance: Array) -> Array:
        """[K, 2, T, S, A] by Student's t, so that one rare payment is not taken for a change."""
        observed, error = (table[0] for table in self._observed_rewards(sets))
        rounding = ROUNDING * sets.reward[0] / self.prior.spread
        variance += error + TOLERANCE**2 + rounding**2
        freedom = 3 + sets.visits[0]
        surprise = (freedom + 1) * jnp.log1p((observed - mean) ** 2 / variance / freedom)
        return jnp.where(sets.visits[0] > 0, -(surprise + jnp.log(variance)) / 2, 0)

    def _against_each_source(self, sets: Counts, mean: Array, variance: Array) -> Array:
        """[M, 3, 2, T, S, A] the hypotheses' probabilities, were each source the only one."""
        rewards = self._reward_evidence(sets, mean, variance)
        evidence = self._outcome_evidence(sets)[:, :, None] + rewards[:, None]

        def alone(evidence: Array, visits: Array) -> Array:
            seen = jnp.stack([sets.visits[0], visits]) > 0
            return _weigh(evidence[None], seen, FIRST_SHARES[None], 3 * SHARE_UPDATES)[1][0]

        return jax.vmap(alone)(evidence, sets.visits[1:])[: len(self.model.visits) - 1]


NEAR_LEAST = 2.0
_SAME, _NEAR = np.eye(3, dtype=np.float32)[:2, :, None, None, None]
_FOLLOWS = np.array([1, 0], np.float32)[:, None, None, None]


def next_values(plan: Plan, stages: int) -> Array:
    """[T, S] the values that follow each step; their mean, if one table serves all steps."""
    following = jnp.pad(plan.values[1:], [(0, 1), (0, 0)])
    return following if stages > 1 else following.mean(0, keepdims=True)


def _pooled(sets: Counts, target: Array, guides: Array) -> Counts:
    """The outcomes of all sets, weighted by `target` [T, S, A] and `guides` [K, T, S, A]."""
    weights = jnp.vstack([target[None], guides])
    moves = (jax.vmap(sets.edges.spread)(weights) * sets.moves).sum(0)
    endings, visits = ((weights * table).sum(0) for table in (sets.endings, sets.visits))
    return Counts(sets.edges, moves, endings, visits, sets.reward[0], sets.reward_variance[0])


def _total_variance(probability: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Over two leading axes of hypotheses: the mean of the variances, and the variance of means."""
    centre = (probability * mean).sum((0, 1))
    return (probability * variance).sum((0, 1)), (probability * (mean - centre) ** 2).sum((0, 1))


def _weigh(evidence: Array, seen: Array, shares: Array, rounds: int) -> tuple[Array, Array]:
    """Shares [K, 3, 2] and probabilities, from log `evidence` and where each set has data."""
    telling = (seen[0] & seen[1:].any(0)).reshape(-1, seen.shape[-1])
    table = evidence.reshape(-1, *telling.shape)
    likelihood = jnp.exp(table - table.max(0))
    first = np.tile(FIRST_SHARES.ravel(), len(shares))[:, None, None] / len(shares)

    def told(shares: Array) -> Array:
        return telling * shares * likelihood / (shares * likelihood).sum(0)

    def update(_: Array, shares: Array) -> Array:
        return (first + told(shares).sum((1, 2), keepdims=True)) / (first.sum() + telling.sum())

    before = jax.lax.fori_loop(0, rounds - 1, update, shares.reshape(-1, 1, 1))
    counted, after = told(before), update(0, before)
    # A change to a state, such as a new wall or hole, tends to reach all of its actions.
    others = jnp.maximum(counted.sum(2, keepdims=True) - counted, 0)
    joint = (STATE_WEIGHT * after + others) * likelihood
    return after.reshape(shares.shape), (joint / joint.sum(0)).reshape(evidence.shape)


def _choose(uniform: Array, probability: Array) -> Array:
    """A one-hot draw over the leading axes of `probability` [..., T, S, A]."""
    table = probability.reshape(-1, *uniform.shape)
    index = (jnp.cumsum(table, 0)[:-1] < uniform).sum(0)
    return jax.nn.one_hot(index, len(table), axis=0).reshape(probability.shape)
