"""A sweep's tables, and their files."""

import dataclasses
import functools
import hashlib
import io
import json
from pathlib import Path
from typing import Any

import pandas as pd

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.tables import csv_bytes
from jaxrl_transfer.report import statistics

SCORES = ("return", "value", "regret", "gap")
_TABLES = ("curves", "pairs")


@dataclasses.dataclass
class Results:
    """Attributes:
    curves: A row for each cell, seed and checkpoint.
    pairs: For learners that look for the shift, a row for each pair in the first seed's run.
    description: The content of run.json.
    """

    curves: pd.DataFrame
    pairs: pd.DataFrame
    description: dict[str, Any]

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
        checksums = {}
        for name in _TABLES:
            content = getattr(self, name).to_parquet(index=False)
            checksums[name] = hashlib.sha256(content).hexdigest()
            storage.write_atomically(folder / f"{name}.parquet", content)
        storage.write_atomically(folder / "summary.csv", csv_bytes(self.summary))
        text = json.dumps(self.description | {"sha256": checksums}, indent=1)
        storage.write_atomically(folder / "run.json", text.encode())

    @classmethod
    def read(cls, folder: str | Path) -> "Results":
        folder, advice = Path(folder), "Run its sweep again; stored runs are not recomputed."
        try:
            description = json.loads((folder / "run.json").read_bytes())
            version, checksums = description["format"], description.pop("sha256")
            contents = [(folder / f"{name}.parquet").read_bytes() for name in _TABLES]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} holds no finished sweep ({error}). {advice}") from None
        storage.check_format(folder, version)
        for name, content in zip(_TABLES, contents, strict=True):
            if hashlib.sha256(content).hexdigest() != checksums[name]:
                raise UserError(f"{folder / name}.parquet does not match run.json. {advice}")
        curves, pairs = (pd.read_parquet(io.BytesIO(content)) for content in contents)
        return cls(curves, pairs, description)
