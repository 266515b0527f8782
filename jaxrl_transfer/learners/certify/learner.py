"""Learn until a policy is proved to be near the best. docs/certify.md has the argument."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.learners.certify.sets import ConfidenceSets, RewardSums, target_sets, widened
from jaxrl_transfer.learners.tabular import TabularLearner, TabularState, table_policy
from jaxrl_transfer.ops.confidence import rounding
from jaxrl_transfer.ops.device.lanes import when
from jaxrl_transfer.ops.planning import Order, Plan, greedy_sweep, tie_order

LEAST_PLANS = 128
"""The episodes between plans are those so far over this, or over the number of pairs if more."""


class Certificate(PyTree):
    """What the last plan proved.

    Attributes:
        lower: A bound on the value of `policy`.
        upper: A bound on the optimal value.
        policy: [H, S] greedy in `q_lower` [H, S, A].
        mask: [S, A] the actions that `upper` covers.
        pooled: [T, S, A] pairs that use a source's samples.
        changed: [T, S, A] pairs shown to differ from every source.
    """

    lower: Array
    upper: Array
    policy: Array
    q_lower: Array
    mask: Array
    pooled: Array
    changed: Array


class CertifyState(TabularState):
    """Attributes:
    q_gain: [H, S, A] how fast each action narrows the bounds. `policy` is greedy in it.
    next_plan: The number of episodes at which to plan again.
    refused: Whether a reward was outside the bounds.
    """

    rewards: RewardSums
    certificate: Certificate
    q_gain: Array
    next_plan: Array
    refused: Array


class Certify(TabularLearner):
    """Bounds its policy's value and the best, and stops once they are within epsilon."""

    epsilon: float = setting(0.1, doc="Stop at this gap, in the rewards' units.", least=0)
    delta: float = setting(0.1, doc="Chance that a bound ever fails.", least=1e-30, below=1)
    separation: float | None = setting(
        None, doc="Least shift at a shifted pair. Unset: sources are not used.", above=0, most=1
    )
    reward_bounds: tuple[float, float] | None = setting(
        None, doc="Least and greatest reward. Unset: those that the task declares."
    )

    heeds_allowed = True

    def validate(self) -> None:
        if self.reward_bounds is not None and self.reward_bounds[0] > self.reward_bounds[1]:
            raise UserError(f"reward_bounds must be (least, greatest), not {self.reward_bounds}.")

    @property
    def needs_fair_samples(self) -> bool:
        return self.separation is not None

    def check_rewards(self, spec: Spec, rewards: Any, where: str) -> None:
        declared = np.array(self._declared_bounds(spec), np.float32)
        (least, greatest), rewards = widened(declared), np.ravel(rewards).astype(np.float32)
        if (outside := ~((rewards >= least) & (rewards <= greatest))).any():
            raise UserError(
                f"{where} has a reward of {rewards[outside][0]!s}, outside reward_bounds "
                f"({declared[0]!s}, {declared[1]!s}). No certificate under these bounds holds: "
                "start again with wider ones."
            )

    def _declared_bounds(self, spec: Spec) -> Any:
        bounds = spec.reward_bounds if self.reward_bounds is None else self.reward_bounds
        if bounds is None:
            raise UserError(
                "certify needs the least and the greatest possible reward, and this task declares "
                "none. Set reward_bounds."
            )
        return bounds

    def init(self, key: Array, spec: Spec, sources: Transitions) -> CertifyState:
        count = 0 if self.separation is None else len(sources.weight)
        model = ops.EmpiricalModel.create(spec, Transitions.empty(spec, (count, 0)))
        rewards = RewardSums.empty(self._declared_bounds(spec), model)
        q = jnp.zeros((spec.horizon, *spec.table_shape[1:]))
        state = CertifyState.create(
            key,
            spec,
            model,
            rewards=rewards,
            certificate=None,
            q_gain=q,
            next_plan=jnp.int32(1),
            refused=jnp.bool_(False),
        )
        (lower, upper), unknown = _widest(state), jnp.zeros(spec.table_shape, bool)
        certificate = Certificate(lower, upper, state.policy, q, _mask(spec), unknown, unknown)
        return self.add_sources(state.replace(certificate=certificate), sources)

    def add_sources(self, state: CertifyState, sources: Transitions) -> CertifyState:
        if self.separation is not None:
            count, length = sources.weight.shape
            model = state.model.add_sources(sources)
            rewards = state.rewards.add(sources.flatten(), 1 + jnp.arange(count).repeat(length))
            state = state.replace(model=model, rewards=rewards)
        return _checked(state, sources)

    def update(self, key: Array, state: CertifyState, episode: Transitions) -> CertifyState:
        playing = ~self.stopped(state)
        state = state.observe(episode).replace(rewards=state.rewards.add(episode, 0))
        # The schedule depends on the episode count alone, so all lanes of a vmap plan together.
        episodes = state.starts.sum(dtype=jnp.int32)
        due = playing & (episodes >= state.next_plan)
        wait = 1 + episodes // max(math.prod(state.spec.table_shape), LEAST_PLANS)
        certificate, policy, q_gain = when(
            due, lambda: self._plan(key, state), (state.certificate, state.policy, state.q_gain)
        )
        state = state.replace(
            certificate=certificate,
            policy=policy,
            q_gain=q_gain,
            next_plan=jnp.where(due, episodes + wait, state.next_plan),
        )
        return _checked(state, episode)

    def _plan(self, key: Array, state: CertifyState) -> tuple[Certificate, Array, Array]:
        """New bounds, and a policy that narrows them fast, with its action values."""
        spec, third = state.spec, self.delta / 3  # for outcomes, for rewards and for first states
        sets, same, differs = target_sets(state.model, state.rewards, third, self.separation)
        order = tie_order(key, *spec.table_shape[1:], allowed=spec.allowed)
        start_radius = ops.confidence_radius(state.starts, third)

        def side(sign: Array, margin: Array, reward_bound: Array) -> tuple[Array, Plan]:
            """The upper bound if `sign` is 1, and the lower if it is -1."""
            rewards = reward_bound - sign * margin * jnp.diff(state.rewards.bounds)
            slack = rounding(len(same)) * jnp.abs(state.rewards.bounds).max()
            plan = _bound_values(sets, rewards + sign * slack, sign, spec.horizon, order)
            bound = sign * ops.robust_backup(state.starts, sign * plan.values[0], start_radius)
            return bound, plan

        margins = jnp.moveaxis(sets.margins, -1, 0)
        bounds, plans = jax.vmap(side)(jnp.array([-1.0, 1.0]), margins, state.rewards.bounds)
        certificate = Certificate(
            lower=bounds[0],
            upper=bounds[1],
            policy=plans.policy[0],
            q_lower=plans.q[0],
            mask=_mask(spec),
            pooled=same.any(0),
            changed=differs.all(0) & (len(differs) > 0),
        )
        gain = _gain(sets, plans, state.start)
        sampling = ops.backward_induction(
            sets.estimate, gain, spec.horizon, key=key, allowed=spec.allowed
        )
        return certificate, sampling.policy, sampling.q

    def recommend(self, state: CertifyState) -> Policy:
        return table_policy(state.certificate.policy)

    def action_values(self, key: Array, state: CertifyState, exploring: bool) -> Array:
        return state.q_gain if exploring else state.certificate.q_lower

    def changed(self, state: CertifyState) -> Array | None:
        return None if self.separation is None else state.certificate.changed.any(0).astype(float)

    def certified(self, state: CertifyState) -> Array:
        return _upper(state) - state.certificate.lower <= self.epsilon

    def stopped(self, state: CertifyState) -> Array:
        return self.certified(state) | state.refused

    def diagnostics(self, key: Array, state: CertifyState) -> dict[str, Array]:
        return {
            "lower": state.certificate.lower,
            "upper": _upper(state),
            "certified": self.certified(state),
            "episodes_used": state.starts.sum(dtype=jnp.int32),
            "pooled": state.certificate.pooled.sum(),
        }


def _mask(spec: Spec) -> Array:
    return jnp.ones(spec.table_shape[1:], bool) if spec.allowed is None else spec.allowed


def _widest(state: CertifyState) -> tuple[Array, Array]:
    """The least and the greatest that any episode can pay."""
    least, greatest = state.spec.horizon * state.rewards.bounds * (1 + rounding())
    return jnp.minimum(least, 0), jnp.maximum(greatest, 0)


def _upper(state: CertifyState) -> Array:
    """The last plan's upper bound, unless an `Agent` has since been offered a new action."""
    outdated = (_mask(state.spec) & ~state.certificate.mask).any() & ~state.refused
    return jnp.where(outdated, _widest(state)[1], state.certificate.upper)


def _checked(state: CertifyState, rows: Transitions) -> CertifyState:
    """After a reward outside the bounds, `lower` and `upper` are NaN, which fails the run."""
    refused, certificate = state.refused | state.rewards.terms(rows)[1], state.certificate
    lower, upper = (jnp.where(refused, jnp.nan, x) for x in (certificate.lower, certificate.upper))
    return state.replace(refused=refused, certificate=certificate.replace(lower=lower, upper=upper))


def _bound_values(
    sets: ConfidenceSets, rewards: Array, sign: Array, horizon: int, order: Order
) -> Plan:
    """Backward induction with the greatest backup if `sign` is 1, and the least if it is -1."""

    def backup(values: Array, h: Array, reward: Array) -> Array:
        return reward + sign * sets.greatest(h, sign * values).ravel()

    return greedy_sweep(backup, order, sets.estimate, horizon, rewards)


def _gain(sets: ConfidenceSets, plans: Plan, start: Array) -> Array:
    """[T, S, A] about how much one more visit to each pair would narrow the bounds.

    Their gap is at most the sum of the backups' widths along the optimistic policy, under the
    estimate, and a width falls like a power of the visits. `plans` stacks the lower and the upper.
    """
    dynamics, visits, horizon = sets.estimate, sets.counts.visits, plans.q.shape[1]
    following = jnp.pad(jnp.diff(plans.values, axis=0)[0, 1:], [(0, 1), (0, 0)])
    inherited = jax.vmap(dynamics.expect)(jnp.arange(horizon), following).mT
    widths = jnp.maximum(plans.q[1] - plans.q[0] - inherited, 0)

    def value(rewards: Array) -> Array:
        return (start * ops.evaluate_policy(dynamics, rewards, plans.policy[1])[0]).sum()

    doubt = widths * jax.grad(value)(widths)  # the gradient is the chance of each visit
    return (doubt if len(visits) > 1 else doubt.sum(0, keepdims=True)) / (1 + visits)
