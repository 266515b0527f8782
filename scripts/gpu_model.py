"""Model a sweep's speed on an H100, with no card: compile its programs and count their work.

    pip install ".[cuda]"
    python scripts/gpu_model.py quickstart --lanes 16384

The counts are the compiler's. The rate is a model, not a measurement: see docs/benchmarks.md.
"""

import argparse
import os
import time

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
from jax.experimental import topologies

from bench.hlo import episode_costs
from bench.launch import print_table
from jaxrl_transfer.core.runtime import compiler_options
from jaxrl_transfer.sweep import api, document
from jaxrl_transfer.sweep.program import program_for
from jaxrl_transfer.sweep.tracing import Variant

CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
}


def described_card():
    """A device that XLA can compile for, and that nothing can run on."""
    sizes = " ".join(f"{name}: {size}" for name, size in CARD.items())
    description = (
        f"gpu_device_info {{ {sizes} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    jax.devices()  # loads the CUDA plugin
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology="1x1x1"
    ).devices[0]


def rows(cells, lanes):
    card = described_card()
    # Choosing among Triton's matrix products needs a real card, so they are left to cuBLAS.
    options = compiler_options("cuda") | {"xla_gpu_enable_triton_gemm": False}
    for cell in {cell.signature: cell for cell in reversed(cells)}.values():
        variant = Variant(cell.signature, "cuda", lanes, capacity=cell.capacities[0])
        began = time.process_time()
        compiled = program_for(variant).lower("advance", card).compile(options)
        seconds = time.process_time() - began
        costs = episode_costs(compiled.as_text())
        for number, cost in enumerate(costs, 1):
            yield [
                cell.cell.label + f", loop {number}" * (len(costs) > 1),
                f"{cost.kernels:,}",
                f"{cost.waits}",
                f"{cost.open_loops}",
                f"{cost.bytes / lanes / 1e3:,.0f}",
                f"{lanes / cost.seconds:,.0f}",
                f"{seconds:.0f}",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="a preset's name or a TOML file")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--lanes", type=int, default=16_384)
    options = parser.parse_args()
    overrides = dict(map(document.parse_assignment, options.set))
    header = ["Learner", "Kernels", "Waits", "Loops of unknown length", "KB a lane"]
    with api.prepared(options.config, overrides=overrides) as planned:
        found = rows(planned.plan.cells, options.lanes)
        print_table([*header, "Modelled episodes a second", "Compile, CPU-s"], found)


if __name__ == "__main__":
    main()
