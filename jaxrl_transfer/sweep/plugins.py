"""A user's own learners, tasks and sources, by name."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl_transfer.core import catalog
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner, Source, Task


@dataclasses.dataclass(frozen=True)
class Classes:
    """The names that a sweep may use besides the built-in ones."""

    learners: Mapping[str, type] = dataclasses.field(default_factory=dict)
    tasks: Mapping[str, type] = dataclasses.field(default_factory=dict)
    sources: Mapping[str, type] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_modules(cls, modules: Iterable[str]) -> "Classes":
        """Each module's public classes, named as `QLearning` becomes "q-learning"."""
        found: tuple[dict[str, type], ...] = {}, {}, {}
        kinds = (Learner, catalog.LEARNERS), (Task, catalog.TASKS), (Source, catalog.SOURCES)
        for module in modules:
            members = [x for name, x in vars(_import(module)).items() if not name.startswith("_")]
            members = [x for x in members if isinstance(x, type)]
            members = [x for x in members if not x.__module__.startswith("jaxrl_transfer.")]
            if not any(issubclass(x, Learner | Task | Source) for x in members):
                raise UserError(f"--plugin {module} defines no Learner, Task or Source.")
            for names, (base, built_in) in zip(found, kinds, strict=True):
                for member in (x for x in members if issubclass(x, base)):
                    name = _hyphenated(member.__name__)
                    if name in built_in or names.setdefault(name, member) is not member:
                        raise UserError(
                            f"--plugin {module}: the name {name!r} is taken. Rename it."
                        )
        return cls(*found)


def _import(module: str) -> Any:
    """A module's name, found from the current folder too, or the path of a .py file."""
    path = Path(module)
    folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"--plugin takes a module's name or a .py file, not {module!r}.")
    sys.path.insert(0, str(folder.resolve()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the module's own mistake
            raise
        raise UserError(f"--plugin {module}: there is no such module.") from None


def _hyphenated(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", "-", name).lower()
