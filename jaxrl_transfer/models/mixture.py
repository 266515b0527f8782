"""A posterior over the target that weighs each source pair by pair.

At each pair, the target follows one source. Its transitions are the same as that source's, near
them, or new, and its reward is the same or new. How common each of these 3 x 2 hypotheses is for
each source is learned across pairs. Sources that agree at a pair pool their counts there.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.models import posterior
from jaxrl_transfer.models.counts import Counts, EmpiricalModel
from jaxrl_transfer.models.posterior import Model, Prior
from jaxrl_transfer.ops.edges import Dynamics
from jaxrl_transfer.ops.planning import Plan, backward_induction, evaluate_policy
from jaxrl_transfer.ops.sampling import normal, split, uniforms

NEAR_VISITS = 10.0
"""The most visits that a source is worth at a pair whose transitions are only near its own."""
STATE_WEIGHT = 3.0
"""At a pair, the shares over all pairs are worth this many of its own state's other actions."""
SHARE_UPDATES = 5
"""Rounds of expectation-maximisation for the hypotheses' shares."""


class Mixture(PyTree):
    """The posterior given an `EmpiricalModel`. With no source, M below is 1 and has no data.

    Attributes:
        agreement: [M, M, T, S, A] probability that two sources are the same at a pair.
        probability: [M, 3, 2, T, S, A] of each source and hypothesis, which sums to 1 at a pair.
    """

    model: EmpiricalModel
    prior: Prior
    agreement: Array
    probability: Array

    @classmethod
    def of(
        cls,
        model: EmpiricalModel,
        reward_bounds: Array | None = None,
        agreement: Array | None = None,
    ) -> Self:
        """Weigh the hypotheses. Pass `source_agreement`'s result to save finding it again."""
        target = Counts.of(model)
        prior = Prior.fit(target, model, reward_bounds)
        agreement = source_agreement(model, reward_bounds) if agreement is None else agreement

        def evidence(pooling: Array) -> tuple[Array, Array]:
            source = Counts.pooled(model, pooling)
            moves = jax.vmap(posterior.transition_evidence, (None, None, None, 0))(
                target, source, prior, _trust(source.visits)
            )
            rewards = jax.vmap(posterior.reward_evidence, (None, None, None, 0))(
                target, source, prior, jnp.array([1.0, 0.0])
            )
            return moves[:, None] + rewards, source.visits > 0

        table, covered = jax.vmap(evidence)(_pooling(model, agreement))
        telling = covered.any(0) & (target.visits > 0)
        return cls(model, prior, agreement, _weigh(table, telling, 1 / len(table)))

    @property
    def changed(self) -> Array:
        """[M, T, S, A] probability that a pair's transitions or reward differ from a source's."""
        same = (self.probability[:, 0, 0, None] * self.agreement).sum(0)
        return jnp.clip(1 - same, 0, 1)[: len(self.model.visits) - 1]

    @property
    def novel(self) -> Array:
        """[T, S, A] probability that a pair differs from every source."""
        return jnp.clip(1 - self.probability[:, 0, 0].sum(0), 0, 1)

    def mean(self) -> Model:
        """The posterior-mean dynamics and rewards."""
        # Each hypothesis's mean is its counts over their total, so the mixture's is a pooling too.
        share = self.probability.sum(2) / (self._transition_visits + self.prior.concentration)
        counts = self._counts(share, share.sum((0, 1)))
        dynamics = posterior.mean_dynamics(counts, self.prior.concentration * share.sum((0, 1)))
        return Model(dynamics, self.mean_reward)

    @property
    def mean_reward(self) -> Array:
        """[T, S, A]"""
        return (self.probability.sum(1) * self._rewards()[0]).sum((0, 1))

    def sample(self, key: Array) -> Model:
        """One draw of a hypothesis for each pair, and of the dynamics and rewards under it."""
        key, hypothesis_key = split(key)
        uniform = uniforms(hypothesis_key, self.model.edges.pairs)
        chosen = _choose(uniform(0), self.probability)
        counts = self._counts(chosen.sum(2))
        mean, deviation = ((chosen.sum(1) * table).sum((0, 1)) for table in self._rewards())
        dynamics = posterior.sample_dynamics(key, counts, self.prior.concentration)
        return Model(dynamics, mean + deviation * normal(uniform(1)))

    def bootstrap(self, key: Array) -> tuple[Dynamics, Array]:
        """As `sample`'s dynamics, but a pair with data goes only where that data went.

        Also gives [T, S, A] the visits behind them, under the hypotheses drawn.
        """
        key, hypothesis_key = split(key)
        uniform = uniforms(hypothesis_key, self.model.edges.pairs)
        counts = self._counts(_choose(uniform(0), self.probability.sum(2)))
        return posterior.sample_dynamics(key, counts, 0.0), counts.visits

    def ignorance(self, transition_weight: Array, reward_weight: Array) -> tuple[Array, Array]:
        """[T, S, A] say, from 0 to 1, that so many made-up visits would have in each estimate."""
        source = self._source_visits
        reward_visits = self.model.visits[0] + jnp.stack([source, 0 * source], 1)
        moves = transition_weight / (transition_weight + self._transition_visits)
        rewards = reward_weight / (reward_weight + reward_visits)
        return (
            (self.probability.sum(2) * moves).sum((0, 1)),
            (self.probability.sum(1) * rewards).sum((0, 1)),
        )

    def plan(self, horizon: int, allowed: Array | None = None) -> Plan:
        """The policy to recommend: greedy on the mean, among the actions that have any data."""
        return recommended_plan(self.mean(), self.model.visits.sum(0) > 0, horizon, allowed)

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
    def _source_visits(self) -> Array:
        """[M, T, S, A] visits of each source, with those that agree with it."""
        return (_pooling(self.model, self.agreement) * self.model.visits).sum(1)

    @property
    def _transition_visits(self) -> Array:
        """[M, 3, T, S, A] visits behind the transitions, under each hypothesis."""
        source = self._source_visits
        return self.model.visits[0] + jax.vmap(_trust)(source) * source[:, None]

    def _counts(self, weights: Array, target_weight: Array | float = 1.0) -> Counts:
        """The target's counts, and those that each hypothesis adds times `weights` [M, 3, ...]."""
        trust = (weights * jax.vmap(_trust)(self._source_visits)).sum(1)
        by_set = (trust[:, None] * _pooling(self.model, self.agreement)).sum(0)
        return Counts.pooled(self.model, by_set.at[0].set(target_weight))

    def _rewards(self) -> tuple[Array, Array]:
        """[M, 2, T, S, A] mean and deviation of the mean reward, under each hypothesis."""

        def under(pooling: Array) -> tuple[Array, Array]:
            counts = Counts.pooled(self.model, pooling.at[0].set(1))
            return posterior.reward_posterior(counts, self.prior)

        pooling = _pooling(self.model, self.agreement)
        return jax.vmap(jax.vmap(under))(jnp.stack([pooling, 0 * pooling], 1))


def source_agreement(model: EmpiricalModel, reward_bounds: Array | None = None) -> Array:
    """[M, M, T, S, A] probability that two sources have the same transitions and reward."""
    sets = jnp.arange(1, len(model.visits))
    if len(sets) < 2:
        return jnp.ones((1, 1, *model.edges.pairs))

    def compare(first: Array, second: Array) -> Array:
        known, data = Counts.of(model, first), Counts.of(model, second)
        prior = Prior.fit(known, model, reward_bounds)

        def evidence(trust: Array) -> Array:
            moves = posterior.transition_evidence(data, known, prior, trust)
            return moves + posterior.reward_evidence(data, known, prior, trust)

        table = jax.vmap(evidence)(jnp.array([1.0, 0.0]))
        same = _weigh(table, (known.visits > 0) & (data.visits > 0), 1.0)[0]
        return jnp.where(first == second, 1, same)

    return jax.lax.map(lambda m: jax.lax.map(lambda k: compare(m, k), sets), sets)


def recommended_plan(model: Model, tried: Array, horizon: int, allowed: Array | None) -> Plan:
    """The best plan that takes only `tried` [T, S, A] actions, in the states that have any."""
    tried &= True if allowed is None else allowed
    rewards = jnp.where(tried | ~tried.any(-1, keepdims=True), model.rewards, -jnp.inf)
    return backward_induction(model.dynamics, rewards, horizon, allowed=allowed)


def _pooling(model: EmpiricalModel, agreement: Array) -> Array:
    """[M, D, T, S, A] 1 for the data sets that count as each source at each pair, else 0."""
    pooled = jnp.pad((agreement > 0.5).astype(float), [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0)])
    return pooled[:, : len(model.visits)]


def _trust(visits: Array) -> Array:
    """[3, T, S, A] what a source's visit is worth if transitions are the same, near or new."""
    return jnp.stack([jnp.ones_like(visits), NEAR_VISITS / (NEAR_VISITS + visits), 0 * visits])


def _weigh(evidence: Array, telling: Array, pseudocount: float) -> Array:
    """Probabilities of hypotheses [..., T, S, A], with shares fitted to the `telling` pairs."""
    table = evidence.reshape(-1, telling.size)
    likelihood = jnp.exp(table - table.max(0))

    def update(_: Array, probability: Array) -> Array:
        shares = pseudocount + (probability * telling.ravel()).sum(1, keepdims=True)
        return shares * likelihood / (shares * likelihood).sum(0)

    # From zero, the first round gives equal shares.
    fitted = jax.lax.fori_loop(0, SHARE_UPDATES, update, jnp.zeros_like(table))
    told = (fitted * telling.ravel()).reshape(len(table), -1, telling.shape[-1])
    shares = pseudocount + told.sum((1, 2), keepdims=True)
    # A change to a state, such as a new wall or hole, tends to reach all of its actions.
    others = jnp.maximum(told.sum(2, keepdims=True) - told, 0)
    joint = (STATE_WEIGHT * shares / shares.sum() + others) * likelihood.reshape(told.shape)
    return (joint / joint.sum(0)).reshape(evidence.shape)


def _choose(uniform: Array, probability: Array) -> Array:
    """A one-hot draw over the leading axes of `probability` [..., T, S, A]."""

    def step(left: Array, chance: Array) -> tuple[Array, Array]:
        return left - chance, (left > 0) & (left <= chance)

    table = probability.reshape(-1, *uniform.shape)
    # The last takes whatever rounding leaves.
    chosen = jax.lax.scan(step, uniform, table.at[-1].set(2))[1]
    return chosen.reshape(probability.shape).astype(float)
