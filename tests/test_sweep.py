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
from jaxrl_transfer.learners.hysrl.reward_free import RewardFree
from jaxrl_transfer.loop.rollout import Stream, stream_key
from jaxrl_transfer.report import page
from jaxrl_transfer.report.folder import STORE
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.sweep import api, jobs, plan, program, store, workers
from jaxrl_transfer.sweep.plugins import Classes


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda results, folder: None)


def sweep(out=None, config=CONFIG, **overrides):
    """The curves, and how many episodes were computed and not found in the store."""
    with api.prepared(config, out, overrides) as planned:
        return planned.run().curves, planned.computed_episodes


def run_files(folder):
    return sorted((folder / STORE).glob("runs/*.safetensors"))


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
    for seeds in (1, 2, 3):
        first, _ = sweep(tmp_path, seeds=seeds)
    cut, flipped, _ = run_files(tmp_path)
    cut.write_bytes(cut.read_bytes()[:200])
    content = bytearray(flipped.read_bytes())
    content[-40] ^= 1
    flipped.write_bytes(content)
    again, computed = sweep(tmp_path)
    assert computed == 80
    pd.testing.assert_frame_equal(again, first)
    (tmp_path / "curves.parquet").write_bytes(b"PAR1")
    with pytest.raises(UserError, match="Run its sweep again"):
        Results.read(tmp_path)


@pytest.mark.parametrize("version", [2, storage.FORMAT_VERSION])
def test_no_damaged_byte_of_a_header_is_served_or_raises(tmp_path, monkeypatch, version):
    scores = {"episode": np.array([[5]], np.int32)}
    record = store.Record([("cell", 0)], [5], "cpu", 1, 8, 5, {}, scores, {"x": np.ones((1, 2))})
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", version)
        store.RunStore(tmp_path).write([record])
    [path] = tmp_path.iterdir()
    good = path.read_bytes()

    def served():
        runs = store.RunStore(tmp_path)
        assert all(
            entry.header == record.header | {"lanes": [["cell", 0]]}
            for entry, _ in runs.places.get(("cell", 0), ())
        )
        assert set(runs.places) <= {("cell", 0)}
        return runs.furthest(("cell", 0), (5,), lambda entry: True)

    assert served()
    for at in range(len(good)):
        for bit in range(8):
            path.write_bytes(good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])
            assert not served(), (at, bit)


def test_a_damaged_run_and_its_source_are_computed_again(tmp_path):
    config = CONFIG | {"source": {"collect": "uniform", "episodes": 2}}
    config |= {
        "task": {"name": "chain", "states": 2, "horizon": 2},
        "learners": {"source-policy": {}},
    }
    first, _ = sweep(tmp_path, config)
    good = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    assert {path.parent.name for path in good} == {"runs", "sources"}
    version = b'":"%d"' % storage.FORMAT_VERSION
    for damage in ((b'"format":"', b'"formau":"'), (b"lanes", b"laner"), (version, b'":"9"')):
        for path in [*tmp_path.rglob("*.safetensors")]:
            path.unlink()
        for path, content in good.items():
            path.write_bytes(content.replace(*damage))
        again, computed = sweep(tmp_path, config)
        assert computed == 120 and again.equals(first)


def test_a_sweep_keeps_edited_tables_and_clears_partial_files(tmp_path, caplog):
    first, _ = sweep(tmp_path)
    mine = ["summary.csv", "curves.parquet", "trials.parquet", "run.json"]
    for name in mine:
        (tmp_path / name).write_text(name)
    (tmp_path / STORE / "runs" / f".{'0' * 32}.partial").write_text("half")
    assert sweep(tmp_path)[1] == 0 and Results.read(tmp_path).curves.equals(first)
    kept = ["summary.csv", "curves.edited.parquet", "trials.parquet", "run.edited.json"]
    assert [(tmp_path / name).read_text() for name in kept] == mine
    assert all(name in caplog.text for name in ("summary.new.csv", *kept[1::2]))
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("newer", ["run", "tables"])
def test_a_newer_format_is_refused_by_name_and_left_alone(tmp_path, monkeypatch, newer):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 9)
        sweep(tmp_path)
    [path] = run_files(tmp_path)
    (tmp_path / "run.json" if newer == "run" else path).unlink()
    path = path if newer == "run" else tmp_path / "run.json"
    before = path.read_bytes()
    with pytest.raises(UserError, match=f"{path.name} has format 9"):
        sweep(tmp_path)
    assert path.read_bytes() == before


def test_a_full_disk_is_a_clear_error_that_spoils_nothing(tmp_path, monkeypatch):
    first, _ = sweep(tmp_path)

    def full(partial, path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        with pytest.raises(UserError, match="No space left"):
            sweep(tmp_path, seeds=4)
    assert not list(tmp_path.rglob("*.partial"))
    pd.testing.assert_frame_equal(Results.read(tmp_path).curves, first)


def test_width_follows_the_work_and_stored_lanes_keep_theirs(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "place_lanes", lambda lanes, size, pools: (pools[0], lanes))
    first, _ = sweep(tmp_path, seeds=2)
    with api.prepared(CONFIG, tmp_path, {"seeds": 7, "episodes": 80}) as planned:
        assert [(x.width, x.first_episode) for x in planned.plan.batches] == [(2, 40), (5, 0)]
        more = planned.run().curves
    assert len(run_files(tmp_path)) == 3
    np.testing.assert_allclose(
        more["regret"], sweep(seeds=7, episodes=80, batch_width=1)[0]["regret"], 1e-5
    )
    assert (
        more.query("seed < 2 and episode == 40")["regret"].tolist()
        == first["regret"][3::4].tolist()
    )


def test_only_a_batch_that_pays_goes_to_an_accelerator_and_it_fits():
    card, cpu = workers.Pool("cuda", ["card"], 1, 10**9), workers.Pool("cpu", ["cpu"], 2, 10**9)
    found = [plan.place_lanes(lanes, 50_000, [card, cpu]) for lanes in (64, 4096, 10_001)]
    assert found == [(cpu, 1), (card, 4096), (card, 5001)]
    assert plan.place_lanes(5, 50_000, [card]) == (card, 5)


def test_an_accelerators_batch_fits_storage_at_its_largest(monkeypatch):
    pools = [workers.Pool("cuda", ["card"], 1, 2**30)]
    monkeypatch.setattr(workers, "local_pools", lambda: pools)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [])
    config = CONFIG | {"seeds": 10_000, "task": {"name": "hard-mdp", "states": 2000}}
    widths = []
    for episodes in (10, 10_000):
        with api.prepared(config | {"episodes": episodes}) as planned:
            widths.append(planned.plan.batches[0].width)
    assert widths[0] > 1.5 * widths[1]


def test_tasks_of_one_shape_share_a_batch_and_learners_share_source_data(tmp_path, monkeypatch):
    def case(reward):
        path = tmp_path / f"{reward}.npz"
        np.savez(path, transitions=np.ones((1, 2, 1)), rewards=[[0, reward]], start=[1])
        return {"task": {"name": "arrays", "target": path, "sources": [path], "horizon": 2}}

    config = {
        "seeds": 2,
        "episodes": 2,
        "batch_width": 5,
        "cases": {"low": case(1), "high": case(3)},
        "source": {"collect": "uniform", "episodes": 9},
        "learners": {"source-policy": {}, "longer": {"name": "source-policy", "episodes": 3}},
    }
    collected, collect = [], jobs.collect
    monkeypatch.setattr(jobs, "collect", lambda *job: collected.append(1) or collect(*job))
    with api.prepared(config, tmp_path / "out") as planned:
        assert len(planned.plan.batches) == 2 and plan.count_compiles(planned.plan.batches) == (
            1,
            1,
        )
        assert planned.run().summary["value"].tolist() == [2, 2, 6, 6]
    assert sweep(tmp_path / "out", config, checkpoints=[1])[1] == 0
    assert sweep(tmp_path / "out", config, episodes=1)[1] == 4
    assert len(collected) == 1


def test_logs_that_print_alike_are_not_one_source():
    def log(better):
        rows = pd.DataFrame({"state": 0, "action": [0, 1] * 100, "reward": 0, "next_state": 0})
        rows.loc[20:180, "reward"] = (rows["action"] == better).astype(int)
        return rows

    assert repr(log(0)) == repr(log(1))
    config = {
        "seeds": 1,
        "episodes": 1,
        "task": {"name": "chain", "states": 2, "horizon": 1},
        "cases": {f"better-{x}": {"source": {"logs": [log(x)]}} for x in (0, 1)},
        "learners": {"source-policy": {}},
    }
    assert run_sweep(config).summary["value"].tolist() == pytest.approx([0.05, 0])


def test_edited_built_in_code_is_not_served_old_results(tmp_path, monkeypatch):
    first, _ = sweep(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(RewardFree, "act", lambda self, key, state, obs, h: 0 * obs)
        edited, computed = sweep(tmp_path)
    assert computed == 120 and not edited["regret"].equals(first["regret"])
    assert sweep(tmp_path)[1] == 0


def test_a_new_setting_at_its_default_orphans_nothing(tmp_path):
    class Later(RewardFree):
        mode: str = jt.setting("plain", doc="Chooses a code path.", static=True)
        extra: float = jt.setting(0.5, doc="Read on the other path only.")

    sweep(tmp_path)
    with api.prepared(CONFIG, tmp_path, classes=Classes({"reward-free": Later})) as planned:
        assert not planned.plan.batches


def test_every_version_behind_a_table_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "local_versions", lambda: {"jax": "0.0.1"})
        sweep(tmp_path, seeds=1)
    sweep(tmp_path)
    versions = json.loads((tmp_path / "run.json").read_text())["versions"]
    assert versions["jax"] == f"0.0.1, {jax.__version__}"


def test_a_worker_with_other_code_or_another_jax_is_refused():
    with api.prepared(CONFIG) as planned:
        variant, versions = planned.plan.batches[0].variant, planned.workers.versions
    for theirs, message in (
        (versions, "version of the code"),
        (versions | {"jax": "1"}, "has jax"),
    ):
        with pytest.raises(UserError, match=message):
            workers._run_remotely(workers._Job(jobs.start, theirs, "other", variant, ()), [])


def test_a_callback_gets_every_row_once():
    parts = []
    curves = run_sweep(CONFIG | {"episodes": 200, "checkpoints": 100}, callback=parts.append).curves
    arrived = pd.concat(parts).sort_values(["seed", "episode"], ignore_index=True)
    assert len(parts) > 3
    pd.testing.assert_frame_equal(arrived, curves)


def test_a_stored_run_becomes_an_agent(tmp_path):
    sweep(tmp_path, grid={"task.gap": [0.1, 0.3]})
    results = jt.load_results(tmp_path)
    agent = results.agent("reward-free", 2, {"task.gap": 0.3})
    target, _ = jt.make_task("hard-mdp", horizon=4, gap=0.3).build(stream_key(2, Stream.TASK))
    policy = jnp.array([[agent.recommend(state, h) for state in range(6)] for h in range(4)])
    assert target.value(policy) == pytest.approx(results.curves["value"].iloc[-1])
    assert (agent.seed, agent.episodes, agent.state.model.visits.sum()) == (2, 40, 160)
    for arguments, message in (((2,), "has 2 cells"), ((3, {"task.gap": 0.3}), "seed 3")):
        with pytest.raises(UserError, match=message):
            results.agent("reward-free", *arguments)


def test_storage_that_grows_drops_no_sample(tmp_path):
    task = {"name": "random-mdp", "states": 80, "actions": 2, "successors": 80, "horizon": 8}
    curves, _ = sweep(tmp_path, task=task, seeds=1, episodes=1200)
    [path] = run_files(tmp_path)
    arrays, header = storage.load(path)
    assert header["capacity"] > jt.Spec(1, 1).capacity
    assert arrays["state.state.model.moves"].sum() == 9600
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
    assert len(run_files(tmp_path)) == 2


def test_a_setting_that_moves_between_steps_is_a_change(tmp_path):
    def starting_at(name):
        class Counting(constant_learner(0)["mine"]):
            other: float = 5.0

            def init(self, key, spec, sources):
                return jnp.float32(getattr(self, name))

            def update(self, key, state, episode):
                return state + self.divisor * self.other

            def diagnostics(self, key, state):
                return {"total": state}

        config = CONFIG | {"seeds": 1, "learners": {"mine": {}}}
        return run_sweep(config, tmp_path, learners={"mine": Counting}).curves["total"].iloc[-1]

    assert [starting_at("divisor"), starting_at("other")] == [201, 205]


def test_an_agent_of_your_own_class_keeps_the_runs_mask_and_settings(tmp_path):
    class Masked(jt.Task):
        def build(self, key):
            return jt.TabularMDP.create(1, 0, np.ones((1, 2, 1)), 0.0, [1], allowed=[[0, 1]]), None

    class Heeding(constant_learner(1)["mine"]):
        heeds_allowed = True

    config = CONFIG | {"task": {"name": "masked"}, "learners": {"mine": {"divisor": 4}}}
    results = run_sweep(config, tmp_path, learners={"mine": Heeding}, tasks={"masked": Masked})
    agent = results.agent("mine", 0, learner=Heeding())
    assert agent.learner.divisor == 4 and agent.spec.allowed.tolist() == [[False, True]]


def test_an_edited_host_callback_is_not_served_old_results(tmp_path):
    chosen = [0]

    class Asking(constant_learner(0)["mine"]):
        def act(self, key, state, obs, h):
            return jax.pure_callback(lambda obs: np.int32(chosen[0]), obs, obs)

    regrets = []
    for chosen[0] in (0, 1):
        config = CONFIG | {"seeds": 1, "learners": {"mine": {}}}
        regrets.append(run_sweep(config, tmp_path, learners={"mine": Asking}).summary["regret"][0])
    assert regrets[0] != regrets[1]


def test_library_calls_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_sweep(CONFIG)
    assert not list(tmp_path.iterdir())
