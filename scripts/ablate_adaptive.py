"""Switch each term of `adaptive` off in turn, on problems that it was not tuned on."""

from typing import Annotated

import numpy as np
import pandas as pd
import typer
from adaptive_problems import HELD_OUT, ROWS, loss, with_constants

import jaxrl_transfer as jt

NONE, ANY = 1e-3, 1e6
PRICES = "sampling", "shared", "redrawn", "door", "hidden", "prize"
OFF = {
    "near": NONE,
    "noise_weight": NONE,
    "most_worth": ANY,
    "own_guess": NONE,
    "group_guess": NONE,
    "state_weight": ANY,
    "lifetime": 1.0,
    "patience": ANY,
    **dict.fromkeys(PRICES, 0.0),
}
"""The value of each constant at which its term does nothing."""


def main(problems: Annotated[int, typer.Option(min=2, help="Of each kind.")] = 24) -> None:
    """Print how much each switch adds to the loss, as a share of the loss with no source."""
    jt.tune_cpu()
    numbers = range(HELD_OUT, HELD_OUT + problems)
    alone = np.array([[loss(with_constants(False), kind, numbers).mean()] for kind, _ in ROWS])

    def ratios(**changes: float) -> np.ndarray:
        return [loss(with_constants(t, **changes), kind, numbers) for kind, t in ROWS] / alone

    whole, found = ratios(), {name: ratios(**{name: value}) for name, value in OFF.items()}

    def summary(added: np.ndarray) -> dict[str, object]:
        kind, transfer = ROWS[added.mean(1).argmax()]
        return {
            "added": added.mean(),
            "error": added.mean(0).std(ddof=1) / problems**0.5,
            "most added": added.mean(1).max(),
            "on": kind if transfer else f"{kind}, no source",
        }

    print(f"With every term, the mean ratio is {whole.mean():.3f}.")
    table = pd.DataFrame({name: summary(x - whole) for name, x in found.items()}).T
    print(table.infer_objects().round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
