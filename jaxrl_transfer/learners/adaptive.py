"""The default learner: it plans on one posterior, and adds to each pair what a check is worth."""

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.pooling import greedy_plan
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.models.counts import Counts
from jaxrl_transfer.models.mixture import Mixture, next_values
from jaxrl_transfer.models.posterior import create_model
from jaxrl_transfer.models.prior import Prior
from jaxrl_transfer.ops.lanes import when
from jaxrl_transfer.ops.planning import Plan, greedy, scan_stages, tie_order
from jaxrl_transfer.ops.sampling import uniforms

SURE = 0.95
"""A pair counts as changed above this probability."""
LOGW, LINW, LINB, FARV, FARR, OWN, MARGIN, JITTER, UNSR, DAMP = (
    0.3,
    0.0,
    1.0,
    0.1,
    1.0,
    1.0,
    1.0,
    1.0,
    1.0,
    0.0,
)


class AdaptiveState(TabularState):
    """Attributes:
    prior, shares, probability: Those of the `Mixture` behind the policy.
    values: [T, S] the next values of the last plan, in units of the prior's spread.
    """

    prior: Prior
    shares: Array
    probability: Array
    values: Array

    @classmethod
    def of(cls, state: TabularState, posterior: Mixture, plan: Plan) -> "AdaptiveState":
        beliefs = posterior.prior, posterior.shares, posterior.probability
        values = next_values(plan, state.spec.table_shape[0])
        return cls(state.spec, state.model, state.starts, plan.policy, *beliefs, values)

    @property
    def posterior(self) -> Mixture:
        return Mixture(self.model, self.prior, self.shares, self.probability)


class Adaptive(TabularLearner):
    """Uses each source as far as the target's data agrees with it. Needs no tuning."""

    heeds_allowed = True

    optimism: float = setting(
        0.1, doc="Multiplies the number of uses over which a check may pay.", above=0
    )
    patience: float = setting(
        20.0, doc="Episodes that it expects to come, beyond as many as have passed.", above=0
    )

    @property
    def is_unit_free(self) -> bool:
        return True

    def init(self, key: Array, spec: Spec, sources: Transitions) -> AdaptiveState:
        state = TabularState.create(key, spec, create_model(spec, sources))
        posterior = Mixture.unfitted(state.model, spec)
        plan = greedy_plan(Counts.pooled(state.model, jnp.ones(len(state.model.visits))), spec)
        policy = jnp.where(state.model.visits.any((0, 3)), plan.policy, state.policy)
        return AdaptiveState.of(state, posterior, plan._replace(policy=policy))

    def from_counts(self, state: TabularState) -> AdaptiveState:
        """A state whose posterior is fitted afresh to these counts. The policy is kept."""
        posterior = Mixture.of(state.model, state.spec)
        plan = posterior.plan(state.spec.horizon, state.spec.allowed)
        return AdaptiveState.of(state, posterior, plan._replace(policy=state.policy))

    def update(self, key: Array, state: AdaptiveState, episode: Transitions) -> AdaptiveState:
        state = state.observe(episode)

        def refit() -> Prior:
            return state.prior.refitted(state.model, state.values, state.probability)

        due = _is_round(state.starts.sum()) | state.prior.is_outgrown(state.model)
        posterior = state.posterior.replace(prior=when(due, refit, state.prior)).weighed()
        return AdaptiveState.of(state, posterior, self._explore(key, state, posterior))

    def add_sources(self, state: AdaptiveState, sources: Transitions) -> AdaptiveState:
        return state.replace(model=state.model.add_sources(sources))

    def _explore(self, key: Array, state: AdaptiveState, posterior: Mixture) -> Plan:
        spec, prior, visits = state.spec, posterior.prior, state.model.visits
        _, states, actions = spec.table_shape
        dynamics, rewards = posterior.mean()
        origin = posterior.origin
        rewards = (rewards - origin) / prior.spread
        doubt = posterior.doubt(prior.standardised(state.values)[0])

        seen = visits.sum(0) > 0
        greatest = (
            jnp.where(visits > 0, state.model.reward, prior.level).max() + MARGIN * prior.spread
        )
        if spec.reward_bounds is not None:
            greatest = jnp.where(
                jnp.isnan(spec.reward_bounds[1]),
                greatest,
                spec.reward_bounds[1] + 0.01 * prior.spread,
            )
        headroom = (greatest - prior.level) / prior.spread
        greatest = (greatest - origin) / prior.spread

        episodes, n = jnp.maximum(state.starts.sum(), 1), visits[0]
        uses = OWN * n.sum(-1, keepdims=True) + n.sum() / jnp.maximum(seen.any(-1).sum(), 1)
        uses = uses * (1 + self.patience / episodes) / (n + 1)
        w = self.optimism * uses
        rare = doubt.between * LINB + LINW * doubt.within
        far = jnp.stack(
            [FARR * headroom**2 / (1 + seen.sum()) + UNSR * prior.noise.variance[0, 0], FARV]
        )
        rare += doubt.unseen * far[:, None, None, None]
        square = LOGW * jnp.log1p(uses) * doubt.within + w * rare * w / (w + DAMP + 1e-9)

        order = tie_order(None, states, actions, allowed=spec.allowed)
        uniform = uniforms(key, (actions, states))
        landing, ending = prior.landing[:-1], prior.landing[-1]

        def backup(values: Array, h: Array, *tables: Array) -> tuple[Array, Plan]:
            reward, of_reward, of_move, jitter = tables
            mean = (landing * values).sum()
            variance = (landing * (values - mean) ** 2).sum() + ending * mean**2
            best = jnp.maximum(values.max(), jnp.where(ending > 0, 0, -jnp.inf))
            following = jnp.minimum(dynamics.expect(h, values), best)
            room = jnp.maximum(greatest - reward, 0) + best - following
            bonus = (of_reward + variance * of_move) * (1 + jitter * (2 * uniform(h) - 1)) ** 2
            q = reward + following + room * jnp.sqrt(bonus / (bonus + room**2 + 1e-30))
            values, action, _ = greedy(q, order)
            return values, Plan(q.T, values, action)

        tables = rewards, *square, JITTER / (n + 1)
        return scan_stages(backup, jnp.zeros(states), dynamics, spec.horizon, *tables)[1]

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
