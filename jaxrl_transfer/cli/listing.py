"""The `list` command."""

import dataclasses
import json
import textwrap
from collections.abc import Mapping
from typing import Annotated

import typer

from jaxrl_transfer.core.errors import unknown


def list_names(
    name: Annotated[
        str | None, typer.Argument(help="Show only this one; a preset in full.")
    ] = None,
) -> None:
    """Show presets, tasks, sources and learners, with their settings and defaults."""
    from jaxrl_transfer.core import catalog
    from jaxrl_transfer.sweep.document import PRESETS

    kinds = {"Tasks": catalog.TASKS, "Sources": catalog.SOURCES, "Learners": catalog.LEARNERS}
    known = {*PRESETS, *(each for names in kinds.values() for each in names)}
    if name is not None and name not in known:
        raise unknown("name", name, known)
    if name is None:
        print("Presets")
        for preset, path in PRESETS.items():
            print(_entry(f"  {preset}", path.read_text("utf-8").partition("\n")[0].lstrip("# ")))
    elif name in PRESETS:
        print(PRESETS[name].read_text("utf-8"))
    for heading, names in kinds.items():
        if chosen := [each for each in names if name in (None, each)]:
            # As comments beside a preset, so that the output can be saved as a sweep file.
            lines = [f"\n{heading}", *(line for each in chosen for line in _describe(each, names))]
            text = "\n".join(lines)
            print(textwrap.indent(text, "# ") if name in PRESETS else text)


def _describe(name: str, names: Mapping[str, str]) -> list[str]:
    from jaxrl_transfer.core import catalog, settings

    cls = catalog.find("name", name, names)
    lines = [_entry(f"\n  {name}", (cls.__doc__ or "").strip().partition("\n")[0])]
    for field in settings.fields_of(cls):
        default = settings.default_of(field)
        if default is dataclasses.MISSING or default is None:
            shown = "(unset)" if default is None else "(required)"
        else:
            shown = f"= {json.dumps(settings.plain(default))}"
        lines.append(_entry(f"    {field.name} {shown}", field.metadata.get("doc", "")))
    return lines


def _entry(left: str, right: str) -> str:
    return f"{left:<{36 + left.count(chr(10))}}  {right}"
