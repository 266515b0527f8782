"""One page that needs nothing else, for a reader who will not open a CSV."""

import base64
from collections.abc import Sequence

import jinja2
import pandas as pd

from jaxrl_transfer.offline.wording import Findings, number

MOST_ROWS = 200


def page_bytes(
    findings: Findings, pictures: Sequence[tuple[bytes, str]], inputs: Sequence[str]
) -> bytes:
    """`pictures` are PNG files with their captions, and `inputs` say what was read."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        findings=findings,
        pictures=[(base64.b64encode(png).decode(), caption) for png, caption in pictures],
        sections=[(x, as_text(x.table.head(MOST_ROWS))) for x in findings.sections if len(x.table)],
        inputs=inputs,
    )
    return page.encode()


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(object).map(lambda x: number(x) if isinstance(x, float) else str(x))
