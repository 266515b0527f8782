"""How the time and memory of a sweep grow, on one core."""

import tempfile

from bench.comparisons import config
from bench.launch import launch, print_table

SOURCE = {"collect": "every-pair", "samples": 5}


def _config(seeds=2, episodes=300, sources=1, states=16):
    task = {"name": "trap-grid", "size": round(states**0.5), "source_success": [0.95] * sources}
    return config("adaptive", seeds, task, {"episodes": episodes, "source": SOURCE})


AXES = {
    "seeds": [2, 16, 64],
    "episodes": [300, 3000, 12_000],
    "sources": [1, 8],
    "states": [16, 100, 400, 4096],
}


def print_scaling(figure_path):
    points = {axis: [] for axis in AXES}

    def rows(cache):
        for axis, sizes in AXES.items():
            for size in sizes:
                sweep = _config(**{axis: size})
                result = launch("ours", "sweep", cache=cache, config=sweep, seconds=0, grow=None)
                seconds = sweep["seeds"] * sweep["episodes"] / result["rate"]
                points[axis].append((size, seconds, result["program_mb"]))
                yield [axis, f"{size:,}", f"{seconds:.3g}", f"{result['program_mb']:.3g}"]

    with tempfile.TemporaryDirectory() as cache:  # compiles are not what is measured here
        print_table(["Grown", "To", "Seconds", "Program MB"], rows(cache))
    draw(points, figure_path)


def draw(points, figure_path):
    from matplotlib.figure import Figure

    figure = Figure((10, 4.4), layout="constrained")
    panels = figure.subplots(2, len(AXES), sharex="col", sharey="row")
    for column, (axis, measured) in zip(panels.T, points.items(), strict=True):
        sizes, *costs = zip(*measured, strict=True)
        for axes, cost in zip(column, costs, strict=True):
            axes.loglog(sizes, cost, "o-", color="#0072B2", label="adaptive on trap-grid")
            linear = [cost[0] * size / sizes[0] for size in sizes]
            axes.loglog(sizes, linear, ":", color="0.4", label="linear growth")
        column[1].set_xlabel(axis)
        column[1].set_xticks(sizes, [f"{size:,}" for size in sizes])
        column[1].set_xticks([], minor=True)
    panels[0, 0].set_ylabel("seconds on one core")
    panels[1, 0].set_ylabel("program memory, MB")
    panels[0, 0].legend(frameon=False, fontsize="small")
    figure_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(figure_path, dpi=110)
    print(f"\nFigure: {figure_path}")
