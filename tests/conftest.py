import os
import shutil
import tempfile


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="SIGKILLs in the survival test")


def pytest_configure(config):
    # One compile cache for this test run and the processes that it starts, outside the user's own.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))

    from jaxrl_transfer import tune_cpu  # JAX reads the variable when it is imported

    tune_cpu()
