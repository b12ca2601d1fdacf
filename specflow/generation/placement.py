"""Decide which GPUs each copy of the target gets, and which are left to train. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specflow.base.errors import UserError
from specflow.base.hardware import gpus, threads_each
from specflow.generation.config import Generation
from specflow.target.checks import runs_in_transformers
from specflow.target.config import Target
from specflow.target.size import loaded_bytes

Environment = dict[str, str]  # the variables that give one process its GPUs or its cores


def vllm_gpus(vllm_args: Mapping[str, Any]) -> int:
    """Return how many GPUs one vLLM spans."""
    tensor_parallel = int(vllm_args.get("tensor_parallel_size", 1))
    return tensor_parallel * int(vllm_args.get("pipeline_parallel_size", 1))


def gpus_per_copy(target: Target, backend: str, available: int) -> int:
    """Return how many GPUs one copy of the target spans. A device map takes all `available`."""
    if backend == "vllm":
        return vllm_gpus(target.vllm_args)
    return max(available, 1) if target.device_map else 1


def generating_copies(target: Target, settings: Generation) -> list[Environment]:
    """Return the environment of each process that the `generate` stage runs on this node."""
    if not target.on_gpu():
        processes = 1 if settings.devices == "auto" else settings.devices
        return [{"OMP_NUM_THREADS": threads_each(processes)}] * processes
    gpu_ids = [gpu.id for gpu in gpus()]
    gpu_count = len(gpu_ids) if settings.devices == "auto" else settings.devices
    return _assign_gpus(target, settings, gpu_ids, gpu_count, setting_name="generate.devices")


@dataclass(frozen=True)
class Placement:
    """Where the target runs on this node during training.

    It runs either in state servers or beside each rank. With stored states it does not run at all.
    """

    trainer_gpus: list[str]  # their ids
    servers: list[Environment] = field(default_factory=list)
    colocated: bool = False  # every rank runs a copy on its own device


def place_target(target: Target, settings: Generation, trainer_on_gpu: bool) -> Placement:
    """Share this node's GPUs between target and trainer, following `generate.online_devices`."""
    gpu_ids = [gpu.id for gpu in gpus()]
    if settings.mode == "stored":
        return Placement(trainer_gpus=gpu_ids)
    if should_colocate(target, settings, trainer_on_gpu):
        return Placement(trainer_gpus=gpu_ids, colocated=True)

    server_devices = settings.online_devices
    if not target.on_gpu():
        server_count = 1 if server_devices == "auto" else server_devices
        return Placement(trainer_gpus=gpu_ids, servers=[{}] * server_count)
    if server_devices == "auto":  # one copy, which may spread over half of the GPUs
        server_devices = gpus_per_copy(target, settings.backend, available=len(gpu_ids) // 2)
    trainer_count = max(len(gpu_ids) - server_devices, 0)
    server_ids = gpu_ids[trainer_count:]
    servers = _assign_gpus(target, settings, server_ids, server_devices, "generate.online_devices")
    if trainer_on_gpu and not trainer_count:
        raise UserError(
            f"generate.mode={settings.mode} gives all {len(gpu_ids)} GPUs to the target, and "
            "leaves none for the trainer. Add a GPU, or use generate.mode=stored. If both fit on "
            "one GPU, generate.mode=online generate.online_devices=auto lets them share it."
        )
    return Placement(trainer_gpus=gpu_ids[:trainer_count], servers=servers)


def should_colocate(target: Target, settings: Generation, trainer_on_gpu: bool) -> bool:
    """Return whether each rank is to run the target itself, if states are not stored."""
    error = None  # why a rank cannot run the target in Transformers on its own device
    if not runs_in_transformers(target) or target.vllm_args.get("quantization"):
        error = "only vLLM runs this quantised target"
    elif target.device_map or gpus_per_copy(target, settings.backend, available=1) > 1:
        error = "the target is spread over several GPUs"
    elif target.on_gpu() != trainer_on_gpu:
        error = "target.device and trainer.accelerator differ"
    if settings.online_devices == 0:
        if error:
            raise UserError(f"generate.online_devices=0 cannot work: {error}. Leave it at auto.")
        return True
    if error or settings.online_devices != "auto" or settings.mode != "online":
        return False
    # The target's weights may take half of each GPU, which leaves the rest to train in.
    weight_bytes = loaded_bytes(target, in_vllm=False)
    return not target.on_gpu() or all(2 * weight_bytes <= gpu.memory_gb * 1e9 for gpu in gpus())


def _assign_gpus(
    target: Target, settings: Generation, gpu_ids: list[str], gpu_count: int, setting_name: str
) -> list[Environment]:
    """Fit as many copies of the target as possible on the first `gpu_count` of `gpu_ids`."""
    per_copy = gpus_per_copy(target, settings.backend, available=gpu_count)
    if not per_copy <= gpu_count <= len(gpu_ids):
        raise UserError(
            f"A copy of the target takes {per_copy} GPUs, {setting_name} allows {gpu_count}, and "
            f"{len(gpu_ids)} are visible. Change {setting_name} or "
            "target.vllm_args.tensor_parallel_size."
        )
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids[start : start + per_copy])}
        for start in range(0, gpu_count - per_copy + 1, per_copy)
    ]
