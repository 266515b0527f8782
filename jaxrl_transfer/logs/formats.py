"""Each form that a log may take, read into a `LogTable`."""

import csv
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.json

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs import minari_data
from jaxrl_transfer.logs.columns import MOST_TITLE_ROWS, Expected, find_columns, header_score
from jaxrl_transfer.logs.delimited import read_csv
from jaxrl_transfer.logs.names import natural_order, tidy_name
from jaxrl_transfer.logs.table import LogTable, Origin

MOST_UNPACKED = {".npz": 4 * 2**30, ".xlsx": 2**30, ".xlsm": 2**30}
"""Bytes that an archive may unpack to. Reading takes a few times that."""
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, SyntaxError, csv.Error, zlib.error)


def read_table(log: Any, expected: Expected) -> LogTable:
    """From a path, "minari:ID", a DataFrame or a MinariDataset."""
    if isinstance(log, pd.DataFrame):
        frame = log.reset_index(allow_duplicates=True) if all(log.index.names) else log
        return _from_columns(Origin("The DataFrame"), frame, lambda x: frame.iloc[:, x], expected)
    if hasattr(log, "iterate_episodes"):
        origin, columns = minari_data.dataset_columns(log)
        return _from_columns(origin, columns, list(columns.values()).__getitem__, Expected({}))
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
    if path.is_dir():
        return _from_dataset(path, _parquet_folder(path), expected)
    book, _, sheet = path.name.partition("#")
    if not path.exists():
        if sheet and book.lower().endswith((".xlsx", ".xlsm")):
            return _from_workbook(path.with_name(book), expected, sheet)
        raise UserError(f"{path} does not exist.")
    match Path(path.name.lower().removesuffix(".gz")).suffix:
        case ".parquet" | ".pq":
            return _from_dataset(path, pyarrow.dataset.dataset(path), expected)
        case ".feather" | ".arrow":
            return _from_dataset(path, pyarrow.dataset.dataset(path, format="feather"), expected)
        case ".jsonl" | ".ndjson" | ".json":
            table = pyarrow.json.read_json(path)
            return _from_columns(Origin(str(path)), table.column_names, table.column, expected)
        case ".npz":
            _check_size(path)
            with np.load(path, allow_pickle=False) as file:
                return _from_columns(
                    Origin(str(path)), file, lambda x: file[file.files[x]], expected
                )
        case ".xlsx" | ".xlsm":
            return _from_workbook(path, expected)
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise UserError(f'{path} cannot be read. Save its sheet as .xlsx or as "CSV UTF-8".')
    return read_csv(path, expected)


def _parquet_folder(folder: Path) -> pyarrow.dataset.Dataset:
    files = [x for x in folder.rglob("[!._]*") if x.suffix in (".parquet", ".pq") and x.is_file()]
    if not files:
        raise UserError(f"{folder} holds no Parquet files, and is not a local Minari dataset.")
    names = sorted(map(str, files), key=natural_order)
    options = {"partitioning": "hive", "partition_base_dir": str(folder)}
    first = pyarrow.dataset.dataset(names, **options)
    # Its schema is the first file's, which may lack a column or hold only whole rewards.
    schemas = [first.schema, *(file.physical_schema for file in first.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return pyarrow.dataset.dataset(names, schema, **options)


def _from_dataset(path: Path, dataset: pyarrow.dataset.Dataset, expected: Expected) -> LogTable:
    names = dataset.schema.names
    return _from_columns(
        Origin(str(path)), names, lambda x: dataset.to_table([names[x]])[0], expected
    )


def _from_workbook(path: Path, expected: Expected, name: str | None = None) -> LogTable:
    _check_size(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions, which hold no data
        with pd.ExcelFile(path, "openpyxl") as book:
            name, row = _find_header(path, book, [name] if name else book.sheet_names, expected)
            sheet = book.parse(name, header=None, dtype=object, na_filter=False)
    headers, body = sheet.iloc[row], sheet[row + 1 :]
    body = body[body.map(lambda cell: bool(str(cell).strip())).any(axis=1)]
    origin = Origin(f"{path}, sheet {name!r}", lambda index: f"row {body.index[index] + 1}")
    return _from_columns(origin, headers, lambda x: body.iloc[:, x], expected)


def _find_header(path: Path, book: Any, sheets: list[str], expected: Expected) -> tuple[str, int]:
    """The one sheet that holds a log, and its header's row."""
    scores = {}
    for sheet in sheets:
        top = book.parse(sheet, header=None, nrows=MOST_TITLE_ROWS + 1, na_filter=False)
        rows = [header_score(cells, expected) for cells in top.to_numpy()]
        if rows:
            scores[sheet] = max(rows), rows.index(max(rows))
    if not scores:
        raise UserError(f"{path} has no header row, such as state, action, reward, next_state.")
    best = max(scores, key=lambda sheet: scores[sheet][0])
    if len(logs := [x for x in scores if scores[x][0][0] >= 3]) > 1:
        raise UserError(
            f"{path} has a log in each of the sheets {', '.join(map(repr, logs))}. "
            f'Choose one, as in "{path}#{logs[0]}".'
        )
    return best, scores[best][1]


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > (most := MOST_UNPACKED.get(path.suffix.lower(), 2**30)):
        raise UserError(f"{path} unpacks to {size / 2**30:.1f} GB; the limit is {most >> 30}.")


def _from_columns(
    origin: Origin, names: Iterable[Any], column: Callable[[int], Any], expected: Expected
) -> LogTable:
    """From headers, and a function that reads the column at a position."""
    headers = [str(name) for name in names]
    roles = find_columns(origin.name, headers, expected)
    cells = {}
    for place in sorted({place for places in roles.values() for place in places}):
        try:
            cells[place] = _to_arrow(column(place))
        except (pa.ArrowException, OverflowError) as error:
            message = f"{origin.name}, column {headers[place]!r} cannot be read: {error}."
            raise UserError(message) from None
    return LogTable.of(origin, headers, roles, cells)


def _to_arrow(values: Any) -> pa.ChunkedArray:
    if isinstance(values, pa.ChunkedArray):
        return values
    if isinstance(values, np.ndarray):
        values = np.atleast_1d(values.astype(str) if values.dtype.kind == "S" else values)
        if values.ndim > 1:
            size = int(np.prod(values.shape[1:]))
            if not size:
                raise pa.ArrowInvalid(f"its shape is {list(values.shape)}")
            return pa.chunked_array([pa.FixedSizeListArray.from_arrays(values.ravel(), size)])
    elif values.dtype == object:
        kinds = values.map(type)
        if kinds.isin([tuple]).any():
            values = values.map(tidy_name, na_action="ignore")
        elif not kinds.isin([list, np.ndarray, dict]).any():
            values = values.map(str, na_action="ignore")  # mixed kinds of name
    return pa.chunked_array(pa.table({"cells": pa.array(values)}).column(0))
