"""The `check`, `shift`, `fit` and `evaluate` commands."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxrl_transfer.core import files
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.roles import CONVENTIONS, IN_PARTS, ROLES

if TYPE_CHECKING:
    from jaxrl_transfer.offline.present.wording import Findings

MOST_PRINTED_ROWS = 10
FORMS = "CSV, Excel, Parquet, Feather, JSON lines, npz, or minari:ID."

Sources = Annotated[
    list[Path] | None, typer.Option(metavar="LOG", help=f"An earlier log; repeat for more. {FORMS}")
]
Target = Annotated[Path, typer.Option(metavar="LOG", help="The log of the system as it is now.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
Horizon = Annotated[int | None, typer.Option(metavar="H", help="How many steps count.")]
Discount = Annotated[
    float | None,
    typer.Option(metavar="G", help="In place of a horizon, for a system that never ends."),
]
Start = Annotated[
    str | None,
    typer.Option(metavar="STATE", help="The first state; else as in the logs' episodes."),
]
Baseline = Annotated[
    Path | None,
    typer.Option(metavar="POLICY", help="A policy to compare with; else what the target does now."),
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME[,NAME]",
        help=f"Your header for a role: {', '.join(ROLES)}. ROLE= leaves one out. It also takes "
        + " and ".join(f"{key}={'|'.join(values)}" for key, values in CONVENTIONS.items())
        + ".",
    ),
]
ByStep = Annotated[bool, typer.Option("--by-step", help="Rewards or dynamics depend on the step.")]
ExactNames = Annotated[
    bool,
    typer.Option("--exact-names", help="Accept names such as Low and low, or 07 and 7, as two."),
]


def check(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help=FORMS)],
    column: Column = None,
    horizon: Horizon = None,
) -> None:
    """Show how logs are read, with nothing fitted. Several are read together, as `fit` would."""
    from jaxrl_transfer.logs import description, reading

    read = reading.read_logs(logs, _columns(column), horizon)
    print("\n\n".join("\n".join(description.at_length(log)) for log in read))


def shift(
    out: Out,
    logs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SOURCE... TARGET", help=f"Earlier logs, then today's. {FORMS}"),
    ] = None,
    source: Annotated[list[Path] | None, typer.Option(hidden=True)] = None,
    target: Annotated[Path | None, typer.Option(hidden=True)] = None,
    column: Column = None,
    exact_names: ExactNames = False,
) -> None:
    """Compare logs: what moved in common, which pairs changed, and which need more data."""
    paths = [*(source or ()), *(logs or ()), *([target] if target else ())]  # as `fit` takes them
    if len(paths) < 2:
        raise UserError("shift needs a source log and a target log.")
    files.check(out, ["shift.csv", "shift.png", "shift.html"])

    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline.compare import comparison

    table = comparison.shift(
        paths[:-1], paths[-1], columns=_columns(column), exact_names=exact_names
    )

    from jaxrl_transfer.offline.present import picture, wording

    pictures = picture.of_shift(table)
    written = {"shift.csv": csv_bytes(table), "shift.png": pictures[0][0]}
    _report(out, "shift.html", wording.of_shift(table), pictures, table.attrs["notes"], written)


def fit(
    target: Target,
    out: Out,
    source: Sources = None,
    horizon: Horizon = None,
    discount: Discount = None,
    start: Start = None,
    baseline: Baseline = None,
    column: Column = None,
    by_step: ByStep = False,
    exact_names: ExactNames = False,
) -> None:
    """Find a policy for the target and its gain over current practice."""
    tables = {"policy.csv": "policy", "changes.csv": "changes", "values.csv": "values"}
    tables |= {"more-data.csv": "more_data", "rule.csv": "rule"}
    files.check(out, [*tables, "fit.json", "fit.html", "agent.safetensors"])
    asked = _asked(horizon, discount, start, baseline, column, by_step, exact_names)

    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline.decide import fitting

    found, compared_with = (
        fitting.fit(*_distinct(source, target), **asked),
        _compared_with(baseline),
    )

    from jaxrl_transfer.offline.present import picture, wording

    written = {name: csv_bytes(getattr(found, table)) for name, table in tables.items()}
    written["fit.json"] = _summary(found, asked, rule_keeps=found.rule_keeps)
    written["agent.safetensors"] = _saved_bytes(found.agent())
    findings, pictures = wording.of_fit(found, compared_with), picture.of_fit(found, compared_with)
    _report(out, "fit.html", findings, pictures, [*found.notes, _objective(found, asked)], written)


def evaluate(
    policy: Annotated[
        Path, typer.Argument(help="A table of state and action, and perhaps step and probability.")
    ],
    target: Target,
    source: Sources = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write to, if any.")
    ] = None,
    horizon: Horizon = None,
    discount: Discount = None,
    start: Start = None,
    baseline: Baseline = None,
    column: Column = None,
    by_step: ByStep = False,
    exact_names: ExactNames = False,
) -> None:
    """Value a policy of your own in the target, and say how much of that rests on no data."""
    if out:
        files.check(out, ["support.csv", "evaluate.json", "evaluate.html"])
    asked = _asked(horizon, discount, start, baseline, column, by_step, exact_names)

    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline.decide import fitting
    from jaxrl_transfer.offline.present import wording

    found = fitting.evaluate(policy, *_distinct(source, target), **asked)
    findings = wording.of_evaluation(found, compared_with := _compared_with(baseline))
    inputs = [*found.notes, f"The policy is {policy}.", _objective(found, asked)]
    if not out:
        _print(findings, inputs)
        return

    from jaxrl_transfer.offline.present import picture

    written = {"support.csv": csv_bytes(found.support), "evaluate.json": _summary(found, asked)}
    _report(out, "evaluate.html", findings, picture.of_worth(found, compared_with), inputs, written)


def _columns(flags: list[str] | None) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for flag in flags or ():
        role, equals, names = flag.partition("=")
        if not equals:
            raise UserError(f"--column takes ROLE=NAME, such as state=stock, not {flag!r}.")
        role = role.strip().lower().replace("-", "_")
        # Only these roles take several, so the header of any other may hold a comma.
        several = role in IN_PARTS
        columns.setdefault(role, []).extend(names.split(",") if several else [names])
    return columns


def _asked(
    horizon: int | None,
    discount: float | None,
    start: str | None,
    baseline: Path | None,
    column: list[str] | None,
    by_step: bool,
    exact_names: bool,
) -> dict[str, Any]:
    """The arguments that `fit` and `evaluate` share."""
    asked = {"horizon": horizon, "discount": discount, "start": start, "by_step": by_step}
    return asked | {"baseline": baseline, "columns": _columns(column), "exact_names": exact_names}


def _objective(found: Any, asked: dict[str, Any]) -> str:
    total = "A cost is the total" if found.is_of_costs else "A value is the total reward"
    if steps := asked["horizon"]:
        return f"{total} of {steps:,} step{'s' * (steps > 1)}."
    return f"{total} for ever, discounted by {asked['discount']:g} a step."


def _compared_with(baseline: Path | None) -> str:
    return baseline.name if baseline else "current practice"


def _summary(found: Any, asked: dict[str, Any], **more: Any) -> bytes:
    from jaxrl_transfer.offline.present.wording import in_own_terms

    summary = {name: asked[name] for name in ("horizon", "discount", "start")}
    numbers = "gain gain_interval value interval baseline baseline_interval no_data source_only"
    summary |= {name: getattr(found, name) for name in numbers.split()}
    summary |= {"warning": found.warning, **more}
    if found.is_of_costs and found.value is not None:
        summary["cost"], summary["cost_interval"] = in_own_terms(found, found.value, found.interval)
        summary["baseline_cost"] = 0 - found.baseline
    return f"{json.dumps(summary, indent=2)}\n".encode()


def _saved_bytes(agent: Any) -> bytes:
    """Written with the other results, so that an agent which has since learned is not replaced."""
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder, "agent.safetensors"))
        return path.read_bytes()


def _distinct(sources: list[Path] | None, target: Path) -> tuple[list[Path], Path]:
    paths = [*(sources or ()), target]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(
            "One log is given twice, so its rows would count double. With no earlier log, "
            "leave out --source."
        )
    return paths[:-1], target


def _report(
    out: Path,
    page_name: str,
    findings: "Findings",
    pictures: list[tuple[bytes, str]],
    inputs: list[str],
    written: dict[str, bytes],
) -> None:
    from jaxrl_transfer.offline.present.findings_page import page_bytes

    files.write(out, {page_name: page_bytes(findings, pictures, inputs), **written})
    _print(findings, inputs)
    print(f"\nWrote {out / page_name}, and beside it {', '.join(written)}.")


def _print(findings: "Findings", inputs: list[str]) -> None:
    from jaxrl_transfer.offline.present.findings_page import as_text

    print(*inputs, "", *findings.sentences, sep="\n")
    for title, _, table in findings.sections:
        if rows := len(table):
            part = f" (first {MOST_PRINTED_ROWS} of {rows:,})" if rows > MOST_PRINTED_ROWS else ""
            shown = as_text(table.head(MOST_PRINTED_ROWS))
            lines = shown.iloc[:, 0] if shown.shape[1] == 1 else [shown.to_string(index=False)]
            print(f"\n{title}{part}:", *lines, sep="\n")
