import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import sys

import psutil
import pytest

from specflow.flow.nodes import Node, listening_address, this_node
from tests.support import (
    STAGES,
    Started,
    assert_same_training,
    cli,
    compose,
    family,
    free_port,
    in_process,
)

COMMON = ["+experiment=debug", "logger=csv", "generate.shard_rows=10", "trainer.accelerator=cpu"]


def nodes(tmp_path, *overrides, envs=(None, None)):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        Started(
            tmp_path,
            *COMMON,
            *overrides,
            env=envs[n],
            program=[*launcher, f"--node-rank={n}", "-m", "specflow"],
        )
        for n in range(2)
    ]


@pytest.mark.full
def test_two_torchrun_nodes_match_one(store, tmp_path):
    reference = in_process(tmp_path, *COMMON, f"store={shutil.copytree(store, tmp_path / 'other')}")
    first, second = (
        node.wait().ok()
        for node in nodes(tmp_path, f"store={store}", "trainer=fsdp", "until=train")
    )
    assert (first.ran, first.metrics("train")["world_size"]) == (["generate", "train"], 2)
    assert_same_training(first, reference)
    assert not (second.folder / "results.json").exists()
    assert {path.name for path in second.folder.glob("logs-node-1/*")} == {"generate", "train"}


@pytest.mark.full
def test_a_fault_of_the_second_machine_stops_the_job_before_any_stage(tmp_path):
    faulty = (None, {"GLOO_SOCKET_IFNAME": "absent0"})
    both = nodes(tmp_path, "trainer=fsdp", "trainer.devices=2", envs=faulty)
    first, second = (node.wait() for node in both)
    assert first.ran == [] and second.code != 0
    assert "node 1: The ranks cannot add up a tensor" in first.results["error"]


@pytest.mark.full
@pytest.mark.parametrize("victim", [0])
def test_losing_a_node_ends_the_other(store, tmp_path, victim):
    both = nodes(tmp_path, f"store={store}", "trainer=fsdp", "train.epochs=200")
    both[0].wait_for(lambda: list(store.rglob("*.ckpt")))
    (job,) = psutil.Process(both[victim].process.pid).children()
    job.kill()
    assert all(node.wait(120).code for node in both)
    assert not list(store.glob("train/*/manifest.json"))


def test_a_slurm_step_on_several_nodes_is_recognised(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$3" = "n[3-4]" ] && printf "n3\\nn4\\n"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    step = {"STEP_NUM_NODES": 2, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "n[3-4]"}
    for name, value in (step | {"NODEID": 1, "LOCALID": 0, "JOB_ID": 1234567}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert this_node() == Node(1, 2, "n3", 24567)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert this_node() == Node()


@pytest.mark.full
def test_the_slurm_configuration_runs_under_submitits_local_launcher(store, tmp_path):
    slurm = compose("hydra/launcher=slurm", return_hydra_config=True).hydra.launcher
    assert slurm._target_.endswith("SlurmLauncher")
    assert (slurm.tasks_per_node, slurm.gpus_per_node, slurm.mem_gb) == (1, 8, 512)
    launcher = ["hydra/launcher=slurm_local"]
    run = cli(tmp_path, "-m", "+experiment=debug", "logger=csv", f"store={store}", *launcher).ok()
    stages = json.loads((run.folder / "0" / "results.json").read_text())["stages"]
    assert [name for name in STAGES if stages[name]["status"] == "ran"] == STAGES[2:]


@pytest.mark.parametrize(
    ("name", "resolved", "listening"),
    [
        ("node0", "127.0.1.1", "0.0.0.0"),
        ("node0", "192.0.2.7", "192.0.2.7"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("localhost", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_first_node_listens_where_the_others_reach_it(monkeypatch, name, resolved, listening):
    monkeypatch.setattr(socket, "gethostbyname", {name: resolved}.get)
    assert listening_address(Node(count=2, address=name)) == listening


@pytest.mark.parametrize("ranks", [1])
def test_slurms_warning_to_every_process_ends_in_a_checkpoint(store, tmp_path, ranks):
    options = [f"store={store}", "train.epochs=1", "train.batch_tokens=32", "trainer.log_every=1"]
    options += ["trainer=fsdp", f"trainer.devices={ranks}"]
    started = Started(tmp_path, "+experiment=debug", "logger=csv", *options)
    started.wait_for(lambda: any(file.read_text() for file in store.glob("train/*/history.jsonl")))
    assert not list(store.rglob("*.ckpt"))
    for process in [*family(started), started.process]:
        process.send_signal(signal.SIGUSR2)
    started.wait().refused("Interrupted")
    assert list(store.glob("train/*.partial/checkpoints/*.ckpt"))


def test_a_store_without_file_locks_is_refused(run, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert run().refused("no file locks", "-o flock").ran == []
