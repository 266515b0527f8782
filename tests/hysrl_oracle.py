"""The equations of Qu et al. as slow float64 loops. Tables are [H, S, A, ...]."""

import numpy as np


def g1(n, delta, states, actions, horizon):
    return np.log(6 * states * actions * horizon / delta) + states * np.log(8 * np.e * (n + 1))


def g2(n, delta, states, actions, horizon):
    return np.log(6 * states * actions * horizon / delta) + np.log(8 * np.e * (n + 1))


def optimal_q(p, r):
    q, v = np.zeros(r.shape), np.zeros(r.shape[1])
    for h in reversed(range(len(r))):
        q[h] = r[h] + p[h] @ v
        v = q[h].max(1)
    return q


def policy_values(p, r, policy):
    v = np.zeros(r.shape[1])
    for h in reversed(range(len(r))):
        v = np.array([r[h, s, a] + p[h, s, a] @ v for s, a in enumerate(policy[h])])
    return v


def uncertainty(p, n, delta, scale):
    horizon, states, actions = n.shape
    w = np.zeros((horizon + 1, states, actions))
    for h in reversed(range(horizon)):
        for s, a in np.ndindex(states, actions):
            count = n[h, s, a]
            if count == 0:
                w[h, s, a] = 1
                continue
            term = scale * 4 * horizon * g1(count, delta, states, actions, horizon) / count
            w[h, s, a] = min(1, term + p[h, s, a] @ w[h + 1].max(1))
    return w[:-1]


def bounds(p, r, n, delta, scale):
    """Q_up, Q_low and G. Mass missing from a row of `p` ends the episode. Ties go to action 0."""
    horizon, states, actions = n.shape
    upper, lower, gap = np.zeros((3, horizon + 1, states, actions))
    for h in reversed(range(horizon)):
        v_up, v_low = np.append(upper[h + 1].max(1), 0), np.append(lower[h + 1].max(1), 0)
        next_gap = np.append(gap[h + 1][np.arange(states), upper[h + 1].argmax(1)], 0)
        for s, a in np.ndindex(states, actions):
            count, row = n[h, s, a], np.append(p[h, s, a], max(0, 1 - p[h, s, a].sum()))
            if count == 0:
                upper[h, s, a] = gap[h, s, a] = horizon
                continue
            sizes = delta, states, actions, horizon
            variance = row @ (v_up - row @ v_up) ** 2
            root = scale * np.sqrt(variance * g2(count, *sizes) / count)
            linear = scale * horizon**2 * g1(count, *sizes) / count
            bonus = 3 * root + 14 * linear + scale * row @ (v_up - v_low) / horizon
            upper[h, s, a] = min(horizon, r[h, s, a] + row @ v_up + bonus)
            lower[h, s, a] = max(0, r[h, s, a] + row @ v_low - bonus)
            gap[h, s, a] = min(horizon, 6 * root + 35 * linear + (1 + 3 / horizon) * row @ next_gap)
    return upper[:-1], lower[:-1], gap[:-1]


def dense(mdp):
    """A TabularMDP as (p, r) with a stage axis of length H. Terminating mass is left out."""
    successor, probability, reward, terminated = (
        np.asarray(x) for x in (mdp.successor, mdp.probability, mdp.reward, mdp.terminated)
    )
    p = np.zeros((*successor.shape[:3], successor.shape[1]))
    for edge in np.ndindex(successor.shape):
        p[(*edge[:3], successor[edge])] += probability[edge] * (not terminated[edge])
    repeats = mdp.horizon // len(p)
    return p.repeat(repeats, 0), (probability * reward).sum(-1).astype(float).repeat(repeats, 0)
