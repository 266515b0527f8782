"""The default learner: optimistic posterior sampling that weighs each source pair by pair."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.models.mixture import Mixture, source_agreement
from jaxrl_transfer.models.posterior import Prior, create_model
from jaxrl_transfer.ops.planning import Plan, greedy, scan_stages, tie_order
from jaxrl_transfer.ops.sampling import split, uniforms

BONUS = 0.4
"""The mean bonus of an unknown reward, as a share of the way up to the greatest one."""
GATEWAYS = 1.5
"""At most, all pairs together are expected to hold this many ways into states with no data."""
SECOND_CHANCE = 1 / 60
"""How often a pair gets more than the usual optimism."""
SUSPECT = 0.25
"""Above this probability of change, a pair's optimism follows the hypothesis drawn."""
SURE = 0.95
"""A pair counts as changed above this probability."""


class AdaptiveState(TabularState):
    """The further fields are those of the `Mixture` behind the policy."""

    prior: Prior
    agreement: Array
    probability: Array

    @property
    def posterior(self) -> Mixture:
        return Mixture(self.model, self.prior, self.agreement, self.probability)


class Adaptive(TabularLearner):
    """Uses each source at the pairs where the target's data agrees with it. Needs no tuning."""

    heeds_allowed = True

    optimism: float = setting(
        0.1, doc="Made-up visits that lead to the best state, times log episodes.", above=0
    )
    patience: float = setting(
        20.0, doc="Episodes over which the doubt in an unchecked pair builds up.", above=0
    )

    def init(self, key: Array, spec: Spec, sources: Transitions) -> AdaptiveState:
        model = create_model(spec, sources)
        agreement = source_agreement(model, spec.reward_bounds)
        state = AdaptiveState.create(
            key, spec, model, prior=None, agreement=agreement, probability=None
        )
        return self._replan(key, state)

    def update(self, key: Array, state: AdaptiveState, episode: Transitions) -> AdaptiveState:
        return self._replan(key, state.observe(episode))

    def add_sources(self, state: AdaptiveState, sources: Transitions) -> AdaptiveState:
        model = state.model.add_sources(sources)
        agreement = source_agreement(model, state.spec.reward_bounds)
        return state.replace(model=model, agreement=agreement)

    def _replan(self, key: Array, state: AdaptiveState) -> AdaptiveState:
        posterior = Mixture.of(state.model, state.spec.reward_bounds, state.agreement)
        policy = self._explore(key, posterior, state.starts.sum(), state.spec).policy
        return state.replace(
            policy=policy, prior=posterior.prior, probability=posterior.probability
        )

    def _explore(self, key: Array, posterior: Mixture, episodes: Array, spec: Spec) -> Plan:
        """The best plan for drawn dynamics and mean rewards, both made optimistic."""
        horizon = spec.horizon
        dynamics_key, bonus_key = split(key)
        dynamics, evidence = posterior.bootstrap(dynamics_key)
        visits = posterior.model.visits[0]
        # So that a few unlucky visits cannot rule a pair out, it grows without end, and has the
        # heavy tail of a posterior's odds: k times as much with a chance that falls as k^-visits.
        luck = -jnp.log(uniforms(bonus_key, visits.shape)(horizon) / SECOND_CHANCE)
        optimism = self.optimism * jnp.log(2 + episodes) * jnp.exp(luck.clip(0) / visits.clip(1))
        jump, bonus = posterior.ignorance(optimism, posterior.prior.reward_weight)
        # Averaged over hypotheses, a slip that happens to match a source would cap this for good.
        disputed = (visits > 0) & (posterior.novel > SUSPECT)
        jump = jnp.where(disputed, optimism / (optimism + evidence), jump)
        # A change for the better shows only if the pair is tried. That is worth more the longer
        # the run, so the bonus of an untried pair grows until it is, and cheap checks come first.
        doubt = jnp.minimum(1, posterior.novel * episodes / self.patience)
        bonus = jnp.where(visits > 0, bonus, jnp.maximum(bonus, doubt))
        _, states, actions = posterior.model.edges.pairs
        order = tie_order(None, states, actions, allowed=spec.allowed)
        uniform = uniforms(bonus_key, (actions, states))
        # A state with no data looks ideal, but may be terminal or out of reach. Were every pair
        # a possible way into it, a large task would be explored for the whole run.
        known = posterior.model.visits.any((0, 1, 3))
        to_unknown = jnp.minimum(1, GATEWAYS / (jump.mean(0) * known[:, None]).sum())

        def backup(values: Array, h: Array, *tables: Array) -> tuple[Array, Plan]:
            reward, bonus, jump = tables
            # Drawn afresh at each step, or a whole episode would go to trying one pair.
            reward -= bonus * jnp.log(uniform(h))
            best = jnp.where(known, values, values.min()).max()
            best += to_unknown * (values.max() - best)
            q = reward + (1 - jump) * dynamics.expect(h, values) + jump * best
            values, action, _ = greedy(q, order)
            return values, Plan(q.T, values, action)

        tables = posterior.mean_reward, BONUS * posterior.prior.headroom * bonus, jump
        return scan_stages(backup, jnp.zeros(states), dynamics, horizon, *tables)[1]

    def recommend(self, state: AdaptiveState) -> Policy:
        return table_policy(state.posterior.plan(state.spec.horizon, state.spec.allowed).policy)

    def action_values(self, key: Array, state: AdaptiveState, exploring: bool) -> Array:
        if exploring:
            return self._explore(key, state.posterior, state.starts.sum(), state.spec).q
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
