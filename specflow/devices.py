"""Give a GPU its work without waiting for it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there.

    That takes a source that is both pinned and contiguous: torch stages any other through
    pageable memory.
    """
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def send_lists(lists: Sequence[Sequence[int]], device: torch.device) -> Sequence[Tensor]:
    """A tensor on `device` for each list of integers, in a single transfer."""
    joined = torch.tensor([value for values in lists for value in values], dtype=torch.long)
    return send(joined, device).split([len(values) for values in lists])


def host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Uninitialised host memory. In a process that uses a GPU, `send` need not copy it first."""
    return torch.empty(shape, dtype=dtype, pin_memory=torch.cuda.is_initialized())
