"""Tune `adaptive`'s constants, from the present ones, by an evolution strategy on the mean loss.

Ranks would overlook a rare, long loss, which is the kind that matters most.
"""

import dataclasses
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from adaptive_problems import ROWS, TUNING, loss, with_constants

import jaxrl_transfer as jt
from jaxrl_transfer.ops.mixture.tuning import Tuning

SPREAD = 0.6
"""Of a trial's constants, in their logarithms."""


def main(
    generations: Annotated[int, typer.Option(min=1)] = 3,
    pairs: Annotated[int, typer.Option(min=16, help="Of opposite trials, in a generation.")] = 60,
) -> None:
    """Print how each constant moves the loss of each kind of problem, and step downhill."""
    jt.tune_cpu()
    centre, rng = pd.Series(dataclasses.asdict(Tuning())), np.random.default_rng(TUNING)
    alone = [loss(with_constants(False), kind, range(TUNING, TUNING + 8)) for kind, _ in ROWS]

    def ratios(step: np.ndarray, number: int) -> np.ndarray:
        constants, numbers = centre * np.exp(step), range(number, number + 1)
        found = [loss(with_constants(t, **constants), kind, numbers) for kind, t in ROWS]
        return np.ravel(found) / np.mean(alone, 1)

    for generation in range(generations):
        steps = rng.normal(0, SPREAD, (pairs, len(centre)))
        # Each pair has new problems, so that no constant comes to serve a few.
        numbered = enumerate(steps, TUNING + generation * pairs)
        up, down = np.array([(ratios(x, n), ratios(-x, n)) for n, x in numbered]).swapaxes(0, 1)
        slopes = np.linalg.lstsq(steps, (up - down) / 2)[0]
        names = [kind if transfer else f"{kind}, no source" for kind, transfer in ROWS]
        table = pd.DataFrame(slopes.T, names, centre.index).assign(ratio=(up + down).mean(0) / 2)
        table.loc["mean"] = table.mean()
        centre *= np.exp(np.clip(-5 * slopes.mean(1), -SPREAD, SPREAD) / (1 + generation))
        print(table.round(2).to_string(), centre.round(2).to_dict(), sep="\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
