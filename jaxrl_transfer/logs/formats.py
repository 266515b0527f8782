"""Each form that a log may take, read into a `LogTable`."""

import csv
import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs import minari_data
from jaxrl_transfer.logs.names import natural_order
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.roles import Expected, find_columns
from jaxrl_transfer.logs.spreadsheet.delimited import read_csv
from jaxrl_transfer.logs.spreadsheet.workbook import read_sheet
from jaxrl_transfer.logs.table import LogTable

MOST_UNPACKED = {".npz": 4 * 2**30, ".xlsx": 2**30, ".xlsm": 2**30}
"""Bytes that an archive may unpack to. Reading takes a few times that."""

_UNREADABLE = (OSError, ValueError, KeyError, EOFError, SyntaxError, csv.Error, zlib.error)
_PARQUET = ".parquet", ".pq"


def read_table(log: Any, expected: Expected) -> LogTable:
    """From a path, "minari:ID", a MinariDataset, or a table of pandas, Polars or Arrow."""
    if isinstance(log, pd.DataFrame):
        frame = log.reset_index(allow_duplicates=True) if all(log.index.names) else log
        return _from_frame(Origin("The DataFrame"), frame, expected)
    if hasattr(log, "__arrow_c_stream__"):
        table = pa.table(log)
        return _from_columns(Origin("The DataFrame"), table.column_names, table.column, expected)
    if hasattr(log, "iterate_episodes"):
        origin, columns = minari_data.dataset_columns(log)
        own = dataclasses.replace(expected, chosen={})
        return _from_columns(origin, columns, list(columns.values()).__getitem__, own)
    if not isinstance(log, str | Path):
        raise UserError(f"A log is a path, a DataFrame or a Minari dataset, not {type(log)}.")
    path = Path(log).expanduser()
    try:
        return _from_path(path, expected)
    except UserError:
        raise
    except (*_UNREADABLE, zipfile.BadZipFile, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def _from_path(path: Path, expected: Expected) -> LogTable:
    if folder := minari_data.dataset_folder(path):
        return read_table(minari_data.open_dataset(folder), expected)
    book, _, sheet = path.name.partition("#")
    if sheet and book.lower().endswith((".xlsx", ".xlsm")) and not path.exists():
        return _from_workbook(path.with_name(book), sheet, expected)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() or suffix in (*_PARQUET, ".feather", ".arrow", ".ipc"):
        return _from_dataset(path, expected)
    match suffix:
        case ".jsonl" | ".ndjson" | ".json":
            table = pyarrow.json.read_json(path)
            return _from_columns(Origin(str(path)), table.column_names, table.column, expected)
        case ".npz":
            return _from_arrays(path, expected)
        case ".xlsx" | ".xlsm":
            return _from_workbook(path, None, expected)
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise UserError(f'{path} cannot be read. Save its sheet as .xlsx or as "CSV UTF-8".')
    return read_csv(path, expected)


def _from_dataset(path: Path, expected: Expected) -> LogTable:
    from pyarrow.dataset import dataset  # slow to import

    if path.is_dir():
        listed = dataset(path, pa.schema([])).files
        valid = set(dataset(path, pa.schema([]), exclude_invalid_files=True).files)
        # A damaged part is kept in the list, and so is refused and not passed over.
        files = sorted((x for x in listed if x in valid or x.endswith(_PARQUET)), key=natural_order)
        if not files:
            raise UserError(f"{path} holds no Parquet files, and is not a local Minari dataset.")
        options = {"partitioning": "hive", "partition_base_dir": str(path)}
        first = dataset(files, **options)
        # Its schema is the first file's, which may lack a column or hold only whole rewards.
        schemas = [first.schema, *(file.physical_schema for file in first.get_fragments())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        roles = find_columns(str(path), schema.names, expected)
        wanted = {schema.names[place] for places in roles.values() for place in places}
        # A table that has none of the log's columns, such as a list of tasks, is no part of it.
        files = [x for x, own in zip(files, schemas[1:], strict=True) if wanted & set(own.names)]
        found = dataset(files, schema, **options)
    else:
        found = dataset(path, format="parquet" if path.suffix.lower() in _PARQUET else "feather")
    names = found.schema.names
    return _from_columns(
        Origin(str(path)), names, lambda x: found.to_table([names[x]])[0], expected
    )


def _from_arrays(path: Path, expected: Expected) -> LogTable:
    _check_size(path)
    with np.load(path, allow_pickle=False) as file:
        roles = find_columns(str(path), file.files, expected)
        cells = {x: np.atleast_1d(file[file.files[x]]) for at in roles.values() for x in at}
        paid = cells[
            next(roles[x][0] for x in ("reward", "cost", "arrival_reward", "action") if x in roles)
        ]
        leading = paid.shape[:2]
        if paid.size > len(paid) and all(x.shape[:2] == leading for x in cells.values()):
            if "next_state" not in roles:
                raise UserError(
                    f"{path} has arrays that begin with the axes {list(leading)}, and either may "
                    "be time. Add the next states, or save one row for each step."
                )
            cells = {place: x.reshape(-1, *x.shape[2:]) for place, x in cells.items()}
            origin = Origin(str(path), lambda row: f"index {list(divmod(int(row), leading[1]))}")
            return LogTable.of(origin, file.files, roles, cells, expected)
        return LogTable.of(Origin(str(path)), file.files, roles, cells, expected)


def _from_workbook(path: Path, sheet: str | None, expected: Expected) -> LogTable:
    _check_size(path)
    return _from_frame(*read_sheet(path, sheet, expected), expected)


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > (most := MOST_UNPACKED.get(path.suffix.lower(), 2**30)):
        raise UserError(f"{path} unpacks to {size / 2**30:.1f} GB; the limit is {most >> 30}.")


def _from_frame(origin: Origin, frame: pd.DataFrame, expected: Expected) -> LogTable:
    return _from_columns(origin, frame, lambda place: frame.iloc[:, place], expected)


def _from_columns(
    origin: Origin, names: Iterable[Any], column: Callable[[int], Any], expected: Expected
) -> LogTable:
    """From headers, and a function that reads the column at a position."""
    headers = [str(name) for name in names]
    roles = find_columns(origin.name, headers, expected)
    cells = {place: column(place) for places in roles.values() for place in places}
    return LogTable.of(origin, headers, roles, cells, expected)
