"""BPI-UCBVI as one would first write it in JAX: dense tables, argmax, and a vmap over seeds."""

import time

import jax
import jax.numpy as jnp

from bench.tables import trap_grid
from bench.timing import measure, serve

DELTA, SCALE = 0.1, 2e-3


def bpi_ucbvi(seeds, seconds):
    p, r, start, horizon = trap_grid()[0]
    p, r, (states, actions) = jnp.asarray(p), jnp.asarray(r), r.shape

    def plan(moves, rewards):
        visits = moves.sum(-1)
        n = jnp.maximum(visits, 1)
        p_hat, r_hat = moves / n[..., None], rewards / n
        union, growth = (
            jnp.log(6 * states * actions * horizon / DELTA),
            jnp.log(8 * jnp.e * (n + 1)),
        )
        linear = SCALE * horizon**2 * (union + states * growth) / n

        def backup(values, _):
            v_up, v_low, gap = values
            up, low = p_hat @ v_up, p_hat @ v_low
            variance = (p_hat * (v_up - up[..., None]) ** 2).sum(-1)
            root = SCALE * jnp.sqrt(variance * (union + growth) / n)
            bonus = 3 * root + 14 * linear + SCALE * (up - low) / horizon
            q_up = jnp.where(visits > 0, jnp.minimum(horizon, r_hat + up + bonus), horizon)
            q_low = jnp.where(visits > 0, jnp.maximum(0, r_hat + low - bonus), 0)
            g = jnp.minimum(horizon, 6 * root + 35 * linear + (1 + 3 / horizon) * p_hat @ gap)
            action = q_up.argmax(1)
            g = jnp.take_along_axis(jnp.where(visits > 0, g, horizon), action[:, None], 1)[:, 0]
            return (q_up.max(1), q_low.max(1), g), action

        first, policy = jax.lax.scan(backup, (jnp.zeros(states),) * 3, length=horizon, reverse=True)
        return policy, first[2][start]

    def learn(key, episodes):
        def episode(index, carry):
            moves, rewards, least_bound = carry
            policy, bound = plan(moves, rewards)

            def step(state, inputs):
                key, rule = inputs
                successor = jax.random.choice(key, states, p=p[state, rule[state]])
                return successor, (state, rule[state], successor)

            keys = jax.random.split(jax.random.fold_in(key, index), horizon)
            s, a, successor = jax.lax.scan(step, start, (keys, policy))[1]
            moves, rewards = moves.at[s, a, successor].add(1), rewards.at[s, a].add(r[s, a])
            return moves, rewards, jnp.minimum(least_bound, bound)

        return jax.lax.fori_loop(
            0, episodes, episode, (jnp.zeros(p.shape), jnp.zeros(r.shape), jnp.inf)
        )

    keys, began = jax.random.split(jax.random.key(0), seeds), time.perf_counter()
    program = jax.jit(jax.vmap(learn, (0, None))).lower(keys, 1).compile()
    compiled = {"compile_seconds": time.perf_counter() - began}

    def run(episodes):
        jax.block_until_ready(program(keys, episodes))
        return seeds * episodes

    return measure(run, seconds) | compiled


def matmul(seconds):
    """Floating-point operations a second in a large float32 product."""
    x = jnp.ones((1024, 1024) if jax.default_backend() == "cpu" else (8192, 8192))
    product = jax.jit(lambda x: jnp.dot(x, x, precision="highest"))
    product(x)

    def run(count):
        for _ in range(count):
            product(x).block_until_ready()
        return count * 2 * len(x) ** 3

    return measure(run, seconds)


if __name__ == "__main__":
    serve({"bpi_ucbvi": bpi_ucbvi, "matmul": matmul})
