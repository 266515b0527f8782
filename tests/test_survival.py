"""Sweeps in real processes that are killed, interrupted, doubled, or spread over a cluster."""

import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import distributed
import pandas as pd
import pytest
from small_sweep import CONFIG, TEXT

from jaxrl_transfer import run_sweep
from jaxrl_transfer.sweep import workers

OPTIMISED = True
EPISODES = 400_000
# The real command, with its jobs and saves made frequent enough to be hit in a short test.
COMMAND = """
import sys
from jaxrl_transfer import cli
from jaxrl_transfer.report import page
from jaxrl_transfer.sweep import scheduler
from jaxrl_transfer.sweep import workers
scheduler.SAVE_SECONDS, workers.LocalWorkers.call_seconds = 0, 0.01
page.write_report = lambda *arguments: None
cli.main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def expected():
    return run_sweep(CONFIG | {"episodes": EPISODES}).curves


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "small.toml").write_text(TEXT.replace("= 40", f"= {EPISODES}"))
    processes = []

    def start(**environment):
        arguments = [sys.executable, "-c", COMMAND, "sweep", "small.toml", "--out", "out"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(
            subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | environment, **pipes)
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def wait_for_a_save(folder, process):
    since = time.time()
    while not any(path.stat().st_mtime > since for path in folder.rglob("*.safetensors")):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


def finish(process, folder, expected):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    curves = pd.read_parquet(folder / "out/curves.parquet")
    pd.testing.assert_frame_equal(curves, expected, check_exact=True)
    return output


def test_killed_and_interrupted_sweeps_end_with_the_same_table(launch, tmp_path, expected, request):
    moments, kills = random.Random(0), request.config.getoption("kills")
    for stop in [signal.SIGKILL] * kills + [signal.SIGINT]:
        process = launch()
        wait_for_a_save(tmp_path, process)
        time.sleep(moments.uniform(0, 0.3 / kills))
        process.send_signal(stop)
        assert process.wait() == (130 if stop == signal.SIGINT else -stop)
    assert "Run the same command" in process.stdout.read()
    assert "the rest were stored" in finish(launch(), tmp_path, expected)


def test_two_processes_share_a_folder(launch, tmp_path, expected):
    for process in [launch(), launch()]:
        finish(process, tmp_path, expected)


def test_four_devices_give_the_same_table(launch, tmp_path, expected):
    finish(launch(JAX_NUM_CPU_DEVICES="4"), tmp_path, expected)
    assert (tmp_path / "out/run.json").read_text().count('"cpu"') == 4


def test_a_cluster_that_loses_a_worker_gives_the_same_table(expected, monkeypatch):
    monkeypatch.setattr(workers.DaskWorkers, "call_seconds", 0.3)
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        processes=True,
        env={"JAX_ENABLE_X64": "1"},  # which must change nothing
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        victim, run, jobs = cluster.workers[0].pid, workers.DaskWorkers.run, itertools.count()

        def run_then_kill(self, *job):
            if next(jobs) == 10:
                threading.Timer(0.05, os.kill, (victim, signal.SIGKILL)).start()
            return run(self, *job)

        monkeypatch.setattr(workers.DaskWorkers, "run", run_then_kill)
        results = run_sweep(CONFIG | {"episodes": EPISODES}, scheduler=cluster.scheduler_address)
        assert cluster.workers[0].pid != victim
    pd.testing.assert_frame_equal(results.curves, expected, check_exact=True)
