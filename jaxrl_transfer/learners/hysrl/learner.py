"""HySRL (Qu et al., 2024, Algorithm 1): find the shifted pairs, then explore only those."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Stretch
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.hysrl.bpi_ucbvi import BoundedState, BpiUcbvi
from jaxrl_transfer.learners.hysrl.reward_free import RewardFree
from jaxrl_transfer.ops.counts import Counts
from jaxrl_transfer.ops.device.lanes import when


class HySRLState(BoundedState):
    """Attributes:
    identifying: Whether Algorithm 2 is still running.
    identification_episodes: How many episodes it has used.
    matches: [M, T, S, A] where each source passed the shift test.
    flagged: [T, S, A] pairs that were tested and match no source: the estimated B.
    explored: [T, S, A] pairs that Algorithm 3 learns from the target: B and C together.
    """

    identifying: Array
    identification_episodes: Array
    matches: Array
    flagged: Array
    explored: Array


class HySRL(BpiUcbvi):
    """Hybrid separable-transfer RL. Must be told the least shift and the reachability."""

    separation: float = setting(0.45, doc="Least shift at a shifted pair, beta.", above=0, most=1)
    reachability: float = setting(0.25, doc="Reachability of the target, sigma.", above=0, most=1)
    identification_scale: float = setting(
        1e-6, doc="Multiplies W's count term. The theorem needs 1.", above=0
    )
    least_source_count: int | None = setting(
        None, doc="Explore pairs with fewer matching source samples. Unset: from data.", least=1
    )

    def init(self, key: Array, spec: Spec, sources: Transitions) -> HySRLState:
        model = ops.EmpiricalModel.create(spec, sources)
        pairs = spec.table_shape
        state = HySRLState.create(
            key,
            spec,
            model,
            identifying=None,
            identification_episodes=jnp.int32(0),
            matches=jnp.zeros((len(sources.weight), *pairs), bool),
            flagged=jnp.zeros(pairs, bool),
            explored=jnp.ones(pairs, bool),
        )
        least, greatest = state.reward_bounds
        epsilon = self.epsilon / (greatest - least)
        gate = ops.abandons_source(
            self.separation, self.reachability, epsilon, pairs[1], spec.horizon
        )
        return state.replace(identifying=~gate & (len(sources.weight) > 0))

    def update(self, key: Array, state: HySRLState, episode: Transitions) -> HySRLState:
        identifying = state.identifying
        state = self._identify(key, state.observe(episode), episode, identifying)
        state = self._choose_sources(key, state, identifying & ~state.identifying)
        return self._optimise(key, state, ~state.identifying)

    @property
    def stretches(self) -> tuple[Stretch, ...]:
        return (
            Stretch(
                lambda state: state.identifying,
                lambda key, state, rows: self._identify(key, state.observe(rows), rows),
                lambda key, state: self._optimise(key, self._choose_sources(key, state)),
            ),
            Stretch(
                lambda state: ~state.identifying,
                lambda key, state, rows: self._optimise(key, state.observe(rows)),
            ),
        )

    def _identify(
        self, key: Array, state: HySRLState, episode: Transitions, due: Array | bool = True
    ) -> HySRLState:
        """One round of Algorithm 2."""
        policy, identified = when(
            due, lambda: self._identifier.explore(key, state), (state.policy, jnp.bool_(False))
        )
        return state.replace(
            policy=policy,
            identifying=state.identifying & ~identified,
            identification_episodes=state.identification_episodes + due * episode.weight[0],
        )

    def _choose_sources(
        self, key: Array, state: HySRLState, due: Array | bool = True
    ) -> HySRLState:
        held = state.matches, state.flagged, state.explored
        matches, flagged, explored = when(due, lambda: self._test_sources(key, state), held)
        return state.replace(matches=matches, flagged=flagged, explored=explored)

    def _optimise(self, key: Array, state: HySRLState, due: Array | bool = True) -> HySRLState:
        """One round of Algorithm 3."""
        held = state.policy, state.start_gap
        plan = when(due, lambda: self.plan(key, state, *self.hybrid_model(state)), held)
        updated = self.adopt(state, *plan)
        return updated.replace(stopped=updated.stopped & due)

    def _test_sources(self, key: Array, state: HySRLState) -> tuple[Array, Array, Array]:
        """Eq. (2) for each source, then the set C of pairs whose matching data is too thin."""
        model, target = state.model, state.model.estimate()
        shifted = jax.vmap(lambda m: ops.shift_test(model.estimate(m), target, self.separation))(
            1 + jnp.arange(len(state.matches))
        )
        tested = (model.visits[1:] > 0) & (model.visits[0] > 0)
        matches = tested & ~shifted
        counts = (matches * model.visits[1:]).sum(0)
        if self.least_source_count is None:
            thin = counts < len(state.starts) / self.separation**2  # too few for the shift test
            thin |= self._frozen_bonus_misleads(key, state, jnp.where(thin, 1e30, counts))
        else:
            thin = counts < self.least_source_count
        thin &= True if state.spec.allowed is None else state.spec.allowed
        return matches, tested.any(0) & ~matches.any(0), thin

    def _frozen_bonus_misleads(self, key: Array, state: HySRLState, final_counts: Array) -> Array:
        """Whether Algorithm 3 would settle on a policy that the target's data shows to be poor.

        A source pair's bonus never shrinks, so for ever it acts as a reward for going there.
        """
        target, rewards = state.model.estimate(), state.model.reward[0]
        settled = self.bounds(key, state, target, final_counts).policy
        horizon, allowed = state.spec.horizon, state.spec.allowed
        best = ops.backward_induction(target, rewards, horizon, allowed=allowed).values
        shortfall = best - ops.evaluate_policy(target, rewards, settled)
        return (state.start * shortfall[0]).sum() > self.epsilon

    def hybrid_model(self, state: HySRLState) -> tuple[ops.Dynamics, Array]:
        """Algorithm 3's estimates and counts: the target's where explored, else the sources'."""
        used = jnp.concatenate([state.explored[None], state.matches & ~state.explored])
        counts = Counts.pooled(state.model, used)
        return counts.estimate(), counts.visits

    def action_values(self, key: Array, state: HySRLState, exploring: bool) -> Array:
        seeking = self._identifier.action_values(key, state, exploring=True)
        planning = self.bounds(key, state, *self.hybrid_model(state)).q_upper
        return jnp.where(state.identifying, seeking, planning)

    @property
    def _identifier(self) -> RewardFree:
        return RewardFree(self.separation, self.reachability, self.delta, self.identification_scale)

    def add_sources(self, state: HySRLState, sources: Transitions) -> HySRLState:
        return state.replace(model=state.model.add_sources(sources))

    def changed(self, state: HySRLState) -> Array:
        return state.flagged.any(0).astype(float)

    def certified(self, state: HySRLState) -> Array:
        # A trusted source's estimate must be within beta / 4, by Pinsker's inequality.
        rate, _ = ops.confidence_rates(state.model.visits[1:], state.spec.horizon, self.delta)
        trusted = state.matches & ~state.explored
        precise = (jnp.sqrt(rate / 2) <= self.separation / 4) & (self.identification_scale >= 1)
        return super().certified(state) & (precise | ~trusted).all()

    def diagnostics(self, key: Array, state: HySRLState) -> dict[str, Array]:
        return {
            "phase": jnp.where(state.identifying, 1, 2),
            "identification_episodes": state.identification_episodes,
            "flagged": state.flagged.sum(),
            "explored": state.explored.sum(),
            **super().diagnostics(key, state),
        }
