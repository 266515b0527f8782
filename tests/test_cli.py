import shutil
import subprocess
import sys

import pytest
from small_sweep import TEXT

from jaxrl_transfer import cli
from jaxrl_transfer.core import catalog
from jaxrl_transfer.sweep import document, program, tracing


@pytest.fixture(autouse=True)
def in_a_folder_with_a_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(TEXT)
    monkeypatch.setattr(program.Program, "cache", None)  # which the command sets


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(list(arguments))
    return stop.value.code, "".join(capsys.readouterr())


def test_a_sweep_and_its_report(capsys, tmp_path):
    (tmp_path / "small.toml").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    status, output = command(capsys, "sweep", "small.toml", "--set", "report.metrics=['gap']")
    assert status == 0 and "results/small/report.html" in output and "reward-free" in output
    folder = tmp_path / "results/small"
    page = (folder / "report.html").read_text()
    (folder / "report.html").unlink()
    assert command(capsys, "report", str(folder))[0] == 0
    assert (folder / "report.html").read_text() == page
    assert (folder / "summary.csv").read_text().startswith("learner,seeds,optimal_value,value,")
    assert {path.name for path in (folder / "figures").iterdir()} == {
        "curves-gap.png",
        "curves-gap.pdf",
    }


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("episode=5", "Did you mean 'episodes'"),
        ("task.name=trapgrid", "Did you mean 'trap-grid'"),
        ("task.gap=0.7", "task.gap must be at most 0.5, not 0.7"),
        ("task.gap=nan", "task.gap must be finite"),
        ("task.gap=true", "task.gap must be a number"),
        ("task.states=2.5", "task.states must be a whole number"),
        ("task=3", "task must be a table"),
        ("learners.hysrll={}", "Did you mean 'hysrl'"),
        ("learners.hysrl.Delta=0.1", "Did you mean 'delta'"),
        ("learners.x=1", "learners.x must be a table"),
        ("learners={}", "no learners"),
        ("seeds=[1, 1]", "twice"),
        ("seeds=[4294967303]", "seeds must be finite and within"),
        ("seeds=0", "at least 1"),
        ("seeds=2000000000", "2,000,000,000 runs (cells x seeds); the limit is 1,000,000"),
        ("episodes=2000000000", "steps that one run can count"),
        ("baseline=rewardfree", "Did you mean 'reward-free'"),
        ("source.episodes=5", "either collect or logs"),
        ("source.collect=uniform", "source.episodes is required"),
        ("grid.task.gap=0.1", "needs a list"),
        ("grid.task.gap=[0.1, 0.1]", "twice"),
        ("grid.learners.nobody.delta=[0.1]", "Unknown learner in the key"),
        ("grid.task.gap=[0.1", "not a TOML value"),
        ("seeds.first=1", "not a table"),
        ("source={collect='uniform', episodes=-1}", "at least 0"),
        ("cases.a.task.name=chain", "Every case has its own task"),
        ("seeds", "KEY=VALUE"),
        (
            "tune={seeds=[2], 'learners.reward-free.delta'=[0.1]}",
            "overlap the reported seeds, at 2",
        ),
        ("tune={seeds=2, 'learners.reward-free.dleta'=[0.1]}", "Did you mean 'delta'"),
        ("tune={seeds=2, 'task.gap'=[0.1]}", "Unknown key 'task.gap' in [tune]"),
        ("tune={seeds=2, metric='loss'}", "tune.metric"),
        ("task={name='hard-mdp', states=1000000, actions=500, horizon=10000}", "The limit is"),
        ("task={name='trap-grid', traps=[[4, 0]]}", "outside a grid of size 4"),
        ("task={name='arrays', target='none.npz', horizon=2}", "none.npz"),
    ],
)
def test_mistakes_are_named_before_any_compile(capsys, monkeypatch, tmp_path, assignment, message):
    monkeypatch.delattr(program.Program, "executable")
    status, output = command(capsys, "sweep", "small.toml", "--set", assignment)
    assert status == 2 and message in output
    assert not (tmp_path / "results").exists()


def test_a_plugin_brings_its_learners_and_sources(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_method.py").write_text("""
import jaxrl_transfer as jt
from jaxrl_transfer.learners.hysrl.reward_free import RewardFree

class MyRLExplorer(RewardFree): ...

class NoRows(jt.Source):
    def collect(self, key, sources):
        return jt.Transitions.empty(sources.spec, (1, 1))
""")
    arguments = ["sweep", "small.toml", "--dry-run", "--set=source.collect=no-rows"]
    arguments.append("--set=learners.my-rl-explorer={}")
    assert command(capsys, *arguments)[0] == 2
    status, output = command(capsys, *arguments, "--plugin", "my_method")
    assert status == 0 and "cells 2" in output
    assert "no such module" in command(capsys, *arguments, "--plugin", "other.py")[1]


def test_a_second_process_need_not_trace(capsys, monkeypatch):
    monkeypatch.setattr("jaxrl_transfer.report.page.write_report", lambda *arguments: None)
    first = command(capsys, "sweep", "small.toml", "--out", "out")
    shutil.rmtree("out")
    program.forget_programs()
    monkeypatch.delattr(tracing.Tracer, "trace")
    second = command(capsys, "sweep", "small.toml", "--out", "out")
    assert second[0] == 0 and second[1].splitlines()[:3] == first[1].splitlines()[:3]


def test_a_huge_grid_is_refused_with_its_size(capsys):
    axes = [f"--set=grid.task.{key}={list(range(1000))}" for key in ("gap", "states", "actions")]
    assert "1,000,000,000 cells; the limit is" in command(capsys, "sweep", "small.toml", *axes)[1]


def test_bad_files_and_folders(capsys, tmp_path):
    (tmp_path / "broken.toml").write_text("seeds = = 1")
    (tmp_path / "wide.toml").write_text(TEXT, encoding="utf-16")
    for arguments, message in [
        (["sweep", "quickstrat"], "Did you mean 'quickstart'"),
        (["sweep", "missing.toml"], "Cannot read missing.toml"),
        (["sweep", "broken.toml"], "line 1"),
        (["sweep", "wide.toml"], "Save it as UTF-8"),
        (["sweep", "small.toml", "--out", "."], "holds other files"),
        (["sweep", "small.toml", "--out", "wide.toml"], "Cannot use wide.toml"),
        (["report", "."], "holds no finished sweep"),
    ]:
        status, output = command(capsys, *arguments)
        assert status == 2 and message in output
    assert len(list(tmp_path.iterdir())) == 3


def test_a_dry_run_writes_nothing(capsys, tmp_path):
    status, output = command(
        capsys, "sweep", "small.toml", "--dry-run", "--set=grid.task.states=[2, 3]"
    )
    assert status == 0 and "cells 2, lanes 6, compiles 2" in output and "estimated memory" in output
    assert not (tmp_path / "results").exists()


def test_setting_a_grid_key_takes_it_off_the_grid():
    changed = document.apply_overrides({"grid": {"task": {"gap": [1, 2]}}}, {"task.gap": 3})
    assert changed == {"grid": {}, "task": {"gap": 3}}


def test_list_shows_every_name_with_its_settings(capsys):
    status, output = command(capsys, "list")
    assert status == 0 and "bonus_scale = 0.002" in output
    assert all(
        f"  {name} " in output for name in (*document.PRESETS, *catalog.TASKS, *catalog.LEARNERS)
    )


def test_imports_are_light_and_start_nothing():
    code = """
import sys
import jaxrl_transfer, jaxrl_transfer.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in jaxrl_transfer.__all__:
    getattr(jaxrl_transfer, name)
assert not {"pandas", "matplotlib"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # raises if a backend has started
"""
    subprocess.run([sys.executable, "-c", code], check=True)
