"""A posterior over the target that weighs each source pair by pair."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.ops.empirical import EmpiricalModel
from jaxrl_transfer.ops.planning import Plan, backward_induction, evaluate_policy
from jaxrl_transfer.ops.posterior import Belief, Model, Prior
from jaxrl_transfer.pytree import PyTree


def _rising(a: Array, n: Array) -> Array:
    return jax.lax.lgamma(a + n) - jax.lax.lgamma(a)


class Mixture(PyTree):
    model: EmpiricalModel
    prior: Prior
    weights: Array
    probability: Array

    @classmethod
    def of(cls, model: EmpiricalModel, reward_bounds: Array | None = None) -> Self:
        sets = len(model.visits)
        prior = Prior.fit(model, jnp.ones(()), reward_bounds)
        weights = jnp.eye(sets).at[:, 0].set(1)[..., None, None, None]
        flat = prior.concentration / (model.edges.pairs[1] + 1)

        def evidence(w: Array) -> Array:
            w = w.at[0].set(0)
            b = Belief.of(model, prior, w, w)
            n = model.visits[0]
            moves = model.edges.total(_rising(b.moves + flat, model.moves[0]))
            moves += _rising(b.endings + flat, model.endings[0])
            moves -= _rising((w * model.visits).sum(0) + b.lump, n)
            noise = model.reward_variance.max(0) + prior.noise / jnp.maximum(n, 1)
            variance = (
                b.reward_deviation**2 + noise / jnp.maximum(n, 1) + (0.01 * prior.reward_scale) ** 2
            )
            return (
                moves
                - (n > 0) * ((model.reward[0] - b.reward) ** 2 / variance + jnp.log(variance)) / 2
            )

        log = jax.vmap(evidence)(weights)
        seen = model.visits[0] > 0
        shares = jnp.ones((sets, 1, 1, 1))
        for _ in range(5):
            p = jax.nn.softmax(log + jnp.log(shares), 0)
            shares = 1 + (p * seen).sum((1, 2, 3), keepdims=True)
        return cls(model, prior, weights, p)

    @property
    def changed(self) -> Array:
        return 1 - self.probability[1:]

    def _belief(self, p: Array) -> Belief:
        w = (p[:, None] * self.weights).sum(0)
        return Belief.of(self.model, self.prior, w, w)

    def mean(self) -> Model:
        return self._belief(
            jax.nn.one_hot(self.probability.argmax(0), len(self.weights), axis=0)
        ).mean()

    def sample(self, key: Array) -> Model:
        first, second = jax.random.split(key)
        choice = jax.random.categorical(first, jnp.log(self.probability), 0)
        return self._belief(jax.nn.one_hot(choice, len(self.weights), axis=0)).sample(second)

    def plan(self, horizon: int) -> Plan:
        dynamics, rewards = self.mean()
        tried = self.model.visits.sum(0) > 0
        allowed = tried | ~tried.any(-1, keepdims=True)
        return backward_induction(dynamics, jnp.where(allowed, rewards, -jnp.inf), horizon)

    def sample_values(self, key: Array, policy: Array, draws: int = 200) -> Array:
        def value(key: Array) -> Array:
            return evaluate_policy(*self.sample(key), policy)[0]

        return jax.lax.map(value, jax.random.split(key, draws))

    def value_interval(
        self, key: Array, policy: Array, start: Array, level: float = 0.9, draws: int = 200
    ) -> Array:
        values = (self.sample_values(key, policy, draws) * start).sum(-1)
        return jnp.quantile(values, jnp.array([1 - level, 1 + level]) / 2)
