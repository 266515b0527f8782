"""Measure speed beside the peers, in one run. Use an idle machine; docs/benchmarks.md explains."""

import argparse
from pathlib import Path

from bench.accelerator import print_accelerator
from bench.comparisons import print_comparisons
from bench.interfaces import print_interfaces
from bench.kernels import print_kernels
from bench.launch import CAN_PIN, launch
from bench.live_agent import print_live_agent
from bench.scaling import print_scaling
from bench.sizes import print_sizes

PARTS = ("peers", "sizes", "kernels", "interfaces", "live", "scaling", "gpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the oracle check and the main rows")
    parser.add_argument("--only", choices=PARTS, help="one part")
    parser.add_argument("--match", default="", help="only the rows whose name holds this text")
    parser.add_argument("--against", type=Path, help="another checkout, to compare sizes with")
    options = parser.parse_args()

    machine = launch("ours", "machine", one_core=False)
    print(f"Devices: {', '.join(machine['pools'])}; JAX {machine['jax']}.")
    if not CAN_PIN:
        print("This system cannot pin a process, so the one-core figures use every core.")
    error = launch("oracles", "check", one_core=False)["error"]
    print(f"Largest difference from the float64 oracles: {error:.1e}.")
    parts = [options.only] if options.only else PARTS[:1] if options.quick else PARTS
    if "peers" in parts:
        print_comparisons(options.quick, options.match)
    if "sizes" in parts:
        print_sizes(options.match, options.against and options.against.resolve())
    if "kernels" in parts:
        print_kernels()
    if "interfaces" in parts:
        print_interfaces(options.match)
    if "live" in parts:
        print_live_agent()
    if "scaling" in parts:
        print_scaling()
    if "gpu" in parts and machine["has_accelerator"]:
        print_accelerator(options.match)


if __name__ == "__main__":
    main()
