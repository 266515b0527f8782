"""A log in a CSV file, as programs write it or as spreadsheets save it."""

import csv
import io
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.roles import (
    FEWEST_COLUMNS,
    MOST_TITLE_ROWS,
    Expected,
    find_columns,
    header_score,
)
from jaxrl_transfer.logs.table import LogTable

DELIMITERS = ",;\t| "
HEAD_BYTES = 2**20


class Dialect(NamedTuple):
    encoding: str
    delimiter: str
    header: list[str]
    header_row: int  # counted from 1, like all rows here
    width: int  # cells in the first row of data, which may have more separators than the header


def read_csv(path: Path, expected: Expected) -> LogTable:
    """Cells stay text, so a state named NA is a state. Only rows with no content are left out."""
    dialect = _dialect(path, expected)
    roles = find_columns(f"{path}, row {dialect.header_row},", dialect.header, expected)
    wanted = sorted({place for places in roles.values() for place in places})
    dialect = dialect._replace(width=max(dialect.width, wanted[-1] + 1))
    try:
        table, rows = _read_cells(path, dialect, wanted)
    except (UnicodeError, pa.ArrowInvalid) as error:
        raise UserError(f"Cannot read {path} as CSV: {error}.") from None
    origin = Origin(str(path), lambda index: f"row {rows[index]}")
    columns = zip(wanted, table.columns, strict=True)
    cells = {place: _as_text(origin, dialect.header[place], x) for place, x in columns}
    return LogTable.of(
        origin, dialect.header, roles, cells, expected, "," if dialect.delimiter == ";" else "."
    )


def _dialect(path: Path, expected: Expected) -> Dialect:
    """The header is the row that is most like one, under any delimiter."""
    with pa.input_stream(path) as file:
        head = file.read(HEAD_BYTES)
    encoding = json.detect_encoding(head)
    text = head.decode(encoding, "replace")
    lines = list(itertools.islice(io.StringIO(text, newline=None), MOST_TITLE_ROWS + 2))

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        row, delimiter = candidate
        known, width = header_score(_split(lines[row], delimiter), expected)
        if delimiter != " ":
            return known, width
        # Titles have spaces too, so they separate only in a file that has nothing else.
        return (0, 0) if set(DELIMITERS[:-1]) & set(lines[-1] + lines[row]) else (known, 0)

    best = max(itertools.product(range(len(lines)), DELIMITERS), key=score, default=None)
    if best is None or not any(score(best)):
        raise UserError(f"{path} has no header row, such as state,action,reward,next_state.")
    row, delimiter = best
    lines[row] = lines[row].removeprefix("#")  # as `numpy.savetxt` writes it
    records = csv.reader(lines[row:], delimiter=delimiter, skipinitialspace=True)
    header = next(records)
    last_header_line = row + records.line_num
    width = len(next((cells for cells in records if len(cells) >= FEWEST_COLUMNS), header))
    return Dialect(encoding, delimiter, header, last_header_line, width)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a cell past the module's size limit, as in a file that is not text
        return []


def _read_cells(path: Path, dialect: Dialect, wanted: list[int]) -> tuple[pa.Table, np.ndarray]:
    """The wanted columns as bytes, and the row number of each of their rows."""
    names = [str(position) for position in range(dialect.width)]
    named = 1 + max(i for i, cell in enumerate(dialect.header) if cell.strip())
    uneven: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number] = row.text
        return "skip"

    schema = pa.schema(dict.fromkeys(names, pa.binary()))
    batches, blank, overflowing, spans_lines = [], [], [], False
    try:
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False,  # with threads, uneven rows come without their numbers
                skip_rows=dialect.header_row,
                column_names=names,
                encoding=dialect.encoding.removesuffix("-sig"),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema),
        )
    except pa.ArrowInvalid as error:
        if "Empty CSV" in str(error) or "Could not skip" in str(error):
            raise UserError(f"{path} has no rows below its header.") from None
        raise
    for batch in reader:
        batches.append(batch.select(wanted))
        blank.append(_all_blank(batch.columns, len(batch)))
        overflowing.append(~_all_blank(batch.columns[len(dialect.header) :], len(batch)))
        spans_lines |= any(map(_has_line_break, batch.columns))
    table = pa.Table.from_batches(batches, pa.schema([schema[i] for i in wanted]))
    if spans_lines or any("\n" in text or "\r" in text for text in uneven.values()):
        _check_quotes(path, dialect)

    first = dialect.header_row + 1
    rows = np.arange(first, first + len(table) + len(uneven), dtype=np.int32)
    rows = np.delete(rows, np.fromiter(uneven, int) - first)
    for row in rows[np.concatenate([np.zeros(0, bool), *overflowing])][:1]:
        raise _overflow(path, row)
    if (kept := ~np.concatenate([np.zeros(0, bool), *blank])).sum() < len(table):
        table, rows = table.filter(kept), rows[kept]

    evened = {}
    for row, text in uneven.items():
        cells = _split(text, dialect.delimiter)
        if any(cell.strip() for cell in cells[named:]):
            raise _overflow(path, row)
        if text.strip(f'{dialect.delimiter} \t"'):
            evened[row] = [cells[i] if i < len(cells) else "" for i in wanted]
    if evened:
        added = pa.table(list(map(list, zip(*evened.values(), strict=True))), table.column_names)
        rows = np.append(rows, list(evened))
        order = rows.argsort()
        table, rows = pa.concat_tables([table, added.cast(table.schema)]).take(order), rows[order]
    return table, rows


def _all_blank(columns: list[pa.Array], length: int) -> np.ndarray:
    blank = np.ones(length, bool)
    for cells in columns:
        if blank.any():
            blank &= ~pc.match_substring_regex(cells, r"\S").to_numpy(zero_copy_only=False)
    return blank


def _has_line_break(cells: pa.Array) -> bool:
    content = (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return b"\n" in content or b"\r" in content


def _check_quotes(path: Path, dialect: Dialect) -> None:
    """A cell may span lines, but a quote that is never closed would swallow the rows below it."""
    row = dialect.header_row
    with io.TextIOWrapper(pa.input_stream(path), dialect.encoding, "replace", newline="") as file:
        lines = itertools.islice(file, row, None)
        try:
            for _ in csv.reader(lines, delimiter=dialect.delimiter, strict=True):
                row += 1
        except csv.Error:
            raise UserError(f'{path}, row {row + 1}: a quote (") is not closed.') from None


def _overflow(path: Path, row: int) -> UserError:
    return UserError(
        f"{path}, row {row} has more cells than the header. A cell that holds the separator, "
        "such as a number with a decimal comma, must be in quotes."
    )


def _as_text(origin: Origin, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        text = cells.cast(pa.string())
    except pa.ArrowInvalid:
        decoded = (cell.as_py().decode(errors="replace") for cell in cells)
        row = next(row for row, cell in enumerate(decoded) if "\ufffd" in cell)
        raise origin.error(row, name, 'the text is not UTF-8. Save it as "CSV UTF-8"') from None
    if pc.any(pc.starts_with(text, ' "')).as_py():  # typed with a space after each separator
        return pc.replace_substring_regex(text, r'^ +"(.*)" *$', r"\1")
    return text
