"""The `shift` and `fit` commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import pandas as pd

    from jaxrl_transfer.logs.log import Log

MOST_PRINTED_PAIRS = 20
FORMS = "CSV, Parquet, npz, or minari:ID."

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
ExactNames = Annotated[
    bool,
    typer.Option("--exact-names", help="Accept names such as Low and low, or 07 and 7, as two."),
]


def shift(
    source: Annotated[Path, typer.Argument(help=f"The earlier log: {FORMS}")],
    target: Annotated[Path, typer.Argument(help="The log of the system as it is now.")],
    out: Out,
    exact_names: ExactNames = False,
) -> None:
    """Compare two logs: which states and actions changed, and which need more data."""
    from jaxrl_transfer import offline
    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline import output, picture

    output.check_free(out, ["shift.csv", "shift.png"])
    table = offline.shift(*_read([source, target]), exact_names=exact_names)
    image = picture.png_bytes(picture.shift_figure(table))
    output.write_files(out, {"shift.csv": csv_bytes(table), "shift.png": image})

    counts = (f"{(table['verdict'] == x).sum():,} {x}" for x in ("changed", "same", "unsure"))
    print(f"Of {len(table):,} pairs: {', '.join(counts)}.")
    changed = table[table["verdict"] == "changed"].drop(columns="verdict")
    changed = changed.sort_values("distance", ascending=False, kind="stable")
    _print_table("Changed", changed, MOST_PRINTED_PAIRS)
    print(f"Wrote {out / 'shift.csv'} and {out / 'shift.png'}.")


def fit(
    source: Annotated[
        list[Path], typer.Option(metavar="LOG", help=f"An earlier log; repeat for more. {FORMS}")
    ],
    target: Annotated[
        Path, typer.Option(metavar="LOG", help="The log of the system as it is now.")
    ],
    horizon: Annotated[int, typer.Option(metavar="H", help="How many steps to plan for.")],
    out: Out,
    start: Annotated[
        str | None,
        typer.Option(metavar="STATE", help="The first state; else as in the logs' episodes."),
    ] = None,
    by_step: Annotated[
        bool, typer.Option("--by-step", help="Rewards or dynamics depend on the step.")
    ] = False,
    exact_names: ExactNames = False,
) -> None:
    """Find a policy for the target, its value, and where more data would help most."""
    from jaxrl_transfer import offline
    from jaxrl_transfer.core.tables import csv_bytes
    from jaxrl_transfer.offline import output

    names = ["policy.csv", "values.csv", "more-data.csv", "fit.json"]
    output.check_free(out, names)
    *sources, now = _read([*source, target])
    found = offline.fit(
        sources, now, horizon, start=start, by_step=by_step, exact_names=exact_names
    )
    summary = {"horizon": horizon, "start": start, "value": found.value, "interval": found.interval}
    contents = [*map(csv_bytes, (found.policy, found.values, found.more_data))]
    contents.append(f"{json.dumps(summary, indent=2)}\n".encode())
    output.write_files(out, dict(zip(names, contents, strict=True)))

    if found.interval is None:
        print("The logs have no episodes and --start is not given, so values are by state only.")
        _print_table("Values", found.values, MOST_PRINTED_PAIRS)
    else:
        low, high = found.interval
        print(f"Estimated value: {found.value:.4g} (95% interval {low:.4g} to {high:.4g}).")
    if len(found.dead_ends):
        print(
            f"States that the logs enter but never leave: {len(found.dead_ends):,}, most often "
            f"{str(found.dead_ends.index[0])!r}. Their actions and values are guesses. If the task "
            "ends there, say so in a column 'terminated'."
        )
    _print_table("More target data would help most at", found.more_data, 5)
    print(f"Wrote {', '.join(names)} in {out}.")


def _read(paths: list[Path]) -> list["Log"]:
    from jaxrl_transfer.core.runtime import cache_compiled_programs
    from jaxrl_transfer.logs.log import read_log

    cache_compiled_programs()
    logs = [read_log(path) for path in paths]
    for log in logs:
        ignored = f"; ignored columns {', '.join(map(repr, log.ignored))}" if log.ignored else ""
        print(f"Read {len(log):,} rows from {log.origin.name}{ignored}.", flush=True)
    return logs


def _print_table(title: str, table: "pd.DataFrame", most: int) -> None:
    if len(table):
        print(f"{title}{f' (first {most} of {len(table):,})' if len(table) > most else ''}:")
        print(table.head(most).to_string(index=False, float_format="{:.4g}".format))
