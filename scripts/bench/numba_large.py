"""BPI-UCBVI on a large random task, as a tuned Numba loop.

It knows each pair's three successors in advance. A state's four values lie side by side, so one
read serves all four sums. An episode updates only the estimates of the pairs that it visited.
"""

import numba
import numpy as np

from bench.numba_loops import SCALE, F, compiled, timed
from bench.timing import serve

S, A, K, H = 500, 6, 3, 20
PAIRS = S * A
UNION = F(np.log(6 * PAIRS * H / 0.1))
SQUARE, LOWER, GAP = 1, 2, 3
numba.config.SLP_VECTORIZE = True  # which makes the four sums one


@compiled
def expect(successor, chance, values, sums):
    for pair in range(PAIRS):
        upper = square = lower = gap = F(0)
        for edge in range(K * pair, K * pair + K):
            at, weight = successor[edge], chance[edge]
            upper += weight * values[at]
            square += weight * values[at + np.uint32(SQUARE)]
            lower += weight * values[at + np.uint32(LOWER)]
            gap += weight * values[at + np.uint32(GAP)]
        sums[4 * pair], sums[4 * pair + SQUARE] = upper, square
        sums[4 * pair + LOWER], sums[4 * pair + GAP] = lower, gap


@compiled
def plan(successor, chance, reward, linear, rate, policy):
    values, sums = np.zeros(4 * S, F), np.empty(4 * PAIRS, F)
    upper, lower, gap = np.empty(PAIRS, F), np.empty(PAIRS, F), np.empty(PAIRS, F)
    for h in range(H - 1, -1, -1):
        expect(successor, chance, values, sums)
        for i in range(PAIRS):
            up, low = sums[4 * i], sums[4 * i + LOWER]
            root = SCALE * np.sqrt(max(sums[4 * i + SQUARE] - up * up, F(0)) * rate[i])
            bonus = F(3) * root + F(14) * linear[i] + SCALE / F(H) * (up - low)
            upper[i] = min(F(H), reward[i] + up + bonus)
            lower[i] = max(F(0), reward[i] + low - bonus)
            gap[i] = min(F(H), F(6) * root + F(35) * linear[i] + F(1 + 3 / H) * sums[4 * i + GAP])
        for s in range(S):
            up, low, own, action = upper[s], lower[s], gap[s], np.int32(0)
            for other in range(1, A):
                q, its = upper[other * S + s], gap[other * S + s]
                own, action = (its if q > up else own), (np.int32(other) if q > up else action)
                up, low = max(up, q), max(low, lower[other * S + s])
            values[4 * s], values[4 * s + SQUARE] = up, up * up
            values[4 * s + LOWER], values[4 * s + GAP], policy[h, s] = low, own, action


@compiled
def bpi_ucbvi(successor, pays, episodes):
    counts, chance = np.zeros(K * PAIRS, F), np.zeros(K * PAIRS, F)
    visits, reward, rate = np.zeros(PAIRS, F), np.zeros(PAIRS, F), np.zeros(PAIRS, F)
    linear, policy = np.full(PAIRS, 1e9, F), np.zeros((H, S), np.int32)
    for _ in range(episodes):
        state = 0
        for h in range(H):
            pair = policy[h, state] * S + state
            edge = K * pair + np.random.randint(K)
            counts[edge] += 1
            visits[pair] += 1
            share, growth = F(1) / visits[pair], np.log(F(8 * np.e) * (visits[pair] + F(1)))
            for each in range(K * pair, K * pair + K):
                chance[each] = counts[each] * share
            linear[pair] = SCALE * F(H * H) * (UNION + F(S) * growth) * share
            reward[pair], rate[pair] = pays[pair], (UNION + growth) * share
            state = successor[edge] // 4
        plan(successor, chance, reward, linear, rate, policy)
    return episodes


def measure_bpi_ucbvi(seconds):
    rng = np.random.default_rng(0)
    task = 4 * rng.integers(S, size=K * PAIRS, dtype=np.uint32), rng.random(PAIRS, F)
    return timed(lambda episodes: bpi_ucbvi(*task, episodes), seconds)


if __name__ == "__main__":
    serve({"bpi_ucbvi": measure_bpi_ucbvi})
