"""Which pairs differ between two logs."""

from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.logs.named import NamedLogs
from jaxrl_transfer.offline import evidence

CHANGED_ABOVE, SAME_BELOW = 0.95, 0.05


def shift(source: Any, target: Any, *, exact_names: bool = False) -> pd.DataFrame:
    """A row for each state and action: how far its outcomes moved, and how sure that is.

    Args:
        source, target: Anything that `read_log` takes.
        exact_names: Accept names that differ only in case, leading zeros or decimal mark.
    """
    named = NamedLogs.read(target, [source], exact_names)
    rows: Any = named.rows()
    pairs = len(named.states) * len(named.actions)
    pair = rows.obs.astype(np.int64) * len(named.actions) + rows.action
    # An outcome is a next state, and whether the task ended there.
    outcomes = 2 * len(named.states)
    edges, edge = np.unique(
        pair * outcomes + 2 * rows.next_obs + rows.terminated, return_inverse=True
    )
    edge, edge_pair = edge.reshape(pair.shape), edges // outcomes
    new_edges, old_edges = (np.bincount(edge[i], rows.weight[i], len(edges)) for i in range(2))
    new, old = (
        _rewards(pair[i], rows.weight[i], rows.reward[i], rows.reward_variance[i], pairs)
        for i in range(2)
    )

    compared = (old.visits > 0) & (new.visits > 0)
    moved = old_edges / old.visits.clip(1)[edge_pair] - new_edges / new.visits.clip(1)[edge_pair]
    distance = np.bincount(edge_pair, np.abs(moved), pairs) / 2
    changed = evidence.chance_of_change(
        evidence.outcome_evidence(edge_pair, old_edges, new_edges, pairs),
        evidence.reward_evidence(old, new),
        compared,
    ).round(6)
    table = named.pairs().assign(
        source_count=old.visits,
        target_count=new.visits,
        distance=np.where(compared, distance.round(12), np.nan),
        p_changed=changed,
        verdict=np.select(
            [changed > CHANGED_ABOVE, changed < SAME_BELOW], ["changed", "same"], "unsure"
        ),
        source_reward=np.where(old.visits > 0, old.mean, np.nan).astype(np.float32),
        target_reward=np.where(new.visits > 0, new.mean, np.nan).astype(np.float32),
    )
    return table[named.can_act().repeat(len(named.actions))].reset_index(drop=True)


def _rewards(
    pair: np.ndarray, weight: np.ndarray, reward: np.ndarray, variance: np.ndarray, pairs: int
) -> evidence.Rewards:
    """Each pair's moments, from those of one log's merged rows."""
    count = np.bincount(pair, weight, pairs).astype(int)
    mean = np.bincount(pair, weight * reward.astype(float), pairs) / count.clip(1)
    squares = np.bincount(pair, weight * (variance + (reward - mean[pair]) ** 2), pairs)
    return evidence.Rewards(count, mean, squares / count.clip(1))
