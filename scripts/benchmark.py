"""Measure speed beside the peers, in one run. Use an idle machine; docs/benchmarks.md explains."""

import argparse
from pathlib import Path

from bench.commands import print_commands
from bench.comparisons import print_comparisons
from bench.launch import CAN_PIN, launch
from bench.scaling import print_scaling

PARTS = ("peers", "commands", "scaling")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the oracle check and the main rows")
    parser.add_argument("--only", choices=PARTS, help="one part")
    parser.add_argument("--match", default="", help="only the rows whose name holds this text")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark"), help="for figures")
    options = parser.parse_args()

    machine = launch("ours", "machine", one_core=False)
    print(
        f"Devices: {', '.join(machine['devices'])}; {machine['cores']} cores; JAX {machine['jax']}."
    )
    if not CAN_PIN:
        print("This system cannot pin a process, so the one-core figures use every core.")
    error = launch("oracles", "check", one_core=False)["error"]
    print(f"Largest difference from the float64 oracles: {error:.1e}.")
    parts = [options.only] if options.only else PARTS[:1] if options.quick else PARTS
    if "peers" in parts:
        print_comparisons(options.quick, options.match)
    if "commands" in parts:
        print_commands(options.out, options.match)
    if "scaling" in parts:
        print_scaling(options.out / "scaling.png")


if __name__ == "__main__":
    main()
