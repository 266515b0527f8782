"""Measure `certify`: the episodes that a certificate takes, and how often a bound ever fails."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import typer
from jax import Array

import jaxrl_transfer as jt
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.core.runtime import cache_compiled_programs
from jaxrl_transfer.envs.tabular_mdp import TabularMDP

STATES, ACTIONS, EDGES, HORIZON, SOURCES = 4, 2, 3, 4, 2
SEPARATION = 0.3

app = typer.Typer(add_completion=False)


@app.command()
def cost(seeds: Annotated[int, typer.Option(min=1)] = 16) -> None:
    """Print the target episodes to a certificate on trap-grid, with no source and a large one."""
    large = {"collect": "every-pair", "samples": 1_000_000}
    config = {
        "seeds": seeds,
        "episodes": 100_000,
        "checkpoints": 1,
        "task": {"name": "trap-grid"},
        "cases": {"no source": {}, "large source": {"source": large}},
        "learners": {"certify": {"separation": 0.45}},
    }
    curves = jt.run_sweep(config).curves
    table = curves.groupby("case", sort=False).agg(
        certified=("certified", "sum"),
        mean=("episodes_used", "mean"),
        least=("episodes_used", "min"),
        most=("episodes_used", "max"),
        greatest_gap=("gap", "max"),
    )
    print(table.to_string())


def drawn_task(seed: int, rare: bool = False, hidden_shift: float = 0) -> FixedTask:
    """A task with endings, a mask, a random start, and rewards in [-1, 2] that follow the outcome.

    Each source redraws a third of the pairs, to at least `SEPARATION` from the target.

    Args:
        rare: Each pair has a ruin or a windfall, at a chance of 0.001 to 0.03.
        hidden_shift: Added to the sources' rewards, as a share of the range. It breaks separation.
    """
    rng = np.random.default_rng(seed)

    def pair() -> np.ndarray:
        """[3, EDGES] outcomes, of which `STATES` is an ending, with chances and shares paid."""
        chance, paid = rng.dirichlet(np.ones(EDGES)), rng.uniform(0, 0.8, EDGES)
        if rare:
            chance[0] = 10 ** rng.uniform(-3, -1.5)
            chance[1:] *= (1 - chance[0]) / chance[1:].sum()
            paid = np.array([rng.integers(2), *[rng.uniform(0.4, 0.5)] * (EDGES - 1)])
        return np.stack([rng.choice(STATES + 1, EDGES, replace=False), chance, paid])

    def distance(first: np.ndarray, second: np.ndarray) -> float:
        p, q = (np.bincount(x[0].astype(int), x[1], STATES + 1) for x in (first, second))
        return max(abs(p - q).sum() / 2, abs(first[1] @ first[2] - second[1] @ second[2]))

    def shifted(old: np.ndarray) -> np.ndarray:
        while distance(old, new := pair()) < SEPARATION:
            pass
        return new

    start, allowed = rng.dirichlet(np.full(STATES, 0.3)), np.ones((STATES, ACTIONS), bool)
    allowed[rng.integers(STATES), rng.integers(ACTIONS)] = False

    def mdp(pairs: list[np.ndarray], extra: float) -> TabularMDP:
        outcome, chance, paid = np.stack(pairs, 1).reshape(3, STATES, ACTIONS, EDGES)
        edges = outcome % STATES, chance, 3 * (paid + extra) - 1
        return TabularMDP.create(
            HORIZON, *edges, start, outcome == STATES, allowed, reward_bounds=(-1, 2)
        )

    target = [pair() for _ in range(STATES * ACTIONS)]
    sources = [[shifted(x) if rng.random() < 1 / 3 else x for x in target] for _ in range(SOURCES)]
    return FixedTask(mdp(target, 0), stack([mdp(pairs, hidden_shift) for pairs in sources]))


def families() -> Iterator[tuple[str, Any, Callable[[int], Any], Any]]:
    """A name, a learner, a task for each seed, and a source."""
    alone = jt.make_learner("certify", reward_bounds=(0, 1))
    random = jt.make_task("random-mdp", states=5, actions=2, horizon=HORIZON)
    yield "random-mdp", alone, lambda seed: random, None
    hard = jt.make_task("hard-mdp", states=2, horizon=HORIZON)
    yield "hard-mdp", alone, lambda seed: hard, None
    pooling = jt.make_learner("certify", separation=SEPARATION)
    adaptive = jt.make_source("reward-free", episodes=5000)
    yield "two sources", pooling, drawn_task, adaptive
    yield "rare events", pooling, lambda seed: drawn_task(seed, rare=True), adaptive
    yield "wrong separation", pooling, lambda seed: drawn_task(seed, hidden_shift=0.1), adaptive


@jax.jit(static_argnames="episodes")
def audit(learner: Any, task: Any, source: Any, seed: Array, episodes: int) -> dict[str, Array]:
    """One run, with its bounds compared to the exact values after every episode."""
    _, scores = jt.run(learner, task, source, seed=seed, episodes=episodes, checkpoints=episodes)
    room = jnp.minimum(scores["value"] - scores["lower"], scores["upper"] - scores["optimal_value"])
    return {
        "bound_failed": ~(room >= 0).all(),
        "certified": scores["certified"][-1],
        "pooled": scores["pooled"][-1] > 0,
        "room": room.min(),
        "width": scores["upper"][-1] - scores["lower"][-1],
    }


@app.command()
def validity(
    runs: Annotated[int, typer.Option(min=1, help="In each family of tasks.")] = 250,
    episodes: Annotated[int, typer.Option(min=1)] = 5000,
) -> None:
    """Print the runs in which a bound ever fails, at delta = 0.1. The last family should fail."""
    rows = []
    for name, learner, task, source in families():
        for seed in range(runs):
            result = audit(learner, task(seed), source, seed, episodes)
            rows.append({"tasks": name} | {key: x.item() for key, x in result.items()})
    table = pd.DataFrame(rows).groupby("tasks", sort=False)
    summary = table.agg(
        runs=("room", "size"),
        bound_failed=("bound_failed", "sum"),
        certified=("certified", "sum"),
        pooled=("pooled", "sum"),
        least_room=("room", "min"),
        median_width=("width", "median"),
    )
    print(summary.round(3).to_string())


if __name__ == "__main__":
    jt.tune_cpu()
    cache_compiled_programs()
    app()
