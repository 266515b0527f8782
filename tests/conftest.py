import os
import shutil
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="SIGKILLs in the survival test")


def pytest_configure(config):
    # One compile cache for this test run and the processes that it starts, outside the user's own.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))

    from jaxrl_transfer import tune_cpu  # JAX reads the variable when it is imported

    tune_cpu()
    use_quicker_emitters()


def use_quicker_emitters():
    """Where JAX still has them, its older emitters halve the time of an unoptimised compile."""
    import jax
    from jax._src import compiler

    from jaxrl_transfer.core.runtime import compiler_options

    older, usual = {"xla_cpu_use_fusion_emitters": False}, compiler.get_compile_options
    if not older.keys() <= compiler_options().keys():
        return

    def options(*arguments, env_options_overrides=None, **more):
        if jax.config.read("jax_disable_most_optimizations"):
            env_options_overrides = older | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=env_options_overrides, **more)

    compiler.get_compile_options = options


@pytest.fixture(scope="module", autouse=True)
def quick_compiles(request):
    """Most programs here run for less time than optimising them would take.

    A module that sets OPTIMISED gets the code that users run.
    """
    import jax

    from jaxrl_transfer.sweep.program import forget_programs

    quick = not getattr(request.module, "OPTIMISED", False)
    if quick != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", quick)
        jax.clear_caches()
        forget_programs()
