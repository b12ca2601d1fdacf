"""The ranks of a training run, and how a distillation is shared out among them."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from specflow.training.distillation import Distillation

_TIMEOUT = timedelta(minutes=30)  # the other ranks wait while the first initialises or saves


@dataclass(frozen=True)
class Rank:
    """This process's place in the run."""

    device: torch.device
    index: int = 0
    world_size: int = 1
    per_node: int = 1
    in_group: bool = False  # torchrun started it, and so it has a process group

    @property
    def is_first(self) -> bool:
        return self.index == 0


def join_ranks(on_gpu: bool, under_torchrun: bool) -> Rank:
    """Take this rank's device and meet the others. Lightning then uses the same process group."""
    local_rank = int(os.environ["LOCAL_RANK"]) if under_torchrun else 0
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if not under_torchrun:
        return Rank(device)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=_TIMEOUT)
    return Rank(
        device,
        index=distributed.get_rank(),
        world_size=distributed.get_world_size(),
        per_node=int(os.environ["LOCAL_WORLD_SIZE"]),
        in_group=True,
    )


def shard(distillation: Distillation, mesh: DeviceMesh, bf16: bool) -> None:
    """Apply FSDP, with a unit for each of the draft's layers and one for the rest.

    A draft calls its layers piece by piece, and again at each of its steps, so FSDP's hooks on them
    never run. They are gathered as the distillation's pass starts, and FSDP reduces their gradients when
    the backward pass ends.
    """
    # The weights that the optimizer holds stay in float32.
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "reshard_after_forward": False}
    layers: list[Any] = [
        fully_shard(layer, **options) for layer in distillation.draft.sharded_layers()
    ]
    # A frozen head never changes, so there is no reason to gather it again at every step.
    frozen_head = {p for p in distillation.draft.lm_head.parameters() if not p.requires_grad}
    fully_shard(distillation, ignored_params=frozen_head, **options)

    def gather_layers(*_: object) -> None:
        for layer in layers:
            layer.unshard()

    distillation.register_forward_pre_hook(gather_layers)


def communicate_after_pass(distillation: nn.Module, is_last_pass: bool) -> None:
    """Under FSDP, gather the weights and reduce the gradients once a step, not once a pass."""
    if isinstance(distillation, FSDPModule):
        distillation.set_requires_gradient_sync(is_last_pass)
        distillation.set_reshard_after_backward(is_last_pass)
        distillation.set_is_last_backward(is_last_pass)


def reshard(distillation: nn.Module) -> None:
    """After passes without a backward pass, which is what otherwise does it."""
    for module in distillation.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
