import hysrl_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_transfer import ops
from jaxrl_transfer.learners.rwt.base import epsilon_greedy
from jaxrl_transfer.ops.planning import greedy, tie_order

H, S, A = 4, 5, 3
value_bounds = jax.jit(ops.value_bounds, static_argnums=3)
uncertainty = jax.jit(ops.uncertainty, static_argnums=2)


def random_problem(seed, unvisited=0.15):
    rng = np.random.default_rng(seed)
    counts = (10 ** rng.uniform(0, 6, (H, S, A))).astype(int) * (rng.random((H, S, A)) >= unvisited)
    return rng.dirichlet(np.full(S, 0.5), (H, S, A)), rng.random((H, S, A)), counts


@pytest.mark.parametrize("scale", [0.0, 1e-4, 2e-3, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_recursions_match_the_equations(seed, scale):
    p, r, n = random_problem(seed)
    got = value_bounds(p, r, n, H, 0.1, scale)
    np.testing.assert_allclose(got[:3], oracle.bounds(p, r, n, 0.1, scale), atol=2e-4)
    np.testing.assert_array_equal(got.policy, np.argmax(got.q_upper, -1))
    np.testing.assert_array_equal(got.start_gap, got.gap[0][np.arange(S), got.policy[0]])
    w = uncertainty(p, n, H, 0.1, scale).w
    np.testing.assert_allclose(w, oracle.uncertainty(p, n, 0.1, scale), atol=1e-5)


def test_termination_is_an_outcome_worth_nothing():
    p, r, n = random_problem(0, unvisited=0)
    ended = np.random.default_rng(1).random((H, S, A)) / 2
    p = p * (1 - ended[..., None])
    got = value_bounds(ops.Dynamics.of(p).replace(ended=ended), r, n, H, 0.1, 0.01)
    np.testing.assert_allclose(got[:3], oracle.bounds(p, r, n, 0.1, 0.01), atol=2e-4)


def test_a_stationary_task_equals_its_copies_by_stage():
    p, r, n = (x[0] for x in random_problem(0))
    repeated = [np.stack([x] * H) for x in (p, r, n)]
    np.testing.assert_allclose(
        value_bounds(p, r, n, H, 0.1, 0.01)[:3], value_bounds(*repeated, H, 0.1, 0.01)[:3], 1e-5
    )


@pytest.mark.parametrize("seed", range(10))
def test_bounds_hold_the_empirical_optimum(seed):
    p, r, n = random_problem(seed)
    got, q = value_bounds(p, r, n, H, 0.1, 10.0 ** -(seed % 5)), oracle.optimal_q(p, r)
    assert (got.q_lower <= q + 1e-5).all() and (q <= got.q_upper + 1e-5).all()
    assert (got.q_upper - got.q_lower <= got.gap + 1e-5).all()


def test_scale_zero_is_plain_planning():
    p, r, n = random_problem(0, unvisited=0)
    got, q = value_bounds(p, r, n, H, 0.1, 0.0), oracle.optimal_q(p, r)
    plan = ops.backward_induction(p, r, H)
    np.testing.assert_allclose([got.q_upper, got.q_lower, plan.q], [q] * 3, atol=1e-5)
    np.testing.assert_allclose(ops.evaluate_policy(p, r, plan.policy), q.max(-1), atol=1e-5)


def test_discount_by_hand():
    plan = ops.backward_induction(np.ones((1, 1, 1)), np.ones((1, 1)), 3, discount=0.5)
    np.testing.assert_allclose(plan.values[:, 0], [1.75, 1.5, 1])


def test_bounds_stretch_with_the_rewards():
    p, r, n = random_problem(0)
    unit = value_bounds(p, r, n, H, 0.1, 0.01)
    wide = ops.value_bounds(p, 50 * r, n, H, 0.1, 0.01, (0, 50))
    np.testing.assert_allclose(wide[:3], 50 * np.array(unit[:3]), atol=0.01)


def test_variance_survives_values_near_the_cap():
    p, _, _ = random_problem(0)
    p, r = np.stack([p[0]] * 20), np.full((20, S, A), 0.999)
    r[:, 0] -= 0.002
    n = np.full(r.shape, 10**9)
    gap = ops.value_bounds(p, r, n, 20, 0.1, 1e-3).gap
    np.testing.assert_allclose(gap, oracle.bounds(p, r, n, 0.1, 1e-3)[2], rtol=1e-3)


def test_uncertainty_is_in_the_unit_interval_and_falls_with_counts():
    p, _, n = random_problem(0)
    w, later = (uncertainty(p, counts, H, 0.1, 0.01).w for counts in (n, 3 * n + 1))
    assert (later >= 0).all() and (later <= w).all() and (w <= 1).all() and (later < w).any()


def test_unscaled_bounds_hold_the_truth():
    rng = np.random.default_rng(0)
    p, r, _ = random_problem(0)
    q, n, held = oracle.optimal_q(p, r), np.full(r.shape, 300_000), []
    for _ in range(50):
        got = value_bounds(rng.multinomial(n, p) / n[..., None], r, n, H, 0.1, 1.0)
        true_gap = q[0].max(1) - oracle.policy_values(p, r, np.asarray(got.policy))
        inside = (got.q_lower <= q).all() and (q <= got.q_upper).all()
        held.append(inside and (true_gap <= got.start_gap).all())
    assert np.mean(held) >= 0.9 and got.start_gap.max() < H / 2


def test_the_best_action_is_found_when_its_value_is_rounded_two_ways():
    """XLA may compute q once for its maximum and again, differently fused, to compare with it."""

    class RoundedUp(np.ndarray):
        def max(self, *axis):
            return np.nextafter(np.asarray(self).max(*axis), np.float32(np.inf))

    q, key = np.random.default_rng(0).normal(size=(5, 30)).astype(np.float32), jax.random.key(0)
    _, action = greedy(q.view(RoundedUp), tie_order(key, 30, 5))
    assert (action == q.argmax(0)).all()
    assert [epsilon_greedy(key, column.view(RoundedUp)) for column in q.T] == list(q.argmax(0))


def test_ties_favour_no_action():
    def policy(key):
        rewards = jnp.zeros((S, A)).at[:, 1].set(-1)
        return ops.backward_induction(np.full((S, A, S), 1 / S), rewards, 1, key=key).policy

    shares = np.bincount(jax.vmap(policy)(jax.random.split(jax.random.key(0), 2000)).ravel()) / 1e4
    np.testing.assert_allclose(shares, [0.5, 0, 0.5], atol=0.02)


def test_estimates_within_a_quarter_of_beta_give_the_shifted_set():
    rng, beta = np.random.default_rng(0), 0.4
    source, shifted = rng.dirichlet(np.ones(S), (40, A)), rng.random((40, A)) < 0.5
    far = np.eye(S)[source.argmin(-1)]
    step = 1.001 * beta / (1 - source.min(-1)) * shifted
    target = source + step[..., None] * (far - source)
    blurred = [x + beta / 4 * (rng.dirichlet(np.ones(S), (40, A)) - x) for x in (source, target)]
    np.testing.assert_array_equal(ops.shift_test(*blurred, beta), shifted)


def test_boundaries_of_the_shift_test_and_the_gate():
    source, target = np.array([0.5, 0.5]), np.array([0.25, 0.75])
    assert not ops.shift_test(source, target, 0.5) and ops.shift_test(source, target, 0.499)
    assert ops.abandons_source(0.5, 0.5, 0.125, 16, 4)
    assert not ops.abandons_source(0.501, 0.5, 0.125, 16, 4)
    assert not ops.abandons_source(0.45, 0.25, 0.1, 17, 20)
