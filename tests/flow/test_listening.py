"""What a run on one machine listens on and sends, without the variables that conftest.py sets."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from specflow.engines.process import run_engine
from specflow.flow.nodes import Node, this_node
from tests.support import ROOT, Started, cli, family, questions, sample_of, write_lines

INTERFACES = {"GLOO_SOCKET_IFNAME": None, "NCCL_SOCKET_IFNAME": None, "VLLM_HOST_IP": None}
OPT_OUTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def test_ranks_listen_on_loopback_only(tmp_path):
    (tmp_path / "p.yaml").write_text("stages: {s: {_target_: tests.flow.toy_stages.TwoRanks}}")
    env = INTERFACES | {"PYTHONPATH": str(ROOT)}
    seen = cli(tmp_path, "pipeline=p.yaml", "logger=csv", env=env).ok().metrics("s")
    assert len(seen["addresses"]) >= 3  # the rendezvous, and Gloo in each rank
    assert set(seen["addresses"]) == {"127.0.0.1"}
    assert seen["interfaces"] == ["lo", "lo"]


def test_an_engine_gets_loopback_and_no_telemetry_unless_the_user_asks(monkeypatch):
    for name in [*INTERFACES, *OPT_OUTS]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "chosen0")
    expected = OPT_OUTS | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "chosen0",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    with run_engine("sleep", ["sleep", "60"], {}, timeout=60) as engine:
        assert expected.items() <= psutil.Process(engine.process.pid).environ().items()


def test_torchruns_variables_stay_here_and_reach_no_child(monkeypatch):
    variables = {"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "0"}
    variables |= {"LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    variables["TORCHELASTIC_RUN_ID"] = "job"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert this_node() == Node(1, 2, "127.0.0.1", 29501)
    assert variables.items() <= os.environ.items()
    with run_engine("sleep", ["sleep", "60"], {}, timeout=60) as engine:
        assert variables.keys().isdisjoint(psutil.Process(engine.process.pid).environ())


def test_the_command_switches_telemetry_off_before_a_library_reads_it(monkeypatch):
    for name in [*OPT_OUTS, "DO_NOT_TRACK"]:
        monkeypatch.delenv(name)
    script = (
        "import atexit, runpy\n"
        "@atexit.register\n"
        "def show():\n"
        "    from huggingface_hub import constants\n"
        "    print(constants.HF_HUB_DISABLE_TELEMETRY)\n"
        "runpy.run_module('specflow', run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "--version"], text=True)
    assert output.split()[-1] == "True"


@pytest.mark.parametrize("backend", sample_of(["transformers", "vllm"], in_full=["vllm"]))
def test_a_whole_run_listens_on_loopback_only(tmp_path, backend, request):
    if backend == "vllm":  # the interpreted runner would take minutes over the replies
        request.getfixturevalue("vllm_v1")
    options = ["trainer=ddp", "trainer.devices=2", "train.max_steps=2", "until=train"]
    options += ["generate.mode=online", "generate.online_devices=1", f"generate.backend={backend}"]
    options += [f"data.path={write_lines(tmp_path / 'rows.jsonl', questions(6))}"]
    started = Started(tmp_path, "+experiment=debug", *options, env=INTERFACES)
    listening = set()
    while started.process.poll() is None:
        with suppress(psutil.Error):
            for process in [psutil.Process(started.process.pid), *family(started)]:
                sockets = process.net_connections("tcp")
                listening |= {each.laddr for each in sockets if each.status == "LISTEN"}
        time.sleep(0.1)
    started.wait().ok()
    assert len(listening) >= 3
    assert [each for each in listening if not ip_address(each.ip).is_loopback] == []
