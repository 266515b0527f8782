"""A posterior over the target: a shift that pairs share, then pairs that changed on their own.

Under each hypothesis, a pair's label is a weighted mean of the target's visits, a source's and what
is usual. The weights serve its reward and its moves alike, so the mean is itself a model.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.device.edges import FEW_ROWS
from jaxrl_transfer.ops.device.lanes import settled, stored
from jaxrl_transfer.ops.device.sampling import normal, split, uniforms
from jaxrl_transfer.ops.dirichlet import (
    LumpedDynamics,
    Model,
    mean_where,
    recommended_plan,
    sample_dynamics,
)
from jaxrl_transfer.ops.mixture import hypotheses
from jaxrl_transfer.ops.mixture.effects import Effects, design
from jaxrl_transfer.ops.mixture.hypotheses import FIRST_COUNTS, NEW, NEW_REWARD, SAME, SHIFTED
from jaxrl_transfer.ops.mixture.prior import ROUNDING, Prior, flat, unflat
from jaxrl_transfer.ops.mixture.tuning import Tuning
from jaxrl_transfer.ops.planning import Plan, backward_induction, evaluate_policy

SWEEPS, SHARE_UPDATES = 5, 8
"""Refits of the prior in `Mixture.of`, and rounds of expectation-maximisation after each."""
USUAL_HORIZON = 10
"""Of the values in the labels, where the task's horizon is not given."""
RESOLUTION = 0.01
"""Mean rewards within this share of how much pairs differ count as equal."""


class Components(NamedTuple):
    """[K, P] for a pair that is new, the same as each source, or shifted from each: K = 1 + 2 M.

    Attributes:
        weights: Their probabilities.
        worth, lump: In the moves, the visits that the source counts for, and [P] the usual.
        total: Those and the target's own.
        noise: [P] the variance of one visit's label.
        reward: The posterior mean reward, in standard units.
        surprise, reward_variance: The target's mean reward less its prior mean; its prior variance.
        reward_kept: The prior's weight in `reward`.
    """

    weights: Array
    worth: Array
    lump: Array
    total: Array
    noise: Array
    reward: Array
    surprise: Array
    reward_variance: Array
    reward_kept: Array


class Mixture(PyTree):
    """The posterior given an `EmpiricalModel` of P = T x S x A pairs and M sources.

    Attributes:
        outcome_evidence: [M, 3, P] for each source, hypothesis and pair.
        likelihood: [M, 5, P] of its outcomes and its rewards together, in proportion.
        shares: [M, 5, 1] how common each hypothesis is.
        probability: [M, 5, P] of the hypotheses.
    """

    model: EmpiricalModel
    tuning: Tuning
    prior: Prior
    outcome_evidence: Array
    shares: Array
    likelihood: Array
    probability: Array

    @classmethod
    def of(cls, model: EmpiricalModel, spec: Spec | None = None) -> Self:
        """Fit everything. The `spec` gives the horizon, features and allowed actions, if known."""
        stages, states, actions = model.edges.pairs
        spec = spec or Spec(stages if stages > 1 else USUAL_HORIZON, actions, states)

        def sweep(_: Array, mixture: Self) -> Self:
            return mixture.refitted(spec).weighed(SHARE_UPDATES)

        return jax.lax.fori_loop(0, SWEEPS, sweep, cls.unfitted(model, spec, Tuning()))

    @classmethod
    def unfitted(cls, model: EmpiricalModel, spec: Spec, tuning: Tuning) -> Self:
        """The posterior before anything is learned across pairs, or any evidence is weighed."""
        tuning = jax.tree.map(lambda x: jnp.asarray(x, float), tuning)
        zero = jnp.zeros((len(model.visits) - 1, 5, model.visits[0].size))
        prior = Prior.unfitted(model, spec, tuning)
        shares = zero + FIRST_COUNTS / 3
        return cls(model, tuning, prior, zero[:, :3], shares[..., :1], zero + 1, shares)

    def refitted(self, spec: Spec) -> Self:
        """With the prior fitted further, to the labels of the best plan on the present mean."""
        dynamics, rewards = self.mean()
        plan = backward_induction(
            dynamics, rewards - self.origin, spec.horizon, allowed=spec.allowed
        )
        holds = self.probability[:, :NEW].sum(1)
        prior = self.prior.refitted(self.model, plan.values, holds, self.tuning)
        evidence = hypotheses.outcome_evidence(self.model, prior.concentration, prior.near)
        return self.replace(prior=prior, outcome_evidence=evidence)

    def after(self, episode: Transitions) -> Self:
        """With a target episode counted, and its outcomes in the evidence."""
        model, known = self.model.add_episode(episode), (self.prior.concentration, self.prior.near)
        if len(episode.weight) > FEW_ROWS:
            evidence = hypotheses.outcome_evidence(model, *known)
        else:
            evidence = hypotheses.evidence_after(self.outcome_evidence, episode, self.model, *known)
        return self.replace(model=model, outcome_evidence=evidence)

    def weighed(self, rounds: int = 1) -> Self:
        """With the hypotheses weighed on the present counts, and their shares improved."""
        prior, parts, visits = self.prior, self.components(), flat(self.model.visits[0])
        noise = jnp.maximum(prior.noise[0], flat(self.model.reward_variance[0]) / prior.spread**2)
        variance = parts.reward_variance + noise / visits.clip(1)
        variance += RESOLUTION**2 + (ROUNDING * prior.level / prior.spread) ** 2
        # Student's t, so that one rare payment is no change.
        freedom = visits + self.tuning.noise_weight
        surprise = jnp.log(stored(1 + parts.surprise**2 / (variance * freedom)))
        rewards = jnp.where(visits > 0, -((freedom + 1) * surprise + jnp.log(variance)) / 2, 0)
        new, same, shifted = jnp.split(_relative(rewards, 0), [1, len(self.model.visits)])
        alike, near, unlike = _relative(self.outcome_evidence, 1).swapaxes(0, 1)
        # Where a shift takes the outcomes is not modelled, so it is taken to fit them no worse
        # than no change does. Else a few visits would always tell against it.
        shifted *= jnp.maximum(alike, near)
        likelihood = jnp.stack([alike * same, shifted, unlike * new, unlike * same, alike * new], 1)
        shares = hypotheses.fitted_shares(self.shares, likelihood, self._telling, rounds)

        chances = self._telling[:, None] * hypotheses.weighed(shares, likelihood)
        pairs, weight = self.model.edges.pairs, self.tuning.state_weight
        own = hypotheses.with_states_own(shares, chances, pairs, weight)
        probability = hypotheses.weighed(hypotheses.given_shift(own, self._unshifted), likelihood)
        return self.replace(shares=shares, likelihood=likelihood, probability=probability)

    @property
    def changed(self) -> Array:
        """[M, T, S, A] probability that a pair's transitions or reward differ from a source's."""
        return unflat(1 - self._tested()[1][:, SAME], self.model)

    @property
    def changed_alone(self) -> Array:
        """[M, T, S, A] probability that a pair differs from a source by more than most pairs do."""
        shares, chance = self._tested()
        rare = shares[:, SAME] / shares[:, :NEW].sum(1)
        return unflat(
            chance[:, NEW:].sum(1) + rare * self._unshifted * chance[:, SHIFTED], self.model
        )

    @property
    def novel(self) -> Array:
        """[T, S, A] probability that a pair differs from every source."""
        return self.changed.prod(0)

    @property
    def new_moves(self) -> Array:
        """[M, 1] the share of tested pairs whose outcomes a source foretold worse than chance."""
        worse = self.outcome_evidence[:, NEW] > self.outcome_evidence[:, SAME]
        return (((self._telling & worse).sum(1) + 1) / (self._telling.sum(1) + 2))[:, None]

    @property
    def reward_shift(self) -> Array:
        """[M, T, S, A] the shared part of the target's reward less each source's."""
        # The other pairs' prediction, corrected by a pair's own visits unless it changed alone.
        parts, holds = self.components(), self.probability[:, :NEW].sum(1) * self._telling
        own = ((1 - parts.reward_kept) * parts.surprise)[len(self.model.visits) :]
        shift = self.prior.effects.mean[1:, 0] + holds * own
        return unflat(self.prior.spread * shift, self.model)

    def sample_reward_shift(self, key: Array) -> Array:
        """A draw of `reward_shift`, which gives an interval for any average of it."""
        error = self._shared_errors(key) * jnp.sqrt(self.prior.reward_share)[:, None]
        return self.reward_shift + unflat(self.prior.spread * error[1:], self.model)

    @property
    def origin(self) -> Array:
        """A reward that may be taken from all others: the usual one, unless episodes end."""
        return jnp.where(self.model.endings.any(), 0, self.prior.level)

    def components(self) -> Components:
        prior, visits, chance = self.prior, flat(self.model.visits), self.probability
        # A reward that is far less noisy than its label is learned sooner, so a new one need not
        # cost the source's moves. Any other must keep the label's weights, or its luck would not
        # cancel that of the move.
        coupling = jnp.clip(2 * prior.noise[0] / (prior.noise.sum(0) + 1e-30), ROUNDING, 1)
        same = chance[:, SAME] + chance[:, NEW_REWARD] * (1 - coupling) * (visits[0] > 0)
        # Sources that may hold share a pair by the inverse of their squared error.
        doubt = jnp.where(visits[1:] > 0, 1 - same - chance[:, SHIFTED], 1).clip(0)
        say, new = visits[1:] / (doubt * visits[1:] + 1), doubt.prod(0)
        if len(say) > 1:  # one that has shifted is worth fewer visits than it has
            shifted = prior.worth(visits, self.tuning)[1][1:]
            size = (same * visits[1:] + chance[:, SHIFTED] * shifted) / (1 - doubt).clip(ROUNDING)
            say = size / (doubt * size + 1)
            # Sources may fail together or make up for each other, as the visited pairs show.
            tested = visits[0] > 0
            found, by_chance = (tested * new).sum(), tested.sum() * mean_where(tested, doubt).prod()
            odds = (found + 1) / (tested.sum() - found + 1)
            odds /= (by_chance + 1) / (tested.sum() - by_chance + 1)
            new *= odds / (1 + (odds - 1) * new)
        held = jnp.vstack([say * same, say * chance[:, SHIFTED]])
        weights = jnp.vstack([new, (1 - new) * held / (held.sum(0) + 1e-30)])

        noise, worth = prior.worth(visits, self.tuning)
        lump, worth = worth[0], jnp.vstack([0 * visits[0], visits[1:], worth[1:]])
        rewards = flat(self.model.reward - prior.level) / prior.spread * (visits > 0)
        effects, error = prior.effects.mean[:, 0], prior.noise[0] / visits[1:].clip(1)
        variance = prior.reward_share[:, None] * prior.effects.variance
        guide = jnp.vstack([effects[0], rewards[1:], rewards[1:] + effects[1:]])
        variance = jnp.vstack([variance[0], error, error + variance[1:]])
        pull, weight = coupling * lump / (worth + coupling * lump), coupling * (worth + lump)
        surprise = rewards[0] - guide - pull * (guide[0] - guide)
        variance += pull**2 * (variance[0] - variance)
        kept = weight / (weight + visits[0])
        reward = rewards[0] - kept * surprise

        # Moves keep their cap however noisy rewards are. Else the usual could flatten all values,
        # and then seem to fit the better for it.
        rest = (prior.noise[0] / noise) ** 2 / self.tuning.most_worth
        worth = worth.at[len(visits) :].divide(1 + worth[len(visits) :] * rest)
        lump /= 1 + lump * rest
        total = visits[0] + worth + lump
        return Components(weights, worth, lump, total, noise, reward, surprise, variance, kept)

    def mean(self) -> Model:
        """The posterior-mean dynamics and rewards."""
        prior, parts = self.prior, self.components()
        # Each component's mean is its counts over their total, so the mixture's is a pooling too.
        counts, lump, made_up = self._pooled(parts, parts.weights / parts.total)
        tables = counts.edges, counts.moves, counts.endings, lump.mT, prior.landing
        dynamics = LumpedDynamics(*tables, locality=prior.locality).with_lump_ended()
        return self._model(dynamics, made_up, 0, (parts.weights * parts.reward).sum(0))

    def sample(self, key: Array) -> Model:
        """One draw of the shared effects, then of each pair's component, then of the pair."""
        dynamics_key, effects_key, pair_key = split(key, 3)
        prior, parts = self.prior, self.components()
        uniform = uniforms(pair_key, parts.lump.shape)
        index = (jnp.cumsum(parts.weights, 0)[:-1] < uniform(0)).sum(0)
        chosen = jax.nn.one_hot(index, len(parts.weights), axis=0)
        counts, lump, made_up = self._pooled(parts, chosen)
        dynamics = sample_dynamics(dynamics_key, counts, lump, prior.landing, prior.locality)

        made_up /= (chosen * parts.total).sum(0)
        shared, share = self._shared_errors(effects_key), prior.reward_share.clip(max=1)[:, None]
        # The lump's part that stays put stands for moves nearby, which differ from pair to pair.
        nearby = prior.locality * jnp.sqrt(prior.effects.variances[0, -1]) * normal(uniform(1))
        error = (made_up * jnp.sqrt(1 - share) * shared.at[0].add(nearby)).sum(0)
        kept = (chosen * parts.reward_kept).sum(0)
        variance = kept * (chosen * parts.reward_variance).sum(0)
        rewards = (chosen * parts.reward).sum(0) + jnp.sqrt(variance) * normal(uniform(2))
        rewards += kept * (made_up * jnp.sqrt(share) * shared).sum(0)
        return self._model(dynamics, made_up, error, rewards)

    def plan(self, horizon: int, allowed: Array | None = None) -> Plan:
        """The policy to recommend: greedy on the mean, among the actions that have any data."""
        (dynamics, rewards), tried = self.mean(), self.model.visits.any(0)
        plan = recommended_plan(Model(dynamics, rewards - self.origin), tried, horizon, allowed)
        left = self.origin * jnp.arange(horizon, 0, -1)[:, None]
        return Plan(plan.q + left[..., None], plan.values + left, plan.policy)

    def value_interval(
        self, key: Array, policy: Array, start: Array, level: float = 0.9, draws: int = 200
    ) -> Array:
        """[2] central credible interval for the value of `policy` from the distribution `start`."""

        def value(key: Array) -> Array:
            dynamics, rewards = self.sample(key)
            return (start * evaluate_policy(dynamics, rewards - self.origin, policy)[0]).sum()

        values = jax.lax.map(value, jax.random.split(key, draws)) + len(policy) * self.origin
        return jnp.quantile(values, jnp.array([1 - level, 1 + level]) / 2)

    @property
    def _unshifted(self) -> Array:
        """[M, P] how well no change fits the shift that the other pairs foretell, from 0 to 1."""
        effects, share = self.prior.effects, self.prior.reward_share[:, None]
        squares = jnp.maximum(effects.mean[:, 0] ** 2 / share, (effects.mean**2).mean(1))
        return jnp.exp(-squares / effects.variance / 2)[1:]

    @property
    def _telling(self) -> Array:
        """[M, P] whether both the source and the target have visited a pair."""
        visits = flat(self.model.visits)
        return (visits[0] > 0) & (visits[1:] > 0)

    def _tested(self) -> tuple[Array, Array]:
        """The hypotheses' shares and chances to report: with outcomes that may show no change."""
        excess = (self.outcome_evidence[:, SAME] - self.outcome_evidence[:, SHIFTED]).clip(0)
        likelihood = self.likelihood.at[:, SHIFTED].multiply(
            1 + self._unshifted * jnp.expm1(-excess)
        )
        shares = hypotheses.fitted_shares(self.shares, likelihood, self._telling, SHARE_UPDATES)
        by_pair = hypotheses.given_shift(shares, self._unshifted)
        return shares, hypotheses.weighed(by_pair, likelihood)

    def _shared_errors(self, key: Array) -> Array:
        """[1 + M, P] a draw of the error in each regression's shared effects."""
        prior, actions = self.prior, self.model.edges.pairs[2]
        features = jax.vmap(design, (None, 0, None))(prior.basis, prior.traits, actions)
        keys = jnp.stack(split(key, len(features)))
        return jax.vmap(Effects.error)(prior.effects, keys, features)

    def _pooled(self, parts: Components, weights: Array) -> tuple[Counts, Array, Array]:
        """The components' counts and lump, summed with these `weights`, and the visits [1 + M, P]
        to which each regression's effects apply."""
        model, own = self.model, weights.sum(0)
        _, same, shifted = jnp.split(weights * parts.worth, [1, len(model.visits)])
        each = jnp.vstack([own, (same + shifted) / flat(model.visits[1:]).clip(1)])
        made_up = jnp.vstack([own * parts.lump, shifted])
        return model.pooled(unflat(each, model)), unflat(made_up[0], model), made_up

    def _model(
        self, dynamics: LumpedDynamics, made_up: Array, error: Array | float, rewards: Array
    ) -> Model:
        """With the regressions' effects on the moves, and rewards in the user's units."""
        prior = self.prior
        labels: Any = sum(x * y for x, y in zip(made_up, prior.effects.mean, strict=True))
        drift = (labels[1:] - labels[0] + error).reshape(*prior.directions.shape[1::-1], -1)
        dynamics = dynamics.replace(drift=drift.swapaxes(0, 1), directions=prior.directions)
        return Model(settled(dynamics), unflat(prior.level + prior.spread * rewards, self.model))


def _relative(evidence: Array, axis: int) -> Array:
    """Likelihoods over the greatest, with a floor at which a product of two does not underflow."""
    return jnp.exp(evidence - evidence.max(axis, keepdims=True)) + 1e-15
