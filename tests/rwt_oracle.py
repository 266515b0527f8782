"""Algorithm 1 of Chai et al. on raw rows, in float64, with scikit-learn for the regressions."""

import jax
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

from jaxrl_transfer import Spec, Transitions

STATES, ACTIONS, HORIZON, DISCOUNT = 5, 2, 3, 0.9
FEATURES = np.array([[0.0, 0], [1, 0], [0, 1], [1, 2], [2, 1]])
SPEC = Spec(HORIZON, ACTIONS, STATES, features=FEATURES.astype("f"), capacity=128)
KERNEL, CORRECTION, RIDGE, CORRECTION_RIDGE = RBF(0.8) + 0.5 * Matern(2, nu=1.5), RBF(1.5), 0.7, 1.3
SETTINGS = {
    "kernel": [
        {"length": 0.8, "variance": 1},
        {"kind": "matern-3/2", "length": 2, "variance": 0.5},
    ],
    "correction_kernel": {"length": 1.5, "variance": 1},
    "ridge": RIDGE,
    "correction_ridge": CORRECTION_RIDGE,
    "discount": DISCOUNT,
    "bonus_scale": 0.6,
    "bonus_growth": 0,
    "source_bonus_scale": 0.3,
}


def random_rows(seed, shape):
    """Rows whose last axis cycles through the steps. Some terminate, and some pad."""
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.integers(STATES, size=(2, *shape), dtype="i")
    action = rng.integers(ACTIONS, size=shape, dtype="i")
    return Transitions(
        obs,
        action,
        rng.normal(size=shape).astype("f"),
        next_obs,
        next_obs == STATES - 1,
        np.broadcast_to(np.arange(shape[-1], dtype="i") % HORIZON, shape),
        (rng.random(shape) < 0.9).astype("i"),
        np.zeros(shape, "f"),
        (0.5 + (obs + 2 * next_obs + action) % 3 / 2).astype("f"),
    )


def select(rows, mask):
    return jax.tree.map(lambda x: x[mask], rows)


def count_ratio(source, target, shrinkage):
    """Each source row's (N_target + a p_source) / (n_target + a), over p_source."""

    def counts(rows, i):
        pair = (rows.obs == source.obs[i]) & (rows.action == source.action[i])
        return rows.weight[pair & (rows.next_obs == source.next_obs[i])].sum(), rows.weight[
            pair
        ].sum()

    ratio = np.ones(len(source.obs))
    for i in np.flatnonzero(source.weight):
        (moves, visits), chance = counts(target, i), np.divide(*counts(source, i))
        ratio[i] = (moves + shrinkage * chance) / (visits + shrinkage) / chance
    return ratio


def gaussian_process(kernel, ridge, obs, labels):
    """Mean and deviation at every state."""
    model = GaussianProcessRegressor(kernel, alpha=ridge, optimizer=None)
    if len(obs):
        model.fit(FEATURES[obs], labels)
    return model.predict(FEATURES, return_std=True)


def two_stage(source_obs, source_labels, obs, labels):
    base, source_deviation = gaussian_process(KERNEL, RIDGE, source_obs, source_labels)
    shift, deviation = gaussian_process(CORRECTION, CORRECTION_RIDGE, obs, labels - base[obs])
    return base + shift + 0.6 * deviation + 0.3 * source_deviation


def joint(source_obs, source_labels, obs, labels):
    """One regression on both data sets, in which only target rows see the correction."""
    at, in_target = np.append(source_obs, obs), np.arange(-len(source_obs), len(obs)) >= 0
    base, shift = KERNEL(FEATURES), CORRECTION(FEATURES)
    gram = base[np.ix_(at, at)] + shift[np.ix_(at, at)] * np.outer(in_target, in_target)
    cross = base[:, at] + shift[:, at] * in_target
    gain = cross @ np.linalg.inv(gram + np.diag(np.where(in_target, CORRECTION_RIDGE, RIDGE)))
    deviation = np.sqrt(np.diag(base + shift - gain @ cross.T))
    return gain @ np.append(source_labels, labels) + 0.6 * deviation


def pooled(source_obs, source_labels, obs, labels):
    data = np.append(source_obs, obs), np.append(source_labels, labels)
    mean, deviation = gaussian_process(KERNEL, RIDGE, *data)
    return mean + 0.6 * deviation


def one_hot(source_obs, source_labels, obs, labels):
    def totals(obs, labels):
        return np.bincount(obs, labels, STATES), np.bincount(obs, minlength=STATES)

    (source_sum, source_count), (total, count) = (
        totals(source_obs, source_labels),
        totals(obs, labels),
    )
    base = source_sum / (source_count + RIDGE)
    return (total + CORRECTION_RIDGE * base) / (count + CORRECTION_RIDGE)


def backward_sweep(regress, source, target, apart, centre, allowed=True):
    """[H, A, S] Q. `source.ratio` re-weights the source's rows."""
    q, values = np.zeros((HORIZON, ACTIONS, STATES)), np.zeros(STATES)
    for h in reversed(range(HORIZON)):
        prior_mean = DISCOUNT * values.mean() * centre
        for action in range(ACTIONS):
            data = []
            for rows, ratio in (source, source.ratio), (target, 1):
                staying, ahead = values[rows.obs] * centre, values[rows.next_obs] * ~rows.terminated
                labels = rows.reward + DISCOUNT * (staying + ratio * (ahead - staying))
                used = (
                    (rows.weight > 0) & (rows.action == action) & ((rows.step == h) | (not apart))
                )
                data += [rows.obs[used], labels[used] - prior_mean]
            q[h, action] = prior_mean + regress(*data)
        values = np.where(np.transpose(allowed), q[h], -np.inf).max(0)
    return q
