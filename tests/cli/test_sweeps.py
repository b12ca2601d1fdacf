import json
import threading
import time

import pytest
import yaml

from specflow.base.hardware import Gpu, gpus
from specflow.chat.row_warnings import RowWarning
from specflow.cli import sweep_devices as devices
from specflow.flow.results import Results
from tests.reporting.offline_runs import OfflineRun
from tests.support import Run, Started, assert_all_end, cli, family

PARALLEL = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def jobs(sweep):
    return [Run(0, "", path) for path in sorted(sweep.folder.glob("[0-9]*"))]


def ranking(sweep):
    return json.loads((sweep.folder / "ranking.json").read_text())


@pytest.mark.full
def test_parallel_jobs_with_and_without_a_failure(tmp_path):
    def sweep(first_rate):
        rates = f"train.lr={first_rate},1e-2"
        return cli(tmp_path, "-m", "+experiment=debug", "train.epochs=1", rates, *PARALLEL)

    broken = sweep("1e30").refused("Job 0 failed: train: Training diverged")
    assert [job.results["status"] for job in jobs(broken)] == ["failed", "ok"]
    for stage in ("prepare", "generate"):
        assert sorted(job.statuses[stage] for job in jobs(broken)) == ["cached", "ran"]
    assert ranking(broken)["jobs"][-1]["status"] == "failed"

    mended = sweep("3e-5").ok()
    assert [job.ran for job in jobs(mended)] == [["train", "convert", "evaluate"], []]

    for whole in (broken, mended):
        assert len(list(whole.folder.rglob("*.wandb"))) == len(jobs(whole)) == 2
        runs = [OfflineRun(job.folder) for job in jobs(whole)]
        assert len({run.run["run_id"] for run in runs}) == 2
        assert {run.run["run_group"] for run in runs} == {whole.folder.name}
        assert [run.summary["status"] for run in runs] == [j.results["status"] for j in jobs(whole)]
    for job, run in zip(jobs(mended), runs, strict=True):  # the second is all cached
        assert [loss for _, loss in run.curve("train/loss")] == job.curve("loss")
        assert run.summary["objective"] == job.metrics("evaluate")["acceptance_length"]
        assert (job.folder / "report.html").exists()

    ranked = ranking(mended)
    scores = [job["objective"] for job in ranked["jobs"]]
    assert scores == sorted(scores, reverse=True) and scores[0] > scores[-1]
    assert {tuple(job["settings"]) for job in ranked["jobs"]} == {("train.lr",)}
    winner = jobs(mended)[int(ranked["jobs"][0]["job"])]
    assert str(winner.path("convert")) in ranked["serve_command"]
    assert ranked["serve_command"] in mended.output.partition("Serve the winner")[2]


@pytest.mark.full
def test_a_refused_job_has_its_run_and_the_objective_can_be_chosen(debug_run, tmp_path):
    overrides = ["+experiment=debug", f"store={debug_run.store}", "eval.max_prompts=0,2,12"]
    sweep = cli(tmp_path, "-m", *overrides, "objective=evaluate.prompts", "objective_goal=minimize")
    sweep.refused("eval.max_prompts=0")
    assert [job["objective"] for job in ranking(sweep)["jobs"]] == [2, 12, None]
    assert OfflineRun(sweep.folder / "0").summary["status"] == "failed"


def test_a_wrong_objective_is_named(run):
    assert run("objective=evalute.speedup").refused("Did you mean 'evaluate'").ran == []
    misspelt = run("objective=evaluate.acceptance_lenght")
    assert misspelt.refused("Did you mean 'evaluate.acceptance_length'").ran == []
    run("objective=generate.perplexity", "until=generate").refused("Choose", "generate.tokens")


def test_each_metric_of_a_built_in_stage_is_a_field_of_its_result(debug_run):
    for name, stage in Results.load(debug_run.folder).stages.items():
        assert stage.result.kind == name
        assert stage.result.other.keys() <= {*RowWarning, "rows_with_images"}
        assert stage.result.metrics() == stage.metrics


@pytest.mark.full
def test_an_optuna_search(store, tmp_path):
    overrides = ["+experiment=debug", f"store={store}", "logger=csv", "until=train"]
    search = cli(tmp_path, "-m", *overrides, "+search=optuna", "hydra.sweeper.n_trials=3").ok()
    best = yaml.safe_load((search.folder / "optimization_results.yaml").read_text())
    first, *others = ranking(search)["jobs"]
    assert best["best_value"] == first["objective"] > others[-1]["objective"]
    assert best["best_params"]["train.lr"] == float(first["settings"]["train.lr"])
    assert {job.statuses["generate"] for job in jobs(search)} == {"cached"}


@pytest.mark.full
def test_parallel_jobs_end_with_a_killed_sweep(store, tmp_path):
    overrides = ["+experiment=debug", f"store={store}", "logger=csv", "train.epochs=500,501"]
    started = Started(tmp_path, "-m", *overrides, *PARALLEL)
    started.wait_for(lambda: len(list(store.glob("train/*/checkpoints/best*"))) == 2)
    processes = family(started)
    started.process.kill()
    assert_all_end(processes)


@pytest.mark.parametrize(
    ("at_once", "needed", "first", "second"),
    [(2, 1, "01", "23"), (0, 1, "0", "1"), (4, 2, "01", "23")],
)
def test_parallel_jobs_get_their_own_gpus(tmp_path, monkeypatch, at_once, needed, first, second):
    four = [Gpu(str(index), "GPU") for index in range(4)]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("specflow.base.hardware._installed_gpus", lambda: four)
    monkeypatch.setattr(devices, "gpus", lambda: four)  # as each job's own process sees them
    seen = []

    def job(needed):
        with devices.reserve_devices(tmp_path, at_once, needed):
            seen.append("".join(gpu.id for gpu in gpus()))

    with devices.reserve_devices(tmp_path, at_once, needed):
        assert "".join(gpu.id for gpu in gpus()) == first
        job(needed)
        greedy = threading.Thread(target=job, args=[4])
        greedy.start()
        time.sleep(0.3)
        assert seen == [second]
    greedy.join()
    assert seen == [second, "0123"]
