"""Checkpoints: safetensors files of whole tensors, so that any number of ranks can resume one."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from specflow.states.files import read_metadata, save_tensors
from specflow.training.sharding import like, whole

_KEPT = 2  # the one before the latest is the way on if the latest is damaged


def collect(draft: nn.Module, optimizer: Optimizer | None, keep: bool) -> dict[str, Tensor]:
    """Every rank must call this; only one with `keep` gets the tensors."""
    tensors = {f"draft/{name}": tensor for name, tensor in draft.state_dict().items()}
    for name, parameter in draft.named_parameters() if optimizer else ():
        assert optimizer
        for key, tensor in sorted(optimizer.state.get(parameter, {}).items()):
            tensors[f"optimizer/{name}/{key}"] = tensor
    gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
    return {name: tensor.detach().cpu().contiguous() for name, tensor in gathered if keep}


@torch.no_grad()
def restore_draft(path: Path, draft: nn.Module) -> None:
    """Into a draft that is not sharded."""
    with safe_open(path, "pt") as file:
        for name, tensor in draft.state_dict().items():
            tensor.copy_(file.get_tensor(f"draft/{name}"))


def restore_optimizer(path: Path, draft: nn.Module, optimizer: Optimizer) -> None:
    parameters = dict(draft.named_parameters())
    with safe_open(path, "pt") as file:
        names = file.keys()
        for full_name in names:
            if full_name.startswith("optimizer/"):
                _, name, key = full_name.split("/")
                value = file.get_tensor(full_name).clone()
                state = optimizer.state[parameters[name]]
                state[key] = like(value, parameters[name]) if value.ndim else value


def save_checkpoint(folder: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    save_tensors(folder / f"step-{about['step']:08d}.ckpt", tensors, about)
    keep_latest(folder, _KEPT)


def keep_latest(folder: Path, count: int) -> None:
    for old in sorted(folder.glob("step-*.ckpt"))[:-count]:
        old.unlink()


def latest_checkpoint(folder: Path) -> tuple[Path | None, list[Path]]:
    """The newest whole checkpoint, and the damaged ones that are newer still."""
    damaged: list[Path] = []
    for path in sorted(folder.glob("step-*.ckpt"), reverse=True):
        if read_metadata(path):
            return path, damaged
        damaged.append(path)
    return None, damaged
