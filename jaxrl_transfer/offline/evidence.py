"""Bayesian two-sample tests of whether a pair changed, in float64 on the host.

A learner's posterior is made for acting: with a few agreeing rows it should trust the source. A
verdict must instead rule out moderate changes, and judge each pair's reward on its own scale.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, gammaln, logit, logsumexp

REWARD_CHANGES = (1.0, 5.0)
"""Typical changes in a mean reward, in deviations of that pair's rewards."""
CAUTIOUS_SHARE = 1 / 3
"""A prior share of changed pairs that makes neither verdict easy."""


class Rewards(NamedTuple):
    visits: np.ndarray  # [P]
    mean: np.ndarray  # [P]
    variance: np.ndarray  # [P]


def outcome_evidence(pair: np.ndarray, old: np.ndarray, new: np.ndarray, pairs: int) -> np.ndarray:
    """[P] log Bayes factor for a change in outcomes, from each edge's pair and two counts [E].

    Both hypotheses are Dirichlet processes, so the number of possible outcomes need not be known.
    """

    def total(on_edges: np.ndarray) -> np.ndarray:
        return np.bincount(pair, on_edges, pairs)

    # The log with more rows of a pair is the one that predicts the other.
    old, new = np.where((total(old) >= total(new))[pair], (old, new), (new, old))
    old_rows, new_rows = np.maximum(total(old), 1), total(new)
    share = old / old_rows[pair]
    unseen = (total(old == 1) + 0.5) / (old_rows + 1)  # Good and Turing's estimate
    repeat = np.maximum(total(share**2), 1 / old_rows) * (1 - unseen)  # two rows' chance to agree

    def likelihood(strength: np.ndarray, novel: np.ndarray) -> np.ndarray:
        weight = np.where(old > 0, (strength * (1 - novel))[pair] * share, 1)
        of_novel = np.log(strength * novel)[pair] + gammaln(np.maximum(new, 1))
        terms = np.where(old > 0, gammaln(weight + new) - gammaln(weight), of_novel * (new > 0))
        return total(terms) - gammaln(strength + new_rows) + gammaln(strength)

    certainty = old_rows / (1 - unseen)
    # A changed pair keeps the old shares only as a weak guess, worth a row for each outcome. Either
    # half of it moves to new outcomes, or it is reweighted among its own, if it has several.
    guess = np.minimum(1 + 1 / repeat, certainty)
    changed = [likelihood(guess, moved + (1 - moved) * unseen) for moved in (0.5, 0.3 * repeat**4)]
    return _log_mean(changed) - likelihood(certainty, unseen)


def reward_evidence(old: Rewards, new: Rewards) -> np.ndarray:
    """[P] log Bayes factor for a change in mean reward."""
    first, second = np.maximum(old.visits, 1), np.maximum(new.visits, 1)
    rows, difference = first + second, new.mean - old.mean
    pooled = (
        first * old.variance + second * new.variance + first * second / rows * difference**2
    ) / rows
    constant = np.sqrt(pooled) <= 1e-6 * np.abs(old.mean)  # up to float32 rounding
    pooled = np.where(constant, 1, pooled)
    # A log that drew a rare, large reward has a wide spread of its own, and is less precise.
    error = np.maximum(old.variance, pooled) / first + np.maximum(new.variance, pooled) / second
    ratios = [size**2 * pooled / error for size in REWARD_CHANGES]
    normal = _log_mean([(difference**2 / error * r / (1 + r) - np.log1p(r)) / 2 for r in ratios])
    # However odd the rewards, chance would split the rows this way once in so many times.
    splits = gammaln(rows + 1) - gammaln(first + 1) - gammaln(second + 1)
    return np.where(constant, -np.log1p(first * second / rows), np.minimum(normal, splits))


def chance_of_change(outcomes: np.ndarray, rewards: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """[P] from both kinds of evidence, at the pairs that both logs hold; elsewhere 0.5.

    The share of changed pairs is learned, so that many pairs do not bring many false alarms. But a
    pair should not be judged on the others' rows, so the less certain of two answers is given: that
    under the learned share, and that under a cautious one.
    """
    # Half of all changes are taken to be in outcomes alone, and a quarter in rewards alone.
    evidence = _log_mean([outcomes, outcomes, rewards, outcomes + rewards])
    share = CAUTIOUS_SHARE
    for _ in range(100):
        share = (expit(evidence[compared] + logit(share)).sum() + 0.5) / (compared.sum() + 1)
    low, high = (evidence + logit(x) for x in sorted((share, CAUTIOUS_SHARE)))
    return np.where(compared, expit(np.clip(0, low, high)), 0.5)


def _log_mean(logs: list[np.ndarray]) -> np.ndarray:
    return logsumexp(logs, 0) - np.log(len(logs))
