"""A sweep's tables, and their files."""

import dataclasses
import functools
import hashlib
import io
import json
from pathlib import Path
from typing import Any, Self

import pandas as pd

from jaxrl_transfer.core import files, storage
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.tables import csv_bytes
from jaxrl_transfer.report import statistics
from jaxrl_transfer.report.folder import keep_earlier_format

SCORES = ("return", "value", "regret", "gap")
_TABLES = ("curves", "pairs", "trials")


@dataclasses.dataclass
class Results:
    """Attributes:
    curves: A row for each cell, seed and checkpoint.
    pairs: For learners that look for the shift, a row for each pair in the first seed's run.
    description: The content of run.json.
    trials: A row for each tuning run, with its `score`.
    """

    curves: pd.DataFrame
    pairs: pd.DataFrame
    description: dict[str, Any]
    trials: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)

    @property
    def cell_keys(self) -> list[str]:
        """The columns that tell cells apart."""
        return ["learner", *self.description["grid_keys"]]

    @property
    def shared_keys(self) -> list[str]:
        """The grid keys that apply to every learner."""
        return [key for key, owner in self.description["grid_keys"].items() if owner is None]

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each cell, with its final scores as means and 95% intervals over seeds."""
        return statistics.summarise(self.curves, self.cell_keys)

    def write(self, folder: Path) -> None:
        keep_earlier_format(folder)
        checksums = {}
        for name in ["curves", "pairs", *["trials"] * (len(self.trials) > 0)]:
            content = getattr(self, name).to_parquet(index=False)
            checksums[name] = hashlib.sha256(content).hexdigest()
            files.write_moving_aside(folder, f"{name}.parquet", content)
        if "trials" not in checksums:  # an earlier config's would mislead
            files.remove(folder, "trials.parquet")
        files.write_beside(folder, "summary.csv", csv_bytes(self.summary))
        text = json.dumps(self.description | {"sha256": checksums}, indent=1)
        files.write_moving_aside(folder, "run.json", text.encode())

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        folder, advice = Path(folder), "Run its sweep again; stored runs are not recomputed."
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}.")
        try:
            description = json.loads((folder / "run.json").read_bytes())
            storage.check_format(folder, description["format"])
            checksums = description.pop("sha256")
            contents = {
                x: (folder / f"{x}.parquet").read_bytes() for x in _TABLES if x in checksums
            }
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} holds no finished sweep ({error}). {advice}") from None
        for name, content in contents.items():
            if hashlib.sha256(content).hexdigest() != checksums[name]:
                raise UserError(f"{folder / name}.parquet does not match run.json. {advice}")
        tables = {name: pd.read_parquet(io.BytesIO(x)) for name, x in contents.items()}
        return cls(description=description, **tables)
