"""The time limit under submitit's real Slurm launcher. The tests play Slurm, with real signals."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from specflow import Context
from specflow.base import processes
from specflow.base.errors import Interrupted
from specflow.flow import stage_process
from tests.flow.toy_stages import SlowToSave
from tests.support import ROOT, Started, free_port

# A requeue notes which checkpoints exist, and then ends the job's tasks as Slurm does.
SCONTROL = """
if [ "$1" = show ]; then echo 127.0.0.1; echo 127.0.0.1; exit; fi
find "$STORE" -name '*.ckpt' >> "$STAND_INS/requeued"
kill -TERM $(cat "$STAND_INS/tasks")
sleep 0.2
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The folder of the stand-ins for Slurm's commands."""
    folder = tmp_path / "bin"
    folder.mkdir()
    scripts = {"sbatch": "echo Submitted batch job 7", "scontrol": SCONTROL}
    for name, script in (scripts | {"srun": "", "sacct": "", "scancel": ""}).items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests' / 'flow'}:{os.getenv('PYTHONPATH', '')}")
    monkeypatch.setenv("STAND_INS", str(folder))
    monkeypatch.setenv("STORE", str(tmp_path / "store"))
    return folder


def start_tasks(launcher, slurm, nodes):
    """Start what submitit's batch script gives to `srun`, once for each node."""
    job = {"JOB_ID": 7, "NTASKS": nodes, "JOB_NUM_NODES": nodes, "LOCALID": 0}
    job |= {"STEP_NUM_NODES": nodes, "STEP_NUM_TASKS": nodes, "STEP_NODELIST": "n"}
    env = os.environ | {f"SLURM_{name}": str(value) for name, value in job.items()}
    env |= {"SUBMITIT_EXECUTOR": "slurm", "SPECFLOW_PORT": str(free_port())}
    command = [sys.executable, "-m", "submitit.core._submit", f"{launcher.folder}/.submitit/%j"]
    tasks = [
        subprocess.Popen(
            command, cwd=slurm.parent, env=env | {"SLURM_NODEID": rank, "SLURM_PROCID": rank}
        )
        for rank in map(str, range(nodes))
    ]
    (slurm / "tasks").write_text(" ".join(str(task.pid) for task in tasks))
    return tasks


def reach_the_time_limit(slurm, overrides, nodes, then_sigterm=False):
    """Warn a job, check that it saves before it is requeued, and return its second attempt."""
    store = slurm.parent / "store"
    options = ["hydra/launcher=slurm", f"hydra.launcher.nodes={nodes}", f"store={store}"]
    launcher = Started(slurm.parent, "-m", "logger=csv", *options, *overrides)
    tasks = []
    try:
        launcher.wait_for(lambda: list(launcher.folder.glob(".submitit/7/*_submitted.pkl")))
        tasks = start_tasks(launcher, slurm, nodes)
        launcher.wait_for(lambda: any(f.read_text() for f in store.glob("*/*.partial/history*")))
        assert not list(store.rglob("*.ckpt"))
        for task in tasks:
            for process in [task, *psutil.Process(task.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGUSR2)
        if then_sigterm:
            time.sleep(0.1)
            tasks[0].terminate()
        tasks[-1].wait(200)  # no node exits before the requeue
        assert ".ckpt" in (slurm / "requeued").read_text()
        tasks[0].wait(60)
        results = launcher.folder / "0" / "results.json"
        assert json.loads(results.read_text())["error"].count("Interrupted") == 1
        assert not list(launcher.folder.rglob("*_result.pkl"))  # which would end the launcher

        tasks = start_tasks(launcher, slurm, nodes)
        assert [task.wait(300) for task in tasks] == [0] * nodes
        launcher.wait(60).ok()
        return json.loads(results.read_text())["stages"]["train"]["metrics"]
    finally:
        for process in [launcher.process, *tasks]:
            process.kill()
            process.wait()


@pytest.mark.parametrize("then_sigterm", [True])
def test_a_slow_checkpoint_is_saved_before_the_requeue(slurm, tmp_path, then_sigterm):
    (tmp_path / "p.yaml").write_text("stages: {train: {_target_: toy_stages.SlowToSave}}")
    metrics = reach_the_time_limit(slurm, ["pipeline=p.yaml"], 1, then_sigterm)
    assert metrics == {"resumed_from_step": 1}


@pytest.mark.full
@pytest.mark.parametrize(("nodes", "ranks"), [(2, 1)])
def test_training_goes_on_from_the_time_limit(store, slurm, nodes, ranks):
    options = ["+experiment=debug", "until=train", "train.epochs=1", "train.batch_tokens=64"]
    options += ["trainer=ddp", f"trainer.devices={ranks}", "trainer.log_every=1"]
    metrics = reach_the_time_limit(slurm, options, nodes)
    assert 0 < metrics["resumed_from_step"] < metrics["steps"]
    assert metrics["world_size"] == nodes * ranks


def test_a_stage_that_does_not_stop_in_time_is_killed_so_that_the_requeue_comes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(stage_process, "_SECONDS_AFTER_WARNING", 0)
    context = Context(folder=tmp_path, inputs={}, store=tmp_path, stamp="", emit=print)
    requeues = []

    def warn():
        while not (tmp_path / "history.jsonl").exists():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    previous = signal.signal(signal.SIGUSR2, lambda number, _: requeues.append(number))
    threading.Thread(target=warn, daemon=True).start()
    try:
        with pytest.raises(Interrupted), processes.requeue_once_stopped():
            stage_process.run_child(
                stage_process.describe_job(SlowToSave(), context), tmp_path, print
            )
    finally:
        signal.signal(signal.SIGUSR2, previous)
        processes.received_warnings.clear()
    assert requeues == [signal.SIGUSR2]
    assert not list(tmp_path.glob("*.ckpt"))
