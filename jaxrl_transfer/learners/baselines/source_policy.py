"""The baseline that does not learn."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.learners.baselines.pooling import greedy_plan
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState
from jaxrl_transfer.ops.counts import Counts


class SourcePolicy(TabularLearner):
    """Plays the best policy of the pooled source data, whatever happens in the target."""

    heeds_allowed = True

    @property
    def is_unit_free(self) -> bool:
        return True

    def init(self, key: Array, spec: Spec, sources: Transitions) -> TabularState:
        if not len(sources.weight):
            raise UserError("source-policy needs source data. Add a [source] table.")
        return _replan(TabularState.create(key, spec, ops.EmpiricalModel.create(spec, sources)))

    def update(self, key: Array, state: TabularState, episode: Transitions) -> TabularState:
        return state

    def add_sources(self, state: TabularState, sources: Transitions) -> TabularState:
        return _replan(state.replace(model=state.model.add_sources(sources)))

    def action_values(self, key: Array, state: TabularState, exploring: bool) -> Array:
        return _plan(state).q


def _plan(state: TabularState) -> ops.planning.Plan:
    return greedy_plan(Counts.pooled(state.model, jnp.ones(len(state.model.visits))), state.spec)


def _replan(state: TabularState) -> TabularState:
    return state.replace(policy=_plan(state).policy)
