"""Print each case's regret over that of the best learner with no source, from a stored sweep."""

from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

import jaxrl_transfer as jt

NO_SOURCE = ["alone", "psrl", "ucbvi"]


def main(
    folder: Annotated[Path, typer.Argument(help="Of `shift-suite`.")] = Path("results/shift-suite"),
) -> None:
    curves = jt.load_results(folder).curves
    last = curves[curves["episode"] == curves["episode"].max()]
    regrets = last.groupby(["case", "learner"], sort=False, observed=True)["regret"]
    mean, worst = regrets.mean().unstack(sort=False), regrets.max().unstack(sort=False)
    best = mean[NO_SOURCE].min(axis=1)
    table = {
        "best": mean[NO_SOURCE].idxmin(axis=1),
        "its regret": best.round(1),
        "adaptive": mean["adaptive"].round(1),
        "ratio": (mean["adaptive"] / best).round(2),
        "worst seeds": (worst["adaptive"] / worst[NO_SOURCE].min(axis=1)).round(2),
    }
    if "pooled" in mean:
        table["pooled ratio"] = (mean["pooled"] / best).round(2)
    print(pd.DataFrame(table).to_string())


if __name__ == "__main__":
    typer.run(main)
