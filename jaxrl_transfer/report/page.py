"""The report: its figures as files, and one page that needs nothing else."""

import base64
import io
import json
import re
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.layout_engine import ConstrainedLayoutEngine

from jaxrl_transfer.core import storage
from jaxrl_transfer.report import statistics
from jaxrl_transfer.report.display import readable
from jaxrl_transfer.report.figures import LABELS, STYLE, Chart, Charts
from jaxrl_transfer.report.results import Results

_OUR_FIGURES = re.compile(rf"(curves-({'|'.join(LABELS)})|paired|grid-\d+|shift-map)\.(png|pdf)")


def write_report(results: Results, folder: Path) -> Path:
    """Write `figures/` and `report.html`, and give the page's path."""
    config, keys, curves = results.description["config"], results.cell_keys, results.curves
    figures = folder / "figures"
    storage.make_folder(figures)
    for path in figures.iterdir():
        if _OUR_FIGURES.fullmatch(path.name):  # an earlier config's would mislead
            path.unlink()

    with matplotlib.rc_context(STYLE):
        charts = Charts(results)
        drawn = [*charts.learning_curves(), *charts.grid_axes()]
        differences, metric = None, charts.metrics[0]
        if config["baseline"]:
            paired = statistics.pair_with_baseline(
                charts.curves, keys, results.shared_keys, config["baseline"], metric
            )
            if len(paired):
                drawn.append(charts.differences(paired))
                differences = readable(statistics.final_differences(paired, keys, metric), keys)
        if len(results.pairs):
            drawn.append(charts.shift_map())
        images = [_save(chart, figures) for chart in drawn]

    gap = config["report"]["gap"]
    has_gaps = curves["gap"].notna().any()
    failed = curves.loc[curves["failed"], [*keys, "seed"]].drop_duplicates()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        run=results.description,
        summary=readable(results.summary, keys),
        images=images,
        metric=LABELS[metric],
        differences=differences,
        gap=gap,
        to_gap=readable(statistics.episodes_to_gap(curves, keys, gap), keys) if has_gaps else None,
        failed=readable(failed.astype({"seed": str}), keys),
        config=json.dumps({k: v for k, v in config.items() if v}, indent=2, ensure_ascii=False),
        cells=[json.dumps(cell, ensure_ascii=False) for cell in results.description["cells"]],
    )
    storage.write_atomically(folder / "report.html", page.encode())
    return folder / "report.html"


def _save(chart: Chart, folder: Path) -> dict[str, Any]:
    # Laid out once here, or each `savefig` would first draw the figure a further time.
    ConstrainedLayoutEngine().execute(chart.figure)
    chart.figure.set_layout_engine(None)
    contents = {}
    for kind in ("png", "pdf"):
        buffer = io.BytesIO()
        chart.figure.savefig(buffer, format=kind)
        contents[kind] = buffer.getvalue()
        storage.write_atomically(folder / f"{chart.name}.{kind}", contents[kind])
    return {
        "caption": chart.caption,
        "png": base64.b64encode(contents["png"]).decode(),
        "width": round(110 * chart.figure.get_figwidth()),
    }
