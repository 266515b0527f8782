"""Where jobs run: this machine's cores and accelerators, or a Dask cluster."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.core.runtime import in_32_bits, one_blas_thread, tune_cpu
from jaxrl_transfer.sweep import jobs
from jaxrl_transfer.sweep.program import forget_traces, program_for
from jaxrl_transfer.sweep.tracing import Variant

_LIBRARIES = ("jaxrl-transfer", "jax", "jaxlib", "flax", "optax", "numpy", "pandas")
_MUST_MATCH = ("jaxrl-transfer", "jax", "jaxlib")


@dataclasses.dataclass(frozen=True)
class Pool:
    """Devices of one kind.

    Attributes:
        platform: As in `Variant`.
        jobs: How many they run at once.
        memory: Bytes that programs may use: each device's on an accelerator, else the host's.
    """

    platform: str
    devices: list[str]
    jobs: int
    memory: int

    @property
    def name(self) -> str:
        count = f"{self.jobs} x " if self.jobs > 1 else ""
        cores = f"{self.jobs} CPU core{'s' * (self.jobs > 1)}"
        return cores if self.platform == "cpu" else f"{count}{self.devices[0]}"


def local_pools() -> list[Pool]:
    """JAX's default devices first, then the CPU if that is another kind."""
    tune_cpu()
    pools = []
    for name in dict.fromkeys([jax.export.default_export_platform(), "cpu"]):
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            devices = jax.local_devices(backend=name)
            count = max(len(devices), _cores() if name == "cpu" else 1)
            memory = (devices[0].memory_stats() or {}).get("bytes_limit") or _host_memory()
            pools.append(Pool(name, [device.device_kind for device in devices], count, memory))
    return pools


def local_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **libraries}


class Workers(Protocol):
    """Attributes:
    call_seconds: How long one job should take: long beside its overhead, short beside a minute.
    share_memory: Whether jobs run in this process, with its memory and its compiled programs.
    """

    pools: list[Pool]
    versions: dict[str, str]
    call_seconds: float
    share_memory: bool

    def threads(self, pool: Pool) -> int:
        """How many batches to have under way there, now."""

    def place(self, leaves: list[np.ndarray], platform: str, thread: int) -> list[Any]:
        """A batch's inputs, where its jobs will find them."""

    def run(
        self, job: Callable[..., Any], thread: int, leaves: list[Any], variant: Variant, *more: Any
    ) -> Any:
        """`job(device, leaves, variant, *more)`. It blocks, so each batch has a thread."""

    def close(self) -> None: ...


class LocalWorkers:
    """Jobs run on the calling thread. Compiled code runs without Python's lock."""

    call_seconds, share_memory = 1.0, True

    def __init__(self) -> None:
        self.pools, self.versions = local_pools(), local_versions()
        self._devices = {p.platform: jax.local_devices(backend=p.platform) for p in self.pools}
        # Every core has a job, so the threads of the LAPACK that JAX calls would only fight them.
        self._held = contextlib.ExitStack()
        self._held.enter_context(one_blas_thread())

    def threads(self, pool: Pool) -> int:
        # One more on a CPU, since a batch may be waiting for another's compile or source data.
        return pool.jobs + (pool.platform == "cpu" and pool.jobs > 1)

    def place(self, leaves: list[np.ndarray], platform: str, thread: int) -> list[Any]:
        return (
            leaves if platform == "cpu" else jax.device_put(leaves, self._device(platform, thread))
        )

    def run(
        self, job: Callable[..., Any], thread: int, leaves: list[Any], variant: Variant, *more: Any
    ) -> Any:
        return job(self._device(variant.platform, thread), leaves, variant, *more)

    def close(self) -> None:
        self._held.close()

    def _device(self, platform: str, thread: int) -> Any:
        return self._devices[platform][thread % len(self._devices[platform])]


class DaskWorkers:
    """An existing cluster. Jobs carry their own state, so no file system is shared."""

    call_seconds, share_memory = 10.0, False
    LEAST_SHARED_BYTES = 2**12

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("dask") from None
        if not address.strip():  # with no address, Dask would start a cluster of its own
            raise UserError("--scheduler needs an address such as tcp://127.0.0.1:8786.")
        try:
            self._client: Any = distributed.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
        self._counted, self._ours = (-float("inf"), 1), local_versions()
        self._shared: dict[int, Any] = {}
        self._sharing = threading.Lock()
        try:
            pool, self.versions = self._call(_describe_worker, self._ours)
        except UserError:
            self.close()
            raise
        self.pools = [dataclasses.replace(pool, jobs=self._worker_threads())]

    def threads(self, pool: Pool) -> int:
        return 2 * self._worker_threads()  # so that no worker waits for this machine

    def place(self, leaves: list[np.ndarray], platform: str, thread: int) -> list[Any]:
        with self._sharing:
            return [self._share(x) if x.nbytes >= self.LEAST_SHARED_BYTES else x for x in leaves]

    def run(
        self, job: Callable[..., Any], thread: int, leaves: list[Any], variant: Variant, *more: Any
    ) -> Any:
        content = job, self._ours, _code(job, variant), variant, more
        return self._call(_run_remotely, _Job(*content), leaves)

    def close(self) -> None:
        self._client.close()

    def _share(self, array: np.ndarray) -> Any:
        """A task, and not scattered data, so that it outlives the worker that holds it."""
        if id(array) not in self._shared:
            self._shared[id(array)] = self._client.submit(np.asarray, array.copy(), pure=False)
            weakref.finalize(array, self._shared.pop, id(array))
        return self._shared[id(array)]

    def _worker_threads(self) -> int:
        if time.monotonic() - self._counted[0] > self.call_seconds:  # workers come and go
            self._counted = time.monotonic(), max(1, sum(self._client.nthreads().values()))
        return self._counted[1]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._client.submit(function, *arguments, pure=False).result()
        except UserError:
            raise
        except Exception as error:  # Dask has many ways to fail, and the traceback is far away
            raise UserError(
                f"A job failed on the cluster: {error!r}. Run the same command to go on."
            ) from error


class _Job:
    """Not a dataclass or a tuple, which Dask would search for futures, leaf by leaf."""

    def __init__(self, *content: Any) -> None:
        self.content = content


def _describe_worker(expected: dict[str, str]) -> tuple[Pool, dict[str, str]]:
    return local_pools()[0], _checked_versions(expected)


def _checked_versions(expected: dict[str, str]) -> dict[str, str]:
    found = local_versions()
    for name in _MUST_MATCH:
        if found[name] != expected[name]:
            raise UserError(
                f"A worker has {name} {found[name]}, and this machine {expected[name]}. "
                "Install the same on both."
            )
    return found


def _code(job: Callable[..., Any], variant: Variant) -> str | None:
    program = program_for(Variant(variant.signature))
    return program.source_identity[0] if job is jobs.collect else program.facts.code


@in_32_bits
def _run_remotely(job: _Job, leaves: list[Any]) -> Any:
    function, versions, code, variant, more = job.content
    tune_cpu()
    _checked_versions(versions)  # of every job, since workers may join at any time

    if _code(function, variant) != code:
        forget_traces()
        if _code(function, variant) != code:
            raise UserError("A worker has another version of the code of this sweep. Restart it.")
    return function(jax.local_devices()[0], leaves, variant, *more)


def _cores() -> int:
    # A cluster's scheduler grants cores by affinity, which macOS does not have.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
