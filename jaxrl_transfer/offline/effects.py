"""`shift` on vector states: how each action's effect on each quantity has moved."""

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy import stats

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.runtime import program
from jaxrl_transfer.learners.residual.learner import Residual
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.names import as_written
from jaxrl_transfer.logs.rows import to_rows
from jaxrl_transfer.offline import shared
from jaxrl_transfer.offline.named import all_names
from jaxrl_transfer.offline.question import verdicts
from jaxrl_transfer.offline.vectors import part_names, spread_over

POINTS = 512
"""The target's rows at which the two models are compared."""
SLIGHT, MATTERS = 0.05, 0.2
"""A change is none below the first, and matters from the second, in that quantity's deviations."""


def vector_shifts(logs: list[Log], exact_names: bool) -> list[tuple[pd.DataFrame, list[str]]]:
    """For each source: a row for each action and quantity, and what moved in common."""
    target, actions = logs[0], all_names(logs, "action", exact_names)
    spec = Spec(1, len(actions), obs_shape=target.state.shape[1:])
    new = jax.tree.map(lambda x: x[0], to_rows([target], spec, None, list(actions)))
    quantities = ["reward", *(f"step in {name}" for name in part_names(target))]
    rows = np.resize(spread_over(len(target), POINTS), POINTS)
    found = []
    for source in logs[1:]:
        old = to_rows([source], spec, None, list(actions))
        corrections, noise, chance = jax.device_get(
            _corrections(Residual(), spec, old, new, new.obs[rows].T)
        )
        outputs = np.c_[source.reward, source.next_state - source.state]  # type: ignore[operator]
        unit = np.maximum(outputs.std(0), 1e-3 * np.abs(outputs).max(0)).clip(1e-9)
        counts = [np.bincount(x.action.ravel(), x.weight.ravel(), len(actions)) for x in (old, new)]
        # The reward is the model's last output, and the table's first.
        corrections, noise = np.roll(corrections, 1, 2) / unit[:, None], np.roll(noise, 1) / unit
        parts = []
        for a, name in enumerate(as_written(actions)):
            own, least = corrections[:, a][..., new.action[rows] == a], min(x[a] for x in counts)
            part = _judged(own, noise, unit, least).assign(quantity=quantities)
            if source.terminated.any() or target.terminated.any():
                weight = new.weight * (new.action == a) * (least > 0)
                part = pd.concat([part, _judged_endings(new.terminated, chance, weight)])
            sizes = {"source_count": int(counts[0][a]), "target_count": int(counts[1][a])}
            parts.append(part.assign(action=name, **sizes))
        table = pd.concat(parts, ignore_index=True)
        first = ["action", "quantity", "source_count", "target_count"]
        table = table[[*first, *table.columns.drop(first)]]
        found.append((table, _findings(table)))
    return found


def _judged(
    corrections: np.ndarray, noise: np.ndarray, unit: np.ndarray, rows: int
) -> pd.DataFrame:
    """From one action's mean correction, then draws of it, as [1 + D, K, N] in deviations."""
    if not rows or not corrections.size:
        unknown = dict.fromkeys(["shift", "low", "high", "distance"], np.full(len(unit), np.nan))
        return pd.DataFrame(unknown).assign(p_changed=0.5, verdict="unsure")
    mean, draws = corrections[0].astype(float), corrections[1:]
    # The draws are sure of what the prior has shrunk away, but the rows' own noise remains.
    floor, spread = noise / np.sqrt(rows), stats.t(min(len(draws), max(rows, 2)) - 1)
    size = np.sqrt((mean**2).mean(1))
    along = (draws * mean).mean(2) / np.maximum(size, 1e-30)
    changed = spread.cdf((size - SLIGHT) / np.maximum(along.std(0), floor))
    most = np.maximum(np.sqrt((draws**2).mean(2)).max(0), size + spread.ppf(0.95) * floor)
    shift, half = mean.mean(1), spread.ppf(0.975) * np.maximum(draws.mean(2).std(0), floor)
    columns = {"shift": shift * unit, "low": (shift - half) * unit, "high": (shift + half) * unit}
    verdict = verdicts(changed, most < MATTERS)
    return pd.DataFrame(columns).assign(distance=size, p_changed=changed.round(4), verdict=verdict)


def _judged_endings(ended: np.ndarray, chance: np.ndarray, weight: np.ndarray) -> pd.DataFrame:
    """Whether the target's rows [N] end where the source's model gives them a `chance` to."""
    rows, miss = weight.sum() or np.nan, ended - chance.astype(float)
    # Squared, so that an ending which has moved does not cancel against its old place.
    noise = weight @ (chance * (1 - chance))
    excess, endings = weight @ miss**2 - noise, weight @ np.maximum(ended, chance)
    deviation = np.sqrt(noise + max(excess, 0) + 1)
    changed = stats.norm.cdf((excess - SLIGHT * endings) / deviation) if rows > 0 else 0.5
    shift, half = weight @ miss / rows, 2 * np.sqrt(weight @ miss**2 + 1) / rows
    row = {"shift": shift, "low": shift - half, "high": shift + half}
    row |= {"distance": np.sqrt(max(excess, 0) / max(endings, 1)), "p_changed": round(changed, 4)}
    verdict = verdicts(np.array([changed]), excess + 1.65 * deviation < MATTERS * endings)
    return pd.DataFrame([row]).assign(verdict=verdict, quantity="chance of ending")


def _findings(table: pd.DataFrame) -> list[str]:
    words = []
    for quantity, rows in table.dropna().groupby("quantity", sort=False):
        if not (rows["verdict"] == "changed").all():
            continue
        mean = np.average(rows["shift"], weights=rows["target_count"])
        if (
            mean
            and (np.abs(rows["shift"] / mean - 1) < shared.ALIKE).all()
            and (rows["low"] * rows["high"] > 0).all()
        ):
            error = np.average(rows["high"] - rows["low"], weights=rows["target_count"]) / 4
            words.append(f"Under every action, the mean {quantity} {shared.moved(mean, error)}.")
        else:
            words.append(f"The {quantity} changed under every action, but not by one amount.")
    return words


@program
def _corrections(
    learner: Residual, spec: Spec, source: Transitions, target: Transitions, points: Array
) -> tuple[Array, Array, Array]:
    """[1 + D, A, K, N] the mean correction and draws of it, [K] the noise, and the source's chance
    that each of the target's rows ends.
    """
    keys = jax.random.split(jax.random.key(0))
    first = learner.init(keys[1], spec, source)  # whose plans are never read, and so never made
    world = learner.update(keys[0], first, target).world
    draws = jax.lax.map(lambda x: world.correction(points, x[None])[0], np.arange(1 + world.draws))
    return (
        draws,
        world.noise,
        first.world.ending_chance(target.obs.T, target.action, target.next_obs.T),
    )
