"""The `shift`, `fit` and `evaluate` commands."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.files import check, write

if TYPE_CHECKING:
    from jaxrl_transfer.logs.log import Log
    from jaxrl_transfer.offline.wording import Findings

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
        help="Your header for a role: state, action, reward, cost, next_state, episode, step, "
        "date, terminated, truncated, done, weight or probability. ROLE= leaves one out.",
    ),
]
ByStep = Annotated[bool, typer.Option("--by-step", help="Rewards or dynamics depend on the step.")]
ExactNames = Annotated[
    bool,
    typer.Option("--exact-names", help="Accept names such as Low and low, or 07 and 7, as two."),
]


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
    check(out, ["shift.csv", "shift.png", "shift.html"])
    (*sources, now), inputs = _read(paths, _columns(column))

    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline import comparison, picture, wording

    table = comparison.shift(sources, now, exact_names=exact_names)
    pictures = picture.of_shift(table)
    files = {"shift.csv": csv_bytes(table), "shift.png": pictures[0][0]}
    _report(out, "shift.html", wording.of_shift(table), pictures, inputs, files)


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
    tables["more-data.csv"] = "more_data"
    check(out, [*tables, "fit.json", "fit.html", "agent.safetensors"])
    asked = _asked(horizon, discount, start, baseline, column, by_step, exact_names)
    (*sources, now), inputs = _read(_distinct(source, target), asked["columns"])

    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline import fitting, picture, wording

    found, compared_with = fitting.fit(sources, now, **asked), _compared_with(baseline)
    files = {name: csv_bytes(getattr(found, table)) for name, table in tables.items()}
    files["fit.json"] = _summary(found, asked)
    files["agent.safetensors"] = _saved_bytes(found.agent())
    findings, pictures = wording.of_fit(found, compared_with), picture.of_fit(found, compared_with)
    _report(out, "fit.html", findings, pictures, [*inputs, _objective(asked)], files)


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
        check(out, ["support.csv", "evaluate.json", "evaluate.html"])
    asked = _asked(horizon, discount, start, baseline, column, by_step, exact_names)
    (*sources, now), inputs = _read(_distinct(source, target), asked["columns"])

    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline import fitting, picture, wording

    found, compared_with = fitting.evaluate(policy, sources, now, **asked), _compared_with(baseline)
    findings = wording.of_evaluation(found, compared_with)
    if not out:
        _print(findings)
        return
    files = {"support.csv": csv_bytes(found.support), "evaluate.json": _summary(found, asked)}
    inputs += f"The policy is {policy}.", _objective(asked)
    _report(out, "evaluate.html", findings, picture.of_worth(found, compared_with), inputs, files)


def _columns(flags: list[str] | None) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for flag in flags or ():
        role, equals, names = flag.partition("=")
        if not equals:
            raise UserError(f"--column takes ROLE=NAME, such as state=stock, not {flag!r}.")
        role = role.strip().lower().replace("-", "_")
        # Only these roles take several, so the header of any other may hold a comma.
        several = role in ("state", "next_state", "action", "episode")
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
    """The arguments that `fit` and `evaluate` share, checked before any log is read."""
    from jaxrl_transfer.offline.question import Question

    question = Question.checked(horizon, discount, start, by_step)
    asked = {"baseline": baseline, "columns": _columns(column), "exact_names": exact_names}
    return vars(question) | {"discount": discount} | asked


def _objective(asked: dict[str, Any]) -> str:
    if asked["horizon"]:
        return f"A value is the total reward of {asked['horizon']:,} steps."
    return f"A value is the total reward for ever, discounted by {asked['discount']:g} a step."


def _compared_with(baseline: Path | None) -> str:
    return baseline.name if baseline else "current practice"


def _summary(found: Any, asked: dict[str, Any]) -> bytes:
    summary = {name: asked[name] for name in ("horizon", "discount", "start")}
    numbers = "gain gain_interval value interval baseline baseline_interval no_data source_only"
    summary |= {name: getattr(found, name) for name in numbers.split()}
    return f"{json.dumps(summary, indent=2)}\n".encode()


def _saved_bytes(agent: Any) -> bytes:
    """Written with the other results, so that an agent which has since learned is not replaced."""
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder, "agent.safetensors"))
        return path.read_bytes()


def _distinct(sources: list[Path] | None, target: Path) -> list[Path]:
    paths = [*(sources or ()), target]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(
            "One log is given twice, so its rows would count double. With no earlier log, "
            "leave out --source."
        )
    return paths


def _read(paths: list[Path], columns: dict[str, list[str]]) -> tuple[list["Log"], list[str]]:
    """The logs, and a line on each. JAX is loaded only after they have passed."""
    from jaxrl_transfer.logs.log import read_log

    logs, lines = [], []
    for path in paths:
        logs.append(log := read_log(path, columns))
        ignored = f"; ignored columns {', '.join(map(repr, log.ignored))}" if log.ignored else ""
        read = f"Read {len(log):,} rows from {log.origin.name}{ignored}."
        lines.append(" ".join([read, *log.notes]))
        print(lines[-1], flush=True)

    new = set(logs[-1].action.categories)
    for log in logs[:-1]:
        if (gone := set(log.action.categories) - new) and (come := new - {*log.action.categories}):
            lines.append(
                f"{log.origin.name} has the action {min(gone)!r} and the target does not, and the "
                f"reverse for {min(come)!r}. If one was renamed, spell them alike."
            )
            print(lines[-1], flush=True)

    from jaxrl_transfer.core.runtime import cache_compiled_programs

    cache_compiled_programs()
    return logs, lines


def _report(
    out: Path,
    page_name: str,
    findings: "Findings",
    pictures: list[tuple[bytes, str]],
    inputs: list[str],
    files: dict[str, bytes],
) -> None:
    from jaxrl_transfer.offline import page

    write(out, {page_name: page.page_bytes(findings, pictures, inputs), **files})
    _print(findings)
    print(f"\nWrote {out / page_name}, and beside it {', '.join(files)}.")


def _print(findings: "Findings") -> None:
    from jaxrl_transfer.offline.page import as_text

    print("", *findings.sentences, sep="\n")
    for title, _, table in findings.sections:
        if rows := len(table):
            part = f" (first {MOST_PRINTED_ROWS} of {rows:,})" if rows > MOST_PRINTED_ROWS else ""
            shown = as_text(table.head(MOST_PRINTED_ROWS)).to_string(index=False)
            print(f"\n{title}{part}:\n{shown}")
