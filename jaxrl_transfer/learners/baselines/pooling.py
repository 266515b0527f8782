"""What the baselines share: source data counts as target data, at a fixed weight."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.ops.counts import Counts
from jaxrl_transfer.ops.dirichlet import Model, mean_where, recommended_plan
from jaxrl_transfer.ops.planning import Plan


class RewardScale(NamedTuple):
    """The rewards' units, as the counts show them.

    Attributes:
        origin: Where no episode has ended, the usual reward, since then only differences matter.
            Else 0, which is what follows an ending. The other two are measured from it.
        usual: The mean over pairs of their mean rewards.
        headroom: From there up to the declared bound, or the greatest mean; at least up to 0.
    """

    origin: Array
    usual: Array
    headroom: Array

    @classmethod
    def of(cls, counts: Counts, spec: Spec) -> "RewardScale":
        seen = counts.visits > 0
        usual = mean_where(seen, counts.reward, None)
        origin = jnp.where(counts.endings.any(), 0, usual)
        greatest = jnp.where(seen, counts.reward, usual).max()
        if spec.reward_bounds is not None:
            greatest = jnp.fmax(greatest, spec.reward_bounds[1])
        headroom = jnp.maximum(greatest, origin) - usual
        # Where every reward is the same, rounding is no scale to go by.
        flat = headroom <= 1e-6 * jnp.abs(usual)
        headroom = jnp.where(flat, jnp.where(usual == 0, 1, jnp.abs(usual)), headroom)
        return cls(origin, usual - origin, headroom)


class PoolingLearner(TabularLearner):
    """A learner that plans anew on the pooled counts before every episode."""

    heeds_allowed = True

    source_weight: float = setting(
        0.0, doc="What a source sample is worth: 0 is target-only, 1 pooling.", least=0, most=1
    )

    @property
    def is_unit_free(self) -> bool:
        return True

    def explore(self, key: Array, state: TabularState, counts: Counts) -> Plan:
        """The plan of the next episode."""
        raise NotImplementedError

    def create_model(self, spec: Spec, sources: Transitions) -> ops.EmpiricalModel:
        return ops.EmpiricalModel.create(spec, sources)

    def init(self, key: Array, spec: Spec, sources: Transitions) -> TabularState:
        model = self.create_model(spec, sources)
        return self._replan(key, TabularState.create(key, spec, model))

    def update(self, key: Array, state: TabularState, episode: Transitions) -> TabularState:
        return self._replan(key, state.observe(episode))

    def update_many(self, key: Array, state: TabularState, rows: Transitions) -> TabularState:
        return self._replan(key, state.observe_many(rows))

    def add_sources(self, state: TabularState, sources: Transitions) -> TabularState:
        return state.replace(model=state.model.add_sources(sources))

    def recommend(self, state: TabularState) -> Policy:
        return table_policy(greedy_plan(self._counts(state.model), state.spec).policy)

    def action_values(self, key: Array, state: TabularState, exploring: bool) -> Array:
        counts = self._counts(state.model)
        return (
            self.explore(key, state, counts) if exploring else greedy_plan(counts, state.spec)
        ).q

    def _counts(self, model: ops.EmpiricalModel) -> Counts:
        return model.pooled(jnp.full(len(model.visits), self.source_weight).at[0].set(1))

    def _replan(self, key: Array, state: TabularState) -> TabularState:
        def policy(model: ops.EmpiricalModel) -> Array:
            return self.explore(key, state, self._counts(model)).policy

        return state.replace(policy=state.model.narrowed(policy))


def greedy_plan(counts: Counts, spec: Spec) -> Plan:
    """The best plan on the maximum-likelihood model, among the actions with data."""
    tried, scale = counts.visits > 0, RewardScale.of(counts, spec)
    # With negative rewards, ending would be a prize: a pair with no data pays a horizon of them.
    untried = spec.horizon * jnp.minimum(scale.usual, 0)
    rewards = jnp.where(tried, counts.reward - scale.origin, untried)
    return recommended_plan(Model(counts.estimate(), rewards), tried, spec.horizon, spec.allowed)
