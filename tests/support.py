"""Ways to run specflow from a test."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from urllib.request import urlopen

import psutil
import pytest

ROOT = Path(__file__).parent.parent
STAGES = ["prepare", "generate", "train", "convert", "evaluate"]
# The variables that give a process the torch that `pip install '.[vllm]'` brings. `make test` lays
# it out beside the older one that vLLM's CPU kernels need. With CUDA, it is the installed one.
_USERS_TORCH = Path(sys.prefix) / "users-torch"
USERS_TORCH_ENV = {}
if _USERS_TORCH.is_dir():
    _paths = [str(_USERS_TORCH), os.environ.get("PYTHONPATH")]
    USERS_TORCH_ENV["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


@dataclass
class Run:
    code: int
    output: str
    folder: Path

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    @property
    def statuses(self):
        return {name: stage["status"] for name, stage in self.results["stages"].items()}

    @property
    def ran(self):
        return [name for name, status in self.statuses.items() if status == "ran"]

    @property
    def store(self):
        return self.path("prepare").parent.parent

    def path(self, stage):
        return Path(self.results["stages"][stage]["path"])

    def metrics(self, stage):
        return self.results["stages"][stage]["metrics"]

    def curve(self, name, stage="train"):
        points = read_lines(self.path(stage) / "history.jsonl")
        return [point["values"][name] for point in points if name in point["values"]]

    def weights(self):
        return (self.path("train") / "draft" / "model.safetensors").read_bytes()

    def ok(self):
        logs = "".join(log.read_text()[-3000:] for log in self.folder.glob("logs/*/output.log"))
        assert self.code == 0, self.output + logs
        return self

    def refused(self, *words):
        assert self.code != 0, self.output
        assert "Traceback" not in self.output, self.output
        for word in words:
            assert word in self.output, self.output
        return self


class Started:
    """`python -m specflow`, running."""

    def __init__(self, cwd, *overrides, env=None, program=None):
        self.folder = Path(cwd) / f"run-{uuid.uuid4().hex[:8]}"
        self.log = self.folder.with_suffix(".log")
        where = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
        command = [*(program or [sys.executable, "-m", "specflow"]), *map(str, overrides)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"{where}={self.folder}"],
                cwd=cwd,
                env={k: v for k, v in (os.environ | (env or {})).items() if v is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def wait(self, timeout=900):
        try:
            self.process.wait(timeout)
        finally:
            self.process.kill()
        return Run(self.process.returncode, self.log.read_text(), self.folder)

    def wait_for(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(f"it never happened:\n{self.log.read_text()}")
            time.sleep(0.01)


def cli(cwd, *overrides, **options):
    return Started(cwd, *overrides, **options).wait()


def compose(*overrides, **options):
    import hydra

    from specflow.cli.config import packaged_folder, register_defaults

    register_defaults()
    with hydra.initialize_config_dir(str(packaged_folder("conf")), version_base="1.3"):
        return hydra.compose("config", list(overrides), **options)


def in_process(cwd, *overrides):
    """The same job with its stages in this process, which saves importing torch for each."""
    from specflow import Stage
    from specflow.cli.job import run_job
    from specflow.flow.results import Job, Results

    folder = Path(cwd) / f"run-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    config = compose("logger=csv", f"store={Path(cwd) / 'store'}", *overrides)
    job = Job(folder, Results(invocation=folder.name, overrides=list(overrides)))
    with mock.patch.object(Stage, "isolated", False):
        run_job(config, job)
    return Run(int(job.results.status != "ok"), job.results.error or "", folder)


def sample_of(cases, in_full=(), by_default=()):
    """Parameters for a matrix. A case that is in neither list is left to `make test-exhaustive`."""
    assert all(case in cases for case in [*in_full, *by_default])
    parameters = []
    for case in cases:
        mark = pytest.mark.full if case in in_full else pytest.mark.exhaustive
        values = case if isinstance(case, tuple) else [case]
        parameters.append(pytest.param(*values, marks=[] if case in by_default else mark))
    return parameters


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def copy_with(source, destination, config=None, tensors=None):
    """A copy of a model's folder with other config keys and tensors. None removes one."""
    from safetensors.torch import load_file, save_file

    def changed(values, changes):
        gone = {key for key, value in changes.items() if value is None}
        return {key: value for key, value in (values | changes).items() if key not in gone}

    folder = shutil.copytree(source, destination)
    old = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(changed(old, config or {})))
    if tensors:
        file = folder / "model.safetensors"
        save_file(changed(load_file(file), tensors), file, {"format": "pt"})
    return folder


def steps_of(run, stage="evaluate"):
    """Each reply with its steps, but for the last, which engines cut at the limit in their ways."""
    rows = read_lines(run.path(stage) / "outputs.jsonl")
    return [(row["tokens"], row["accepted"][:-1]) for row in rows]


def chat(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    } | more


def questions(count):
    return [
        chat(f"What is {i} times {i * 7 % 13}?", f"It is {i * (i * 7 % 13)}.") for i in range(count)
    ]


def family(started):
    return psutil.Process(started.process.pid).children(recursive=True)


def assert_all_end(processes):
    def alive():
        try:
            return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess:
            return processes

    deadline = time.monotonic() + 20
    while alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = alive()
    for process in survivors:
        process.kill()
    assert not survivors


def free_port():
    """One whose successor, which a job on several nodes also takes, is free too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError):
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def assert_same_training(run, reference):
    import torch
    from safetensors.torch import load

    for name in ("loss", "grad_norm"):
        assert run.curve(name)[0] == pytest.approx(reference.curve(name)[0], rel=1e-5), name
    for name in ("loss", "grad_norm", "val_loss"):
        assert run.curve(name) == pytest.approx(reference.curve(name), rel=2e-3), name
    torch.testing.assert_close(load(run.weights()), load(reference.weights()), atol=2e-3, rtol=0)


def held_out_requests(run, target):
    from specflow.base.decode_requests import Request
    from specflow.chat.messages import reply_points
    from specflow.chat.template import ChatTemplate
    from specflow.data.split import read_split

    template, chats = ChatTemplate(target), read_split(run.path("prepare"), "held_out")
    firsts = [chat.messages[: reply_points(chat.messages)[0]] for chat in chats]
    return [Request(template.prompt(messages), 24, template.stop_ids) for messages in firsts]


def served_by_vllm(run, target, folder=None, method=None, **arguments):
    """vLLM's replies to a debug run's held-out prompts, with its draft or the one in `folder`."""
    from specflow.base.decode_requests import Drafting
    from specflow.drafts.eagle3.config import Eagle3
    from specflow.engines.engine import EngineLoad, Speculation
    from specflow.engines.vllm import Vllm

    folder = folder or run.path("convert") / "speculators"
    stage = "train" if "train" in run.statuses else "evaluate"
    drafting = Drafting(run.metrics(stage)["num_draft_tokens"])
    speculation = Speculation(method or Eagle3(), folder, drafting)
    with Vllm(args=arguments).open(target, speculation, EngineLoad(12, 256)) as session:
        return session.generate(held_out_requests(run, target))


def serve_locally(command, port=None):
    """A `vllm serve` line with what a test's server needs."""
    from specflow.engines.vllm.versions import is_cpu_build

    command = [*command, "--host", "127.0.0.1", "--port", str(port or free_port())]
    command += ["--max-model-len", "1024", "--max-num-seqs", "16", "--enforce-eager"]
    return command + ["--kv-cache-memory-bytes", str(64 << 20)] * is_cpu_build()


class VllmServer:
    """A real vLLM server on 127.0.0.1."""

    def __init__(self, command, log):
        """`command` is a `vllm serve` line, as words. It has to keep the server small."""
        self.port = int(command[command.index("--port") + 1])
        self.url = f"http://127.0.0.1:{self.port}"
        assert command[:2] == ["vllm", "serve"]
        # What the `vllm` script runs. A release that is laid over another has no script.
        program = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
        with Path(log).open("a") as file:
            self.process = subprocess.Popen(
                [*program, *command[1:]], stdout=file, stderr=file, start_new_session=True
            )
        for _ in range(600):
            with suppress(OSError), urlopen(f"{self.url}/health", timeout=5):
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.5)
        self.kill()
        raise AssertionError(f"vLLM did not start:\n{Path(log).read_text()[-3000:]}")

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
