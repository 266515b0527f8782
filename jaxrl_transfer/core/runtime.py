"""Process-wide JAX settings that suit long loops over small arrays. Never set on import."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])

traced_for = jax.make_user_context(None)
"""Inside `with traced_for(platform)`, only that platform's forms are traced, which saves time."""

_blas_owner = threading.Lock()

# XLA runs each operation of a loop as its own CPU kernel unless the loop touches fewer bytes than
# this, in which case it compiles the whole loop as one. The option exists only in XLA_FLAGS.
_WHOLE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"


def tune_cpu() -> None:
    """Compile whole loops as one kernel, and let threads run programs side by side.

    It takes effect only if called before JAX's first operation in this process.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_WHOLE_LOOPS}".strip()
    # Asynchronous dispatch queues all programs on one thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.cache
def compiler_options(platform: str = "cpu", trains_networks: bool = False) -> dict[str, Any]:
    """What the package's own programs are compiled with."""
    if platform != "cpu":
        # Every sum in a fixed order, and no kernel chosen by timing it, so that runs repeat.
        return {"xla_gpu_deterministic_ops": True}
    wanted = {
        # Leave only matrix products to YNNPACK, whose sums over short axes are many times slower.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors
        # Else two tables that are updated from each other are copied whole for every row.
        "xla_cpu_copy_insertion_use_region_analysis": True,
        # JAX 0.10's older emitters halve a compile, and only a network's training runs slower.
        "xla_cpu_use_fusion_emitters": trains_networks,
    }
    return {name: value for name, value in wanted.items() if _is_known_option(name, value)}


def _is_known_option(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:  # each release of XLA drops some
        return False
    return True


def in_32_bits(function: F) -> F:
    """Call `function` as if `jax_enable_x64` were off, with JAX arrays narrowed to match.

    Learners, their files and their random draws are all 32-bit, so no result depends on the flag.
    """

    def narrowed(leaf: Any) -> Any:
        wide = isinstance(leaf, jax.Array) and leaf.dtype in ("float64", "int64", "uint64")
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) if wide else leaf

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return function(*arguments, **named)
        with jax.enable_x64(False):
            arguments, named = jax.tree.map(narrowed, (arguments, named))
            return function(*arguments, **named)

    return cast(F, call)


def at_this_precision(function: F) -> F:
    """`function` with `jax_enable_x64` as it is now, for one that is called or traced later."""
    wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(wide):
            return function(*arguments)

    return cast(F, call)


@functools.cache
def jitted(function: Callable[..., Any], *static: str) -> Any:
    """32-bit `jax.jit` with the default device's options. It starts JAX, so call it on use."""
    platform = jax.default_backend()

    @functools.wraps(function)
    def traced(*arguments: Any, **named: Any) -> Any:
        with traced_for(platform):
            return function(*arguments, **named)

    compiled = jax.jit(traced, static_argnames=static, compiler_options=compiler_options(platform))
    call: Any = in_32_bits(compiled)
    call.eval_shape = in_32_bits(compiled.eval_shape)
    return call


def program(function: Callable[..., Any]) -> Callable[..., Any]:
    """As a decorator, `jitted` on first use. Only Python may call it, not another program."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return jitted(function)(*arguments)

    return call


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Our matrices are small, and more threads only spin.

    The limit is the whole process's, so only the first thread to come sets it and lifts it.
    """
    with contextlib.ExitStack() as held:
        if _blas_owner.acquire(blocking=False):
            held.callback(_blas_owner.release)
            held.enter_context(_blas_libraries().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _blas_libraries() -> Any:
    importlib.import_module("scipy.linalg")  # which loads the LAPACK that JAX calls
    return importlib.import_module("threadpoolctl").ThreadpoolController()


def cache_compiled_programs() -> Path:
    """Keep compiled programs between invocations, in the user's cache unless JAX has a place."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxrl-transfer"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return Path(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]
