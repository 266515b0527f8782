"""The tabular learners on tasks of users' size, on one core, beside another checkout if given."""

import concurrent.futures

from bench.comparisons import config
from bench.launch import ROOT, launch, print_table


def _random(states, actions, successors=3, horizon=20):
    sizes = {"states": states, "actions": actions, "successors": successors, "horizon": horizon}
    return {"name": "random-mdp", **sizes}


def _gymnasium(name, **target):
    return {"name": "gymnasium", "id": name, "horizon": 50, "target": target, "sources": [{}]}


TASKS = {  # each with its episodes, which are fixed since a plan may cost more as edges are seen
    "200 x 6": (_random(200, 6), 2000),
    "500 x 6": (_random(500, 6), 2000),
    "5,000 x 6": (_random(5000, 6), 500),
    "Taxi": (_gymnasium("Taxi-v4", is_rainy=True), 1000),
    "ICU-Sepsis": (_gymnasium("Sepsis/ICU-Sepsis-v2"), 300),
    "100 x 4, dense": (_random(100, 4, successors=100), 1000),
    "100 x 4, horizon 200": (_random(100, 4, horizon=200), 1000),
    "100 x 50": (_random(100, 50), 1000),
}
SOURCE = {"collect": "uniform", "episodes": 1000}
"""Of `adaptive`. The others have none."""


def _row(learner, size, roots):
    task, episodes = TASKS[size]
    top = {"episodes": episodes} | ({"source": SOURCE} if learner == "adaptive" else {})
    work = {"config": config(learner, 1, task, top), "seconds": 0, "grow": None, "tries": 2}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        ours, *others = threads.map(lambda root: launch("ours", "sweep", root=root, **work), roots)
    if "missing" in ours:
        return [f"`{learner}`", size, f"missing: {ours['missing']}"]
    figures = f"{ours['rate']:,.0f}", f"{ours['compile_seconds']:.0f}", f"{ours['program_mb']:.0f}"
    ratios = (ours[key] / x[key] for x in others for key in ("rate", "compile_seconds"))
    return [f"`{learner}`", size, *figures, *(f"{ratio:.2f}" for ratio in ratios)]


def print_sizes(match, against):
    roots = [ROOT, against] if against else [ROOT]
    work = [(learner, size) for learner in ("ucbvi", "psrl", "adaptive") for size in TASKS]
    header = ["Learner", "Task", "Episodes a second", "Compile, s", "Program, MB"]
    header += ["Rate over the other's", "Compile over the other's"] if against else []
    print_table(header, (_row(*each, roots) for each in work if match in " ".join(each)))
