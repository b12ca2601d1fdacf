"""Set up the ranks of a training run, shard the model with FSDP, and move tensors between ranks.

FSDP keeps each parameter as a `DTensor`, of which a rank holds one shard. `full_tensor`, `local`
and `shard_like` convert between those and plain tensors, and accept a plain tensor in their place.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from specflow.training.distillation import Distillation

_TIMEOUT = timedelta(minutes=30)  # the other ranks wait while the first initialises or saves


@dataclass(frozen=True)
class Rank:
    """This process's device, and its place among the processes that train together."""

    device: torch.device
    index: int = 0  # the global rank
    world_size: int = 1
    per_node: int = 1  # ranks on each node
    has_process_group: bool = False  # true under torchrun, even with a single rank

    @property
    def is_first(self) -> bool:
        return self.index == 0


def join_ranks(on_gpu: bool, under_torchrun: bool, states_timeout: float = 0) -> Rank:
    """Select this rank's device and join the process group, which Lightning then uses too.

    A rank may wait `states_timeout` seconds for hidden states, so the others wait that much longer.
    """
    local_rank = int(os.environ["LOCAL_RANK"]) if under_torchrun else 0
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if not under_torchrun:
        return Rank(device)
    if not distributed.is_initialized():
        timeout = _TIMEOUT + timedelta(seconds=states_timeout)
        distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout)
    return Rank(
        device,
        index=distributed.get_rank(),
        world_size=distributed.get_world_size(),
        per_node=int(os.environ["LOCAL_WORLD_SIZE"]),
        has_process_group=True,
    )


def apply_fsdp(distillation: Distillation, mesh: DeviceMesh, bf16: bool) -> None:
    """Shard the model in place, with an FSDP unit for each draft layer and one for the rest.

    A draft calls the parts of its layers and not their `forward`, and does so again for each draft
    token, so FSDP's hooks on the layers never run. A hook here gathers them all as the forward pass
    starts, and FSDP reduces their gradients when the backward pass ends.
    """
    # The optimizer's weights stay in float32, and gradients are added up in it, as on one device.
    policy = MixedPrecisionPolicy(
        torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "reshard_after_forward": False}
    draft = distillation.draft
    layers: list[Any] = [fully_shard(layer, **options) for layer in draft.sharded_layers()]
    # A frozen head never changes, so there is no reason to gather it again at every step.
    frozen_head = {weight for weight in draft.lm_head.parameters() if not weight.requires_grad}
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
    """Free the gathered weights after validation. In training, the backward pass frees them."""
    for module in distillation.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every rank must call this, and every rank gets the result."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard, as a plain tensor that can be changed in place."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Place and shard `tensor` as `model` is. Every rank must already have all of `tensor`."""
    tensor = tensor.to(model.device)
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor


def summed(values: Tensor) -> Tensor:
    """Sum a tensor over all ranks, in place, and return it."""
    if distributed.is_initialized():
        distributed.all_reduce(values)
    return values


def gathered(value: Any) -> list[Any]:
    """Return every rank's `value`, in the order of the ranks. It must be picklable."""
    if not distributed.is_initialized():
        return [value]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
