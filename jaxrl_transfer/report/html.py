"""Pages that need no other file. Each is a template that extends "report/base.html"."""

import base64
from typing import Any

import jinja2

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("jaxrl_transfer", "."), autoescape=True)
_PAGES.filters["base64"] = lambda content: base64.b64encode(content).decode()


def render(template: str, **values: Any) -> bytes:
    """`template` is a path within the package, such as "report/sweep.html"."""
    return _PAGES.get_template(template).render(values).encode()
