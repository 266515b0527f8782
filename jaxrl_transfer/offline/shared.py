"""What moved in common between a source and the target, in words."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxrl_transfer.offline.named import NamedLogs
from jaxrl_transfer.offline.outcomes import Outcomes

CLEAR = 4.0
"""Standard errors from zero. Many findings are looked for, so each must be beyond doubt."""
MOST_OF_A_KIND = 3
ALIKE = 0.25
"""Shifts within this share of one another are reported as one."""


def moved(change: float, error: float) -> str:
    """Such as "fell by 30 (95%: 29.7 to 30.3)"."""
    size, verb = abs(change), "rose" if change > 0 else "fell"
    digits = max(3, 1 + int(np.log10(size)))
    low, middle, high = (f"{size + z * error:,.{digits}g}" for z in (-1.96, 0, 1.96))
    return f"{verb} by {middle}" if low == high else f"{verb} by {middle} (95%: {low} to {high})"


def reward_findings(
    named: NamedLogs, outcomes: Outcomes, shift: np.ndarray, draws: np.ndarray
) -> Iterator[str]:
    """From the posterior's shared `shift` [S, A] of the rewards, and `draws` [D, S, A] of it."""
    compared = outcomes.compared.reshape(shift.shape)
    if compared.sum() < 2:
        return
    rounding = 1e-5 * np.abs(outcomes.reward).max()
    seen = (outcomes.reward[0] - outcomes.reward[1])[outcomes.compared]
    # The posterior speaks of pairs in general, so a few pairs that all agree leave it in doubt.
    sampling = (outcomes.variance / outcomes.visits.clip(1)).sum(0)[outcomes.compared].mean()
    common, error = seen.mean(), np.sqrt(max(seen.var(ddof=1), sampling) / len(seen))
    agreed = (np.abs(seen - common) < ALIKE * abs(common)).all()
    if agreed and abs(common) > CLEAR * error + rounding:
        yield f"Every reward {moved(common, error)}."
        return
    both = np.concatenate([shift[None], draws]) * compared
    mean = both.sum((1, 2)) / compared.sum()
    ratios = shift[compared] / (mean[0] or np.inf)
    if abs(mean[0]) > CLEAR * mean[1:].std() + rounding and (ratios > ALIKE).mean() > 0.8:
        words = moved(mean[0], mean[1:].std())
        alike = (np.abs(ratios - 1) < ALIKE).all() and (seen / mean[0] > 0).mean() > 0.95
        yield f"Every reward {words}." if alike else f"On average, rewards {words}."
    else:
        mean = 0 * mean
    left = (both - mean[:, None, None]) * compared  # what the findings so far do not explain
    for axis, kind, names in (1, "action", named.actions), (2, "state", named.states):
        pairs = compared.sum(axis - 1)
        group, apart = (x.sum(axis) / pairs.clip(1) for x in (both, left))
        least = CLEAR * apart[1:].std(0) + ALIKE * abs(mean[0]) + rounding
        clear = (pairs > 1) & (np.abs(apart[0]) > least)
        left -= np.expand_dims(apart * clear, axis) * compared
        clear = np.flatnonzero(clear & (np.abs(group[0]) > CLEAR * group[1:].std(0)))
        for at in clear[np.argsort(-np.abs(apart[0, clear]))][:MOST_OF_A_KIND]:
            words = moved(group[0, at], group[1:, at].std())
            yield f"Rewards {'of' if axis == 1 else 'in'} {kind} {names[at]!r} {words}."
        if (others := len(clear) - MOST_OF_A_KIND) > 0:
            yield f"Rewards moved for {others:,} further {kind}{'s' * (others > 1)} too."


def outcome_findings(named: NamedLogs, outcomes: Outcomes) -> Iterator[str]:
    """Outcomes that many pairs reach more or less often, though no single pair need show it."""
    if named.features is not None and (drifts := list(_drifts(named, outcomes))):
        yield from drifts
        return
    rows = outcomes.visits[:, outcomes.pair]
    pooled = outcomes.counts.sum(0) / rows.sum(0)
    expected = rows[0] * outcomes.shares[1]
    edges = pd.DataFrame(
        {
            "rows": rows[0],
            "expected": expected,
            "excess": outcomes.counts[0] - expected,
            "variance": rows[0] ** 2 * pooled * (1 - pooled) * (1 / rows).sum(0),
        }
    )
    totals = edges.groupby(outcomes.outcome).sum()
    size = totals["excess"].abs()
    largest = edges["excess"].abs().groupby(outcomes.outcome).max()
    clear = (size > CLEAR * totals["variance"] ** 0.5 + 3) & (size > 3 * largest)
    strongest = (size / totals["variance"] ** 0.5)[clear].nlargest(MOST_OF_A_KIND).index
    for outcome, found in totals.loc[strongest].iterrows():
        before, after = (found["expected"] + np.array([0, found["excess"]])) / found["rows"]
        yield (
            f"Where it can happen, the chance of {'ending in' if outcome % 2 else 'going to'} "
            f"{named.states[outcome // 2]!r} {'rose' if after > before else 'fell'} from "
            f"{100 * before:.2g}% to {100 * after:.2g}%."
        )


def _drifts(named: NamedLogs, outcomes: Outcomes) -> Iterator[str]:
    """For states that are numbers: whether most pairs now lead higher, or lower."""
    assert named.features is not None
    new, old = outcomes.visits[:, outcomes.compared]
    for index, part in enumerate(named.features.T.astype(float)):
        reached = part[outcomes.outcome // 2]
        means = np.stack([outcomes.total(x * reached) for x in outcomes.shares])
        squares = outcomes.counts * (reached - means.mean(0)[outcomes.pair]) ** 2
        variance = outcomes.total(squares.sum(0))[outcomes.compared] / (new + old)
        change, weight = (means[0] - means[1])[outcomes.compared], 1 / (1 / new + 1 / old)
        if len(change) < 3:
            return
        mean, error = weight @ change / weight.sum(), (weight @ variance) ** 0.5 / weight.sum()
        if abs(mean) > CLEAR * error and np.average(change * mean > 0, weights=weight) > 0.75:
            which = f"part {index + 1} of " if named.features.shape[1] > 1 else ""
            yield f"On average, {which}the next state {moved(mean, error)}."
