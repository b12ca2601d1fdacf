"""What this machine has, found without importing torch."""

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


_assumed: ContextVar[list[Gpu] | None] = ContextVar("assumed_gpus", default=None)


@contextmanager
def assume_gpus(assumed: list[Gpu]) -> Iterator[None]:
    """Plan for another machine, which has these GPUs."""
    token = _assumed.set(assumed)
    try:
        yield
    finally:
        _assumed.reset(token)


def is_another_machine() -> bool:
    """If so, what this machine has installed or downloaded says nothing about the run."""
    return _assumed.get() is not None


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use."""
    if (assumed := _assumed.get()) is not None:
        return assumed
    found = _installed_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not found:
        return list(found)
    ids = [part.strip() for part in visible.split(",")]
    by_id = {gpu.id: gpu for gpu in found}
    return [replace(by_id.get(id, found[0]), id=id) for id in ids if id and not id.startswith("-")]


@cache
def _installed_gpus() -> tuple[Gpu, ...]:
    if metadata.version("torch").endswith("+cpu"):
        return ()
    query = ["nvidia-smi", "--query-gpu=index,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(_gpu(*line.split(", ")) for line in listing.stdout.splitlines() if ", " in line)


def _gpu(index: str, name: str, mebibytes: str = "") -> Gpu:
    return Gpu(index, name, int(mebibytes) * 2**20 / 1e9 if mebibytes.isdigit() else math.inf)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_hardware() -> dict[str, Any]:
    """What a measured speed depends on. Which of a machine's GPUs are used does not count."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    return {"cpu": processor, "cores": os.cpu_count(), "gpus": sorted({gpu.name for gpu in gpus()})}
