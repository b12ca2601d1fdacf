"""Move tensors and values between ranks, in ways that work with FSDP, with DDP and with neither.

FSDP keeps each parameter as a `DTensor`, of which a rank holds one shard. `full_tensor`, `local`
and `shard_like` convert between those and plain tensors, and accept a plain tensor in their place.
"""

from typing import Any

from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, distribute_tensor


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
