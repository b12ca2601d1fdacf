"""Memory that a state server writes and a rank reads.

It is used again for every request, because touching a fresh page costs several times as much as
copying into one.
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
    """A descriptor to share. Unlike /dev/shm, which containers keep small, it has no quota."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("specflow-states")
    with tempfile.TemporaryFile() as file:  # macOS
        return os.dup(file.fileno())


class SharedBuffer:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._used = 0

    def clear(self) -> None:
        self._used = 0

    def append(self, stored: StoredTensors) -> Layout:
        """Copy tensors in, straight from any device. The buffer grows as needed."""
        layout = {}
        for name, tensor in stored.items():
            layout[name] = (self._used, str(tensor.dtype).removeprefix("torch."), [*tensor.shape])
            self._used += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        if self._used > len(self._bytes):
            os.ftruncate(self.descriptor, 2 * self._used)  # pages cost nothing until written
        for name, destination in self.view(layout).items():
            destination.copy_(stored[name])
        return layout

    def view(self, layout: Layout) -> StoredTensors:
        """The tensors where they lie, so the next request overwrites them."""
        if os.fstat(self.descriptor).st_size > len(self._bytes):
            self._bytes = torch.frombuffer(mmap.mmap(self.descriptor, 0), dtype=torch.uint8)
        tensors = {}
        for name, (offset, dtype_name, shape) in layout.items():
            dtype = getattr(torch, dtype_name)
            end = offset + math.prod(shape) * dtype.itemsize
            tensors[name] = self._bytes[offset:end].view(dtype).view(shape)
        return tensors

    def close(self) -> None:
        os.close(self.descriptor)
