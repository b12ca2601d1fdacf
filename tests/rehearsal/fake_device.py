"""A CUDA device that computes nothing, and keeps account of what it is asked to do.

Its tensors have shapes and no values. Host tensors stay real, because they decide the shapes.
"""

import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_LARGE = 1 << 22  # elements. A host tensor of more holds weights, whose values decide nothing.


@dataclass
class Account:
    flops: float = 0
    collective_bytes: int = 0
    waits: Counter = field(default_factory=Counter)  # by kind and source line


class FakeDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.account = Account()
        self.bytes_in_use = self.peak_bytes = 0
        self._sizes = {}  # of the live storages on the device, by id
        self._pinned = weakref.WeakSet()  # storages on the host

    @classmethod
    def ignore_compile_internals(cls):
        """Without this, torch.compile would leave functions as they are."""
        return True

    def pin(self, tensor):
        """As torch's does, it keeps the strides."""
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        self._pinned.add(pinned.untyped_storage())
        return pinned.copy_(tensor)

    def note_size(self, storage):
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage))
        self.bytes_in_use += storage.nbytes() - self._sizes[id(storage)]
        self._sizes[id(storage)] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.bytes_in_use)

    def holds(self, storage):
        return id(storage) in self._sizes

    def _forget(self, key):
        self.bytes_in_use -= self._sizes.pop(key)

    def _wait(self, kind):
        ours = [frame for frame in traceback.extract_stack() if "/specflow/" in frame.filename]
        place = (
            f"{ours[-1].filename.rpartition('/specflow/')[2]}:{ours[-1].lineno}" if ours else "?"
        )
        self.account.waits[f"{kind} at {place}"] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) - {FakeTensor, torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # a DTensor comes back here with its local tensors
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = [tensor for tensor in inputs if isinstance(tensor, FakeTensor)]
        inferring_shapes = torch._guards.active_fake_mode() or any(
            tensor.fake_mode is not self.fake_mode for tensor in on_device
        )
        if inferring_shapes or operator is torch.ops.prim.device.default:
            return operator(*args, **kwargs)
        destination = torch.device(kwargs.get("device") or "meta").type
        if not on_device and destination != "cuda":
            return _on_host(operator, inputs, args, kwargs)
        if operator is aten._local_scalar_dense.default:
            self._wait("reading a number")
            return True if args[0].dtype == torch.bool else 0  # so that samples are usable
        if operator is aten._to_copy.default and destination == "cpu":
            self._wait("a copy to the host")
            return _untouched_zeros(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        if operator is aten.copy_.default and not isinstance(args[0], FakeTensor):
            self._wait("a copy to the host")
            return args[0]
        if operator is aten._to_copy.default and not on_device:
            output = self._to_device(args[0], kwargs)
        else:
            if any(tensor.ndim and not isinstance(tensor, FakeTensor) for tensor in inputs):
                self._wait(f"a host tensor in {operator}")
            with self.fake_mode:
                output = operator(*args, **kwargs)
        outputs = [x for x in tree_leaves(output) if isinstance(x, FakeTensor)]
        for tensor in outputs:
            self.note_size((tensor._values() if tensor.is_sparse else tensor).untyped_storage())
        if operator._overloadpacket in flop_registry:
            count = flop_registry[operator._overloadpacket]
            self.account.flops += count(*args, **kwargs, out_val=output)
        elif "c10d" in operator.namespace and not operator._opname.startswith(("wait", "_wrap")):
            # A collective counts as the whole tensor that it gathers, reduces or broadcasts.
            self.account.collective_bytes += max(x.nbytes for x in on_device + outputs)
        return output

    def _to_device(self, source, options):
        pinned = source.untyped_storage() in self._pinned and source.is_contiguous()
        if source.numel() and not (pinned and options.get("non_blocking")):
            self._wait("a blocking copy to the device")
        dtype = options.get("dtype") or source.dtype
        with self.fake_mode:
            return torch.empty(source.shape, dtype=dtype, device=options["device"])


def _untouched_zeros(shape, dtype):
    """The system hands large blocks out as zeros, and gives them memory only when written."""
    make = torch.empty if torch.Size(shape).numel() > _LARGE else torch.zeros
    return make(shape, dtype=dtype)


def _on_host(operator, inputs, args, kwargs):
    """Work on large tensors is left out, which saves minutes and gigabytes."""
    large = any(x.numel() > _LARGE and x.is_floating_point() and x.is_cpu for x in inputs)
    if operator.is_view or not large or operator._overloadpacket in (aten.set_, aten.index):
        return operator(*args, **kwargs)
    if operator._schema.is_mutable:
        return args[0]
    if operator is aten.equal.default:  # it needs values, so take the draft's head as unchanged
        return True
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    shapes = operator(*args, **{name: x for name, x in kwargs.items() if name != "device"})
    return tree_map_only(torch.Tensor, lambda x: _untouched_zeros(x.shape, x.dtype), shapes)
