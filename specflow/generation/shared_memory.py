"""Share hidden states between processes, in memory that a state server writes and a rank reads.

The same memory is used again for every request, because touching a fresh page costs several times
as much as copying into one.
"""

import math
import mmap
import os
import tempfile

import torch

from specflow.states.files import StoredTensors

_ALIGNMENT = 64
Layout = dict[str, tuple[int, str, list[int]]]  # each tensor's offset, dtype and shape


def anonymous_file() -> int:
    """Return the descriptor of a nameless file in memory, which another process can be handed.

    Unlike /dev/shm, which containers keep small, it has no quota.
    """
    if hasattr(os, "memfd_create"):
        return os.memfd_create("specflow-states")
    with tempfile.TemporaryFile() as file:  # macOS
        return os.dup(file.fileno())


class SharedBuffer:
    """A file that two processes map: the server appends tensors, and the rank views them."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped = torch.empty(0, dtype=torch.uint8)
        self._used_bytes = 0

    def clear(self) -> None:
        """Start writing from the beginning again. The memory is kept."""
        self._used_bytes = 0

    def append(self, stored: StoredTensors) -> Layout:
        """Copy tensors in from any device, growing the buffer as needed. Return where they lie."""
        layout = {}
        for name, tensor in stored.items():
            dtype_name = str(tensor.dtype).removeprefix("torch.")
            layout[name] = (self._used_bytes, dtype_name, list(tensor.shape))
            self._used_bytes += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        if self._used_bytes > len(self._mapped):
            os.ftruncate(self.descriptor, 2 * self._used_bytes)  # pages cost nothing until written
        for name, destination in self.view(layout).items():
            destination.copy_(stored[name])
        return layout

    def view(self, layout: Layout) -> StoredTensors:
        """Return tensors without copying them, so the next request overwrites them."""
        if os.fstat(self.descriptor).st_size > len(self._mapped):  # the file has grown
            self._mapped = torch.frombuffer(mmap.mmap(self.descriptor, 0), dtype=torch.uint8)
        tensors = {}
        for name, (offset, dtype_name, shape) in layout.items():
            dtype = getattr(torch, dtype_name)
            end = offset + math.prod(shape) * dtype.itemsize
            tensors[name] = self._mapped[offset:end].view(dtype).view(shape)
        return tensors

    def close(self) -> None:
        os.close(self.descriptor)
