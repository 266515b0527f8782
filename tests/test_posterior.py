"""The posterior and the mixture against float64 formulas, on five states and two actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_transfer import Spec, Transitions, ops
from jaxrl_transfer.models import posterior
from jaxrl_transfer.models.mixture import NEAR_VISITS, Mixture
from jaxrl_transfer.ops.edges import DenseEdges, SparseEdges

S, A = 5, 2
VALUES = np.array([3.0, -1.0, 0.5, 2.0, 0.0])
OUTCOME_VALUES = np.append(VALUES, 0)


def model_of(counts, rewards=0.0, dense=True):
    """From counts [D, S, A, S + 1], whose last outcome is termination, and fixed rewards."""
    counts = np.asarray(counts, np.int32)
    moves = counts[..., :S].transpose(0, 3, 2, 1).reshape(len(counts), 1, S, A * S)
    edges = DenseEdges((1, S, A))
    if not dense:
        successor, pair = np.indices((S, A * S), np.int32).reshape(2, 1, -1)
        edges = SparseEdges((1, S, A), pair, successor, np.array([S * A * S], np.int32))
    visits = counts.sum(-1, dtype=np.int32)[:, None]
    reward = np.float32(np.broadcast_to(rewards, counts.shape[:3])[:, None] * (visits > 0))
    moves = moves.reshape(len(counts), *edges.shape)
    return ops.EmpiricalModel(edges, moves, counts[:, None, ..., S], visits, reward, 0 * reward)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def task(rng):
    return rng.dirichlet(np.full(S + 1, 0.3), (S, A)), rng.random((S, A))


@jax.jit
def summary(model):
    mixture = Mixture.of(model)
    dynamics, rewards = mixture.mean()
    return {
        "changed": mixture.changed[:, 0],
        "probability": mixture.probability[:, :, :, 0],
        "concentration": mixture.prior.concentration,
        "next_value": dynamics.expect(0, jnp.asarray(VALUES)).T,
        "reward": rewards[0],
        "policy": mixture.plan(3).policy,
    }


@jax.jit
def log_bayes_factor(model):
    data, known = posterior.Counts.of(model), posterior.Counts.of(model, 1)
    prior = posterior.Prior.fit(data, model).replace(concentration=0.6)
    same, new = (posterior.transition_evidence(data, known, prior, trust) for trust in (1.0, 0.0))
    return (same - new)[0]


@pytest.mark.parametrize(("target", "source"), [(1, 1), (7, 30), (50, 10**7), (10**4, 10**4)])
def test_evidence_is_the_dirichlet_multinomial(rng, task, target, source):
    data, known = rng.multinomial(target, task[0]), rng.multinomial(source, task[0])
    same, new = (
        stats.dirichlet_multinomial.logpmf(data, 0.1 + trust * known, target) for trust in (1, 0)
    )
    np.testing.assert_allclose(log_bayes_factor(model_of([data, known])), same - new, atol=0.02)


def test_a_drawn_backup_has_the_moments_of_a_full_dirichlet(rng, task):
    counts = rng.multinomial(np.arange(S * A).reshape(S, A), task[0])
    model = model_of([counts], dense=False)

    def backup(key):
        return (
            posterior.sample_dynamics(key, posterior.Counts.of(model), 2.0)
            .expect(0, jnp.asarray(VALUES))
            .T
        )

    drawn = jax.jit(lambda: jax.lax.map(backup, jax.random.split(jax.random.key(0), 40_000)))()
    for pair in np.ndindex(S, A):
        exact = stats.dirichlet(counts[pair] + 2 / (S + 1))
        sample = np.asarray(drawn)[:, *pair]
        assert sample.mean() == pytest.approx(exact.mean() @ OUTCOME_VALUES, abs=0.02)
        variance = OUTCOME_VALUES @ exact.cov() @ OUTCOME_VALUES
        assert sample.var() == pytest.approx(variance, rel=0.05)


def test_the_mean_is_the_mixture_of_each_hypothesis_mean(rng, task):
    data, known = rng.multinomial(3, task[0]), rng.multinomial(40, task[0][::-1])
    got = jax.tree.map(np.asarray, summary(model_of([data, known])))
    expected = 0
    trusts = 1, NEAR_VISITS / (NEAR_VISITS + 40), 0
    for chance, trust in zip(got["probability"][0].sum(1), trusts, strict=True):
        mass = data + trust * known + got["concentration"] / (S + 1)
        expected += chance * (mass @ OUTCOME_VALUES) / mass.sum(-1)
    np.testing.assert_allclose(got["next_value"], expected, atol=1e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-4, 0), (1000, -2000)])
def test_it_finds_changed_transitions_and_rewards_at_any_scale(rng, task, scale, offset):
    probability, reward = (np.copy(table) for table in task)
    probability[1, 0] = np.eye(S + 1)[probability[1, 0].argmin()]
    reward[3, 1] += 0.3
    counts = [rng.multinomial(60, probability), rng.multinomial(1000, task[0])]
    got = summary(model_of(counts, scale * np.stack([reward, task[1]]) + offset))
    assert np.argwhere(got["changed"][0] > 0.95).tolist() == [[1, 0], [3, 1]]
    np.testing.assert_allclose((got["reward"] - offset) / scale, reward, atol=0.01)


def test_the_concentration_follows_the_number_of_outcomes(rng):
    def fitted(probability):
        counts = rng.multinomial(6, probability, (S, A))
        return summary(model_of([counts, counts]))["concentration"]

    assert fitted(np.eye(S + 1)[0]) < 0.05 and fitted(np.full(S + 1, 1 / (S + 1))) > 1.5


def test_it_never_recommends_an_untried_action(rng, task):
    counts = rng.multinomial(20, task[0])
    counts[2, 0] = 0
    reward = np.ones((S, A))
    reward[2] = -50
    assert (summary(model_of([counts, counts], reward))["policy"][:, 2] == 1).all()


def test_sources_that_agree_are_both_unchanged_and_pool_their_counts(rng, task):
    probability, reward = task
    right = [rng.multinomial(500, probability) for _ in range(2)]
    counts = [
        rng.multinomial(5, probability),
        *right,
        rng.multinomial(500, probability[::-1, ::-1]),
    ]
    got = summary(model_of(counts, np.stack([reward] * 3 + [reward + 0.5]), dense=False))
    assert got["changed"][:2].mean() < 0.3 and got["changed"][2].min() > 0.95
    np.testing.assert_allclose(got["changed"][0], got["changed"][1], atol=0.05)
    np.testing.assert_allclose(got["next_value"], probability @ OUTCOME_VALUES, atol=0.25)


def test_the_value_interval_covers_the_truth_nine_times_in_ten(rng):
    policy, start = np.zeros((4, S), np.int32), np.eye(S, dtype="f")[0]
    interval = jax.jit(lambda key, model: Mixture.of(model).value_interval(key, policy, start))
    covered = []
    for trial in range(200):
        target, source = rng.dirichlet(np.full(S + 1, 0.3), (2, S, A))
        source = np.where(rng.random((S, A, 1)) < 0.3, source, target)
        reward, values = rng.random((S, A)), np.zeros(S)
        for _ in policy:
            values = reward[:, 0] + target[:, 0, :S] @ values
        model = model_of([rng.multinomial(15, target), rng.multinomial(100, source)], reward)
        low, high = interval(jax.random.key(trial), model)
        covered.append(low <= values[0] <= high)
    assert 0.82 <= np.mean(covered) <= 0.98


def test_pooled_counts_are_those_of_the_merged_rows():
    spec = Spec(1, 1, 1)
    rows = Transitions.empty(spec, (2, 1)).replace(
        reward=jnp.array([[1.0], [4.0]]), weight=jnp.array([[2], [8]])
    )
    pool = jax.jit(lambda w: posterior.Counts.pooled(ops.EmpiricalModel.create(spec, rows), w))
    counts = pool(jnp.array([1, 1, 0.5]))
    got = counts.visits, counts.moves, counts.reward, counts.reward_variance
    np.testing.assert_allclose(np.ravel(got), [6, 6, 3, 2], rtol=1e-6)
