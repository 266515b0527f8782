"""`certify`'s bounds against the manual's formulas and the truth, as users compile them."""

import math

import confidence_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer.core.data import Spec, Transitions, stack
from jaxrl_transfer.learners.certify.sets import ConfidenceSets, RewardSums
from jaxrl_transfer.ops.counts import Counts, EmpiricalModel

OPTIMISED = True
H, S, A, M = 3, 4, 2, 2
DELTA, SEPARATION = 0.1, 0.3
ALLOWED = np.array([[1, 1], [1, 0], [1, 1], [0, 1]], bool)


class Case:
    """A task by stage, with endings (outcome S), a mask and rewards that depend on the outcome.

    Source 0 differs in its outcomes at state 0, and source 1 in its rewards at states 0 and 1.
    """

    def __init__(self, seed, visits, source_visits, least=-1.0, span=3.0):
        rng = np.random.default_rng(seed)
        self.bounds = np.array([least, least + span], float)
        self.p = np.stack([rng.dirichlet(np.full(S + 1, 0.3), (H, S, A))] * (1 + M))
        self.p[1, :, 0] = np.eye(S + 1)[self.p[0, :, 0].argmin(-1)]
        self.paid = np.stack([rng.uniform(0, 0.6, (H, S, A, S + 1))] * (1 + M))
        self.paid[2, :, :2] += 0.35
        sizes = np.array([visits, *[source_visits] * M])[:, None, None, None] * ALLOWED
        self.counts = rng.multinomial(sizes * np.ones((H, 1, 1), int), self.p)
        self.start = rng.dirichlet(np.ones(S))
        self.starts = rng.multinomial(visits, self.start)

    def rows(self, data_set):
        step, obs, action, outcome = np.indices((H, S, A, S + 1), np.int32).reshape(4, -1)
        reward = self.bounds[0] + np.ptp(self.bounds) * self.paid[data_set].ravel()
        weight = self.counts[data_set].ravel().astype(np.int32)
        return Transitions(obs, action, reward, outcome % S, outcome == S, step, weight, 0 * reward)

    def certify(self, target=None, sources=None, epsilon=0.0):
        learner = jt.make_learner("certify", epsilon=epsilon, separation=SEPARATION)
        spec = Spec(H, A, S, by_stage=True, reward_bounds=self.bounds, allowed=ALLOWED)
        sources = sources or stack([self.rows(1), self.rows(2)])
        return jax.device_get(_plan(learner, spec, sources, target or self.rows(0), self.starts))

    def true_value(self, policy=None):
        values = np.zeros(S)
        for h in reversed(range(H)):
            paid = self.bounds[0] + np.ptp(self.bounds) * self.paid[0, h]
            q = np.where(ALLOWED, (self.p[0, h] * (paid + np.append(values, 0))).sum(-1), -np.inf)
            values = q.max(1) if policy is None else q[np.arange(S), policy[h]]
        return self.start @ values

    def sets(self, pair, data_sets, delta):
        """The counts, the radius, and the mean reward's interval as shares of the range."""
        counts, paid = (table[data_sets, *pair] for table in (self.counts, self.paid))
        n = counts.sum()
        low, high = (
            oracle.least_mean_from_moments(
                n, (counts * x).sum() / max(n, 1), (counts * x**2).sum() / max(n, 1), delta / 2
            )
            for x in (paid, 1 - paid)
        )
        return counts.sum(0), oracle.radius(counts.sum(0), delta), (low, 1 - high)

    def pooled_sets(self, pair):
        delta = DELTA / 3 / (H * S * A) / (2 * M + 1)

        def same(source):
            (x, r, a), (y, s, b) = (self.sets(pair, [d], delta) for d in (0, source))
            if not x.any() or not y.any():
                return False
            seen = abs(x / x.sum() - y / y.sum()).sum() / 2
            doubt = math.sqrt(r / 2 / x.sum()) + math.sqrt(s / 2 / y.sum())
            return max(seen + doubt, a[1] - b[0], b[1] - a[0]) < SEPARATION

        used = [source for source in (1, 2) if same(source)]
        return self.sets(pair, [0, *used], delta / math.comb(M, len(used)))

    def exact_bound(self, sign):
        values = np.zeros(S)
        for h in reversed(range(H)):
            q = np.full((S, A), -np.inf)
            for s, a in zip(*np.nonzero(ALLOWED), strict=True):
                counts, radius, interval = self.pooled_sets((h, s, a))
                reward = self.bounds[0] + np.ptp(self.bounds) * interval[sign > 0]
                q[s, a] = reward + sign * oracle.backup(counts, sign * np.append(values, 0), radius)
            values = q.max(1)
        return sign * oracle.backup(
            self.starts, sign * values, oracle.radius(self.starts, DELTA / 3)
        )


@jax.jit
def _plan(learner, spec, sources, target, starts):
    """One plan, with all of the target's merged rows given as one episode."""
    key = jax.random.key(0)
    state = learner.init(key, spec, sources)
    state = state.replace(starts=state.starts.at[0].set(-target.weight[0]) + starts)
    state = learner.update(key, state, target)
    return state.certificate, learner.diagnostics(key, state), learner.stopped(state)


@pytest.mark.parametrize(
    "visits, source_visits, least, span",
    [
        (3, 0, -1, 3),
        (700, 10**8, -1, 3),
        (5000, 5000, 0, 1e-6),
        (10**9, 10**9, -1000, 8),
        (1000, 10**5, 2e6, 1e6),
    ],
)
def test_bounds_are_the_manuals_rounded_outward(visits, source_visits, least, span):
    case = Case(0, visits, source_visits, least, span)
    certificate = case.certify()[0]
    lower, upper = case.exact_bound(-1), case.exact_bound(1)
    slack = 1e-3 * (upper - lower) + 1e-3 * abs(case.bounds).max()
    assert lower - slack <= certificate.lower <= lower <= case.true_value(certificate.policy)
    assert upper + slack >= certificate.upper >= upper >= case.true_value()


def test_only_unchanged_pairs_use_the_sources():
    certificate, with_sources, _ = Case(1, 2000, 10**7).certify()
    np.testing.assert_array_equal(certificate.pooled[:, 1:], ALLOWED[None, 1:].repeat(H, 0))
    assert not certificate.pooled[:, 0].any()
    assert certificate.changed[:, 0].all() and not certificate.changed[:, 1:].any()
    alone = Case(1, 2000, 0).certify()[1]
    assert with_sources["upper"] - with_sources["lower"] < 0.8 * (alone["upper"] - alone["lower"])


def test_it_stops_when_the_bounds_are_within_epsilon():
    case = Case(2, 10**5, 0)
    certificate = case.certify()[0]
    for factor in (0.99, 1.01):
        _, scores, stopped = case.certify(epsilon=factor * (certificate.upper - certificate.lower))
        assert scores["certified"] == stopped == (factor > 1)


@pytest.mark.parametrize("data_set", [0, 1])
@pytest.mark.parametrize(
    "reward, variance, refused",
    [(2.001, 0, True), (-1.001, 0, True), (np.nan, 0, True), (1.9, 1, True), (0.5, 2.25, False)],
)
def test_a_reward_outside_the_bounds_voids_the_run(data_set, reward, variance, refused):
    case = Case(3, 10**5, 10**5)
    rows = [case.rows(d) for d in range(1 + M)]
    at = rows[data_set].weight.argmax()
    rows[data_set].reward[at], rows[data_set].reward_variance[at] = reward, variance
    _, scores, _ = case.certify(rows[0], stack(rows[1:]), epsilon=100.0)
    assert np.isnan(scores["lower"]) == np.isnan(scores["upper"]) == refused != scores["certified"]


def test_reward_sums_do_not_drift():
    """Added one at a time in plain float32, these would be off by several percent."""
    spec = Spec(1, 1, 1)
    row = Transitions.empty(spec, (1,)).replace(
        weight=np.ones(1, np.int32), reward=np.array([0.99])
    )

    @jax.jit
    def total(row):
        sums = RewardSums.empty(np.array([0, 1]), EmpiricalModel.create(spec))
        sums = sums.add(row.replace(weight=row.weight * 2**23), 0)
        return jax.lax.fori_loop(0, 2**18, lambda _, sums: sums.add(row, 0), sums).rounded

    added = np.asarray(total(row), float).ravel() / [0.99, 0.99**2, 0.01, 0.01**2] - 2**23
    np.testing.assert_allclose(added, 2**18, 2e-3)


def test_sparse_counts_give_the_same_sets():
    spec, rows = Spec(H, A, S, by_stage=True, capacity=30), Case(4, 20, 0).rows(0)

    @jax.jit(static_argnames="dense")
    def backup(dense):
        counts = Counts.of(EmpiricalModel.create(spec, dense=dense).add_rows(rows))
        sets = ConfidenceSets.of(counts, jnp.zeros((H, S, A, 2, 2)), 3.0)
        return sets.greatest(1, -(jnp.arange(1.0, S + 1) ** 2))

    np.testing.assert_allclose(backup(False), backup(True), 1e-4)
