"""Where jobs run: threads on this machine's cores or devices, or a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import importlib.metadata
import os
import queue
import time
from pathlib import Path
from typing import Any, Protocol

import jax
import threadpoolctl

from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.core.runtime import tune_cpu
from jaxrl_transfer.sweep.program import Job, Outcome, work

_LIBRARIES = ("jaxrl-transfer", "jax", "jaxlib", "flax", "optax", "numpy", "pandas")


@dataclasses.dataclass(frozen=True)
class Machine:
    """Attributes:
    memory: Bytes that its programs may use: each device's on an accelerator, else the host's.
    """

    platform: str
    devices: list[str]
    cores: int
    memory: int
    versions: dict[str, str]

    @classmethod
    def here(cls) -> "Machine":
        tune_cpu()
        devices = jax.local_devices()
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
            host = min(host, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        # A cluster's scheduler grants cores by affinity, which macOS does not have.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return cls(
            devices[0].platform,
            [device.device_kind for device in devices],
            cores or 1,
            (devices[0].memory_stats() or {}).get("bytes_limit", host),
            {name: importlib.metadata.version(name) for name in _LIBRARIES},
        )


class Workers(Protocol):
    """Attributes:
    call_seconds: How long one job should take: long beside its overhead, short beside a minute.
    """

    machine: Machine
    call_seconds: float

    def count(self) -> int:
        """How many jobs can run at once, now."""

    def limit(self, job_bytes: int) -> None:
        """Run no more jobs of this size at once than memory holds."""

    def submit(self, job: Job) -> concurrent.futures.Future[Outcome]: ...

    def outcome(self, future: concurrent.futures.Future[Outcome]) -> Outcome: ...

    def close(self) -> None:
        """Stop without waiting for running jobs."""


class LocalWorkers:
    """A thread for each core or accelerator. Compiled code runs without Python's lock."""

    call_seconds = 1.0

    def __init__(self) -> None:
        self.machine = machine = Machine.here()
        on_cpu = machine.platform == "cpu"
        self._resize(max(len(machine.devices), machine.cores if on_cpu else 1))
        # Every core has a job, so the threads of the LAPACK that JAX calls would only fight them.
        importlib.import_module("scipy.linalg")  # which loads it
        self._lapack_limit = threadpoolctl.threadpool_limits(1, "blas")

    def count(self) -> int:
        return self._count

    def limit(self, job_bytes: int) -> None:
        if self.machine.platform == "cpu":
            self._resize(max(1, min(self._count, self.machine.memory // (2 * job_bytes))))

    def submit(self, job: Job) -> concurrent.futures.Future[Outcome]:
        return self._threads.submit(self._work, job)

    def outcome(self, future: concurrent.futures.Future[Outcome]) -> Outcome:
        return future.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._lapack_limit.restore_original_limits()

    def _resize(self, count: int) -> None:
        self._count = count
        self._threads = concurrent.futures.ThreadPoolExecutor(count)
        self._free_devices: queue.SimpleQueue[int] = queue.SimpleQueue()
        for thread in range(count):
            self._free_devices.put(thread % len(self.machine.devices))

    def _work(self, job: Job) -> Outcome:
        device = self._free_devices.get()
        try:
            return work(job, device)
        finally:
            self._free_devices.put(device)


class DaskWorkers:
    """An existing cluster. Jobs carry their own inputs and state, so no file system is shared."""

    call_seconds = 10.0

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
        self._executor = self._client.get_executor(pure=False)
        self._counted = -float("inf"), 1
        self.machine = self.outcome(self._executor.submit(Machine.here))
        theirs, ours = (m.versions["jaxrl-transfer"] for m in (self.machine, Machine.here()))
        if theirs != ours:
            self.close()
            raise UserError(f"The workers have jaxrl-transfer {theirs}, and this machine {ours}.")

    def count(self) -> int:
        if time.monotonic() - self._counted[0] > self.call_seconds:  # workers come and go
            self._counted = time.monotonic(), max(1, sum(self._client.nthreads().values()))
        return self._counted[1]

    def limit(self, job_bytes: int) -> None:
        """The cluster's owner sets its threads and memory."""

    def submit(self, job: Job) -> concurrent.futures.Future[Outcome]:
        return self._executor.submit(_work_remotely, job)

    def outcome(self, future: concurrent.futures.Future[Any]) -> Any:
        try:
            return future.result()
        except Exception as error:  # Dask has many ways to fail, and the traceback is far away
            raise UserError(
                f"A job failed on the cluster: {error!r}. Run the same command to go on."
            ) from error

    def close(self) -> None:
        self._client.close()


def _work_remotely(job: Job) -> Outcome:
    tune_cpu()
    return work(job)
