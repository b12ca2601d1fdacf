"""Copy tensors to a GPU without making the host wait for it."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE_BLOCK_BYTES = 32 << 20
_free_blocks: deque[np.ndarray] = deque(maxlen=2)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there.

    That takes a source that is both pinned and contiguous: torch stages any other through
    pageable memory.
    """
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def lists_to_device(lists: Sequence[Sequence[int]], device: torch.device) -> Sequence[Tensor]:
    """Return a tensor on `device` for each list of integers, using a single transfer."""
    joined = torch.tensor([value for values in lists for value in values], dtype=torch.long)
    return to_device(joined, device).split([len(values) for values in lists])


def host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised host tensor, pinned for `to_device` if this process uses a GPU.

    A fresh page costs more than a copy into it, so large blocks are used again once their tensors
    are gone. torch does that itself for pinned memory, and malloc for small blocks.
    """
    size = math.prod(shape) * dtype.itemsize
    pinned = torch.cuda.is_initialized()
    if pinned or size < _LARGE_BLOCK_BYTES:
        return torch.empty(shape, dtype=dtype, pin_memory=pinned)
    try:
        block = _free_blocks.pop()
    except IndexError:
        block = None
    if block is None or len(block) < size:
        block = np.empty(size, np.uint8)
    in_use = block[:size]  # the tensor and all its views keep this array alive
    weakref.finalize(in_use, _free_blocks.append, block)
    return torch.from_numpy(in_use).view(dtype).view(shape)
