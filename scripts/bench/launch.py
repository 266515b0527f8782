"""Run each measurement in a fresh process, so that none inherits another's memory or compiles."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CAN_PIN = hasattr(os, "sched_setaffinity")


def launch(module, name, *, one_core=True, environment=None, cache=None, root=ROOT, **arguments):
    """`environment` names a peer's own virtual environment, `.venv-NAME`.

    `root` holds the package to measure. Another than ours gets the last core, so both can run.
    """
    python = ROOT / f".venv-{environment}/bin/python" if environment else Path(sys.executable)
    if not python.exists():
        return {"missing": environment}
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'scripts'}{os.pathsep}{root}"}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    if cache:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    if one_core:
        variables |= {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}

    def pin():
        os.sched_setaffinity(0, [(min if root == ROOT else max)(os.sched_getaffinity(0))])

    process = subprocess.run(
        [python, "-P", "-m", f"bench.{module}", name, json.dumps(arguments)],
        env=variables,
        preexec_fn=pin if one_core and CAN_PIN else None,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"{module}.{name} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def print_table(header, rows):
    """Markdown, a row at a time, since each takes a while to measure."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
