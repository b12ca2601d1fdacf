"""This script tries what a run needs of a machine: `python machine_trials.py REPORT TRIALS`.

TRIALS is a JSON object, with the arguments of each function `try_NAME` under NAME. The script
appends a line to REPORT as each starts, and one for each error. It imports nothing of specflow,
because it also runs in an engine's own environment.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from typing import Any

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_OWN_GB = 2  # of a GPU, that the driver and this process may take


class TrialError(Exception):
    """A trial has failed. The message names the cause and the fix."""


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


def try_compiler() -> None:
    """Triton builds its link to the driver as a C extension, and finds the tools as this does."""
    compiler = shutil.which(os.environ.get("CC") or shutil.which("gcc") or "clang")
    if not compiler:
        raise TrialError(
            "There is no C compiler, and Triton needs one to run kernels on a GPU. Install gcc "
            "(apt install gcc), or name another in the variable CC."
        )
    include = sysconfig.get_path("include", scheme="posix_prefix")
    command = [compiler, "-fsyntax-only", "-I", include, "-x", "c", "-"]
    compiled = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True)
    if compiled.returncode and not Path(include, "Python.h").exists():
        version = sysconfig.get_python_version()
        raise TrialError(
            f"{include} has no Python.h, and Triton needs it to run kernels on a GPU. Install "
            f"Python's headers (apt install python{version}-dev), or use a Python from conda or uv."
        )


def try_gpu(index: int) -> None:
    import torch

    try:
        torch.cuda.set_device(index)
        torch.ones(8, device="cuda").sum().item()
    except Exception as error:
        if "out of memory" in str(error):
            raise TrialError(_too_little_memory(f"GPU {index} is full")) from error
        unknown = (
            f"torch {torch.__version__} cannot use GPU {index}: {_first_line(error)}. Check it "
            "with nvidia-smi, or leave it out of CUDA_VISIBLE_DEVICES."
        )
        raise TrialError(_driver_error(torch.version.cuda) or unknown) from error


def _driver_error(torch_cuda: str | None) -> str | None:
    if not torch_cuda:
        return "This torch is not built for CUDA. specflow's 'vllm' extra installs one that is."
    major, version = int(torch_cuda.split(".")[0]), ctypes.c_int()
    driver = f"driver {_OLDEST_DRIVERS[major]} or newer" if major in _OLDEST_DRIVERS else "driver"
    needed = f"torch cannot use the GPU: its CUDA {torch_cuda} needs NVIDIA's {driver}."
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return f"{needed} No driver was found. Install one, or give the container --gpus all."
    driver_major, driver_minor = version.value // 1000, version.value % 1000 // 10  # 12040 is 12.4
    if driver_major >= major:
        return None
    return (
        f"{needed} This driver is too old, with CUDA {driver_major}.{driver_minor}. Update it, or "
        f"install NVIDIA's package cuda-compat-{torch_cuda.replace('.', '-')}."
    )


def try_memory(index: int, least_gb: float, least_share: float) -> None:
    import torch

    free_gb, total_gb = (size / 1e9 for size in torch.cuda.mem_get_info())
    needed_gb = max(least_gb, least_share * total_gb)
    if free_gb < min(needed_gb, total_gb - _OWN_GB):
        state = f"GPU {index} has {free_gb:.0f} of {total_gb:.0f} GB free"
        raise TrialError(_too_little_memory(f"{state}, and the run needs {needed_gb:.0f} GB"))


def _too_little_memory(state: str) -> str:
    return (
        f"{state}. Other programs hold its memory, and nvidia-smi lists them. Stop them, or choose "
        "other GPUs with CUDA_VISIBLE_DEVICES."
    )


def counting_kernel() -> Any:
    global tl  # Triton looks a kernel's names up in its module, and its annotations too
    import triton
    import triton.language as tl

    def count(pointer):  # type: ignore[no-untyped-def]
        tl.store(pointer + tl.arange(0, 8), tl.arange(0, 8))

    return triton.jit(count)


def try_triton() -> None:
    import torch

    try:
        values = torch.ones(8, device="cuda", dtype=torch.int32)
        counting_kernel()[(1,)](values)
        if values.tolist() != list(range(8)):
            raise ArithmeticError(f"it counted {values.tolist()}")
    except Exception as error:
        raise TrialError(
            f"Triton cannot compile and run a kernel: {_first_line(error)}. Install the Triton "
            "that torch asks for, with specflow's 'vllm' extra in a new environment."
        ) from error


def try_reduce(backend: str, rank: int, world_size: int) -> None:
    import torch
    from torch import distributed

    try:
        store = distributed.FileStore(str(Path(sys.argv[1]).with_name(backend)), world_size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        # Large enough to take the route that gradients take.
        values = torch.ones(1 << 20, device="cuda" if backend == "nccl" else "cpu")
        distributed.all_reduce(values)
        if not values.eq(world_size).all():
            raise ArithmeticError("the sum is wrong")
        distributed.destroy_process_group()
    except Exception as error:
        fix = "NCCL_DEBUG=INFO shows why, and NCCL_P2P_DISABLE=1 helps in some virtual machines."
        if backend == "gloo":
            fix = "Name a network interface that works in GLOO_SOCKET_IFNAME."
        raise TrialError(
            f"The ranks cannot add up a tensor: {_first_line(error)}. {fix}"
        ) from error


def try_vllm() -> None:
    try:
        from vllm import LLM  # noqa: F401  `import vllm` alone loads none of its kernels
    except Exception as error:
        raise TrialError(
            f"vLLM does not import in {sys.executable}: {_first_line(error)}. Install specflow's "
            "'vllm' extra in a new environment, as vLLM needs the very torch that it was built for."
        ) from error


# A trial is left out if one of these has failed, as it would only repeat that error.
_PREREQUISITES = {
    "memory": {"gpu"},
    "triton": {"compiler", "gpu"},
    "reduce": {"compiler", "gpu", "memory", "triton"},
}


def main(report: Path, trials: dict[str, list[Any]]) -> None:
    def write(**event: Any) -> None:
        with report.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    if trials.keys() != {"vllm"}:
        import torch  # noqa: F401  first, so that a slow import is not taken for a GPU that hangs
    failed: set[str] = set()
    for name, arguments in trials.items():
        if failed & _PREREQUISITES.get(name, set()):
            continue
        write(trial=name, time=time.time())
        try:
            globals()[f"try_{name}"](*arguments)
        except TrialError as error:
            traceback.print_exc()
            write(error=str(error))
            failed.add(name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
    os._exit(0)  # libraries' threads can hang a normal exit
