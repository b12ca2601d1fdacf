import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specflow.reporting.dashboard import workspace
from tests.reporting.offline_runs import OfflineRun
from tests.support import ROOT, STAGES, Started, cli, free_port

TOKEN = "hf_" + "Zq7" * 12


@pytest.fixture(scope="module")
def logged(debug_run):
    return OfflineRun(debug_run.folder)


def artifacts(run):
    return {a["type"]: a for a in run.of("artifact") if a["type"] in STAGES}


def files(artifact):
    return {entry["path"] for entry in artifact["manifest"]["contents"]}


def test_one_run_has_the_config_curves_figures_and_tables(logged, debug_run):
    served = debug_run.metrics("evaluate")
    assert logged.config["train"]["lr"] == 0.01
    assert [loss for _, loss in logged.curve("train/loss")] == debug_run.curve("loss")
    for name in ("acceptance_length", "predicted_acceptance_length", "speedup"):
        assert logged.summary[f"evaluate/{name}"] == served[name]
    rows = logged.table("evaluate/by_position")["data"]
    assert [row[1] for row in rows] == served["acceptance_by_position"]
    assert [row[2] for row in rows] == served["predicted_acceptance_by_position"]
    assert logged.table("evaluate/by_category")["data"] == [
        ["uncategorised", 12, served["acceptance_length"]]
    ]


def test_lineage_is_manifests_and_weights_go_on_request(logged, debug_run, tmp_path):
    by_stage = artifacts(logged)
    assert [files(by_stage[stage]) for stage in STAGES] == [{"manifest.json"}] * 5
    assert by_stage["generate"]["name"] in by_stage["train"]["metadata"]
    run = cli(tmp_path, "+experiment=debug", f"store={debug_run.store}", "logger.weights=true").ok()
    assert "speculators/model.safetensors" in files(artifacts(OfflineRun(run.folder))["convert"])


def test_every_dashboard_panel_names_something_that_is_logged(logged):
    view = workspace("entity", "project")
    view._to_model()  # what saving does before it connects
    config = {f"{group}.{key}" for group in ("train", "draft") for key in logged.config[group]}
    curves = {name for row in logged.history for name in row}
    panels = [panel for section in view.sections for panel in section.panels]
    assert len(panels) > 10
    for panel in panels:
        kind = type(panel).__name__
        names, known = {
            "LinePlot": lambda p: ([p.x, *p.y], curves),
            "BarPlot": lambda p: (p.metrics, logged.summary),
            "ScatterPlot": lambda p: ([p.x, p.y], logged.summary),
            "ParallelCoordinatesPlot": lambda p: (
                [c.metric for c in p.columns],
                {*config, *logged.summary},
            ),
            "WeavePanelSummaryTable": lambda p: ([f"{p.table_name}.path"], logged.summary),
        }[kind](panel)
        assert names
        for name in names:
            assert getattr(name, "name", name) in known, (kind, name)


def test_the_dashboard_command_never_prompts(tmp_path):
    def command(*more):
        program = [sys.executable, "-m", "specflow", "dashboard", "--entity=me", *more]
        env = {"HOME": str(tmp_path), "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
        return subprocess.run(program, env=env, capture_output=True, text=True, timeout=120)

    assert "Predicted against served" in command("--dry-run").stdout
    assert "wandb login" in command().stderr


@pytest.mark.full
def test_a_resumed_job_continues_its_curves(store, tmp_path):
    command = ["+experiment=debug", f"store={store}", "until=train", "train.epochs=12"]
    started = Started(tmp_path, *command, "trainer.log_every=1")
    started.wait_for(lambda: list(store.rglob("*.ckpt")))
    started.process.terminate()
    assert OfflineRun(started.wait().folder).summary["status"] == "failed"
    resumed = cli(tmp_path, *command, "trainer.log_every=1").ok()
    assert resumed.metrics("train")["resumed_from_step"] > 0
    steps = [step for step, _ in OfflineRun(resumed.folder).curve("train/loss")]
    assert steps == list(range(1, resumed.metrics("train")["steps"] + 1))


def test_a_requeued_slurm_job_keeps_its_run(debug_run, tmp_path):
    def run_id(slurm_job):
        options = ["+experiment=debug", f"store={debug_run.store}", "until=prepare"]
        run = cli(tmp_path, *options, env={"SLURM_JOB_ID": slurm_job}).ok()
        return next(run.folder.rglob("run-*.wandb")).name

    assert run_id("7") == run_id("7") != run_id("8")


def test_an_outage_while_declaring_an_input_does_not_hold_up_the_job(run, monkeypatch, capsys):
    """Only a run that is online declares inputs, and there is no W&B server to be had."""
    import wandb

    released = threading.Event()
    monkeypatch.setattr(wandb.Run, "offline", False)
    monkeypatch.setattr(wandb.Run, "use_artifact", lambda *_: released.wait())
    run("logger=wandb", "logger.timeout=5", "until=prepare").ok()
    released.set()
    wandb.teardown()
    assert "no answer in 5 s" in capsys.readouterr().err


def assert_nowhere(secret, *folders):
    saved = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert saved
    assert [file for file in saved if secret.encode() in file.read_bytes()] == []


@pytest.mark.parametrize("key", [None, "5" * 40], ids=["not logged in", "outage"])
def test_without_wandb_the_run_is_offline_and_succeeds(debug_run, tmp_path, key):
    env = {"WANDB_MODE": None, "WANDB_API_KEY": key, "NETRC": str(tmp_path / "none")}
    env["WANDB_BASE_URL"] = f"http://127.0.0.1:{free_port()}"
    overrides = ["+experiment=debug", f"store={debug_run.store}", "logger.timeout=3"]
    run = cli(tmp_path, *overrides, env=env).ok()
    assert ("did not start online" in run.output) == bool(key)
    assert OfflineRun(run.folder).summary["status"] == "ok"
    if key:
        assert_nowhere(key, tmp_path)


@contextmanager
def counted_requests():
    """Yield the URL of a stand-in for W&B's server, and the list of the paths that it is asked."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.send_error(401)

        do_GET = do_PUT = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


@pytest.mark.parametrize(
    "command",
    ["offline", *(pytest.param(name, marks=pytest.mark.full) for name in ("disabled", "online"))],
)
def test_wandbs_own_commands_are_obeyed(tmp_path, monkeypatch, command):
    (tmp_path / "p.yaml").write_text("stages: {s: {_target_: tests.flow.toy_stages.Number}}")
    with counted_requests() as (url, paths):
        for name in ("WANDB_MODE", "WANDB_ERROR_REPORTING"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("WANDB_API_KEY", "5" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
        quiet = os.environ | {"WANDB_ERROR_REPORTING": "false"}
        subprocess.run(
            [sys.executable, "-m", "wandb", command], cwd=tmp_path, env=quiet, check=True
        )
        paths.clear()
        env = {"PYTHONPATH": str(ROOT)}
        sweep = cli(tmp_path, "-m", "pipeline=p.yaml", "logger.timeout=5", "seed=1,2", env=env).ok()
        assert bool(paths) == (command == "online")
        if command != "online":
            offline_runs = list(sweep.folder.glob("*/wandb/offline-run-*"))
            assert len(offline_runs) == (2 if command == "offline" else 0)
            program = [sys.executable, "-m", "specflow", "dashboard", "--entity=me"]
            refused = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
            assert refused.returncode == 1 and f"W&B is {command}" in refused.stderr
            assert paths == []


def test_a_failure_inside_wandb_does_not_fail_the_job(run, monkeypatch, capsys):
    import wandb

    monkeypatch.setattr(wandb.Artifact, "new_file", None)
    run("logger=wandb", "until=generate").ok()
    wandb.teardown()
    assert capsys.readouterr().err.count("W&B failed") == 1


@pytest.mark.parametrize(
    "overrides",
    [
        [f"+target.vllm_args.hf_token={TOKEN}"],
        ["-m", f"+extra.note=a,{TOKEN}"],
        [f"generate.server.url=http://me:{TOKEN[3:]}@127.0.0.1:1"],
        ["+extra.note=${oc.env:HF_TOKEN}"],
        ["--config-dir=own", "+extra=keys"],
    ],
    ids=["override", "sweep", "url", "interpolation", "file"],
)
def test_a_token_in_the_settings_is_refused_before_it_is_saved(
    tmp_path, tmp_path_factory, overrides
):
    config_dir = tmp_path_factory.mktemp("own")
    (config_dir / "extra").mkdir()
    (config_dir / "extra" / "keys.yaml").write_text(f"api_key: {TOKEN}")
    overrides = [override.replace("=own", f"={config_dir}") for override in overrides]
    cli(tmp_path, *overrides, "+experiment=debug", env={"HF_TOKEN": TOKEN}).refused(
        "holds a secret"
    )
    assert_nowhere(TOKEN[3:], tmp_path)


def test_a_token_that_a_stage_prints_is_blanked(tmp_path):
    (tmp_path / "p.yaml").write_text("stages: {s: {_target_: toy_stages.Leak}}")
    env = {"HF_TOKEN": TOKEN, "PYTHONPATH": str(ROOT / "tests" / "flow")}
    run = cli(tmp_path, "pipeline=p.yaml", env=env).refused("bad token ***")
    assert "using ***" in (run.folder / "logs" / "s" / "output.log").read_text()
    assert_nowhere(TOKEN, tmp_path)
