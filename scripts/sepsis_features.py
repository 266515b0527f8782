"""What sharing across ICU-Sepsis's state features earns: its preset, with them and shuffled."""

from typing import Annotated, Any

import numpy as np
import typer

import jaxrl_transfer as jt
from jaxrl_transfer.interop.gymnasium_task import GymnasiumTask
from jaxrl_transfer.sweep import document


class Shuffled(GymnasiumTask):
    """Each state gets another's features, which then say nothing of it."""

    def load(self) -> Any:
        task: Any = super().load()
        features = np.random.default_rng(0).permutation(np.asarray(task.target.features))
        return task.replace(target=task.target.replace(features=features))


def main(
    seeds: Annotated[int, typer.Option(min=1)] = 4,
    episodes: Annotated[int, typer.Option(min=1)] = 1000,
) -> None:
    config = document.read(document.PRESETS["icu-sepsis"])
    task = config.pop("task")
    config |= {
        "cases": {"features": {"task": task}, "shuffled": {"task": task | {"name": "shuffled"}}},
        "learners": {"adaptive": {}, "source-policy": {}},
        "baseline": "source-policy",
        "seeds": seeds,
        "episodes": episodes,
        "checkpoints": 1,
    }
    curves = jt.run_sweep(config, tasks={"shuffled": Shuffled}).curves
    print(
        curves.groupby(["case", "learner"])[["value", "optimal_value", "regret"]].agg(
            ["mean", "sem"]
        )
    )


if __name__ == "__main__":
    typer.run(main)
