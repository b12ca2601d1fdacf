"""Decide which GPUs each copy of the target gets, and which are left to train. Imports no torch."""

from dataclasses import dataclass, field

from specflow.base.errors import UserError
from specflow.base.hardware import cores, gpus
from specflow.generation.config import Generation
from specflow.target.checks import runs_in_transformers
from specflow.target.config import Target

Environment = dict[str, str]  # the variables that give one process its GPUs or its cores


def gpus_per_copy(target: Target, settings: Generation, available: int) -> int:
    """Return how many GPUs one copy of the target spans. A device map takes all `available`."""
    if settings.backend == "vllm":
        tensor_parallel = int(target.vllm_args.get("tensor_parallel_size", 1))
        pipeline_parallel = int(target.vllm_args.get("pipeline_parallel_size", 1))
        return tensor_parallel * pipeline_parallel
    return max(available, 1) if target.device_map else 1


def generating_copies(target: Target, settings: Generation) -> list[Environment]:
    """Return the environment of each process that the `generate` stage runs on this node."""
    if not target.on_gpu():
        processes = 1 if settings.devices == "auto" else settings.devices
        return [{"OMP_NUM_THREADS": str(max(cores() // processes, 1))}] * processes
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
        server_devices = gpus_per_copy(target, settings, available=len(gpu_ids) // 2)
    trainer_count = max(len(gpu_ids) - server_devices, 0)
    servers = _assign_gpus(
        target,
        settings,
        gpu_ids[trainer_count:],
        server_devices,
        setting_name="generate.online_devices",
    )
    return Placement(trainer_gpus=gpu_ids[:trainer_count], servers=servers)


def should_colocate(target: Target, settings: Generation, trainer_on_gpu: bool) -> bool:
    """Return whether each rank is to run the target itself, if states are not stored."""
    obstacle = _colocation_obstacle(target, settings, trainer_on_gpu)
    if settings.online_devices == 0:
        if obstacle:
            raise UserError(f"generate.online_devices=0 cannot work: {obstacle}. Leave it at auto.")
        return True
    return (
        settings.online_devices == "auto"
        and settings.mode == "online"
        and not obstacle
        and _leaves_room_to_train(target)
    )


def _colocation_obstacle(target: Target, settings: Generation, trainer_on_gpu: bool) -> str | None:
    """Return why a rank cannot run the target in Transformers on its own device, if it cannot."""
    if not runs_in_transformers(target) or target.vllm_args.get("quantization"):
        return "only vLLM runs this quantised target"
    if target.device_map or gpus_per_copy(target, settings, available=1) > 1:
        return "the target is spread over several GPUs"
    if target.on_gpu() != trainer_on_gpu:
        return "target.device and trainer.accelerator differ"
    return None


def _leaves_room_to_train(target: Target) -> bool:
    """Return whether the target's weights take at most half of each GPU."""
    weight_bytes = target.shape().parameters * target.bytes_per_value()
    return not target.on_gpu() or all(2 * weight_bytes <= gpu.memory_gb * 1e9 for gpu in gpus())


def _assign_gpus(
    target: Target, settings: Generation, gpu_ids: list[str], gpu_count: int, setting_name: str
) -> list[Environment]:
    """Fit as many copies of the target as possible on the first `gpu_count` of `gpu_ids`."""
    per_copy = gpus_per_copy(target, settings, available=gpu_count)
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
