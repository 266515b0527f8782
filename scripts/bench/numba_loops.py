"""The tabular recursions as tuned Numba loops.

Tables are float32 and flat over pairs (action-major, padded to whole vectors), so that every inner
loop vectorises. An episode updates only the estimates of the pairs that it visited.
"""

import time

import numba
import numpy as np

from bench.tables import trap_grid
from bench.timing import measure, serve

S, A, H = 17, 4, 20  # constants, so that the compiler knows every loop's length
PAIRS, WIDE = 96, 32
F = np.float32
SCALE, UNION = F(2e-3), F(np.log(6 * S * A * H / 0.1))
SEPARATION, REACHABILITY = 0.45, 0.25
compiled = numba.njit(fastmath=True, error_model="numpy")


@compiled
def tables():
    """Counts, visits, estimates [S', pair], mean rewards, g1 / n and g2 / n."""
    flat = np.zeros((3, PAIRS), F)
    flat[1] = 1e9
    return np.zeros((PAIRS, S), F), np.zeros(PAIRS, F), np.zeros((S, PAIRS), F), flat


@compiled
def estimate(pair, counts, visits, p, flat):
    share, growth = F(1) / visits[pair], np.log(F(8 * np.e) * (visits[pair] + F(1)))
    for successor in range(S):
        p[successor, pair] = counts[pair, successor] * share
    flat[1, pair], flat[2, pair] = (UNION + F(S) * growth) * share, (UNION + growth) * share


@compiled
def play(cumulative, r, state, policy, data, learned, word):
    counts, visits, p, flat = data
    for h in range(H):
        action = policy[h, state]
        pair, successor = action * S + state, 0
        word = word * np.uint64(6364136223846793005) + np.uint64(1)
        draw = F(word >> np.uint64(40)) * F(2.0**-24)
        for below in range(S - 1):
            successor += cumulative[state, action, below] <= draw
        if learned[pair]:
            counts[pair, successor] += 1
            visits[pair] += 1
            flat[0, pair] += (r[state, action] - flat[0, pair]) / visits[pair]
            estimate(pair, counts, visits, p, flat)
        state = successor
    return word


@compiled
def expect(p, values, out):
    for pair in range(PAIRS):
        total = F(0)
        for t in range(S):
            total += p[t, pair] * values[t]
        out[pair] = total


@compiled
def plan_bounds(p, flat, policy):
    """In short loops over few arrays each, which is what the compiler vectorises."""
    v_up, v_square = np.zeros(WIDE, F), np.zeros(WIDE, F)
    v_low, v_gap = np.zeros(WIDE, F), np.zeros(WIDE, F)
    up, root = np.empty(PAIRS, F), np.empty(PAIRS, F)
    low, gap = np.empty(PAIRS, F), np.empty(PAIRS, F)
    reward, linear, rate = flat[0].copy(), SCALE * F(H * H) * flat[1], flat[2].copy()
    for h in range(H - 1, -1, -1):
        expect(p, v_up, up)
        expect(p, v_square, root)
        expect(p, v_low, low)
        expect(p, v_gap, gap)
        for i in range(PAIRS):
            root[i] = SCALE * np.sqrt(max(root[i] - up[i] * up[i], F(0)) * rate[i])
        for i in range(PAIRS):
            gap[i] = min(F(H), F(6) * root[i] + F(35) * linear[i] + F(1 + 3 / H) * gap[i])
        for i in range(PAIRS):
            bonus = F(3) * root[i] + F(14) * linear[i] + SCALE / F(H) * (up[i] - low[i])
            up[i] = min(F(H), reward[i] + up[i] + bonus)
            low[i] = max(F(0), reward[i] + low[i] - bonus)
        for s in range(WIDE):
            v_up[s] = max(max(up[s], up[S + s]), max(up[2 * S + s], up[3 * S + s]))
            v_low[s] = max(max(low[s], low[S + s]), max(low[2 * S + s], low[3 * S + s]))
            v_square[s] = v_up[s] * v_up[s]
        for s in range(S):
            action = 0
            for other in range(1, A):
                action = other if up[other * S + s] > up[action * S + s] else action
            v_gap[s], policy[h, s] = gap[action * S + s], action
    return v_gap


@compiled
def plan_capped(p, gain, cap, policy):
    """Backward induction on `gain`, capped, which is the form of W."""
    values, q = np.zeros(WIDE, F), np.empty(PAIRS, F)
    for h in range(H - 1, -1, -1):
        for pair in range(PAIRS):
            total = gain[pair]
            for t in range(S):
                total += p[t, pair] * values[t]
            q[pair] = min(total, cap)
        for s in range(WIDE):
            best, action = q[s], 0
            for other in range(1, A):
                action = other if q[other * S + s] > best else action
                best = max(best, q[other * S + s])
            values[s], policy[h, s] = best, action
    return values


@compiled
def hysrl(cumulative, r, start, episodes, source, identification_scale):
    """With a scale of 0 it skips identification, and is BPI-UCBVI."""
    data, policy, word = tables(), np.zeros((H, WIDE), np.int32), np.uint64(episodes)
    counts, visits, p, flat = data
    identifying, learned = identification_scale > 0, np.ones(PAIRS, np.bool_)
    for episode in range(episodes):
        word = play(cumulative, r, start, policy, data, learned, word)
        if identifying:
            w = plan_capped(p, F(identification_scale * 4 * H) * flat[1], F(1), policy)[start]
            identifying = 3 * np.sqrt(w) + w > REACHABILITY * SEPARATION / 8
            for pair in range(0 if identifying else A * S):
                seen = source[pair % S, pair // S]
                learned[pair] = np.abs(p[:, pair] - seen / seen.sum()).sum() > SEPARATION
                if not learned[pair]:
                    counts[pair], visits[pair] = seen, seen.sum()
                    estimate(pair, counts, visits, p, flat)
        if not identifying and plan_bounds(p, flat, policy)[start] <= 0.1:
            return episode + 1
    return episodes


@compiled
def plan_bernstein(p, reward, visits, policy):
    """With the bonus and defaults of our `ucbvi`. Rewards are in [0, 1], and have no noise."""
    values, squares = np.zeros(WIDE, F), np.zeros(WIDE, F)
    q, second = np.empty(PAIRS, F), np.empty(PAIRS, F)
    scale, kept = np.empty(PAIRS, F), np.empty(PAIRS, F)
    for i in range(PAIRS):
        scale[i] = F(0.6) / np.sqrt(max(visits[i], F(1)))
        kept[i] = F(1) - F(0.1) / max(visits[i], F(0.1))
    for h in range(H - 1, -1, -1):
        expect(p, values, q)
        expect(p, squares, second)
        cap = F(H - h) * F(1.01)
        for i in range(PAIRS):
            error = scale[i] * np.sqrt(max(second[i] - q[i] * q[i], F(0)))
            q[i] = cap - max(kept[i] * (cap - reward[i] - q[i]) - error, F(0))
        for s in range(WIDE):
            best, action = q[s], 0
            for other in range(1, A):
                action = other if q[other * S + s] > best else action
                best = max(best, q[other * S + s])
            values[s], squares[s], policy[h, s] = best, best * best, action


@compiled
def ucbvi(cumulative, r, start, episodes):
    data, policy, word = tables(), np.zeros((H, WIDE), np.int32), np.uint64(episodes)
    _, visits, p, flat = data
    learned = np.ones(PAIRS, np.bool_)
    for _ in range(episodes):
        word = play(cumulative, r, start, policy, data, learned, word)
        plan_bernstein(p, flat[0], visits, policy)
    return episodes


def grid():
    """The target as the loops take it, and the source's transitions."""
    (p, r, start, _), (source, *_) = trap_grid()
    return (p.cumsum(-1).astype(F), r.astype(F), start), source


def timed(run, seconds):
    began = time.perf_counter()
    run(1)
    compiling = {"compile_seconds": time.perf_counter() - began}
    return measure(run, seconds) | compiling


def measure_hysrl(seconds, episodes=None, identification_scale=0.0, samples=1):
    target, source = grid()
    rest = np.random.default_rng(0).multinomial(samples, source).astype(F), identification_scale
    if episodes is None:
        return timed(lambda n: hysrl(*target, n, *rest), seconds)
    return timed(lambda runs: sum(hysrl(*target, episodes, *rest) for _ in range(runs)), seconds)


def measure_ucbvi(seconds):
    target, _ = grid()
    return timed(lambda episodes: ucbvi(*target, episodes), seconds)


if __name__ == "__main__":
    serve({"hysrl": measure_hysrl, "ucbvi": measure_ucbvi})
