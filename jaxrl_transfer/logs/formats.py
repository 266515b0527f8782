"""Each form that a log may take, read into a `LogTable`."""

import csv
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.envs.arrays import MOST_BYTES
from jaxrl_transfer.logs.delimited import read_csv
from jaxrl_transfer.logs.table import LogTable, Origin, column_name, find_columns

MINARI_PREFIX = "minari:"


def read_table(log: Any) -> LogTable:
    """From a path, "minari:ID", a DataFrame or a MinariDataset."""
    if isinstance(log, pd.DataFrame):
        return _from_columns(Origin("The DataFrame"), log.items())
    if hasattr(log, "iterate_episodes"):
        return _from_minari(log)
    if not isinstance(log, str | Path):
        raise UserError(f"A log is a path, a DataFrame or a Minari dataset, not {type(log)}.")
    path = Path(log).expanduser()
    try:
        return _from_path(path)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def _from_path(path: Path) -> LogTable:
    # A sweep file has put its own folder in front of the id.
    _, prefixed, minari_id = f"/{path.as_posix()}".rpartition(f"/{MINARI_PREFIX}")
    if prefixed:
        return _from_minari_folder(_minari().storage.get_dataset_path(minari_id))
    if path.is_dir():
        return _from_minari_folder(path)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    match path.suffix.lower():
        case ".parquet" | ".pq":
            return _from_parquet(path)
        case ".npz":
            return _from_npz(path)
        case ".xlsx" | ".xls" | ".ods" | ".numbers":
            raise UserError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    return read_csv(path)


def _from_parquet(path: Path) -> LogTable:
    with pyarrow.parquet.ParquetFile(path) as file:
        headers = file.schema_arrow.names
        columns = [(x, file.read([x]).column(0) if column_name(x) else None) for x in headers]
    return _from_columns(Origin(str(path)), columns)


def _from_npz(path: Path) -> LogTable:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MOST_BYTES:
            raise UserError(
                f"{path} unpacks to {size / 2**30:.1f} GB; the limit is {MOST_BYTES >> 30}."
            )
    with np.load(path, allow_pickle=False) as file:
        columns = [(name, file[name] if column_name(name) else None) for name in file.files]
    return _from_columns(Origin(str(path)), columns)


def _from_columns(origin: Origin, given: Iterable[tuple[Any, Any]]) -> LogTable:
    """From (header, values). A state column that holds vectors becomes one for each entry."""
    headers: list[str] = []
    cells: list[Any] = []
    for header, values in given:
        name = column_name(header)
        try:
            column = _to_arrow(values) if name else None
        except pa.ArrowException as error:
            raise UserError(f"{origin.name}, column {name!r} cannot be read: {error}.") from None
        if column is not None and name in ("state", "next_state") and _holds_lists(column):
            entries = _entries(origin, name, column)
            headers += [f"{name}_{index}" for index in range(len(entries))]
            cells += entries
        else:
            headers.append(str(header))
            cells.append(column)
    positions = find_columns(origin.name, headers)
    columns = {name: cells[position] for name, position in positions.items()}
    for name, column in columns.items():
        if len(column) != len(columns["reward"]):
            raise UserError(
                f"{origin.name}: column {name!r} has {len(column)} rows, "
                f"but 'reward' has {len(columns['reward'])}."
            )
    ignored = tuple(x for position, x in enumerate(headers) if position not in positions.values())
    return LogTable(origin, columns, ignored)


def _to_arrow(values: Any) -> pa.ChunkedArray:
    if isinstance(values, pa.ChunkedArray):
        return values
    if isinstance(values, np.ndarray):
        values = np.atleast_1d(values.astype(str) if values.dtype.kind == "S" else values)
        if values.ndim > 1:
            size = int(np.prod(values.shape[1:]))
            return pa.chunked_array([pa.FixedSizeListArray.from_arrays(values.ravel(), size)])
    elif values.dtype == object and not values.map(type).isin([list, np.ndarray]).any():
        values = values.map(str, na_action="ignore")  # mixed kinds of name, or tuples
    return pa.chunked_array(pa.table({"cells": pa.array(values)}).column(0))


def _holds_lists(column: pa.ChunkedArray) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _entries(origin: Origin, name: str, column: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    sizes = pc.list_value_length(column).fill_null(0).to_numpy()
    size = sizes.max(initial=1)
    if (short := sizes < size).any():
        raise origin.error(short.argmax(), name, f"it has fewer than the {size} entries of others")
    return [pc.list_element(column, index) for index in range(size)]


def _minari() -> Any:
    try:
        import minari
    except ImportError:
        raise missing_extra("minari") from None
    return minari


def _from_minari_folder(folder: Path) -> LogTable:
    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / "metadata.json").is_file():
        raise UserError(f"{folder} is not a log file, nor the folder of a local Minari dataset.")
    # Without them, Minari would import and run the environment that the file names.
    if not {"observation_space", "action_space"} <= set(
        json.loads((data / "metadata.json").read_bytes())
    ):
        raise UserError(f"The Minari dataset in {folder} does not list its spaces.")
    return _from_minari(_minari().MinariDataset(data))


def _from_minari(dataset: Any) -> LogTable:
    name = f"Minari dataset {dataset.id}"
    parts = []
    for episode in dataset.iterate_episodes():
        states, steps = episode.observations, len(episode.rewards)
        if isinstance(states, Mapping | tuple) or isinstance(episode.actions, Mapping | tuple):
            raise UserError(f"{name} has nested observations or actions. Flatten them first.")
        if len(states) != steps + 1:
            raise UserError(
                f"{name}, episode {episode.id} has {len(states)} observations for {steps} steps. "
                "It needs one more than steps, so that the last step has a next state."
            )
        part = {
            "episode": np.full(steps, episode.id),
            "step": np.arange(steps),
            "state": states[:-1],
            "action": episode.actions,
            "reward": episode.rewards,
            "next_state": states[1:],
            "terminated": episode.terminations,
            "truncated": episode.truncations,
        }
        for column, values in part.items():
            if len(values) != steps:
                raise UserError(
                    f"{name}, episode {episode.id} has {len(values)} entries of {column!r} "
                    f"for {steps} rewards."
                )
        parts.append(part)
    if not parts:
        raise UserError(f"{name} has no episodes.")
    columns = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    ids, step = columns["episode"], columns["step"]
    origin = Origin(name, lambda row: f"episode {ids[row]}, step {step[row]}")
    return _from_columns(origin, columns.items())
