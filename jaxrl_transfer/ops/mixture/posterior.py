"""A posterior over the target: a shift that pairs share, then pairs that changed on their own.

At each pair, the target follows one guide: a source, or the pool of them. Its moves are the same as
the guide's, near them, or new, and its reward is the guide's plus the shared shift, or new. How
common each of these 3 x 2 hypotheses is for each guide is learned across pairs.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.device.edges import FEW_ROWS
from jaxrl_transfer.ops.device.lanes import settled
from jaxrl_transfer.ops.device.sampling import normal, split, uniforms
from jaxrl_transfer.ops.dirichlet import (
    LumpedDynamics,
    Model,
    mean_where,
    recommended_plan,
    sample_dynamics,
)
from jaxrl_transfer.ops.mixture.guides import DataSets
from jaxrl_transfer.ops.mixture.hypotheses import Hypotheses
from jaxrl_transfer.ops.mixture.prior import ROUNDING, Prior
from jaxrl_transfer.ops.planning import Plan, backward_induction, evaluate_policy

FIRST_SHARES = np.array([[1.0, 0.2], [0.3, 0.1], [0.2, 0.3]], np.float32)
"""Pairs that are taken to have been seen under each hypothesis before any is."""
STATE_WEIGHT = 3.0
"""At a pair, the shares over all pairs are worth this many of its own state's other actions."""
TOLERANCE = 0.01
"""Mean rewards within this share of how much pairs differ count as equal."""
SWEEPS, SHARE_UPDATES = 5, 8
"""Refits of the prior in `Mixture.of`, and rounds of expectation-maximisation after each."""
USUAL_HORIZON = 10
"""Of the values under which moves are compared, where the task's horizon is not given."""


class Doubt(NamedTuple):
    """[T, S, A] how little is known of each pair."""

    reward: Array  # posterior variance of its mean reward, over that of the pairs' rewards
    move: Array  # posterior variance of its next value, over that of the states' values
    unseen: Array  # chance that its next outcome is one that no data has shown
    redrawn: Array  # if it is untried, the part of `reward` that comes from following no guide


class Mixture(PyTree):
    """The posterior given an `EmpiricalModel` of P = T x S x A pairs and M sources, or K guides.

    Attributes:
        shares: [K, 3, 2] how common each guide and hypothesis is.
        probability: [K, 3, 2, P] of each at each pair, where they sum to 1.
    """

    model: EmpiricalModel
    prior: Prior
    hypotheses: Hypotheses
    shares: Array
    probability: Array

    @classmethod
    def of(cls, model: EmpiricalModel, spec: Spec | None = None) -> Self:
        """Fit everything. The `spec` gives the horizon, features and allowed actions, if known."""
        stages, states, actions = model.edges.pairs
        spec = spec or Spec(stages if stages > 1 else USUAL_HORIZON, actions, states)

        def sweep(_: Array, mixture: Self) -> Self:
            dynamics, rewards = mixture.mean()
            rewards = (rewards - mixture.origin) / mixture.prior.spread
            plan = backward_induction(dynamics, rewards, spec.horizon, allowed=spec.allowed)
            return mixture.refitted(next_values(plan, stages)).weighed(SHARE_UPDATES)

        return jax.lax.fori_loop(0, SWEEPS, sweep, cls.unfitted(model, spec))

    @classmethod
    def unfitted(cls, model: EmpiricalModel, spec: Spec) -> Self:
        """The posterior before anything is learned across pairs, or any evidence is weighed."""
        prior = Prior.unfitted(model, spec)
        hypotheses = Hypotheses.of(prior, DataSets.of(model, prior.reliability))
        guides, _, pairs = hypotheses.trust.shape
        shares = jnp.asarray(_first_shares(guides) / FIRST_SHARES.sum())
        hypotheses = hypotheses.replace(outcome_evidence=jnp.zeros_like(hypotheses.trust))
        return cls(model, prior, hypotheses, shares, shares[..., None].repeat(pairs, -1))

    def refitted(self, values: Array) -> Self:
        """With the prior fitted further. `values` [T, S] are those of the states that follow."""
        prior = self.prior.refitted(self.model, values, self.probability)
        sets = DataSets.of(self.model, prior.reliability)
        return self.replace(prior=prior, hypotheses=Hypotheses.of(prior, sets))

    def hypotheses_after(self, episode: Transitions) -> Hypotheses:
        """What goes with this prior once the model has counted a target episode."""
        if len(episode.weight) <= FEW_ROWS:
            return self.hypotheses.after(episode, self.prior, self._sets)
        return Hypotheses.of(self.prior, self.replace(model=self.model.add_episode(episode))._sets)

    def weighed(self, rounds: int = 1) -> Self:
        """With the hypotheses weighed on the present counts, and their shares improved."""
        visits, actions = self._sets.visits, self.model.edges.pairs[2]
        telling = (visits[0] > 0) & (visits[1:] > 0).any(0)
        shares, probability = _weigh(self._evidence(), telling, actions, self.shares, rounds)
        return self.replace(shares=shares, probability=probability)

    @property
    def changed(self) -> Array:
        """[M, T, S, A] probability that a pair's transitions or reward differ from a source's."""
        same = self._by_source()[:, 0, 0]
        return self._sets.table(jnp.clip(1 - same * (1 - self._shifted()[: len(same)]), 0, 1))

    @property
    def changed_alone(self) -> Array:
        """[M, T, S, A] probability that a pair differs from a source by more than most pairs do."""
        same, near, _ = self._by_source()[:, :, 0].swapaxes(0, 1)
        common = mean_where(self._sets.visits[0] > 0, near)[:, None]
        return self._sets.table(jnp.clip(1 - same - common * near, 0, 1))

    @property
    def novel(self) -> Array:
        """[T, S, A] probability that a pair differs from every source."""
        same = (self.probability[:, 0, 0] * (1 - self._shifted())).sum(0)
        return self._sets.table(jnp.clip(1 - same, 0, 1))

    @property
    def reward_shift(self) -> Array:
        """[M, T, S, A] the shared part of the target's reward less each source's."""
        shared = self.prior.effects.shared[1 : len(self.model.visits), 0]
        return self._sets.table(self.prior.spread * shared)

    def sample_reward_shift(self, key: Array) -> Array:
        """A draw of `reward_shift`, which gives an interval for any average of it."""
        return self.replace(prior=self.prior.perturbed(key, self._sets)).reward_shift

    @property
    def origin(self) -> Array:
        """A reward that may be taken from all others: the usual one, unless episodes end."""
        return jnp.where(self.model.endings.any(), 0, self.prior.level)

    def mean(self) -> Model:
        """The posterior-mean dynamics and rewards."""
        sets, landing = self._sets, self.prior.landing
        # Each hypothesis's mean is its counts over their total, so the mixture's is a pooling too.
        share = self.probability.sum(2) / self._total_visits()
        counts, lump, drift = self._pooled(share, share.sum((0, 1)))
        ended = counts.endings + lump * landing[-1]
        dynamics = LumpedDynamics(sets.edges, counts.moves, ended, lump.mT, landing)
        rewards = (self.probability.sum(1) * self._rewards()[0]).sum((0, 1))
        return self._model(dynamics, drift, rewards)

    def doubt(self) -> Doubt:
        """What exploring needs to know."""
        moves, total = self.probability.sum(2), self._total_visits()
        mean = self.hypotheses.value / total
        variance = jnp.maximum(self.hypotheses.square / total - mean**2, 0) / (total + 1)
        rewards, seen = self.probability.sum(1), self._sets.visits > 0
        unguided = 1 - (rewards[:, 0] * seen[1:]).sum(0)
        tables = (
            _upside_variance(rewards, *self._rewards()),
            _upside_variance(moves, mean, variance),
            (moves * jnp.minimum(self.hypotheses.lump, 1) / (total * (total + 1))).sum((0, 1)),
            ~seen[0] * unguided.clip(0) * self.hypotheses.reward_variance[0, 1],
        )
        return Doubt(*map(self._sets.table, tables))

    def sample(self, key: Array) -> Model:
        """One draw of the shared effects, then of each pair's hypothesis, then of the pair."""
        dynamics_key, effects_key, pair_key = split(key, 3)
        sets, uniform = self._sets, uniforms(pair_key, self.probability.shape[-1:])
        prior = self.prior.perturbed(effects_key, sets)
        drawn = self.replace(hypotheses=Hypotheses.of(prior, sets))
        chosen = _choose(uniform(0), self.probability)
        mean, variance = ((chosen.sum(1) * x).sum((0, 1)) for x in drawn._rewards())

        counts, lump, drift = drawn._pooled(chosen.sum(2), jnp.ones_like(mean))
        dynamics = sample_dynamics(dynamics_key, counts, lump, prior.landing)
        # The lump's part that stays put stands for moves nearby, which differ from pair to pair.
        nearby = prior.locality * prior.stride * jnp.sqrt(prior.effects.variances[0, 1, -1])
        drift = (drift + lump * nearby * sets.table(normal(uniform(1)))) / (counts.visits + lump)
        rewards = mean + jnp.sqrt(variance) * normal(uniform(2))
        return self._model(dynamics, drift, rewards)

    def plan(self, horizon: int, allowed: Array | None = None) -> Plan:
        """The policy to recommend: greedy on the mean, among the actions that have any data."""
        (dynamics, rewards), tried = self.mean(), self.model.visits.sum(0) > 0
        plan = recommended_plan(Model(dynamics, rewards - self.origin), tried, horizon, allowed)
        left = self.origin * jnp.arange(horizon, 0, -1)[:, None]
        return Plan(plan.q + left[..., None], plan.values + left, plan.policy)

    def sample_values(self, key: Array, policy: Array, draws: int = 200) -> Array:
        """[draws, S] posterior draws of the value of `policy` [H, S] from each first state."""

        def values(key: Array) -> Array:
            dynamics, rewards = self.sample(key)
            return evaluate_policy(dynamics, rewards - self.origin, policy)[0]

        return jax.lax.map(values, jax.random.split(key, draws)) + len(policy) * self.origin

    def value_interval(
        self, key: Array, policy: Array, start: Array, level: float = 0.9, draws: int = 200
    ) -> Array:
        """[2] central credible interval for the value of `policy` from the distribution `start`."""
        values = (self.sample_values(key, policy, draws) * start).sum(-1)
        return jnp.quantile(values, jnp.array([1 - level, 1 + level]) / 2)

    @property
    def _sets(self) -> DataSets:
        return DataSets.of(self.model, self.prior.reliability)

    def _total_visits(self) -> Array:
        """[K, 3, P] real and made-up visits behind a pair's moves."""
        visits = self._sets.visits
        return visits[0] + self.hypotheses.trust * visits[1:, None] + self.hypotheses.lump

    def _pooled(self, weights: Array, target_weight: Array) -> tuple[Counts, Array, Array]:
        """The counts, lump and drift of the hypotheses for moves, summed with these `weights`."""
        sets, hypotheses = self._sets, self.hypotheses
        counts = sets.pooled(jnp.vstack([target_weight, (weights * hypotheses.trust).sum(1)]))
        lump, drift = ((weights * x).sum((0, 1)) for x in (hypotheses.lump, hypotheses.drift))
        return counts, sets.table(lump), sets.table(drift)

    def _model(self, dynamics: LumpedDynamics, drift: Array, rewards: Array) -> Model:
        """With the lump's local share kept where it is, and rewards in the user's units."""
        prior, focused = self.prior, dynamics.focused
        far = 1 - prior.locality
        dynamics = dynamics.replace(
            ended=dynamics.ended - prior.locality * dynamics.lump_ended,
            scattered=far * dynamics.scattered,
            focused=None if focused is None else far * focused,
            staying=prior.locality * (dynamics.scattered + (0 if focused is None else focused)),
            drift=drift.mT,
            direction=(prior.landing * prior.probe)[:, :-1],
        )
        return Model(settled(dynamics), self._sets.table(prior.level + prior.spread * rewards))

    def _target_rewards(self) -> tuple[Array, Array, Array]:
        """[P] visits, their mean reward, and that mean's variance, in standard units."""
        model, prior = self.model, self.prior
        visits = model.visits[0].ravel().astype(float)
        variance = model.reward_variance[0].ravel() / prior.spread**2
        mean = jnp.where(visits > 0, (model.reward[0].ravel() - prior.level) / prior.spread, 0)
        return visits, mean, self.hypotheses.noise.of_mean(visits, variance)

    def _rewards(self) -> tuple[Array, Array]:
        """[K, 2, P] posterior mean and variance of the mean reward, in standard units."""
        visits, observed, error = self._target_rewards()
        mean, variance = self.hypotheses.reward, self.hypotheses.reward_variance
        kept = jnp.where(visits > 0, error / (error + variance + 1e-12), 1)
        return observed + kept * (mean - observed), kept * variance

    def _tolerance(self) -> Array:
        """The squared difference, in standard units, within which rewards count as equal."""
        return TOLERANCE**2 + (ROUNDING * self.prior.level / self.prior.spread) ** 2

    def _evidence(self) -> Array:
        """[K, 3, 2, P] with Student's t for rewards, so that a rare payment is no change."""
        visits, observed, error = self._target_rewards()
        variance = self.hypotheses.reward_variance + error + self._tolerance()
        surprise = jnp.log1p((observed - self.hypotheses.reward) ** 2 / (variance * (3 + visits)))
        rewards = jnp.where(visits > 0, -((4 + visits) * surprise + jnp.log(variance)) / 2, 0)
        return self.hypotheses.outcome_evidence[:, :, None] + rewards[:, None]

    def _by_source(self) -> Array:
        """[M, 3, 2, P] the hypotheses' probabilities, were each source the only one."""
        seen, actions = self._sets.visits > 0, self.model.edges.pairs[2]

        def alone(evidence: Array, telling: Array) -> Array:
            first = jnp.asarray(FIRST_SHARES[None])
            return _weigh(evidence[None], telling, actions, first, 3 * SHARE_UPDATES)[1][0]

        return jax.vmap(alone)(self._evidence(), seen[0] & seen[1:])[: len(self.model.visits) - 1]

    def _shifted(self) -> Array:
        """[K, P] chance that a reward which follows its guide differs from the guide's."""
        sets, prior = self._sets, self.prior
        mean, variance = (x[:, 0] for x in self._rewards())
        difference = mean - (sets.reward[1:] - prior.level) / prior.spread
        noise = jax.tree.map(lambda x: x[1:, 0], prior.noise)
        error = noise.of_mean(sets.visits[1:], sets.reward_variance[1:] / prior.spread**2)
        # Even odds at three and a half deviations, since a pair is one of many.
        chance = jax.nn.sigmoid((difference**2 / (variance + error + self._tolerance()) - 12) / 2)
        compared = (sets.visits[0] > 0) & (sets.visits[1:] > 0)
        usual = jnp.maximum(mean_where(compared, chance)[:, None], chance * (sets.visits[1:] > 0))
        return jnp.where(compared, chance, usual)


def next_values(plan: Plan, stages: int) -> Array:
    """[T, S] the values that follow each step; their mean, if one table serves all steps."""
    following = jnp.pad(plan.values[1:], [(0, 1), (0, 0)])
    return following if stages > 1 else following.mean(0, keepdims=True)


def _upside_variance(probability: Array, mean: Array, variance: Array) -> Array:
    """Of a mixture over two leading axes, less the distance of hypotheses below its mean."""
    centre = (probability * mean).sum((0, 1))
    return (probability * (variance + (mean - centre).clip(0) ** 2)).sum((0, 1))


def _first_shares(guides: int) -> np.ndarray:
    """[K, 3, 2] `FIRST_SHARES` shared out: to the pool as much as to all the sources."""
    weight = np.ones((guides, 1, 1), np.float32)
    weight[-1] = max(guides - 1, 1)
    return FIRST_SHARES * weight / weight.sum()


def _weigh(
    evidence: Array, telling: Array, actions: int, shares: Array, rounds: int
) -> tuple[Array, Array]:
    """Shares [K, 3, 2] improved on the `telling` [P] pairs, and probabilities like `evidence`."""
    table = evidence.reshape(-1, len(telling))
    likelihood = jnp.exp(table - table.max(0))
    first = _first_shares(len(shares)).reshape(-1, 1)

    def told(shares: Array) -> Array:
        return telling * shares * likelihood / (shares * likelihood).sum(0)

    def update(_: Array | None, shares: Array) -> Array:
        return (first + told(shares).sum(1, keepdims=True)) / (first.sum() + telling.sum())

    before = shares.reshape(-1, 1)
    before = jax.lax.fori_loop(1, rounds, update, before) if rounds > 1 else before
    counted, after = told(before), update(None, before)
    # A change to a state, such as a new wall or hole, tends to reach all of its actions.
    of_state = counted.reshape(len(table), -1, actions).sum(2).repeat(actions, 1)
    joint = (STATE_WEIGHT * after + jnp.maximum(of_state - counted, 0)) * likelihood
    return after.reshape(shares.shape), (joint / joint.sum(0)).reshape(evidence.shape)


def _choose(uniform: Array, probability: Array) -> Array:
    """A one-hot draw over the leading axes of `probability` [..., P]."""
    table = probability.reshape(-1, len(uniform))
    index = (jnp.cumsum(table, 0)[:-1] < uniform).sum(0)
    return jax.nn.one_hot(index, len(table), axis=0).reshape(probability.shape)
