"""The regressions behind `fit`, against one dense Gaussian model of all the rows."""

import numpy as np
import pytest

from jaxrl_transfer.learners.columns.smoothers import Coverage, Design, Regression, Rows
from jaxrl_transfer.learners.columns.sweeps import fixed_point

S, A, N = 7, 3, 60


@pytest.fixture(params=[False, True], ids=["features", "pairs"])
def case(request):
    rng, group = np.random.default_rng(0), np.array([0, 1, 1, 2])
    x = np.c_[np.ones(S), rng.normal(size=(S, 3))]
    state, action, weight = rng.integers(S, size=N), rng.integers(A, size=N), rng.uniform(1, 2, N)
    reward = rng.normal(size=(S, A))[state, action] + x[state, 1] + rng.normal(size=N)
    rows = Rows(state, action, reward, state, np.zeros(N), np.ones(N), weight)
    return Design(x, group, A, request.param), rows


def dense(design, rows, shared, own, pair):
    """The weights [S x A, N] of the posterior mean, and its variance, with a noise of 1."""
    x = design.x
    prior = np.kron(x * shared @ x.T, np.ones((A, A))) + np.kron(x * own @ x.T, np.eye(A))
    prior, at = prior + pair * np.eye(S * A), rows.state * A + rows.action
    weights = prior[:, at] @ np.linalg.inv(prior[at][:, at] + np.diag(1 / rows.weight))
    return weights, np.diag(prior - weights @ prior[at])


def test_a_regression_is_the_posterior_under_its_variances(case):
    design, rows = case
    found = Regression(design, rows, rows.reward[None])
    shared, own = found.variances[:-1].reshape(2, -1)[:, design.group]
    weights, variance = dense(design, rows, shared, own, found.pair_variance)
    mean = np.average(rows.reward, weights=rows.weight)
    table = found.fit(rows.reward).table
    np.testing.assert_allclose(table.ravel(), mean + weights @ (rows.reward - mean), atol=1e-8)
    np.testing.assert_allclose(found.variance.ravel(), found.noise * variance, 1e-6)


def test_coverage_gives_each_rows_weight_in_a_policys_value(case):
    design, rows = case
    pair, visits = 0.5 * design.has_pairs, np.random.default_rng(1).random((S, A))
    coverage = Coverage(design, design.totals(rows, rows.weight), pair)
    weights, variance = dense(design, rows, 0, 1, pair)
    own = coverage.smooth(visits).table[rows.state, rows.action] * rows.weight
    np.testing.assert_allclose(own, visits.ravel() @ weights, atol=1e-9)
    np.testing.assert_allclose(coverage.variance.ravel(), variance, 1e-6)


def test_a_fixed_point_takes_few_backups_at_any_discount():
    rng, calls = np.random.default_rng(0), []
    moves, pays = 0.999 * rng.dirichlet(np.ones(30), 30), rng.normal(size=30)
    found = fixed_point(lambda values: calls.append(1) or pays + moves @ values, np.zeros(30))
    np.testing.assert_allclose(found, np.linalg.solve(np.eye(30) - moves, pays), 1e-3)
    assert len(calls) < 40
