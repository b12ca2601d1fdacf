"""The check of the machine. Its trials run for real, on the users' torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from specflow.base import hardware
from specflow.flow.nodes import Node
from specflow.flow.stage import Context
from specflow.planning import machine
from tests.support import USERS_TORCH_ENV, in_process, questions, write_lines
from tests.target_configs import write_config

pytestmark = pytest.mark.pipeline
TWO_RANKS = ["trainer=fsdp", "trainer.devices=2"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Start a run whose stages, if it gets that far, only say so."""

    def stop(*_):
        raise machine.UserError("The check has passed.")

    monkeypatch.setattr("specflow.cli.job._run_stages", stop)

    def start(*overrides, experiment="debug"):
        return in_process(tmp_path, f"+experiment={experiment}", *overrides)

    return start


def passed(run):
    return run.output == "The check has passed."


def problems(run, *words):
    assert not passed(run)
    return run.refused(*words).output.splitlines()


def put_first(monkeypatch, variable, folder):
    monkeypatch.setenv(variable, os.pathsep.join(filter(None, [str(folder), os.getenv(variable)])))


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """nvidia-smi lists two H100s, and torch is built for CUDA. There is no driver."""
    if hardware.gpus():
        pytest.skip("it pretends to have GPUs; tests/gpu checks real ones")
    assert USERS_TORCH_ENV, "Run `make install-engines`."
    listing = "echo '0, NVIDIA H100 80GB HBM3, 81559'; echo '1, NVIDIA H100 80GB HBM3, 81559'"
    put_first(monkeypatch, "PATH", write_program(tmp_path / "bin" / "nvidia-smi", listing).parent)
    monkeypatch.setenv("PYTHONPATH", USERS_TORCH_ENV["PYTHONPATH"])
    monkeypatch.syspath_prepend(USERS_TORCH_ENV["PYTHONPATH"].split(os.pathsep)[0])
    hardware._installed_gpus.cache_clear()
    yield ["target.device=cuda", "trainer.accelerator=cuda"]
    hardware._installed_gpus.cache_clear()


@pytest.fixture
def working_gpus(two_gpus, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    shutil.copy(Path(__file__).with_name("pretend_gpu.py"), tmp_path / "site" / "sitecustomize.py")
    put_first(monkeypatch, "PYTHONPATH", tmp_path / "site")
    monkeypatch.setenv("PRETEND_FREE_GB", "79,79")
    return two_gpus


def test_a_sound_machine_passes_every_trial(check, working_gpus):
    assert passed(check(*working_gpus, *TWO_RANKS))


def test_an_old_driver_and_a_missing_compiler_are_named_together(
    check, two_gpus, tmp_path, monkeypatch
):
    driver = """
        int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
        int cuInit(unsigned flags) { return 0; }
    """
    build = ["gcc", "-shared", "-o", tmp_path / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(build, input=driver, text=True, check=True)
    put_first(monkeypatch, "LD_LIBRARY_PATH", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CC", raising=False)
    compiler, driver = problems(check(*two_gpus, *TWO_RANKS))
    assert "no C compiler" in compiler and "apt install gcc" in compiler
    assert "driver 580 or newer" in driver and "too old, with CUDA 12.4" in driver


def test_a_python_without_headers(check, working_gpus, tmp_path, monkeypatch):
    home = tmp_path / "python"  # this Python's library, without the `include` beside it
    home.mkdir()
    (home / "lib").symlink_to(Path(sys.base_prefix) / "lib")
    monkeypatch.setenv("PYTHONHOME", str(home))
    (problem,) = problems(check(*working_gpus, "generate.devices=1"))
    assert "has no Python.h" in problem and "-dev" in problem


def test_a_kernel_that_does_not_build(check, working_gpus, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # so that Triton looks for a driver
    problems(check(*working_gpus, "generate.devices=1"), "Triton cannot compile and run")


def test_the_kernel_builds_for_an_h100(two_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    build = """if True:
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, compile
        from specflow.planning.machine_trials import counting_kernel
        source = ASTSource(counting_kernel(), {"pointer": "*i32"})
        assert compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    """
    subprocess.run([sys.executable, "-c", build], check=True)


def test_a_gpu_that_others_use(check, working_gpus, tmp_path, monkeypatch):
    """The other rank is not left waiting for the one that has failed."""
    target = write_config(tmp_path / "llama", "llama3_8b")
    save_file({}, target / "model.safetensors")
    data = write_lines(tmp_path / "chats.jsonl", questions(50))
    overrides = [f"target.path={target}", f"data.path={data}", "generate.backend=transformers"]
    monkeypatch.setenv("PRETEND_FREE_GB", "79,12")
    refused = check(*overrides, "until=train", experiment="llama3_eagle3")
    (problem,) = problems(refused, "GPU 1 has 12 of 80 GB free", "CUDA_VISIBLE_DEVICES")
    assert 16 < int(problem.split("needs ")[1].split()[0]) < 20  # weights and optimizer


@pytest.fixture
def planned(check, monkeypatch):
    """Return the check that a run would make, without making it."""

    def plan(*overrides, **options):
        checks = []
        monkeypatch.setattr(machine.NodeGroup, "run", lambda _, stage, *__: checks.append(stage))
        assert passed(check(*overrides, **options))
        return checks[0] if checks else None

    return plan


def trial_names(check, node=None):
    return [list(trials) for _, trials in check.needs(node or Node()).trials()]


def run_here(check, folder):
    notes = []
    check.run(Context(folder, {}, folder, "", notes.append))
    return notes


def test_only_what_the_stages_need_is_tried(planned, two_gpus):
    assert planned("target.device=cpu", "trainer.accelerator=cpu") is None
    assert trial_names(planned(*two_gpus, "until=prepare")) == [["gpu", "memory"]]
    assert trial_names(planned(*two_gpus, "until=generate")) == [["gpu", "memory"]] * 2
    everything = ["compiler", "gpu", "memory", "triton", "reduce"]
    check = planned(*two_gpus, *TWO_RANKS, "engine=vllm")
    assert trial_names(check) == [everything, everything, ["vllm"]]
    # Only the first node evaluates.
    assert trial_names(check, Node(rank=1, count=2)) == [everything, everything]


def test_a_cached_stage_needs_nothing(debug_run, planned):
    cached = [f"store={debug_run.store}", *TWO_RANKS, "trainer.accelerator=cpu"]
    assert planned(*cached, "eval.max_prompts=2") is None
    assert trial_names(planned(*cached, "seed=5")) == [["reduce"]] * 2


def test_a_container_with_dockers_shared_memory(planned, working_gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda path: 64 << 20)
    monkeypatch.setattr(machine, "_run_trials", lambda *_: [])
    with pytest.raises(machine.UserError, match=r"/dev/shm has 67.* --shm-size"):
        run_here(planned(*working_gpus, *TWO_RANKS), tmp_path)
    run_here(planned(*working_gpus), tmp_path)  # GPUs that work alone need none


def test_ranks_that_cannot_reach_each_other(check, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    problems(check(*TWO_RANKS, "trainer.accelerator=cpu"), "cannot add up", "GLOO_SOCKET_IFNAME")


@pytest.fixture
def with_vllm(tmp_path, monkeypatch):
    """Put a vLLM with this source before the installed one."""

    def install(source):
        (tmp_path / "broken").mkdir()
        (tmp_path / "broken" / "vllm.py").write_text(source)
        (tmp_path / "broken" / "sitecustomize.py").touch()
        put_first(monkeypatch, "PYTHONPATH", tmp_path / "broken")

    return install


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", ["does not import", "undefined symbol"]),
        ("import os; os.abort()", ["crashed in its trial 'vllm'", "logs/machine"]),
    ],
)
def test_a_vllm_that_does_not_import(check, with_vllm, source, words):
    with_vllm(source)
    problems(check("engine=vllm"), *words)


def test_a_slow_import_is_no_fault(planned, with_vllm, tmp_path, monkeypatch):
    with_vllm("import time; time.sleep(600)")
    monkeypatch.setattr(machine, "_SECONDS", 1)
    monkeypatch.setattr(machine, "_HUNG_SECONDS", 0)
    (note,) = run_here(planned("engine=vllm"), tmp_path)
    assert "too slow" in note["text"]


@pytest.mark.exhaustive
def test_a_trial_that_hangs(planned, working_gpus, tmp_path):
    with (tmp_path / "site" / "sitecustomize.py").open("a") as file:
        file.write("    distributed.all_reduce = lambda *_: __import__('time').sleep(600)\n")
    with pytest.raises(machine.UserError, match="ranks hang"):
        run_here(planned(*working_gpus, *TWO_RANKS), tmp_path)
