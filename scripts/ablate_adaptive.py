"""Switch each term of `adaptive` off in turn, on problems that it was not tuned on."""

from typing import Annotated
from unittest import mock

import jax
import numpy as np
import pandas as pd
import typer
from adaptive_problems import HELD_OUT, ROWS, UNTUNED, regret, with_constants

import jaxrl_transfer as jt
from jaxrl_transfer.ops.mixture import hypotheses
from jaxrl_transfer.ops.mixture.posterior import Mixture

NONE, ANY = 1e-3, 1e6
PRICES = "lifetime", "shared", "redrawn", "door", "hidden", "prize", "tilt", "jitter"
OFF = {
    "near_visits": NONE,
    "noise_weight": NONE,
    "most_worth": ANY,
    "own_guess": NONE,
    "group_guess": NONE,
    "patience": ANY,
    **dict.fromkeys(PRICES, 0.0),
}
"""The value of each constant at which its term does nothing."""


def main(problems: Annotated[int, typer.Option(min=2, help="Of each kind.")] = 24) -> None:
    """Print how much each switch adds to regret, as a share of the regret with no source."""
    jt.tune_cpu()
    numbers = range(HELD_OUT, HELD_OUT + problems)
    rows = ROWS + [(kind, True) for kind in UNTUNED]
    alone = np.array([[regret(with_constants(False), kind, numbers).mean()] for kind, _ in rows])

    def ratios(**changes: float) -> np.ndarray:
        return [regret(with_constants(t, **changes), kind, numbers) for kind, t in rows] / alone

    whole, found = ratios(), {name: ratios(**{name: value}) for name, value in OFF.items()}
    jax.clear_caches()
    plain = property(lambda self: hypotheses.weighed(self.shares, self.likelihood))
    with mock.patch.object(Mixture, "probability", plain):
        found["squared odds"] = ratios()

    def summary(added: np.ndarray) -> dict[str, object]:
        kind, transfer = rows[added.mean(1).argmax()]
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
