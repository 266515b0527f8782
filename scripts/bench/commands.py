"""Whole commands on all cores, from launch to report."""

import shutil
import tempfile
import time
from pathlib import Path

from bench.launch import launch, print_table

LARGE = """
episodes = 1000
task.name = "trap-grid"
learners.bpi-ucbvi = {}
[grid]
"task.success" = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
"learners.bpi-ucbvi.bonus_scale" = [1e-6, 2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3]
"""


def print_commands(keep, match=""):
    """The sweeps' reports are copied into the folder `keep`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "large.toml").write_text(LARGE)
        large = str(folder / "large.toml")
        # Each has a new results folder, and only a second run finds its programs in the cache.
        commands = [
            ("quickstart", "a", ["quickstart"]),
            ("quickstart, second run", "a", ["quickstart"]),
            ("hysrl-learning-curve", "b", ["hysrl-learning-curve"]),
            ("hysrl-wrong-beta", "b", ["hysrl-wrong-beta"]),
            ("1,000 lanes", "c", [large, "--set=seeds=10"]),
            ("10,000 lanes", "d", [large, "--set=seeds=100"]),
        ]

        def row(title, cache, arguments):
            result = launch(
                "ours",
                "command",
                one_core=False,
                cache=folder / cache,
                arguments=[*arguments, f"--out={folder / title}"],
                launched=time.time(),
            )
            ignore = shutil.ignore_patterns("*-store")
            shutil.copytree(folder / title, keep / title, ignore=ignore, dirs_exist_ok=True)
            return [
                title,
                f"{result['seconds']:.0f}",
                f"{result['first_job_seconds']:.1f}",
                f"{result['compiles']}",
                f"{result['outside_share']:.0%}",
                f"{result['peak_mb']:,.0f}",
            ]

        header = [
            "Sweep",
            "Seconds",
            "First job done, s",
            "Programs",
            "Outside the loop",
            "Peak MB",
        ]
        print_table(header, (row(*command) for command in commands if match in command[0]))
