"""Where a log's rows came from, so that a refusal can point at the cell."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from jaxrl_transfer.core.errors import UserError


@dataclasses.dataclass(frozen=True)
class Origin:
    """Attributes:
    place: Words a row's index as its author would count it.
    headers: The author's header, or headers, for each role.
    """

    name: str
    place: Callable[[int], str] = "row {} (counting from 0)".format
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def error(self, row: int | np.integer, column: str, reason: str) -> UserError:
        header = self.headers.get(column, column)
        return UserError(f"{self.name}, {self.place(int(row))}, column {header!r}: {reason}.")

    def refuse(self, wrong: np.ndarray, column: str, reason: str | Callable[[int], str]) -> None:
        """Raise at the first row that is `wrong`, if there is one."""
        if wrong.any():
            row = int(wrong.argmax())
            raise self.error(row, column, reason if isinstance(reason, str) else reason(row))

    def among(self, kept: np.ndarray) -> Self:
        """The origin of the rows that this mask keeps."""
        return dataclasses.replace(self, place=lambda row: self.place(np.flatnonzero(kept)[row]))
