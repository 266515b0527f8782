"""Check `adaptive`'s stated uncertainty against the truth, on the stored runs of `shift-suite`."""

from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pandas as pd
import typer
from jax import Array

import jaxrl_transfer as jt
from jaxrl_transfer.envs import shift
from jaxrl_transfer.learners.adaptive.learner import SURE
from jaxrl_transfer.loop.rollout import Stream, stream_key

LARGE_SHIFT, ENOUGH_VISITS = 0.5, 20


@jax.jit
def truth(task: jt.Task, seed: int) -> tuple[Array, Array]:
    """[M, T, S, A] each source's distance from the target, and whether it differs at all."""
    target, sources = task.build(stream_key(seed, Stream.TASK))
    distance = jax.vmap(shift.total_variation, (None, 0))(target, sources)
    moved = jnp.abs(sources.mean_reward - target.mean_reward) / (1 + jnp.abs(target.mean_reward))
    return distance, jnp.maximum(distance, moved) > shift.ROUNDING


@jax.jit
def tally(
    learner: Any, state: Any, seed: int, value: float, distance: Array, differs: Array
) -> dict[str, Array]:
    low, high = learner.value_interval(jax.random.key(seed), state)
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
    folder: Annotated[Path, typer.Argument(help="Of `shift-suite`.")] = Path("results/shift-suite"),
    cases: Annotated[str, typer.Option(help="A regular expression for the cases' names.")] = ".*",
) -> None:
    """Print how often the 90% value interval holds, and how well changed pairs are found."""
    # Each program runs for less time than optimising it would take.
    jax.config.update("jax_disable_most_optimizations", True)
    results, rows = jt.load_results(folder), []
    last = results.curves.query("learner == 'adaptive' and episode == episode.max()")
    last = last[last["case"].astype(str).str.fullmatch(cases)]
    for case, runs in last.groupby("case", sort=False, observed=True):
        table = dict(results.description["config"]["cases"][case]["task"])
        task = jt.make_task(table.pop("name"), **table)
        for seed, value in zip(runs["seed"], runs["value"], strict=True):
            agent = results.agent("adaptive", seed, case=case)
            counts = tally(agent.learner, agent.state, seed, value, *truth(task, seed))
            rows.append({"case": case} | jax.tree.map(int, counts))

    table = pd.DataFrame(rows).groupby("case", sort=False).sum()
    table.loc["all"] = table.sum()
    table["coverage"] = 1 - (table.too_low + table.too_high) / table.runs
    table["precision"] = table.rightly_flagged / table.flagged
    table["recall"] = table.found / table.large_shifts
    print(table.drop(columns=["rightly_flagged", "found"]).round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
