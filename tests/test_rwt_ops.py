"""Kernels, ridge regression, alignment and density ratios, against outside oracles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.linear_model import LogisticRegression

from jaxrl_transfer import UserError
from jaxrl_transfer.ops import density_ratio
from jaxrl_transfer.ops.alignment import aligned_labels, lemma_radii, residuals
from jaxrl_transfer.ops.device.linear_algebra import matmul
from jaxrl_transfer.ops.evidence import Sample, evidence_step
from jaxrl_transfer.ops.kernels import Kernel, gram, gram_diagonal
from jaxrl_transfer.ops.ridge import DualRidge, FeatureRidge, TableRidge, nystrom_map

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(12, 2))


def test_kernels_equal_scikit_learns():
    pairs = [
        (Kernel(length=0.7, variance=2.0), 2 * sk.RBF(0.7)),
        (Kernel(length=(0.5, 3.0)), sk.RBF([0.5, 3])),
        *((Kernel(f"matern-{n}/2", 1.5), sk.Matern(1.5, nu=n / 2)) for n in (1, 3, 5)),
        (Kernel("linear", 2.0), 0.25 * sk.DotProduct(0)),
        ([Kernel("one-hot"), Kernel("constant", variance=3.0)], sk.WhiteKernel() + 3),
    ]
    found = jax.jit(lambda x: [(gram(k, x, x), gram_diagonal(k, x)) for k, _ in pairs])(POINTS)
    for (matrix, diagonal), (_, oracle) in zip(found, pairs, strict=True):
        np.testing.assert_allclose(matrix, oracle(POINTS), atol=1e-5)
        np.testing.assert_allclose(diagonal, oracle.diag(POINTS), atol=1e-5)


def test_many_coordinates_and_a_function_of_ones_own():
    x = RNG.normal(size=(5, 40))
    own = Kernel(length=6.0, function=lambda x, y: 1 / (1 + ((x - y) ** 2).sum() / 2))
    found = jax.jit(lambda x: [gram(k, x, x[:3]) for k in (Kernel(length=6.0), own)])(x)
    expected = [k(x, x[:3]) for k in (sk.RBF(6), sk.RationalQuadratic(6))]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_distances_survive_a_far_origin():
    near = np.arange(4.0)[:, None]
    np.testing.assert_allclose(gram(Kernel(), near + 1e6, near + 1e6), sk.RBF()(near), atol=1e-6)


@jax.jit
def three_forms(matrix, weight, labels, ridge):
    """Each form's fit, width, information gain and effective dimension at all the points."""
    dual, table = DualRidge.fit(matrix, weight, ridge), TableRidge.fit(matrix, weight, ridge)
    features = matmul(matrix, nystrom_map(matrix))
    first = jnp.arange(len(weight)) < 5
    primal = FeatureRidge.fit(features, weight * first, ridge).update(features, weight * ~first)
    answers = [
        (dual, dual.predict(matrix, labels), dual.width(matrix, jnp.diagonal(matrix))),
        (table, table.predict(weight * labels), table.width()),
        (
            primal,
            primal.predict(features, matmul(weight * labels, features)),
            primal.width(features),
        ),
    ]
    return [(*rest, fit.information_gain, fit.effective_dimension) for fit, *rest in answers]


def test_every_form_equals_scikit_learn_on_unmerged_samples():
    weight, matrix, ridge = np.arange(12.0) % 4, sk.RBF(0.8)(POINTS), 0.3
    index = np.repeat(np.arange(12), weight.astype(int))
    labels = RNG.normal(size=len(index))
    oracle = GaussianProcessRegressor(sk.RBF(0.8), alpha=ridge, optimizer=None)
    mean, deviation = oracle.fit(POINTS[index], labels).predict(POINTS, return_std=True)
    spectrum = np.linalg.eigvalsh(matrix[np.ix_(index, index)])
    expected = (
        mean,
        deviation / ridge**0.5,
        np.log1p(spectrum / ridge).sum(),
        (spectrum / (spectrum + ridge)).sum(),
    )
    means = np.where(weight > 0, np.bincount(index, labels) / np.maximum(weight, 1), 99)
    for order in np.arange(12), RNG.permutation(12):
        for found in three_forms(matrix[np.ix_(order, order)], weight[order], means[order], ridge):
            for got, wanted in zip(found, expected, strict=True):
                wanted = wanted[order] if np.ndim(wanted) else wanted
                np.testing.assert_allclose(got, wanted, 2e-3, 2e-3)


@pytest.mark.parametrize("ridge", [1e-3, 1e-12, 0.0, -1.0])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e8])
def test_repeated_points_and_vanishing_ridges_interpolate(ridge, scale):
    points = np.repeat(POINTS[:3], 4, axis=0)
    labels = np.repeat([1.0, -2.0, 3.0], 4)
    arguments = scale * sk.RBF()(points), np.full(12, 1e5), labels, scale * ridge
    for mean, *rest in three_forms(*arguments):
        np.testing.assert_allclose(mean, labels, atol=0.02)
        assert all(np.isfinite(x).all() for x in rest)


def test_one_sample_leaves_a_width_of_one_however_small_the_ridge():
    for _, width, *_ in three_forms(np.eye(12), np.ones(12), np.zeros(12), 1e-12):
        np.testing.assert_allclose(width, 1, rtol=0.05)


@pytest.mark.parametrize("form", [DualRidge, TableRidge, FeatureRidge])
def test_a_ridge_of_zero_is_refused(form):
    with pytest.raises(UserError, match="ridge must be above 0"):
        form.fit(np.eye(2), np.ones(2), 0.0)


def test_updates_shrink_widths_and_add_up_to_the_information_gain():
    matrix, ridge, visits = sk.RBF(0.8)(POINTS), 0.5, RNG.integers(12, size=3000)

    def visit(fit, point):
        return fit.update(point), fit.width()

    empty = lambda: TableRidge.fit(matrix, jnp.zeros(12), ridge)  # noqa: E731
    fit, widths = jax.jit(lambda: jax.lax.scan(visit, empty(), visits))()
    widths, counts = np.asarray(widths), np.bincount(visits)
    log_det = np.linalg.slogdet(np.eye(12) + matrix * counts / ridge)[1]
    assert (np.diff(widths, axis=0) <= 0).all()
    assert np.log1p(widths[np.arange(3000), visits] ** 2).sum() == pytest.approx(log_det, rel=1e-3)
    assert fit.information_gain == pytest.approx(log_det, rel=1e-3)
    expected = np.linalg.inv(np.linalg.inv(matrix) + np.diag(counts / ridge))
    np.testing.assert_allclose(fit.covariance, expected, atol=2e-6)


def test_evidence_steps_reach_scikit_learns_maximum_likelihood():
    rng = np.random.default_rng(1)
    x, terms = np.linspace(0, 10, 30)[:, None], [sk.RBF(0.5, "fixed"), sk.RBF(3, "fixed")]
    truth = rng.multivariate_normal(np.zeros(30), terms[0](x) + 9 * terms[1](x))
    labels = truth[:, None] + 0.5 * rng.normal(size=(30, 3))
    kernel = 1.0 * terms[0] + 1.0 * terms[1] + sk.WhiteKernel()
    oracle = GaussianProcessRegressor(kernel).fit(np.repeat(x, 3, axis=0), labels.ravel())
    sample = Sample(np.full((1, 30), 3.0), labels.mean(1)[None, None], 3 * labels.var(1)[None])
    grams = np.stack([term(x) for term in terms])[None]

    def step(_, variances):
        return evidence_step(variances, grams, sample, jnp.ones(3), 0.0)

    fitted = jax.lax.fori_loop(0, 100, step, jnp.ones(3))
    np.testing.assert_allclose(fitted, np.exp(oracle.kernel_.theta), rtol=0.02)


class TestAlignment:
    """Exact expectations, on a random pair of tasks with four states and two actions."""

    target, source = RNG.dirichlet(np.ones(4), size=(2, 4, 2))
    target_reward, source_reward = RNG.normal(size=(2, 4, 2, 1))
    values = 5 + RNG.normal(size=4)

    def shortfall(self, source, ratio, centre=0.0):
        """The target's backup less the aligned one, less the reward difference."""
        labels = aligned_labels(self.source_reward, ratio, self.values, 0.9, centre)
        baseline = (source * labels).sum(-1, keepdims=True)
        left = (self.target * residuals(self.target_reward, self.values, baseline, 0.9)).sum(-1)
        return left - (self.target_reward - self.source_reward)[..., 0]

    @pytest.mark.parametrize("centre", [0.0, 5.0])
    def test_only_the_reward_difference_is_left(self, centre):
        shortfall = self.shortfall(self.source, self.target / self.source, centre)
        np.testing.assert_allclose(shortfall, 0, atol=1e-12)

    def test_a_ratio_of_one_leaves_the_shift_in_dynamics(self):
        expected = 0.9 * (self.target - self.source) @ self.values
        assert np.abs(expected).max() > 0.1
        np.testing.assert_allclose(self.shortfall(self.source, 1.0), expected)

    def test_without_support_the_missing_mass_is_lost(self):
        source = self.source * [0, 1, 1, 1] / (1 - self.source[..., :1])
        ratio = self.target / np.where(source > 0, source, 1)
        expected = 0.9 * self.target[..., 0] * self.values[0]
        np.testing.assert_allclose(self.shortfall(source, ratio), expected)

    def test_lemma_radii_by_hand(self):
        source, target = lemma_radii(2, jnp.int32(8), 16.0, 4.0, 2.0, (0.5, 0.5, 1.0), 0.25)
        assert source == pytest.approx(2 * (4 + 2 + 4) ** 0.5)
        assert target == pytest.approx(2 * (2 + 2 + np.log(16) + 2) ** 0.5)


class TestDensityRatios:
    def test_shrunk_counts_go_from_one_to_the_truth(self):
        assert density_ratio.shrunk_ratio(0, 0, 20, 100, 10.0) == 1
        assert density_ratio.shrunk_ratio(6, 10, 20, 100, 10.0) == pytest.approx(2)
        assert density_ratio.shrunk_ratio(6e5, 1e6, 20, 100, 10.0) == pytest.approx(3, rel=1e-3)

    def test_effective_sample_size_by_hand(self):
        size = density_ratio.effective_sample_size(np.array([2, 1, 0]), np.array([1.0, 2.0, 9.0]))
        assert size == pytest.approx(16 / 6)

    def test_matching_gives_the_source_the_targets_pairs(self):
        source, target = np.array([[0.0], [0], [0], [1], [1]]), np.array([[0.0], [1], [1], [0]])
        weights = jax.jit(density_ratio.matching_weights)(
            source, np.array([0, 0, 1, 0, 1]), target, np.array([0, 0, 0, 2])
        )
        np.testing.assert_allclose(weights[0], [0.5, 0.5, 0, 2, 0])
        np.testing.assert_allclose(weights[1], [1, 1, 1, 0])

    source, target = RNG.normal(size=(300, 3)), RNG.normal(0.4, size=(300, 3))

    def fitted(self, estimator):
        return jax.jit(estimator)(self.source, np.ones(300), self.target, np.ones(300), 2.0)

    def test_the_classifier_equals_scikit_learns(self):
        rows = np.pad(np.vstack([self.source, self.target]), ((0, 0), (0, 1)), constant_values=1)
        oracle = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8)
        expected = oracle.fit(rows, np.arange(600) >= 300).coef_[0]
        np.testing.assert_allclose(self.fitted(density_ratio.classifier), expected, atol=2e-3)

    def test_kliep_maximises_the_targets_likelihood(self):
        def log_mean(slope):
            return np.log(np.exp(self.source @ slope).mean())

        best = minimize(
            lambda x: 300 * log_mean(x) - (self.target @ x).sum() + x @ x, np.zeros(3)
        ).x
        expected = np.append(best, -log_mean(best))
        np.testing.assert_allclose(self.fitted(density_ratio.kliep), expected, atol=2e-3)

    def test_ulsif_minimises_the_squared_error(self):
        def loss(x):
            source, target = (rows @ x[:3] + x[3] for rows in (self.source, self.target))
            return (source**2).sum() / 2 - target.sum() + x[:3] @ x[:3]

        expected = minimize(loss, np.zeros(4)).x
        np.testing.assert_allclose(self.fitted(density_ratio.ulsif), expected, atol=2e-3)


def slope_cases():
    weight, labels = np.arange(12.0) % 3, RNG.normal(size=12)
    repeated = np.vstack([POINTS[:11], POINTS[:1]])

    def matrix(x, kind="matern-3/2"):
        return gram(
            Kernel(kind, x[0], x[1]), x[2] * repeated + x[2] ** 2, x[2] * repeated + x[2] ** 2
        )

    def summary(fit, *values):
        return sum(x.sum() for x in (fit.information_gain, fit.effective_dimension, *values))

    def dual(x):
        k = matrix(x)
        fit = DualRidge.fit(k, x[3] * weight, x[4])
        return summary(fit, fit.predict(k, labels), fit.inverted().width(k, jnp.diagonal(k)))

    def table(x):
        fit = TableRidge.fit(matrix(x), x[3] * weight, x[4]).update(0, x[3])
        return summary(fit, fit.predict(weight * labels), fit.width())

    def features(x):
        points = (matrix(x)[:, :4] @ nystrom_map(matrix(x)[:4, :4])).at[5].set(0)
        fit = FeatureRidge.fit(points, x[3] * weight, x[4])
        return summary(fit, fit.predict(points, weight * labels @ points), fit.width(points))

    def ratios(x):
        samples = x[0] * POINTS, x[1] * weight, POINTS[:6] + x[2], x[3] * weight[:6], x[4]
        fits = density_ratio.ulsif, density_ratio.kliep, density_ratio.classifier
        return sum((fit(*samples) * labels[:3]).sum() for fit in fits)

    def others(x):
        kinds = "squared-exponential", "matern-1/2", "matern-5/2", "linear"
        radii = lemma_radii(2, jnp.int32(8), 0.0, x[3], x[4], x[:3], x[0])
        return sum(matrix(x, kind).mean() for kind in kinds) + sum(radii)

    return [dual, table, features, ratios, others]


@pytest.mark.parametrize("function", slope_cases())
def test_slopes_equal_finite_differences_at_padding_and_repeated_points(function):
    x, both = np.array([0.9, 1.3, 0.6, 1.1, 0.7], "f"), jax.jit(jax.value_and_grad(function))
    differences = [
        (both(x + step)[0] - both(x - step)[0]) / 0.02 for step in np.eye(5, 5, 0, "f") / 100
    ]
    np.testing.assert_allclose(both(x)[1], differences, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda: aligned_labels(np.ones(3), 1.0, np.ones((3, 1)), 0.9),
        lambda: residuals(np.ones((3, 1)), np.ones(3), np.ones(3), 0.9),
        lambda: gram(Kernel(), POINTS, POINTS[:, :1]),
        lambda: DualRidge.fit(np.eye(3), np.ones(2), 1.0),
        lambda: DualRidge.fit(np.eye(3), np.ones(3), 1.0).solve(np.ones((3, 1))),
        lambda: TableRidge.fit(np.eye(3), np.ones(3), 1.0).predict(np.ones(1)),
        lambda: FeatureRidge.fit(POINTS, np.ones((12, 1)), 1.0),
        lambda: density_ratio.kliep(POINTS, np.ones(1), POINTS, np.ones(12), 1.0),
        lambda: density_ratio.effective_sample_size(np.ones(3), np.ones((3, 1))),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(AssertionError, match="Chex"):
        jax.eval_shape(call)


def test_a_fit_can_be_differentiated():
    labels = RNG.normal(size=len(POINTS))

    def log_likelihood(log_length):
        matrix = gram(Kernel(length=jnp.exp(log_length)), POINTS, POINTS)
        fit = DualRidge.fit(matrix, jnp.ones(len(POINTS)), 0.5)
        return -(labels @ fit.solve(labels) + fit.information_gain) / 2

    oracle = GaussianProcessRegressor(sk.RBF(), alpha=0.5, optimizer=None).fit(POINTS, labels)
    lengths = np.log([0.7, 2.0])
    slopes = [oracle.log_marginal_likelihood([x], eval_gradient=True)[1][0] for x in lengths]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(log_likelihood)))(lengths), slopes, 1e-3)
