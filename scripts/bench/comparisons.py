"""The speed table: each piece of work, beside its peers."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from functools import cache, partial

from bench.launch import launch, print_table

GRID = {"name": "trap-grid"}
BACKUP_FLOPS = 2 * 17 * 68 * 20  # one dense product for each of trap-grid's steps
HYSRL = {"episodes": 5000, "identification_scale": 2.5e-8, "samples": 2000}
IDENTIFYING_SHARE = 0.25
DQN_BATCH, DQN_UPDATES = 128, 32
DQN_FLOPS = 4 * 2 * DQN_BATCH * (4 * 64 + 64 * 64 + 64 * 2)  # two passes forward, two back
SMOOTH = {"length": 6, "variance": 4}


@dataclasses.dataclass
class Work:
    name: str
    arguments: dict
    peers: dict[str, Callable[[], dict]]
    flops: float | None = None
    quick: bool = False


def config(learner, seeds=64, task=GRID, top=None, **settings):
    return {"seeds": seeds, "task": task, "learners": {learner: settings}} | (top or {})


@cache
def _folder(arguments):
    """A compile cache for one piece of work: cold on one core, then reused on all."""
    return tempfile.TemporaryDirectory()


@cache
def _on_one_core(arguments, seconds):
    return launch(
        "ours", "sweep", seconds=seconds, cache=_folder(arguments).name, **json.loads(arguments)
    )


def works(seconds):
    def ours(**arguments):
        return partial(_on_one_core, json.dumps(arguments), seconds)

    def numba(name, **arguments):
        return partial(launch, "numba_loops", name, seconds=seconds, **arguments)

    def hysrl(seeds, scale=HYSRL["identification_scale"], **top):
        source = {"collect": "every-pair", "samples": HYSRL["samples"]}
        top = {"episodes": HYSRL["episodes"], "source": source} | top
        return config("hysrl", seeds, top=top, identification_scale=scale, least_source_count=1)

    bpi = {"config": config("bpi-ucbvi")}
    direct = partial(launch, "direct_jax", "bpi_ucbvi", seeds=64, seconds=seconds)
    peers = {"direct JAX vmap": direct, "Numba loop": numba("hysrl")}
    yield Work("bpi-ucbvi, 64 seeds", bpi, peers, 4 * BACKUP_FLOPS, quick=True)
    five = {"config": config("bpi-ucbvi", 5)}
    yield Work("bpi-ucbvi, 5 seeds", five, {"ours, 64 seeds": ours(**bpi)}, 4 * BACKUP_FLOPS)

    large = {"name": "random-mdp", "states": 500, "actions": 6, "successors": 3, "horizon": 20}
    peers = {"Numba loop": partial(launch, "numba_large", "bpi_ucbvi", seconds=seconds)}
    yield Work("bpi-ucbvi, 500 x 6", {"config": config("bpi-ucbvi", 2, large)}, peers, quick=True)

    whole, flops = {"config": hysrl(64), "grow": None}, (4 - 3 * IDENTIFYING_SHARE) * BACKUP_FLOPS
    yield Work("hysrl, 64 seeds", whole, {"Numba loop": numba("hysrl", **HYSRL)}, flops)
    five = {"config": hysrl(5), "grow": None}
    yield Work("hysrl, 5 seeds", five, {"ours, 64 seeds": ours(**whole)}, flops)
    switched = {"config": hysrl(16, scale=1e-9, batch_width=16), "grow": None}
    plain = ours(config=config("bpi-ucbvi", 16, top={"batch_width": 16}))
    yield Work("hysrl after its switch, vmap of 16", switched, {"bpi-ucbvi, vmap of 16": plain})

    rlberry = partial(launch, "peers", "rlberry_ucbvi", environment="rlberry", seconds=seconds)
    peers = {"rlberry": rlberry, "Numba loop": numba("ucbvi")}
    yield Work("ucbvi, 64 seeds", {"config": config("ucbvi")}, peers, BACKUP_FLOPS, quick=True)

    for learner in ("psrl", "adaptive"):
        top = {"source": {"collect": "every-pair", "samples": 100}}
        sampling = {"config": config(learner, 4, top=top)}
        yield Work(f"{learner}, 4 seeds", sampling, {}, quick=learner == "adaptive")
    kernel = config(
        "rwt-kernel",
        task={"name": "smooth-grid"},
        top={"episodes": 300, "source": {"collect": "uniform", "episodes": 1000}},
        kernel=[{"length": 1, "variance": 1}, SMOOTH],
        correction_kernel=SMOOTH,
        ridge=1,
        correction_ridge=1,
        ratio="one",
    )
    sklearn = partial(launch, "peers", "sklearn_rwt", episodes=300, source_episodes=1000)
    yield Work(
        "rwt-kernel, 300 episodes", {"config": kernel, "grow": "seeds"}, {"scikit-learn": sklearn}
    )

    dqn = config(
        "rwt-dqn",
        16,
        {"name": "gymnax", "id": "CartPole-v1", "horizon": DQN_UPDATES},
        {"episodes": 25},
        transfer="none",
        hidden=[64, 64],
        step_input=False,
        batch_size=DQN_BATCH,
        updates=DQN_UPDATES,
    )
    rejax = partial(
        launch,
        "peers",
        "rejax_dqn",
        environment="rejax",
        seconds=seconds,
        seeds=16,
        batch_size=DQN_BATCH,
    )
    arguments = {"config": dqn, "grow": None, "unit": DQN_UPDATES}
    yield Work("rwt-dqn, 16 seeds (updates)", arguments, {"rejax": rejax}, DQN_FLOPS)


def print_comparisons(quick, match=""):
    seconds = 0.7 if quick else 1.5
    limit = launch("direct_jax", "matmul", seconds=seconds)["rate"]
    print(f"One core multiplies matrices at {limit / 1e9:.1f} GFLOP/s.")
    header = ["Work", "One core, /s", "All, /s", "Cores busy", "Compile, s", "Peak MB", "Of limit"]
    chosen = [w for w in works(seconds) if (w.quick or not quick) and match in w.name]
    rows = (row for work in chosen for row in _rows(work, seconds, limit))
    print_table([*header, "Beside", "Its rate, /s", "Ratio"], rows)


def _rows(work, seconds, limit):
    one = _on_one_core(json.dumps(work.arguments), seconds)
    if "missing" in one:
        yield [work.name, f"missing: {one['missing']}", *[""] * 8]
        return
    every = launch(
        "ours",
        "sweep",
        one_core=False,
        cache=_folder(json.dumps(work.arguments)).name,
        seconds=seconds,
        **work.arguments,
    )
    row = [
        work.name,
        f"{one['rate']:,.0f}",
        f"{every['rate']:,.0f}",
        f"{every['cores_busy']:.1f}",
        f"{one['compile_seconds']:.1f}",
        f"{one['peak_mb']:,.0f}",
        f"{one['rate'] * work.flops / limit:.0%}" if work.flops else "",
    ]
    if not work.peers:
        yield [*row, "", "", ""]
    for name, measure in work.peers.items():
        peer = measure()
        if "missing" in peer:
            yield [*row, name, f"missing: {peer['missing']}", ""]
        else:
            yield [
                *row,
                name,
                f"{peer['rate']:,.0f}",
                f"{one['rate'] / peer['rate']:,.2f}",
            ]
        row = [""] * len(row)
