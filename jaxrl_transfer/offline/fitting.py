"""A policy for the target from logs, what it is worth, and where more data would help."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core import settings
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.named import NamedLogs
from jaxrl_transfer.logs.names import as_written, tidy_name
from jaxrl_transfer.ops.planning import Plan

LEVEL = 0.95
LEAST_DRAWS, MOST_DRAWS = 60, 400
WORK = 400_000_000
"""Within those limits, as many models are drawn as take this many backups of one edge or pair."""
MOST_ENTRIES = 50_000_000
"""Of a table over steps, states and actions."""


@dataclasses.dataclass(frozen=True)
class Fit:
    """Attributes:
    policy: `step`, `state`, `action`, `value` and `has_data`.
    values: For each `state` at step 0, its `value`, `low` and `high` (95%), and `has_data`.
    more_data: Pairs by `gain`: their part of the value that the policy may be missing.
    value, interval: From the start distribution; None if there is none.
    dead_ends: How often the logs enter each state that they never leave or mark as an ending.
    """

    policy: pd.DataFrame
    values: pd.DataFrame
    more_data: pd.DataFrame
    value: float | None
    interval: tuple[float, float] | None
    dead_ends: pd.Series


def fit(
    sources: Any,
    target: Any,
    horizon: int,
    *,
    start: Any = None,
    by_step: bool = False,
    exact_names: bool = False,
) -> Fit:
    """Plan on the target's posterior, which uses each source only where it agrees with the target.

    Args:
        sources: A log or a list of them. A log is anything that `read_log` takes.
        start: The first state. By default, it is distributed as in the first rows of episodes.
        by_step: Rewards or dynamics depend on the step, so estimate each step apart.
        exact_names: Accept names that differ only in case, leading zeros or decimal mark.
    """
    horizon = settings.checked(horizon, int, "horizon", limits={"least": 1, "most": 10_000})
    sources = (
        sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    )
    named = NamedLogs.read(target, sources, exact_names)
    states, actions = as_written(named.states), as_written(named.actions)
    if horizon * len(states) * len(actions) > MOST_ENTRIES:
        raise UserError(
            f"{horizon:,} steps x {len(states):,} states x {len(actions):,} actions is more than "
            f"the limit of {MOST_ENTRIES:,}. Shorten the horizon, or group states."
        )
    starts = _start_counts(named, start)
    model = named.model(horizon, by_step)
    visits, can_act = np.asarray(model.visits), named.can_act()
    has_data = np.broadcast_to(visits.any((0, 3)), (horizon, len(states)))
    weights = starts if starts.any() else can_act
    plan, draws, gain = jax.device_get(_solve(model, weights / weights.sum(), horizon))
    if not (np.isfinite(plan.values).all() and np.isfinite(draws).all()):
        raise UserError("The rewards are too large to add up. Express them in larger units.")

    state_values, draws = plan.values * can_act + 0, draws * can_act + 0  # + 0 turns -0 into 0
    commonest = visits[0].sum((0, 1)).argmax()
    policy = pd.DataFrame(
        {
            "step": np.arange(horizon).repeat(len(states)),
            "state": np.tile(states, horizon),
            "action": actions[np.where(has_data, plan.policy, commonest).ravel()],
            "value": state_values.ravel(),
            "has_data": has_data.ravel(),
        }
    )
    low, high = _interval(state_values[0], draws)
    values = pd.DataFrame(
        {
            "state": states,
            "value": state_values[0],
            "low": low,
            "high": high,
            "has_data": has_data[0],
        }
    )
    more_data = named.pairs().assign(
        source_count=visits[1:].sum((0, 1)).ravel(),
        target_count=visits[0].sum(0).ravel(),
        gain=(gain * can_act[:, None]).ravel(),
    )
    more_data = more_data[more_data["gain"] > 0]
    more_data = more_data.sort_values("gain", ascending=False, kind="stable", ignore_index=True)
    dead_ends = pd.Series(named.entries(), states)[can_act & ~visits.any((0, 1, 3))]
    value = interval = None
    if starts.any():
        value = float(starts @ state_values[0] / starts.sum())
        # The start distribution is an estimate too, so each draw reweights it.
        shares = np.random.default_rng(0).dirichlet(starts[starts > 0], len(draws))
        low, high = _interval(value, (shares * draws[:, starts > 0]).sum(1))
        interval = float(low), float(high)
    return Fit(policy, values, more_data, value, interval, dead_ends.sort_values(ascending=False))


def _start_counts(named: NamedLogs, start: Any) -> np.ndarray:
    """[S] from `start`, else the target's episodes, else the sources'. All zero if unknown."""
    if start is None:
        target, *sources = (named.tally(log.state, log.first) for log in named.logs)
        return target if target.any() else sum(sources, target)
    chosen = named.states == tidy_name(start)
    if not chosen.any():
        examples = ", ".join(map(repr, named.states[:8]))
        raise UserError(f"The start {start!r} is in no log. The states include {examples}.")
    return chosen.astype(int)


def _interval(estimate: Any, draws: np.ndarray) -> tuple[Any, Any]:
    """The central interval of the draws, stretched if need be to hold the estimate."""
    low, high = np.quantile(
        draws, np.array([1 - LEVEL, 1 + LEVEL], draws.dtype) / 2, 0, method="weibull"
    )
    return np.minimum(low, estimate), np.maximum(high, estimate)


@jax.jit(static_argnames="horizon")
def _solve(model: ops.EmpiricalModel, start: Array, horizon: int) -> tuple[Plan, Array, Array]:
    """The plan, draws [D, S] of its first values, and its expected regret shared out as [S, A]."""
    posterior = ops.Mixture.of(model)
    # The prior lets every pair jump to any state. That doubt belongs in the draws; in the plan it
    # would pull all values toward those of states that are never reached.
    grounded = posterior.replace(prior=posterior.prior.replace(concentration=jnp.asarray(1e-4)))
    plan, sceptic, drift = grounded.plan(horizon), *_sceptic(posterior)
    # An untried action that looks better than the plan's is believed no better than it.
    believed = jnp.minimum(_backed_up(*grounded.mean(), plan), plan.values[..., None])
    size = model.moves[0].size + model.visits[0].size
    count = min(max(WORK // (horizon * size), LEAST_DRAWS), MOST_DRAWS)

    def add_draw(totals: Any, index: Array) -> tuple[Any, Array]:
        beliefs = jnp.where(index < drift * count, sceptic, posterior.probability)
        key = jax.random.fold_in(jax.random.key(0), index)
        dynamics, rewards = posterior.replace(probability=beliefs).sample(key)
        values, extra_visits = _against_best(dynamics, rewards, plan.policy, start)
        # The best policy gains by visiting more often the pairs that are better than believed, and
        # less often those that are worse (the simulation lemma). That gives each pair its part.
        parts = (extra_visits * (_backed_up(dynamics, rewards, plan) - believed)).sum(0)
        return (totals[0] + parts, totals[1] + (extra_visits * rewards).sum()), values

    zero = jnp.zeros(believed.shape[1:]), jnp.zeros(())
    (parts, regret), draws = jax.lax.scan(add_draw, zero, jnp.arange(count))
    parts = jnp.maximum(parts, 0)
    return plan, draws, jnp.where(parts > 0, parts / parts.sum() * regret / count, 0)


def _sceptic(posterior: ops.Mixture) -> tuple[Array, Array]:
    """Hypotheses that take transitions from the target wherever it has any, and their due share.

    The posterior errs independently at each pair, so its errors cancel in a value. If the whole
    system has drifted a little, they do not. The sign of that is many pairs that are near a source.
    """
    probability, seen = posterior.probability, posterior.model.visits[0] > 0
    all_new = jnp.zeros_like(probability).at[:, -1].set(probability.sum(1))
    near = probability[:, 1].sum((0, 1))
    return jnp.where(seen, all_new, probability), (near * seen).sum() / seen.sum()


def _backed_up(dynamics: ops.Dynamics, rewards: Array, plan: Plan) -> Array:
    """[H, S, A] one step in this model, followed by the values that the plan expects."""
    following = jnp.concatenate([plan.values[1:], jnp.zeros_like(plan.values[:1])])
    steps = jnp.arange(len(following)), following
    return rewards + jax.lax.map(lambda step: dynamics.expect(*step).T, steps)


def _against_best(
    dynamics: ops.Dynamics, rewards: Array, policy: Array, start: Array
) -> tuple[Array, Array]:
    """The policy's first values [S] in a model, and its best policy's extra visits [H, S, A]."""
    best = ops.backward_induction(dynamics, rewards, len(policy)).policy

    def regret(rewards: Array) -> tuple[Array, Array]:
        ideal, own = (ops.evaluate_policy(dynamics, rewards, x)[0] for x in (best, policy))
        return (start * (ideal - own)).sum(), own

    # A value's gradient in the rewards is the chance of each visit.
    staged = jnp.broadcast_to(rewards, (*policy.shape, rewards.shape[-1]))
    extra_visits, values = jax.grad(regret, has_aux=True)(staged)
    return values, extra_visits
