import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_transfer.ops.device import sampling

DRAWS = 200_000
gamma = jax.jit(sampling.gamma)


def draws(concentration, seed=0):
    return np.asarray(gamma(jax.random.key(seed), np.full(DRAWS, concentration, "f")), float)


@pytest.mark.parametrize("concentration", [0.001, 0.05, 0.5, 0.999, 1, 3, 1000, 1e7])
def test_gamma_has_the_gamma_distribution(concentration):
    sample, exact = draws(concentration), stats.gamma(concentration)
    # Tiny draws underflow in float32, so compare their share, and the law of all the others.
    tiny = exact.cdf(1e-30)
    assert stats.binomtest(int((sample < 1e-30).sum()), DRAWS, tiny).pvalue > 1e-3
    ranks = (exact.cdf(sample[sample >= 1e-30]) - tiny) / (1 - tiny)
    assert stats.kstest(ranks, "uniform").pvalue > 1e-3
    assert stats.binomtest(int((sample > exact.isf(1e-3)).sum()), DRAWS, 1e-3).pvalue > 1e-3


def test_gamma_ends_on_zero_and_on_broken_input():
    assert not draws(0).any()
    assert np.isnan(draws(np.nan)).all()


def test_draws_are_independent_across_entries_and_keys():
    first, second = draws(2), draws(2, seed=1)
    for other in (second, np.roll(first, 1), np.roll(second, 1), np.roll(first, 64)):
        assert abs(stats.spearmanr(first, other).statistic) < 4 / DRAWS**0.5


def test_split_keys_give_independent_uniform_draws():
    def first_draws(seed):
        key = jax.random.key(seed)
        keys = [key, *sampling.split(key), *sampling.split(sampling.split(key)[0])]
        return jnp.concatenate([sampling.uniforms(k, (2,))(n) for k in keys for n in (0, 1)])

    sample = np.asarray(jax.jit(jax.vmap(first_draws))(jnp.arange(20_000)))
    assert stats.kstest(sample.ravel(), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(sample.T) - np.eye(20)).max() < 0.03


def test_a_longer_last_axis_keeps_the_earlier_draws():
    short, long = (gamma(jax.random.key(0), np.ones((3, n), "f")) for n in (8, 16))
    np.testing.assert_allclose(short, long[:, :8], rtol=1e-5)
