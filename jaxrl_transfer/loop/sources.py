"""Ways to collect data from a task's sources. Each runs all M sources under one `vmap`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Source
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.learners.hysrl.reward_free import RewardFree
from jaxrl_transfer.learners.tabular import table_policy
from jaxrl_transfer.loop.rollout import random_actions, rollout
from jaxrl_transfer.ops.moments import merge_moments, scattered_moments
from jaxrl_transfer.ops.planning import uniform_action

MOST_EPISODES = 10_000_000


def _kappa() -> Any:
    doc = "Further uniform source episodes for each target episode."
    return setting(0.0, doc=doc, static=True, least=0, most=1000)


class GrowingSource(Source):
    """A source whose subclass declares `kappa`, the rate at which it grows."""

    def collect_more(self, key: Array, sources: Env | None, episode: Array) -> Transitions | None:
        kappa: float = self.kappa  # type: ignore[attr-defined]
        if not kappa:
            return None
        whole, part = divmod(kappa, 1)
        due = whole + jnp.floor(episode * part) - jnp.floor((episode - 1) * part)

        def collect_one(key: Array, env: Env) -> Transitions:
            rows = _uniform_episodes(key, env, jnp.arange(math.ceil(kappa)))
            wanted = jnp.arange(math.ceil(kappa))[:, None] < due
            return rows.replace(weight=rows.weight * wanted).flatten()

        return _each_source(collect_one, key, sources)


class Uniform(GrowingSource):
    """Episodes of uniformly random actions."""

    episodes: int = setting(
        doc="Episodes in each source.", static=True, least=0, most=MOST_EPISODES
    )
    kappa: float = _kappa()

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        def collect_one(key: Array, env: Env) -> Transitions:
            def play(state: None, numbers: Array) -> tuple[None, Transitions]:
                return state, _uniform_episodes(key, env, numbers)

            return _record(env, self.episodes, play, None)

        return _each_source(collect_one, key, sources)


class RewardFreeSource(GrowingSource):
    """Episodes of HySRL's Algorithm 2, which spreads its visits over all pairs."""

    episodes: int = setting(
        doc="Episodes in each source.", static=True, least=1, most=MOST_EPISODES
    )
    bonus_scale: float = setting(1e-5, doc="Multiplies W's count term.", above=0)
    kappa: float = _kappa()

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        explorer = RewardFree(reachability=0.0, bonus_scale=self.bonus_scale)

        def collect_one(key: Array, env: Env) -> Transitions:
            mdp = _tabular(env, "reward-free")

            def play(state: Any, index: Array) -> tuple[Any, Transitions]:
                env_key, plan_key = jax.random.split(jax.random.fold_in(key, index + 1))
                rows = rollout(env_key, mdp, table_policy(state.policy))
                return explorer.update(plan_key, state, rows), rows

            # The task has no more edges than this, so the explorer's lists cannot fill.
            spec = mdp.spec.replace(capacity=mdp.successor[0].size)
            state = explorer.init(jax.random.fold_in(key, 0), spec, Transitions.empty(spec, (0, 0)))
            return _record(mdp, self.episodes, functools.partial(jax.lax.scan, play), state)

        return _each_source(collect_one, key, sources)


class EveryPair(GrowingSource):
    """The same number of samples from every state and action, as from a simulator."""

    samples: int = setting(doc="Samples of each pair.", least=0, most=10_000_000)
    coverage: float = setting(
        1.0, doc="Chance that a pair gets its samples; the rest get none.", least=0, most=1
    )
    kappa: float = _kappa()

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        def collect_one(key: Array, env: Env) -> Transitions:
            mdp = _tabular(env, "every-pair")
            cumulative = jnp.cumsum(mdp.probability, -1)
            cumulative /= cumulative[..., -1:]
            shape = (*mdp.spec.table_shape, 1)
            covered = jax.random.bernoulli(jax.random.fold_in(key, 0), self.coverage, shape)
            if mdp.allowed is not None:
                covered &= mdp.allowed[..., None]

            def sample(index: Array, rows: Transitions) -> Transitions:
                edge_key, noise_key = jax.random.split(jax.random.fold_in(key, index + 1))
                passed = cumulative > jax.random.uniform(edge_key, shape)
                drawn = jnp.diff(passed, prepend=False) & covered
                reward = mdp.reward
                if mdp.reward_noise is not None:
                    reward += mdp.reward_noise * jax.random.normal(noise_key, shape)
                return _with_visits(rows, drawn, reward, 0.0)

            rows = jax.lax.fori_loop(0, self.samples, sample, _edge_rows(mdp, len(mdp.successor)))
            rows = jax.tree.map(jnp.ravel, rows)
            return rows if mdp.spec.by_stage else rows.replace(step=None)

        return _each_source(collect_one, key, sources)


def _each_source(
    collect_one: Callable[[Array, Env], Transitions], key: Array, sources: Env | None
) -> Transitions:
    if sources is None:
        raise UserError("[source] asks to collect data, but this task has no source tasks.")
    count = len(jax.tree.leaves(sources)[0])
    keys = jax.random.split(key, count)
    if count == 1:  # without a batch axis, XLA makes loops that run several times faster
        rows = collect_one(keys[0], jax.tree.map(lambda x: x[0], sources))
        return jax.tree.map(lambda x: x[None], rows)
    return jax.vmap(collect_one)(keys, sources)


def _tabular(env: Env, method: str) -> TabularMDP:
    if not isinstance(env, TabularMDP):
        raise UserError(f'collect = "{method}" needs a tabular task. Use "uniform".')
    return env


def _uniform_episodes(key: Array, env: Env, numbers: Array) -> Transitions:
    def play(number: Array) -> Transitions:
        env_key, action_key = jax.random.split(jax.random.fold_in(key, number))
        if (allowed := env.spec.allowed) is not None:
            keys = jax.random.split(action_key, env.spec.horizon)
            return rollout(env_key, env, lambda obs, h: uniform_action(keys[h], allowed[obs]))
        actions = random_actions(action_key, env.spec)
        return rollout(env_key, env, lambda obs, h: actions[h])

    return jax.vmap(play)(numbers)


def _record(
    env: Env, episodes: int, play: Callable[[Any, Array], tuple[Any, Transitions]], state: Any
) -> Transitions:
    """The rows of episodes from `play(state, numbers)`, merged by edge if that makes them fewer."""
    if episodes * env.spec.horizon >= 2**31:
        raise UserError(
            f"{episodes:,} source episodes have more than {2**31 - 1:,} steps to count."
        )
    if not isinstance(env, TabularMDP) or episodes <= env.successor[0].size:
        return play(state, jnp.arange(episodes))[1].flatten()
    # A block has about as many rows as the result, so memory does not grow with the episodes.
    blocks = math.ceil(episodes / env.successor[0].size)
    size = math.ceil(episodes / blocks)

    def add_block(block: Array, carry: tuple[Any, Transitions]) -> tuple[Any, Transitions]:
        state, edges = carry
        numbers = block * size + jnp.arange(size)
        state, rows = play(state, numbers)
        rows = rows.replace(weight=rows.weight * (numbers < episodes)[:, None]).flatten()
        assert rows.step is not None
        pair = rows.step, rows.obs, rows.action
        same = edges.next_obs[pair] == rows.next_obs[:, None]
        edge = *pair, (same & (edges.terminated[pair] == rows.terminated[:, None])).argmax(1)
        added = scattered_moments(edges.weight.shape, edge, rows.weight, rows.reward, 0.0)
        return state, _with_visits(edges, *added)

    _, edges = jax.lax.fori_loop(0, blocks, add_block, (state, _edge_rows(env, env.horizon)))
    return jax.tree.map(jnp.ravel, edges)


def _with_visits(rows: Transitions, added: Array, mean: Array, variance: Any) -> Transitions:
    weight = rows.weight + added
    share = added / jnp.maximum(weight, 1)
    mean, variance = merge_moments(rows.reward, rows.reward_variance, mean, variance, share)
    return rows.replace(weight=weight, reward=mean, reward_variance=variance)


def _edge_rows(mdp: TabularMDP, steps: int) -> Transitions:
    """A row of weight 0 for each step and edge, [steps, S, A, K]."""
    shape = (steps, *mdp.successor.shape[1:])
    step, obs, action, _ = jnp.indices(shape, jnp.int32)
    return Transitions.empty(mdp.spec, shape).replace(
        obs=obs,
        action=action,
        step=step,
        next_obs=jnp.broadcast_to(mdp.successor, shape),
        terminated=jnp.broadcast_to(mdp.terminated, shape),
    )
