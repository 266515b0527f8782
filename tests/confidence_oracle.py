"""The sets and bounds of docs/certify.md, slowly and in float64."""

import numpy as np
from scipy import optimize, special

from jaxrl_transfer.ops.confidence import PRIOR_MASS, STAKE_WEIGHTS, STAKES


def radius(counts, delta):
    counts = np.asarray(counts, float)
    n, each, level = counts.sum(), PRIOR_MASS / len(counts), np.log(2 / delta)
    greatest = special.xlogy(counts, counts / max(n, 1)).sum()
    marginal = (special.gammaln(counts + each) - special.gammaln(each)).sum()
    marginal -= special.gammaln(n + PRIOR_MASS) - special.gammaln(PRIOR_MASS)
    constant = level * n / (n - 1) if counts.max() == n > 1 else np.inf
    return min(level + greatest - marginal, constant)


def backup(counts, values, radius):
    """By the dual. `solved_backup` uses the primal, but is slower."""
    counts, drop = np.asarray(counts, float), values.max() - np.asarray(values, float)
    if not (n := counts.sum()) or not drop.any():
        return values.max()

    def dual(log_gap):
        gap = np.exp(log_gap) * drop.max()
        return -gap * np.expm1(counts / n @ np.log1p(drop / gap) - radius / n)

    found = optimize.minimize_scalar(dual, bounds=(-40, 20), options={"xatol": 1e-9})
    return values.max() + min(found.fun, 0)


def solved_backup(counts, values, radius):
    """The maximum and the maximiser, by a general solver that knows nothing of the dual."""
    share, rate = counts / counts.sum(), radius / counts.sum()
    ball = optimize.NonlinearConstraint(
        lambda p: special.rel_entr(share, p).sum() / rate,
        -np.inf,
        1,
        jac=lambda p: -share / p / rate,
        hess=lambda p, weight: np.diag(weight * share / p**2 / rate),
    )
    mixed = rate / (2 + rate)  # little enough to start inside the ball
    found = optimize.minimize(
        lambda p: (-p @ values, -values),
        (1 - mixed) * share + mixed / len(share),
        jac=True,
        hess=lambda p: np.zeros((len(p), len(p))),
        method="trust-constr",
        bounds=optimize.Bounds(0, np.inf, keep_feasible=True),
        constraints=[ball, optimize.LinearConstraint(np.ones(len(share)), 1, 1)],
        options={"gtol": 1e-11, "xtol": 1e-12},
    )
    assert found.constr_violation < 1e-8
    return -found.fun, found.x


def least_mean(draws, counts, delta):
    """The greatest mean that some bet rejects, given how often each value was drawn."""

    def surplus(mean):
        wealth = np.log1p(STAKES[:, None] * (np.asarray(draws) / mean - 1)) @ counts
        return (wealth + np.log(STAKE_WEIGHTS * delta)).max()

    return optimize.brentq(surplus, 1e-30, 1, xtol=1e-30) if surplus(1e-30) > 0 else 0.0


def least_mean_from_moments(n, mean, mean_square, delta):
    if not n or not mean:
        return 0.0
    share = mean**2 / mean_square
    return least_mean([0, mean_square / mean], n * np.array([1 - share, share]), delta)
