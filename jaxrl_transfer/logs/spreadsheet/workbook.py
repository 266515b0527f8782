"""A log in a sheet of an Excel workbook."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.roles import MOST_TITLE_ROWS, Expected, find_columns, header_score


def read_sheet(path: Path, name: str | None, expected: Expected) -> tuple[Origin, pd.DataFrame]:
    """The rows below the header, from the sheet of this name or the one that holds a log."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions, which hold no data
        # Only a workbook that is read whole says which cells are merged.
        with pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False}) as book:
            name, row = _find_header(path, book, [name] if name else book.sheet_names, expected)
            sheet = book.parse(name, header=None, dtype=object, na_filter=False)
            merged = [cells.bounds for cells in book.book[name].merged_cells.ranges]
    headers, where = [str(cell) for cell in sheet.iloc[row]], f"{path}, sheet {name!r}"
    roles = find_columns(where, headers, expected)
    paid = [place for role in ("reward", "cost", "arrival_reward") for place in roles.get(role, ())]
    cells = sheet.to_numpy(copy=True)
    for left, top, _, bottom in merged:
        if top > row + 1 and left - 1 not in paid:  # a merged reward is not one for each row
            cells[top:bottom, left - 1 : left] = cells[top - 1 : top, left - 1 : left]
    body = pd.DataFrame(cells, columns=headers, dtype=object)[row + 1 :]
    body = body[body.map(lambda cell: bool(str(cell).strip())).any(axis=1)]
    return Origin(where, lambda index: f"row {body.index[index] + 1}"), body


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
