"""Which pairs differ between two logs."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.offline.counts import NamedLogs

CHANGED_ABOVE, SAME_BELOW = 0.95, 0.05


def shift(source: Any, target: Any, *, exact_names: bool = False) -> pd.DataFrame:
    """A row for each state and action: how far its outcomes moved, and how sure that is.

    Args:
        source, target: Anything that `read_log` takes.
        exact_names: Accept names that differ only in case, leading zeros or decimal mark.
    """
    named = NamedLogs.read(target, [source], exact_names)
    # The model counts all endings as one outcome. Here, ending in "won" or in "lost" is a
    # difference, so a state that is only entered by ending counts as an ordinary successor.
    goes_on = named.entries() > 0
    logs = [
        dataclasses.replace(log, terminated=log.terminated & goes_on[named.numbers(log.next_state)])
        for log in named.logs
    ]
    model = dataclasses.replace(named, logs=logs).model()
    distance, changed = (np.ravel(x) for x in _compare(model))
    counts = np.reshape(model.visits, (2, -1))
    rewards = np.where(counts > 0, np.reshape(model.reward, (2, -1)), np.nan)
    compared = (counts > 0).all(0)
    changed = np.where(compared, changed.astype(float).round(6), 0.5)
    table = named.pairs().assign(
        source_count=counts[1],
        target_count=counts[0],
        distance=np.where(compared, distance.astype(float).round(6), np.nan),
        p_changed=changed,
        verdict=np.select(
            [changed > CHANGED_ABOVE, changed < SAME_BELOW], ["changed", "same"], "unsure"
        ),
        source_reward=rewards[1],
        target_reward=rewards[0],
    )
    return table[named.can_act().repeat(len(named.actions))].reset_index(drop=True)


@jax.jit
def _compare(model: ops.EmpiricalModel) -> tuple[Array, Array]:
    return ops.total_variation(model.estimate(0), model.estimate(1)), ops.Mixture.of(model).changed[
        0
    ]
