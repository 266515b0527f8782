"""Compiled programs: made once in a process, and for built-in code not traced again in the next."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_transfer.core import files, storage
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.core.runtime import compiler_options
from jaxrl_transfer.core.settings import fields_of
from jaxrl_transfer.sweep.tracing import Facts, Signature, Step, Tracer, Variant, shapes_of

_TRACING = threading.RLock()
_PROGRAMS: dict[Variant, "Program"] = {}
_COMPILED: dict[tuple[Any, Any], Any] = {}
"""By a program's content and device, so that tracing again need not mean compiling again."""
_TRACED_LIBRARIES = {"chex", "flax", "gymnax", "jax", "jaxlib", "numpy", "optax"}


class Program:
    """A variant's steps. Creating one is free; asking anything of it traces or reads the cache.

    Attributes:
        cache: Where traces are kept. Only for a process that never changes the package's code.
    """

    cache: Path | None = None

    def __init__(self, variant: Variant) -> None:
        self.variant, self._tracer = variant, Tracer(variant, self._row_shapes)
        self._locks = {step: threading.Lock() for step in ("collect", "start", "advance", "room")}
        self._executables: dict[tuple[str, Any], Any] = {}
        self._function = functools.cache(self._load_function)

    @functools.cached_property
    def facts(self) -> Facts:
        return Facts(**self._known("facts", lambda: dataclasses.asdict(self._tracer.facts())))

    @functools.cached_property
    def source_identity(self) -> tuple[str | None, list[int]]:
        """`Facts.code` and `Facts.used` of collecting."""
        return self._known("source", lambda: self._tracer.identity("collect"))

    @functools.cached_property
    def loop_code(self) -> str | None:
        return self._known("loop", lambda: self._tracer.identity("advance"))[0]

    @property
    def state_shapes(self) -> dict[str, Any]:
        return self._function("advance")[1][1]

    def arguments(self, lanes: Sequence[list[Any]]) -> list[np.ndarray]:
        """The leaves of a batch, from each lane's. The last lane is repeated to fill the width."""
        full = [*lanes, *[lanes[-1]] * (self.variant.width - len(lanes))]
        columns = zip(zip(*full, strict=True), self.variant.by_lane, strict=True)
        return [np.array(column) if own else column[0] for column, own in columns]

    def lower(self, step: Step, device: Any, only_room: bool = False) -> Any:
        """With `only_room`, just the slots that `start` needs, which is quick to compile."""
        function, arguments, _, _ = self._function(step)
        chosen = (lambda *arguments: function(*arguments)[1]) if only_room else function

        def named(*arguments: Any) -> Any:
            return chosen(*arguments)

        named.__name__ = "room" if only_room else step
        sharding = jax.sharding.make_single_device_sharding(device)
        return jax.jit(named).lower(*shapes_of(arguments, sharding))

    def executable(self, step: Step, device: Any, only_room: bool = False) -> Any:
        """Compiled on first use. Threads that arrive together compile it once."""
        name = "room" if only_room else step
        if (name, device) not in self._executables:
            with self._locks[name]:
                key = (self._function(step)[3], name), device
                if key not in _COMPILED:
                    lowered = self.lower(step, device, only_room)
                    trains = step == "advance" and self._run.learner.trains_networks
                    options = compiler_options(self.variant.platform, trains)
                    _COMPILED[key] = lowered.compile(options)
                self._executables[name, device] = _COMPILED[key]
        return self._executables[name, device]

    @property
    def _run(self) -> Any:
        """The run's classes and static settings, with numbers for leaves."""
        signature = self.variant.signature
        return jax.tree.unflatten(signature.structure, range(len(signature.leaves)))

    def _row_shapes(self) -> dict[str, Any]:
        collector = self.variant.collector
        return program_for(collector)._function("collect")[2] if collector else {}

    def _load_function(self, step: Step) -> tuple[Any, Any, Any, object]:
        """The step, the shapes that go in and out, and a key that only equal programs share."""
        with _TRACING:
            if (content := self._read(step)) is not None:
                exported: Any = jax.export.deserialize(bytearray(content))
            elif (exported := self._tracer.export(step)) is None:
                outputs = shapes_of(self._tracer.trace(step).out_info)
                return *self._tracer.function(step), outputs, object()
            elif self._folder:
                self._write(step, bytes(exported.serialize()))
        arguments = jax.tree.unflatten(exported.in_tree, shapes_of(exported.in_avals))[0]
        outputs = jax.tree.unflatten(exported.out_tree, shapes_of(exported.out_avals))
        code = hashlib.sha256(exported.mlir_module_serialized).digest()
        key = code, exported.in_tree, exported.in_avals, exported.module_kept_var_idx
        return exported.call, arguments, outputs, key

    def _known(self, name: str, find: Callable[[], Any]) -> Any:
        with _TRACING:
            if (content := self._read(name)) is None:
                self._write(name, content := json.dumps(find()).encode())
        return json.loads(content)

    @functools.cached_property
    def _folder(self) -> Path | None:
        variant, signature, run = self.variant, self.variant.signature, self._run
        if self.cache is None or not is_built_in(run):
            return None
        text = repr((_installation(), run, signature.leaves, sorted(variant.own_arrays)))
        text += f"{variant.platform} {variant.width} {variant.capacity}"
        return self.cache / hashlib.sha256(text.encode()).hexdigest()[:32]

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(storage.DamagedFileError):
            if self._folder and (path := self._folder / name).exists():
                return storage.load(path)[0]["content"].tobytes()
        return None

    def _write(self, name: str, content: bytes) -> None:
        with contextlib.suppress(UserError):  # a cache that cannot be written is no harm
            if self._folder:
                files.make_folder(self._folder)
                storage.save(self._folder / name, {"content": np.frombuffer(content, np.uint8)}, {})


def program_for(variant: Variant) -> Program:
    return _PROGRAMS.get(variant) or _PROGRAMS.setdefault(variant, Program(variant))


def code_as_run(signature: Signature, platform: str, width: int, capacity: int) -> str | None:
    """A hash of the forms that a lone lane's first program on a CPU does not show; else None."""
    variant = Variant(signature, platform, min(width, 2), capacity=capacity)
    return None if variant == Variant(signature) else program_for(variant).loop_code


def forget_traces() -> None:
    """Trace everything again, so that code which has changed since is seen."""
    _PROGRAMS.clear()


def forget_programs() -> None:
    forget_traces()
    _COMPILED.clear()


def compiled_programs(step: Step = "advance") -> list[Any]:
    return [compiled for ((_, name), _), compiled in _COMPILED.items() if name == step]


def is_built_in(node: Any) -> bool:
    """Whether a tree of settings holds only this package's classes and plain values."""
    if isinstance(node, PyTree):
        inside = type(node).__module__.startswith("jaxrl_transfer.")
        return inside and is_built_in([getattr(node, f.name) for f in fields_of(type(node))])
    if isinstance(node, tuple | list | dict):
        return all(map(is_built_in, node.values() if isinstance(node, dict) else node))
    return node is None or isinstance(node, int | float | str | np.ndarray | jax.Array)


@functools.cache
def _installation() -> str:
    """A hash of all that tracing built-in classes depends on."""
    found = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        found.update(path.read_bytes())
    for name in sorted(_TRACED_LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.update(importlib.metadata.version(name).encode())
    found.update(repr(sorted(jax.config.values.items())).encode())
    return found.hexdigest()
