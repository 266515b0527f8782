"""Tune `adaptive`'s constants, starting from the present ones, by an evolution strategy."""

import dataclasses
from typing import Annotated

import numpy as np
import typer
from adaptive_problems import ROWS, TUNING, regret, with_constants
from scipy.stats import rankdata

import jaxrl_transfer as jt
from jaxrl_transfer.ops.mixture.tuning import Tuning


def search(
    start: dict[str, float], generations: int, pairs: int, problems: int, first: int = TUNING
) -> dict[str, float]:
    """Minimise the mean, over kinds of problem, of regret over that of no source at the start."""
    rng, centre = np.random.default_rng(first), np.log(list(start.values()))
    alone = with_constants(False, **start)
    baseline = {kind: regret(alone, kind, range(first, first + 16)).mean() for kind, _ in ROWS}

    def named(point: np.ndarray) -> dict[str, float]:
        return dict(zip(start, np.exp(point).tolist(), strict=True))

    def loss(point: np.ndarray, numbers: range) -> float:
        learners = [with_constants(transfer, **named(point)) for transfer in (False, True)]
        return np.mean([regret(learners[t], k, numbers).mean() / baseline[k] for k, t in ROWS])

    for generation in range(generations):
        # New problems each time, so that no constant comes to serve a few.
        numbers = range(first + generation * problems, first + (generation + 1) * problems)
        steps = rng.normal(0, 0.6, (pairs, len(centre)))
        steps = np.vstack([steps, -steps])
        losses = [loss(centre + step, numbers) for step in steps]
        merit = 0.5 - (rankdata(losses) - 0.5) / len(steps)
        centre += 2 * merit @ steps / pairs / (1 + generation / generations)
        constants = ", ".join(f"{name}={x:.3g}" for name, x in named(centre).items())
        print(f"median loss {np.median(losses):.3f}: {constants}", flush=True)
    return named(centre)


def main(
    generations: Annotated[int, typer.Option(min=1)] = 12,
    pairs: Annotated[int, typer.Option(min=2, help="Of opposite trials, in a generation.")] = 12,
    problems: Annotated[int, typer.Option(min=1, help="Of each kind, in a trial.")] = 3,
) -> None:
    jt.tune_cpu()
    search(dataclasses.asdict(Tuning()), generations, pairs, problems)


if __name__ == "__main__":
    typer.run(main)
