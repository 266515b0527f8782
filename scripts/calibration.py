"""Check `adaptive`'s stated uncertainty against the truth, over the cases of `shift-suite`."""

from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pandas as pd
import typer
from jax import Array

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.runtime import cache_compiled_programs
from jaxrl_transfer.envs import shift
from jaxrl_transfer.learners.adaptive import SURE
from jaxrl_transfer.loop.rollout import Stream
from jaxrl_transfer.loop.run import Run
from jaxrl_transfer.sweep import document
from jaxrl_transfer.sweep.api import prepared
from jaxrl_transfer.sweep.scheduler import Scheduler

LARGE_SHIFT, ENOUGH_VISITS = 0.5, 20


@jax.jit
def truth(run: Run) -> tuple[Array, Array]:
    """[M, T, S, A] each source's distance from the target, and whether it differs at all."""
    target, sources = run.environments()
    distance = jax.vmap(shift.total_variation, (None, 0))(target, sources)
    moved = jnp.abs(sources.mean_reward - target.mean_reward)
    return distance, jnp.maximum(distance, moved) > shift.ROUNDING


@jax.jit
def tally(
    key: Array, learner: Any, state: Any, value: Array, distance: Array, differs: Array
) -> dict[str, Array]:
    low, high = learner.value_interval(key, state)
    flagged = state.posterior.changed > SURE
    plain = (distance >= LARGE_SHIFT) & (state.model.visits[0] >= ENOUGH_VISITS)
    return {
        "runs": jnp.int32(1),
        "too_low": value > high,
        "too_high": value < low,
        "flagged": flagged.sum(),
        "rightly_flagged": (flagged & differs).sum(),
        "large_shifts": plain.sum(),
        "found": (plain & flagged).sum(),
    }


def main(
    out: Annotated[Path, typer.Option(help="Runs that are stored here are reused.")] = Path(
        "results/shift-suite"
    ),
    seeds: Annotated[int, typer.Option(min=1)] = 64,
    episodes: Annotated[int, typer.Option(min=1)] = 500,
) -> None:
    """Print how often the 90% value interval holds, and how well changed pairs are found."""
    cache_compiled_programs()
    config = dict(document.read(document.locate("shift-suite")))
    config |= {"learners": {"adaptive": {}}, "baseline": "adaptive"}
    rows = []
    with prepared(config, out, {"seeds": seeds, "episodes": episodes}) as sweep:
        plan = sweep.plan
        for cell in plan.cells:
            cell.store.create(cell.cell.resolved, plan.machine.platform, cell.width)
        Scheduler(plan, sweep.workers, lambda episodes: None).run()
    # A new plan, because a plan lists the stored files when it is made.
    with prepared(config, out, {"seeds": seeds, "episodes": episodes}) as sweep:
        for cell in sweep.plan.cells:
            templates = {}
            for seed in range(seeds):
                record, run = cell.store.load(seed, cell.checkpoints), cell.run.replace(seed=seed)
                if record.capacity not in templates:
                    start = jax.jit(Run.start, static_argnums=1)
                    templates[record.capacity] = start.eval_shape(run, record.capacity)
                state = storage.restore(templates[record.capacity], record.state).state
                key, value = run.key(Stream.EVALUATION), record.scores["value"][-1]
                counts = tally(key, run.learner, state, value, *truth(run))
                rows.append(cell.cell.coordinates | jax.tree.map(int, counts))

    table = pd.DataFrame(rows).groupby("case", sort=False).sum()
    table.loc["all"] = table.sum()
    table["coverage"] = 1 - (table.too_low + table.too_high) / table.runs
    table["precision"] = table.rightly_flagged / table.flagged
    table["recall"] = table.found / table.large_shifts
    print(table.drop(columns=["rightly_flagged", "found"]).round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
