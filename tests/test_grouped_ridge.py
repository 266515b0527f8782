"""The one grouped ridge regression, against the Gaussian model that it stands for."""

import jax
import numpy as np
from scipy import optimize, stats

from jaxrl_transfer.core.grouped_ridge import GroupedRidge, updated_variances
from jaxrl_transfer.ops.device import linear_algebra

RNG = np.random.default_rng(0)
X, GROUPS = RNG.normal(size=(60, 9)), np.arange(3)[:, None] == np.arange(9) // 3
Y = X @ (RNG.normal(size=9) * np.repeat([2, 0.4, 0], 3)) + RNG.normal(size=60)


def test_numpy_and_jax_give_the_gaussian_posterior():
    prior = np.repeat([2.0, 0.1, 0.5], 3)
    covariance = np.linalg.inv(X.T @ X + np.diag(1 / prior))
    traced = jax.jit(lambda *x: GroupedRidge.fit(*x, linear_algebra))
    for fit in (GroupedRidge.fit(X.T @ X, Y @ X, prior), traced(X.T @ X, Y @ X, prior)):
        np.testing.assert_allclose(fit.mean, covariance @ X.T @ Y, atol=1e-5)
        np.testing.assert_allclose(fit.root.T @ fit.root, covariance, atol=1e-6)
        np.testing.assert_allclose(fit.determined, 1 - covariance.diagonal() / prior, atol=1e-5)


def test_the_updates_reach_the_greatest_marginal_likelihood():
    def surprise(variances):
        covariance = np.eye(60) + X * (variances @ GROUPS) @ X.T
        return -stats.multivariate_normal(cov=covariance).logpdf(Y)

    variances = np.ones(3)
    for _ in range(200):
        fit = GroupedRidge.fit(X.T @ X, Y @ X, variances @ GROUPS)
        variances = updated_variances(*fit.evidence(GROUPS), 0, 1e-12)
    best = optimize.minimize(surprise, np.ones(3), bounds=[(0, None)] * 3)
    assert surprise(variances) <= best.fun + 1e-4
    np.testing.assert_allclose(variances, best.x, rtol=0.02, atol=1e-3)
