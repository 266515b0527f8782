"""The default learner: it plans on one posterior, and adds to each pair what a check is worth."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.adaptive.pricing import priced_plan
from jaxrl_transfer.learners.baselines.pooling import greedy_plan
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel
from jaxrl_transfer.ops.device.lanes import when
from jaxrl_transfer.ops.mixture.posterior import Mixture
from jaxrl_transfer.ops.mixture.prior import Prior
from jaxrl_transfer.ops.mixture.tuning import OPTIMISM, PATIENCE, Tuning
from jaxrl_transfer.ops.planning import Plan

SURE = 0.95
"""A pair counts as changed above this probability."""


class AdaptiveState(TabularState):
    """`beliefs` is the posterior behind the policy, less the counts."""

    beliefs: Mixture

    @classmethod
    def of(cls, state: TabularState, posterior: Mixture, policy: Array) -> "AdaptiveState":
        return cls(state.spec, state.model, state.starts, policy, posterior.replace(model=None))

    @property
    def posterior(self) -> Mixture:
        return self.beliefs.replace(model=self.model)


class Adaptive(TabularLearner):
    """Uses each source as far as the target's data agrees with it. Needs no tuning."""

    heeds_allowed = True
    cache = (".beliefs",)

    optimism: float = setting(OPTIMISM, doc="Multiplies what a check of a pair is worth.", above=0)
    patience: float = setting(
        PATIENCE,
        doc="Higher leaves a pair that a source vouches for unchecked for longer.",
        above=0,
    )
    transfer: bool = setting(True, doc="Whether to use the sources. Without, it is a baseline.")

    @property
    def is_unit_free(self) -> bool:
        return True

    @property
    def tuning(self) -> Tuning:
        return Tuning()

    def init(self, key: Array, spec: Spec, sources: Transitions) -> AdaptiveState:
        state = TabularState.create(key, spec, EmpiricalModel.create(spec, self._heeded(sources)))
        plan = greedy_plan(Counts.pooled(state.model, jnp.ones(len(state.model.visits))), spec)
        policy = jnp.where(state.model.visits.any((0, 3)), plan.policy, state.policy)
        return AdaptiveState.of(state, Mixture.unfitted(state.model, spec, self.tuning), policy)

    def rebuild(self, key: Array, state: TabularState, rows: Transitions | None) -> AdaptiveState:
        """A state whose posterior is fitted afresh to these counts. The policy is kept."""
        return AdaptiveState.of(state, Mixture.of(state.model, state.spec), state.policy)

    def update(self, key: Array, state: AdaptiveState, episode: Transitions) -> AdaptiveState:
        posterior = state.posterior.after(episode)
        starts = state.starts.at[episode.obs[0]].add(episode.weight[0])
        state = state.replace(model=posterior.model, starts=starts)
        due = _is_round(state.starts.sum()) | posterior.prior.is_outgrown(state.model)

        def refit() -> tuple[Prior, Array]:
            refitted = posterior.refitted(state.spec)
            return refitted.prior, refitted.outcome_evidence

        prior, evidence = when(due, refit, (posterior.prior, posterior.outcome_evidence))
        posterior = posterior.replace(prior=prior, outcome_evidence=evidence).weighed()

        def explored(model: EmpiricalModel) -> Array:
            return self._explore(key, state, posterior.replace(model=model)).policy

        return AdaptiveState.of(state, posterior, state.model.narrowed(explored))

    def update_many(self, key: Array, state: AdaptiveState, rows: Transitions) -> AdaptiveState:
        fitted = self.rebuild(key, state.observe_many(rows), None)  # an update only nudges a prior
        return self.update(key, fitted, Transitions.empty(state.spec, (state.spec.horizon,)))

    def add_sources(self, state: AdaptiveState, sources: Transitions) -> AdaptiveState:
        sources, prior = self._heeded(sources), state.beliefs.prior
        many = sources.weight.sum(dtype=float) > 0.1 * state.model.visits[1:].sum(dtype=float)
        beliefs = state.beliefs.replace(
            prior=prior.replace(extent=jnp.where(many, -1, prior.extent))
        )
        return state.replace(model=state.model.add_sources(sources), beliefs=beliefs)

    def _heeded(self, sources: Transitions) -> Transitions:
        return sources.replace(weight=jnp.where(self.transfer, sources.weight, 0))

    def _explore(self, key: Array, state: AdaptiveState, posterior: Mixture) -> Plan:
        episodes = state.starts.sum()
        return priced_plan(key, posterior, state.spec, episodes, self.optimism, self.patience)

    def recommend(self, state: AdaptiveState) -> Policy:
        return table_policy(state.posterior.plan(state.spec.horizon, state.spec.allowed).policy)

    def action_values(self, key: Array, state: AdaptiveState, exploring: bool) -> Array:
        if exploring:
            return self._explore(key, state, state.posterior).q
        return state.posterior.plan(state.spec.horizon, state.spec.allowed).q

    def value_interval(self, key: Array, state: AdaptiveState, level: float = 0.9) -> Array:
        """[2] credible interval for the value of the recommended policy."""
        policy = state.posterior.plan(state.spec.horizon, state.spec.allowed).policy
        return state.posterior.value_interval(key, policy, state.start, level)

    def changed(self, state: AdaptiveState) -> Array | None:
        return state.posterior.novel.max(0) if len(state.model.visits) > 1 else None

    def diagnostics(self, key: Array, state: AdaptiveState) -> dict[str, Array]:
        changed = self.changed(state)
        return {} if changed is None else {"flagged": (changed > SURE).sum()}


def _is_round(number: Array) -> Array:
    """Whether it is 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    lowest = number & -number
    return (number == lowest) | (number == 3 * lowest)
