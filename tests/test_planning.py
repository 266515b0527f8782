"""Policy evaluation, against a sum over paths in float64."""

import numpy as np
import pytest

from jaxrl_transfer import ops

RNG = np.random.default_rng(0)
P, R = RNG.dirichlet(np.ones(4), (5, 4, 3)), RNG.normal(size=(5, 4, 3))


def forward_value(policy, discount):
    """[S] from each first state, by pushing its distribution forward."""
    present, total = np.eye(4), 0
    for h, chances in enumerate(policy):
        total += discount**h * present @ (chances * R[h]).sum(1)
        present = present @ np.einsum("sa,sat->st", chances, P[h])
    return total


@pytest.mark.parametrize("discount", [1.0, 0.8, 0.0])
def test_random_and_fixed_policies_are_valued_with_a_discount(discount):
    chances, actions = RNG.dirichlet(np.ones(3), (5, 4)), RNG.integers(3, size=(5, 4))
    for given, table in ((chances, chances), (actions, np.eye(3)[actions])):
        values = ops.evaluate_policy(P, R, given, discount)
        np.testing.assert_allclose(values[0], forward_value(table, discount), atol=1e-5)


def test_the_best_discounted_plan_has_the_value_that_it_claims():
    plan = ops.backward_induction(P, R, 5, discount=0.7)
    values = ops.evaluate_policy(P, R, plan.policy, discount=0.7)
    np.testing.assert_allclose(values, plan.values, atol=1e-5)
