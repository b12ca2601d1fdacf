"""Save and restore training checkpoints.

A checkpoint is a safetensors file of unsharded tensors, so any number of ranks can resume from it.
The tensors are named `draft/PARAMETER` and `optimizer/PARAMETER/KEY`. The header holds the step and
the rest of the run's progress.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from specflow.base.checksums import checksum_file, is_intact, with_checksum
from specflow.states.files import read_metadata, save_tensors
from specflow.training.distributed import full_tensor, shard_like

_KEPT_CHECKPOINTS = 2  # if the latest is damaged, the run resumes from the one before


def gather_state(draft: nn.Module, optimizer: Optimizer | None, keep: bool) -> dict[str, Tensor]:
    """Gather the draft's tensors, and the optimizer's if there is one, whole and on the CPU.

    Every rank must call this. A rank without `keep` sends its shards, and gets an empty dict.
    """
    tensors = {f"draft/{name}": tensor for name, tensor in draft.state_dict().items()}
    if optimizer:
        for name, parameter in draft.named_parameters():
            for key, tensor in sorted(optimizer.state.get(parameter, {}).items()):
                tensors[f"optimizer/{name}/{key}"] = tensor
    state = {}
    for name, tensor in tensors.items():
        gathered = full_tensor(tensor)
        if keep:
            state[name] = gathered.detach().cpu().contiguous()
    return state


@torch.no_grad()
def restore_draft(path: Path, draft: nn.Module) -> None:
    """Load a checkpoint's weights into a draft, which must not be sharded."""
    with safe_open(path, "pt") as file:
        for name, tensor in draft.state_dict().items():
            tensor.copy_(file.get_tensor(f"draft/{name}"))


def restore_optimizer(path: Path, draft: nn.Module, optimizer: Optimizer) -> None:
    """Load a checkpoint's optimizer state, placed and sharded as the draft's parameters are."""
    parameters = dict(draft.named_parameters())
    with safe_open(path, "pt") as file:
        tensor_names = file.keys()
        for tensor_name in tensor_names:
            if not tensor_name.startswith("optimizer/"):
                continue
            _, parameter_name, key = tensor_name.split("/")
            parameter = parameters[parameter_name]
            value = file.get_tensor(tensor_name).clone()
            # A scalar, such as AdamW's step count, stays on the CPU.
            optimizer.state[parameter][key] = shard_like(value, parameter) if value.ndim else value


def save_checkpoint(folder: Path, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
    """Write the checkpoint for `progress["step"]`, and delete old ones."""
    save_state(folder / f"step-{progress['step']:08d}.ckpt", tensors, progress)
    keep_latest(folder, _KEPT_CHECKPOINTS)


def save_state(path: Path, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
    with with_checksum(path):
        save_tensors(path, tensors, progress)


def read_progress(path: Path) -> dict[str, Any] | None:
    """Return the `progress` that `save_state` was given; None for a missing or damaged file."""
    return read_metadata(path) if is_intact(path) else None


def keep_latest(folder: Path, count: int) -> None:
    """Delete all but the newest `count` checkpoints."""
    for path in sorted(folder.glob("step-*.ckpt"))[:-count]:
        path.unlink()
        checksum_file(path).unlink(missing_ok=True)


def latest_checkpoint(folder: Path) -> tuple[Path | None, list[Path]]:
    """Return the newest readable checkpoint, and the damaged ones that are newer still."""
    damaged: list[Path] = []
    for path in sorted(folder.glob("step-*.ckpt"), reverse=True):
        if read_progress(path):
            return path, damaged
        damaged.append(path)
    return None, damaged
