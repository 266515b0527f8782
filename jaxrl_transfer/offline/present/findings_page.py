"""One page that needs nothing else, for a reader who will not open a CSV."""

from collections.abc import Sequence

import pandas as pd

from jaxrl_transfer.core.numbers import number, share
from jaxrl_transfer.offline.present.wording import Findings
from jaxrl_transfer.report import html

MOST_PAGE_ROWS = 200


def page_bytes(
    findings: Findings, pictures: Sequence[tuple[bytes, str]], inputs: Sequence[str]
) -> bytes:
    """`pictures` are PNG files with their captions, and `inputs` say what was read."""
    sections = [
        (x, as_text(x.table.head(MOST_PAGE_ROWS)).rename(columns=lambda x: x.replace("_", " ")))
        for x in findings.sections
        if len(x.table)
    ]
    return html.render(
        "offline/present/findings.html",
        findings=findings,
        pictures=pictures,
        sections=sections,
        inputs=inputs,
    )


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(share=table["share"].map(share)) if "share" in table else table
    return table.astype(object).map(lambda x: number(x) if isinstance(x, float) else str(x))
