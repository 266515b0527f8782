"""Whether `adaptive` sticks: its gap after long runs of `shift-suite`, beside others.

In a copy of the suite's results folder, the stored runs go on from where they ended.
"""

import re
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from shift_ratios import NO_SOURCE

import jaxrl_transfer as jt
from jaxrl_transfer.core.runtime import cache_compiled_programs
from jaxrl_transfer.sweep import document

SMALL = "(?!large|taxi).*"


def main(
    folder: Annotated[Path, typer.Argument(help="For the runs.")] = Path("results/shift-gaps"),
    cases: Annotated[str, typer.Option(help="A regular expression for the cases' names.")] = SMALL,
    episodes: Annotated[int, typer.Option(min=1)] = 2000,
) -> None:
    cache_compiled_programs()
    config = document.read(document.PRESETS["shift-suite"])
    config["cases"] = {name: x for name, x in config["cases"].items() if re.fullmatch(cases, name)}
    del config["learners"]["pooled"]
    curves = jt.run_sweep(config | {"episodes": episodes}, folder).curves
    rows = {}
    for case, runs in curves[curves["episode"] == episodes].groupby("case", observed=True):
        gaps = runs.pivot(index="seed", columns="learner", values="gap")
        best = gaps[NO_SOURCE].mean().idxmin()
        rows[case] = {
            "adaptive": gaps["adaptive"].mean(),
            "best with no source": best,
            "its gap": gaps[best].mean(),
            "error of the difference": (gaps["adaptive"] - gaps[best]).sem(),
        }
    print(pd.DataFrame(rows).T.infer_objects().round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
