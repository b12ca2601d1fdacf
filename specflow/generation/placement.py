"""Which GPUs each copy of the target gets. Imports no torch."""

from dataclasses import dataclass, field

from specflow.base.errors import UserError
from specflow.base.hardware import cores, gpus
from specflow.generation.config import Generation
from specflow.target.config import Target

Environment = dict[str, str]


def gpus_per_copy(target: Target, settings: Generation, available: int) -> int:
    if settings.backend == "vllm":
        sizes = (
            target.vllm_args.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")
        )
        return int(next(sizes)) * int(next(sizes))
    return max(available, 1) if target.device_map else 1


def generating_copies(target: Target, settings: Generation) -> list[Environment]:
    """The environment of each process that generates on this node."""
    if not target.on_gpu():
        count = 1 if settings.devices == "auto" else settings.devices
        return [{"OMP_NUM_THREADS": str(max(cores() // count, 1))}] * count
    ids = [gpu.id for gpu in gpus()]
    wanted = len(ids) if settings.devices == "auto" else settings.devices
    return _copies(target, settings, ids, wanted, "generate.devices")


@dataclass(frozen=True)
class Placement:
    """Where the target runs on this node during training. With stored states, it does not."""

    trainer_gpus: list[str]
    servers: list[Environment] = field(default_factory=list)
    colocated: bool = False  # every rank runs a copy on its own device


def place_target(target: Target, settings: Generation, trainer_on_gpu: bool) -> Placement:
    ids, wanted = [gpu.id for gpu in gpus()], settings.online_devices
    if settings.mode == "stored":
        return Placement(ids)
    obstacle = colocation_obstacle(target, settings, trainer_on_gpu)
    if wanted == 0 and obstacle:
        raise UserError(f"generate.online_devices=0 cannot work: {obstacle}. Leave it at auto.")
    if wanted == 0 or (
        wanted == "auto" and settings.mode == "online" and not obstacle and _leaves_room(target)
    ):
        return Placement(ids, colocated=True)
    if not target.on_gpu():
        return Placement(ids, servers=[{}] * (1 if wanted == "auto" else wanted))
    if wanted == "auto":
        wanted = gpus_per_copy(target, settings, len(ids) // 2)
    left = max(len(ids) - wanted, 0)
    servers = _copies(target, settings, ids[left:], wanted, "generate.online_devices")
    return Placement(ids[:left], servers)


def colocation_obstacle(target: Target, settings: Generation, trainer_on_gpu: bool) -> str | None:
    """Why a rank cannot run the target on its own device, which it does in Transformers."""
    if not target.runs_in_transformers() or target.vllm_args.get("quantization"):
        return "only vLLM runs a quantised target"
    if target.device_map or gpus_per_copy(target, settings, 1) > 1:
        return "the target is spread over several GPUs"
    if target.on_gpu() != trainer_on_gpu:
        return "target.device and trainer.accelerator differ"
    return None


def _leaves_room(target: Target) -> bool:
    """Whether its weights take at most half of a GPU."""
    weights = target.shape().parameters * target.bytes_per_value()
    return not target.on_gpu() or all(2 * weights <= gpu.memory_gb * 1e9 for gpu in gpus())


def _copies(
    target: Target, settings: Generation, ids: list[str], wanted: int, setting: str
) -> list[Environment]:
    each = gpus_per_copy(target, settings, wanted)
    if not each <= wanted <= len(ids):
        raise UserError(
            f"A copy of the target takes {each} GPUs, {setting} allows {wanted}, and {len(ids)} "
            f"are visible. Change {setting} or target.vllm_args.tensor_parallel_size."
        )
    starts = range(0, wanted - each + 1, each)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(ids[start : start + each])} for start in starts]
