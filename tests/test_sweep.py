import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from small_sweep import CONFIG

import jaxrl_transfer as jt
from jaxrl_transfer import UserError, run_sweep
from jaxrl_transfer.core import storage
from jaxrl_transfer.report import page
from jaxrl_transfer.report.folder import STORE
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.sweep import api, plan, program, workers


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda results, folder: None)


def sweep(out=None, config=CONFIG, **overrides):
    """The curves, and how many episodes were computed and not found in the store."""
    with api.prepared(config, out, overrides) as planned:
        return planned.run().curves, planned.computed_episodes


def test_a_lane_is_the_traceable_run():
    results = run_sweep(CONFIG)
    learner, task = (
        jt.make_learner("reward-free", reachability=0),
        jt.make_task("hard-mdp", horizon=4),
    )
    _, curve = jt.run(learner, task, seed=2, episodes=40, checkpoints=4)
    lane = results.curves.query("seed == 2")
    assert list(lane)[:8] == [
        "learner",
        "seed",
        "episode",
        "samples",
        "return",
        "value",
        "regret",
        "gap",
    ]
    for name in ("episode", "samples", "return", "value", "regret", "gap"):
        np.testing.assert_allclose(lane[name], curve[name], rtol=1e-5, atol=1e-6)


def test_a_grid_over_rates_and_budgets_compiles_once():
    program.forget_programs()
    compiled = []

    def listen(event, seconds, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    grid = {
        "task.gap": [0.1, 0.3],
        "learners.reward-free.bonus_scale": [1e-6, 1],
        "episodes": [5, 9],
    }
    curves, _ = sweep(grid=grid)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert sum("advance" in name for name in compiled) == 1
    assert curves.groupby(list(grid)).ngroups == 8
    assert curves.groupby("task.gap")["optimal_value"].mean().is_monotonic_increasing


def test_a_learners_grid_key_multiplies_only_its_cells():
    overrides = {"learners.other.name": "reward-free", "grid.learners.other.delta": [0.1, 0.2]}
    summary = run_sweep(CONFIG, overrides=overrides | {"learners.other.episodes": 7}).summary
    assert summary["learner"].tolist() == ["reward-free", "other", "other"]
    np.testing.assert_array_equal(summary["learners.other.delta"], [np.nan, 0.1, 0.2])


def test_only_what_is_new_is_computed_and_nothing_is_lost(tmp_path):
    first, computed = sweep(tmp_path)
    assert computed == 120
    assert sweep(tmp_path, seeds=5)[1] == 80
    assert sweep(tmp_path, grid={"task.gap": [0.1, 0.2]})[1] == 120
    assert sweep(tmp_path, **{"learners.reward-free.delta": 0.2})[1] == 120
    assert sweep(tmp_path, checkpoints=[3, 20])[1] == 120
    longer, computed = sweep(tmp_path, episodes=80)
    assert computed == 120
    pd.testing.assert_frame_equal(longer, sweep(episodes=80)[0], check_exact=True)
    again, computed = sweep(tmp_path)
    assert computed == 0
    pd.testing.assert_frame_equal(again, first, check_exact=True)
    pd.testing.assert_frame_equal(Results.read(tmp_path).curves, first)


def test_any_rise_in_episodes_continues_the_run(tmp_path):
    sweep(tmp_path)
    longer, computed = sweep(tmp_path, episodes=52)
    assert computed == 3 * 12
    assert longer["episode"].unique().tolist() == [10, 30, 40, 52]
    pd.testing.assert_frame_equal(longer, sweep(episodes=52, checkpoints=[10, 30, 40])[0])
    pd.testing.assert_frame_equal(longer, sweep(tmp_path, episodes=52)[0])
    wider, _ = sweep(tmp_path, episodes=52, grid={"task.gap": [0.3, 0.1]})
    assert wider["episode"].nunique() == 4


def test_a_worker_with_other_code_is_refused():
    with api.prepared(CONFIG) as planned:
        [cell] = planned.plan.cells
    with pytest.raises(UserError, match="another version"):
        program.work(program.Job([cell.run], None, 1024, 0, 1, [1], code_digest="other"))


def test_an_accelerators_batch_fits_storage_at_its_largest(monkeypatch):
    card = workers.Machine("gpu", ["card"], 1, 2**32, {})
    monkeypatch.setattr(workers.Machine, "here", lambda: card)
    config = CONFIG | {"seeds": 10_000, "task": {"name": "hard-mdp", "states": 400}}
    widths = []
    for episodes in (10, 10_000):
        with api.prepared(config | {"episodes": episodes}) as planned:
            widths.append(planned.plan.cells[0].width)
    assert widths[0] > 4 * widths[1]


def test_more_checkpoints_than_one_call_holds():
    dense, sparse = (sweep(episodes=200, checkpoints=count)[0] for count in (200, 2))
    assert dense["episode"].tolist() == list(range(1, 201)) * 3
    np.testing.assert_array_equal(dense.query("episode % 100 == 0")["regret"], sparse["regret"])
    np.testing.assert_allclose(dense["return"].to_numpy().reshape(6, 100).mean(1), sparse["return"])


def test_an_input_file_is_known_by_its_content(tmp_path):
    def attempt(name, reward):
        np.savez(tmp_path / name, transitions=np.ones((1, 2, 1)), rewards=[[0, reward]], start=[1])
        task = {"name": "arrays", "target": tmp_path / name, "horizon": 2}
        curves, computed = sweep(tmp_path / "out", task=task)
        return curves["optimal_value"][0], computed

    assert [attempt("a.npz", 1), attempt("a.npz", 3), attempt("b.npz", 1)] == [
        (2, 120),
        (6, 120),
        (2, 0),
    ]


def test_damaged_files_are_recomputed(tmp_path):
    first, _ = sweep(tmp_path)
    cut, flipped, _ = sorted((tmp_path / STORE).glob("*/*.safetensors"))
    cut.write_bytes(cut.read_bytes()[:200])
    content = bytearray(flipped.read_bytes())
    content[-40] ^= 1
    flipped.write_bytes(content)
    (cut.parent / "cell.json").write_text("{")
    again, computed = sweep(tmp_path)
    assert computed == 80
    pd.testing.assert_frame_equal(again, first)
    (tmp_path / "curves.parquet").write_bytes(b"PAR1")
    with pytest.raises(UserError, match="Run its sweep again"):
        Results.read(tmp_path)


def test_a_full_disk_is_a_clear_error_that_spoils_nothing(tmp_path, monkeypatch):
    first, _ = sweep(tmp_path)

    def full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(UserError, match="No space left"):
            sweep(tmp_path, seeds=4)
    assert not list(tmp_path.rglob("*.partial"))
    pd.testing.assert_frame_equal(Results.read(tmp_path).curves, first)


def test_batches_are_padded_and_keep_their_width(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "automatic_width", lambda *arguments: 2)
    first, _ = sweep(tmp_path, grid={"task.gap": [0.1, 0.3]})
    monkeypatch.setattr(plan, "automatic_width", lambda *arguments: 7)
    more, computed = sweep(tmp_path, seeds=4, grid={"task.gap": [0.1, 0.3]})
    assert computed == 80 and json.loads((tmp_path / "run.json").read_text())["batch_width"] == 2
    pd.testing.assert_frame_equal(more.query("seed < 3").reset_index(drop=True), first)
    lone, _ = sweep(batch_width=1, grid={"task.gap": [0.1, 0.3]})
    np.testing.assert_allclose(first["regret"], lone["regret"], rtol=1e-5)


def test_an_accelerator_gets_equal_batches_that_fit():
    machine = workers.Machine("gpu", ["card"], 4, 1000, {})
    assert [plan.automatic_width(machine, lanes, 10) for lanes in (7, 50, 51, 10**4)] == [
        7,
        50,
        26,
        50,
    ]


def test_storage_that_grows_drops_no_sample(tmp_path):
    task = {"name": "hard-mdp", "states": 400, "horizon": 4}
    curves, _ = sweep(tmp_path, task=task, seeds=1, episodes=1200)
    [path] = (tmp_path / STORE).glob("*/*.safetensors")
    arrays, header = storage.load(path)
    assert header["capacity"] > jt.Spec(1, 1).capacity
    assert arrays["state.state.model.moves"].sum() == 4800
    learner = jt.make_learner("reward-free", reachability=0)
    _, whole = jt.run(learner, jt.make_task(task.pop("name"), **task), episodes=1200, checkpoints=4)
    np.testing.assert_allclose(curves["regret"], whole["regret"], rtol=1e-6)


def constant_learner(action):
    class Constant(jt.Learner):
        divisor: float = jt.setting(1.0, doc="At 0, the state turns non-finite.")

        def init(self, key, spec, sources):
            return jnp.zeros(())

        def act(self, key, state, obs, h):
            return action

        def update(self, key, state, episode):
            return state + 1 / self.divisor

        def recommend(self, state):
            return lambda obs, h: jnp.int32(action)

    return {"mine": Constant}


def test_failed_runs_are_reported_and_never_averaged():
    config = CONFIG | {"learners": {"mine": {}}, "grid": {"learners.mine.divisor": [1, 0]}}
    summary = run_sweep(config, learners=constant_learner(0)).summary
    assert summary["seeds"].tolist() == [3, 0] and summary["failed"].tolist() == [0, 3]
    assert summary["value"].isna().tolist() == [False, True]
    assert run_sweep(config, learners=constant_learner(9)).summary["failed"].tolist() == [3, 3]


def test_a_state_outside_the_spec_fails_the_run():
    class Counter(jt.Env):
        spec = jt.Spec(horizon=4, num_actions=1, num_states=3)

        def reset(self, key):
            return jnp.int32(0), jnp.int32(0)

        def step(self, key, state, action, h):
            return state + 1, state + 1, 1.0, False

    class Count(jt.Task):
        def build(self, key):
            return Counter(), None

    assert jt.run(constant_learner(0)["mine"](), Count(), episodes=1)[1]["failed"].all()


def test_a_change_in_a_users_code_is_not_served_old_results(tmp_path):
    config = CONFIG | {"learners": {"mine": {}}}
    first, second, _ = (
        run_sweep(config, tmp_path, learners=constant_learner(a)) for a in (0, 1, 0)
    )
    assert not first.curves["value"].equals(second.curves["value"])
    assert len(list((tmp_path / STORE).iterdir())) == 2


def test_library_calls_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_sweep(CONFIG)
    assert not list(tmp_path.iterdir())
