"""Find this machine's GPUs and cores. Imports no torch."""

import math
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES takes it
    name: str
    memory_gb: float = math.inf  # where the driver does not say


_assumed_gpus: ContextVar[list[Gpu] | None] = ContextVar("assumed_gpus", default=None)


@contextmanager
def assume_gpus(assumed: list[Gpu]) -> Iterator[None]:
    """Make `gpus` return these until the block ends, so as to plan for another machine."""
    token = _assumed_gpus.set(assumed)
    try:
        yield
    finally:
        _assumed_gpus.reset(token)


def is_another_machine() -> bool:
    """Return whether this is a plan for another machine.

    If so, what this one has installed or downloaded says nothing about the run.
    """
    return _assumed_gpus.get() is not None


def gpus() -> list[Gpu]:
    """Return the NVIDIA GPUs that this process may use."""
    if (assumed := _assumed_gpus.get()) is not None:
        return assumed
    installed = _installed_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not installed:
        return list(installed)
    entries = [entry.strip() for entry in visible.split(",")]
    visible_ids = [entry for entry in entries if entry and not entry.startswith("-")]
    by_id = {gpu.id: gpu for gpu in installed}
    # An id that is no index, such as a UUID, is taken to be a GPU like the first.
    return [replace(by_id.get(gpu_id, installed[0]), id=gpu_id) for gpu_id in visible_ids]


@cache
def _installed_gpus() -> tuple[Gpu, ...]:
    """Ask nvidia-smi, unless torch is a build that could not use a GPU anyway."""
    if metadata.version("torch").endswith("+cpu"):
        return ()
    query = ["nvidia-smi", "--query-gpu=index,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(_gpu(*line.split(", ")) for line in listing.stdout.splitlines() if ", " in line)


def _gpu(index: str, name: str, mebibytes: str = "") -> Gpu:
    """Make a `Gpu` from a row of nvidia-smi, whose memory may read "[N/A]"."""
    return Gpu(index, name, int(mebibytes) * 2**20 / 1e9 if mebibytes.isdigit() else math.inf)


def cores() -> int:
    """Return the number of CPU cores that this process may use, within a container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def threads_each(processes: int = 1) -> str:
    """Return `OMP_NUM_THREADS` for processes that share the cores. A lower one, if set, holds."""
    share, chosen = max(cores() // processes, 1), os.environ.get("OMP_NUM_THREADS", "")
    return str(min(share, int(chosen)) if chosen.isdecimal() else share)


def describe_hardware() -> dict[str, Any]:
    """Return what a measured speed depends on: the kinds of CPU and GPU, not which GPU is used."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    return {"cpu": processor, "cores": os.cpu_count(), "gpus": sorted({gpu.name for gpu in gpus()})}
