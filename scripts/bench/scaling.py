"""How the time and memory of a sweep grow when one size is ten times the usual, on one core."""

from bench.comparisons import config
from bench.launch import launch, print_table

USUAL = {"seeds": 2, "episodes": 300, "states": 100, "actions": 4, "horizon": 15, "sources": 2}
USUAL["source episodes"] = 200


def _measure(sizes):
    task = {name: sizes[name] for name in ("states", "actions", "horizon", "sources")}
    source = {"collect": "uniform", "episodes": sizes["source episodes"]}
    top = {"episodes": sizes["episodes"], "source": source}
    sweep = config("adaptive", sizes["seeds"], {"name": "random-mdp", **task}, top)
    result = launch("ours", "sweep", config=sweep, seconds=0, grow=None, tries=2)
    return sizes["seeds"] * sizes["episodes"] / result["rate"], result["program_mb"]


def print_scaling():
    usual = _measure(USUAL)

    def row(name):
        grown = _measure(USUAL | {name: 10 * USUAL[name]})
        ratios = (f"{new / old:.1f}" for new, old in zip(grown, usual, strict=True))
        return [name, f"{USUAL[name]:,}", *ratios]

    print_table(["Ten times the", "From", "Time", "Program's memory"], map(row, USUAL))
