import confidence_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxrl_transfer import ops
from jaxrl_transfer.ops.confidence import STAKE_WEIGHTS, Entries, least_mean

OPTIMISED = True
K, CASES = 6, 200
backups = jax.jit(jax.vmap(jax.value_and_grad(ops.robust_backup, 1)))
radii = jax.jit(ops.confidence_radius)


def random_counts(rng, least, most):
    """Counts [CASES, K] with totals from 10^least to 10^most, and rare and unseen outcomes."""
    chances = rng.dirichlet(np.full(K, 0.2), CASES)
    return rng.multinomial((10 ** rng.uniform(least, most, CASES)).astype(int), chances)


def test_backup_agrees_with_a_convex_solver():
    rng = np.random.default_rng(0)
    counts, values = random_counts(rng, 0.5, 4), rng.normal(size=(CASES, K)).astype(np.float32)
    radius = rng.uniform(1, 10, CASES)
    got, gradient = map(np.asarray, backups(counts, values, radius))
    for case in range(20):
        best, maximiser = oracle.solved_backup(
            counts[case], values[case].astype(float), radius[case]
        )
        assert best - 1e-6 <= got[case] <= best + 3e-4
        np.testing.assert_allclose(gradient[case], maximiser, atol=0.01)


@pytest.mark.parametrize(
    "scale, offset", [(1, 0), (1e-12, 0), (1e12, 0), (1, -1000), (0, 3), (0, 0)]
)
def test_backup_rounds_outward_at_any_count_and_in_any_units(scale, offset):
    rng = np.random.default_rng(1)
    counts, radius = random_counts(rng, -0.3, 9.3), 10 ** rng.uniform(-1, 3, CASES)
    values = (scale * rng.normal(size=(CASES, K)) + offset).astype(np.float32)
    got, gradient = map(np.asarray, backups(counts, values, radius))
    values = values.astype(float)
    exact = np.array([*map(oracle.backup, counts, values, radius)])
    width = exact - (counts * values).sum(1) / counts.sum(1).clip(1)
    assert (got >= exact).all() and np.isfinite(gradient).all()
    assert (got <= exact + 1e-3 * abs(width) + 3e-5 * abs(values).max(1) + 1e-30).all()


def test_backup_by_hand():
    """Outcome 0 may lose a share 1 - exp(-radius / n) to the best outcome, which is unseen."""
    counts, values = jnp.array([[10, 0, 0], [0, 0, 0]]), jnp.array([1.0, 5.0, -3.0])

    def total(counts, values, radius):
        backup = ops.robust_backup(counts, values, radius)
        return backup.sum(), backup

    gradients, got = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(1.0 * counts, values, 2.0)
    np.testing.assert_allclose(got, [5 - 4 * np.exp(-0.2), 5], 1e-4)
    np.testing.assert_allclose(gradients[2], 0.4 * np.exp(-0.2), 1e-4)
    assert np.isfinite(gradients[0]).all()


def test_radius_rounds_outward_at_any_count():
    counts = random_counts(np.random.default_rng(2), -0.3, 9.3)
    exact = np.array([oracle.radius(row, 0.01) for row in counts])
    got = np.asarray(radii(counts, 0.01))
    assert (got >= exact).all() and (got <= exact + 0.02).all()
    gradients = jax.jit(jax.grad(lambda *x: ops.confidence_radius(*x).sum(), (0, 1)))
    assert all(np.isfinite(x).all() for x in gradients(1.0 * counts, 0.01))


@pytest.mark.parametrize("p", [[0.9, 0.1, 0], [0.4, 0.3, 0.3], [0.995, 0.004, 0.001]])
def test_radius_holds_at_all_times(p):
    counts = np.random.default_rng(3).multinomial(1, p, (1000, 300)).cumsum(1)
    divergence = special.rel_entr(counts, counts.sum(-1, keepdims=True) * np.array(p)).sum(-1)
    radius = np.asarray(radii(counts, 0.3))
    assert (divergence > radius).any(1).mean() <= 0.3
    assert (divergence > radius / 2).any(1).mean() > 0.1  # so the check has teeth


def test_a_flat_list_gives_what_its_table_does():
    rng = np.random.default_rng(4)
    counts, values = random_counts(rng, -0.3, 4), rng.normal(size=K)
    entries = Entries(*np.nonzero(counts), counts.shape)

    @jax.jit
    def bound(counts, entries):
        radius = ops.confidence_radius(counts, 0.1, entries)
        return ops.robust_backup(counts, values, radius, entries)

    np.testing.assert_allclose(bound(counts[counts > 0], entries), bound(counts, None), atol=1e-4)


def test_shapes_are_checked():
    counts = np.ones((2, 3))
    for wrong in (
        lambda: ops.robust_backup(counts, np.ones(2), 1.0),
        lambda: ops.robust_backup(counts, np.ones((2, 3)), 1.0),
        lambda: ops.robust_backup(counts, np.ones(3), np.ones(3)),
        lambda: ops.confidence_radius(counts, np.full(3, 0.1)),
        lambda: ops.confidence_radius(3.0, 0.1),
        lambda: ops.confidence_radius(np.ones(3), 0.1, Entries(np.arange(2), np.arange(2), (2, 2))),
    ):
        with pytest.raises(AssertionError, match="Chex"):
            jax.eval_shape(wrong)


def test_least_mean_rejects_only_what_a_bet_on_the_draws_would():
    rng = np.random.default_rng(5)
    counts, draws = random_counts(rng, -0.3, 9.3), rng.uniform(size=(CASES, K)) ** 4
    draws[::2] = draws[::2].round()
    n = counts.sum(1)
    moments = [(counts * draws**power).sum(1) / n.clip(1) for power in (1, 2)]
    got = np.asarray(jax.jit(least_mean)(n, *moments, -np.log(0.01)))
    assert (
        got <= [oracle.least_mean(*case, 0.01) for case in zip(draws, counts, strict=True)]
    ).all()
    exact = [oracle.least_mean_from_moments(*case, 0.01) for case in zip(n, *moments, strict=True)]
    np.testing.assert_allclose(got, exact, 1e-3, 1e-12)
    assert STAKE_WEIGHTS.sum() == pytest.approx(1)
