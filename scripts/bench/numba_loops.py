"""The tabular recursions as straightforward Numba loops over dense float64 tables."""

import time

import numba
import numpy as np

from bench.tables import trap_grid
from bench.timing import measure, serve

DELTA, SCALE, SEPARATION, REACHABILITY = 0.1, 2e-3, 0.45, 0.25


@numba.njit
def play(p, r, start, policy, moves, rewards):
    state = start
    for h in range(len(policy)):
        action, draw, successor = policy[h, state], np.random.random(), 0
        while successor < len(p) - 1 and draw >= p[state, action, successor]:
            draw -= p[state, action, successor]
            successor += 1
        moves[state, action, successor] += 1
        rewards[state, action] += r[state, action]
        state = successor


@numba.njit
def estimate(moves, horizon):
    """Visits, transition estimates, g1 / n and g2 / n."""
    states, actions, _ = moves.shape
    visits = moves.sum(2)
    n = np.maximum(visits, 1)
    union, growth = np.log(6 * states * actions * horizon / DELTA), np.log(8 * np.e * (n + 1))
    p = moves / n.reshape(states, actions, 1)
    return visits, p, (union + states * growth) / n, (union + growth) / n


@numba.njit
def plan_bounds(moves, reward, policy):
    (horizon, states), actions = policy.shape, moves.shape[1]
    visits, p, rate1, rate2 = estimate(moves, horizon)
    v_up, v_low, gap = np.zeros(states), np.zeros(states), np.zeros(states)
    for h in range(horizon - 1, -1, -1):
        new_up, new_low, new_gap = np.full(states, -1.0), np.zeros(states), np.zeros(states)
        for s in range(states):
            for a in range(actions):
                q_up, q_low, g = float(horizon), 0.0, float(horizon)
                if visits[s, a] > 0:
                    up = square = low = carried = 0.0
                    for t in range(states):
                        up += p[s, a, t] * v_up[t]
                        square += p[s, a, t] * v_up[t] ** 2
                        low += p[s, a, t] * v_low[t]
                        carried += p[s, a, t] * gap[t]
                    root = SCALE * np.sqrt(max(square - up**2, 0.0) * rate2[s, a])
                    linear = SCALE * horizon**2 * rate1[s, a]
                    bonus = 3 * root + 14 * linear + SCALE * (up - low) / horizon
                    q_up = min(q_up, reward[s, a] + up + bonus)
                    q_low = max(q_low, reward[s, a] + low - bonus)
                    g = min(g, 6 * root + 35 * linear + (1 + 3 / horizon) * carried)
                new_low[s] = max(new_low[s], q_low)
                if q_up > new_up[s]:
                    new_up[s], new_gap[s], policy[h, s] = q_up, g, a
        v_up, v_low, gap = new_up, new_low, new_gap
    return gap


@numba.njit
def plan_capped(p, gain, cap, policy):
    """Backward induction on `gain`, capped: both W and UCBVI have this form."""
    horizon, states = policy.shape
    values = np.zeros(states)
    for h in range(horizon - 1, -1, -1):
        new = np.full(states, -1.0)
        for s in range(states):
            for a in range(p.shape[1]):
                q = gain[s, a]
                for t in range(states):
                    q += p[s, a, t] * values[t]
                if min(q, cap) > new[s]:
                    new[s], policy[h, s] = min(q, cap), a
        values = new
    return values


@numba.njit
def hysrl(p, r, start, horizon, episodes, source, identification_scale):
    """With a scale of 0 it skips identification, and is BPI-UCBVI."""
    moves, rewards, policy = (
        np.zeros(p.shape),
        np.zeros(r.shape),
        np.zeros((horizon, len(p)), np.int64),
    )
    identifying, explored = identification_scale > 0, np.ones((*r.shape, 1), np.bool_)
    for episode in range(episodes):
        play(p, r, start, policy, moves, rewards)
        if identifying:
            visits, p_hat, rate1, _ = estimate(moves, horizon)
            gain = np.where(visits > 0, identification_scale * 4 * horizon * rate1, 1.0)
            w = plan_capped(p_hat, gain, 1.0, policy)[start]
            identifying = 3 * np.sqrt(w) + w > REACHABILITY * SEPARATION / 8
            if not identifying:
                distance = np.abs(p_hat - estimate(source, horizon)[1]).sum(2) / 2
                explored[:, :, 0] = distance > SEPARATION / 2
        if not identifying:
            used = np.where(explored, moves, source) if identification_scale > 0 else moves
            if plan_bounds(used, rewards / np.maximum(moves.sum(2), 1), policy)[start] <= 0.1:
                return episode + 1
    return episodes


@numba.njit
def ucbvi(p, r, start, horizon, episodes):
    moves, rewards, policy = (
        np.zeros(p.shape),
        np.zeros(r.shape),
        np.zeros((horizon, len(p)), np.int64),
    )
    for _ in range(episodes):
        play(p, r, start, policy, moves, rewards)
        n = np.maximum(moves.sum(2), 1)
        plan_capped(moves / n.reshape(*r.shape, 1), rewards / n + 1 / np.sqrt(n), horizon, policy)
    return episodes


def timed(run, seconds):
    began = time.perf_counter()
    run(1)
    compiled = {"compile_seconds": time.perf_counter() - began}
    return measure(run, seconds) | compiled


def measure_hysrl(seconds, episodes=None, identification_scale=0.0, samples=1):
    target, (source, *_) = trap_grid()
    counts = np.random.default_rng(0).multinomial(samples, source).astype(float)
    if episodes is None:
        return timed(lambda n: hysrl(*target, n, counts, identification_scale), seconds)
    return timed(
        lambda seeds: sum(
            hysrl(*target, episodes, counts, identification_scale) for _ in range(seeds)
        ),
        seconds,
    )


def measure_ucbvi(seconds):
    target, _ = trap_grid()
    return timed(lambda episodes: ucbvi(*target, episodes), seconds)


if __name__ == "__main__":
    serve({"hysrl": measure_hysrl, "ucbvi": measure_ucbvi})
