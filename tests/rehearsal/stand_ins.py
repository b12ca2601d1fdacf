"""What a CPU build of torch lacks for a CUDA run. These patches last as long as the process."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import lightning.fabric.accelerators.cuda
import lightning.pytorch.accelerators.cuda
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from specflow.drafts.mtp.config import Mtp
from specflow.drafts.nn import flex
from specflow.formats import native
from specflow.runtime import attention
from specflow.training import checkpoints, validation
from specflow.training.callback import TrainingCallback


def _nothing(*args, **kwargs):
    return None


class _Event(torch.cpu.Event):
    __init__ = _nothing


class _Stream(torch.cpu.Stream):
    __init__ = wait_event = __exit__ = _nothing

    def __enter__(self):
        return self

    def record_event(self, *args):
        return _Event()


def fake_cuda(device, ranks):
    cuda = torch.cuda
    cuda._lazy_init = cuda.set_device = cuda.synchronize = cuda.empty_cache = _nothing
    cuda.is_available = cuda.is_initialized = cuda.is_bf16_supported = lambda *a, **k: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.device_count, cuda.current_device = lambda: ranks, lambda: 0
    cuda.max_memory_allocated = lambda *args: device.peak_bytes
    cuda.get_device_capability = lambda *args: (9, 0)
    cuda.get_rng_state_all, cuda.set_rng_state_all, cuda.manual_seed_all = list, _nothing, _nothing
    cuda.Stream, cuda.Event, torch.Event = _Stream, _Event, _Event
    cuda.current_stream = cuda.default_stream = lambda *args: _Stream()
    cuda.stream = cuda.device = lambda *args: nullcontext()
    torch._C._cuda_clearCublasWorkspaces = _nothing
    for package in (lightning.fabric, lightning.pytorch):
        package.accelerators.cuda._check_cuda_matmul_precision = _nothing
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) shows as a copy
    torch.autograd.set_multithreading_enabled(False)  # a dispatch mode belongs to one thread
    torch.Tensor.pin_memory = lambda tensor: device.pin(tensor)
    torch.nn.Module._apply = _replace_tensors
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage, size):  # how FSDP frees the gathered weights
        resize(storage, size)
        if device.holds(storage):
            device.note_size(storage)

    torch.UntypedStorage.resize_ = resize_and_count


@torch.no_grad()
def _replace_tensors(module, change, recurse=True):
    """torch's own changes a parameter in place, which cannot turn a real one into a fake one."""
    for child in module.children():
        child._apply(change)
    for name, parameter in module._parameters.items():
        if parameter is not None and (moved := change(parameter)).device != parameter.device:
            module._parameters[name] = torch.nn.Parameter(moved, parameter.requires_grad)
    for name, buffer in module._buffers.items():
        module._buffers[name] = None if buffer is None else change(buffer)
    return module


def fake_ranks(ranks):
    """This process is the first rank. The others exist only in the sizes of its collectives."""
    os.environ.update(RANK="0", LOCAL_RANK="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="rehearsal")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    torch.distributed.barrier = torch.distributed.broadcast_object_list = _nothing
    validation.gathered = lambda value: [value]
    # DDP compares the ranks' parameters, asks for NCCL, times itself with CUDA events, and once
    # reorders its buckets by values.
    torch.distributed.Logger.set_runtime_stats_and_log = _nothing
    torch.nn.parallel.distributed._verify_param_shape_across_processes = _nothing
    torch.nn.parallel.DistributedDataParallel._check_comm_hook = _nothing
    torch.distributed.Reducer._rebuild_buckets = _nothing
    all_reduce = torch.distributed.all_reduce

    def all_reduce_with_a_result(tensor, *args, **kwargs):  # which DDP's bfloat16 hook reads
        all_reduce(tensor, *args, **kwargs)
        result = torch.futures.Future()
        result.set_result([tensor])
        return SimpleNamespace(get_future=lambda: result)

    torch.distributed.all_reduce = all_reduce_with_a_result


def fake_attention(device):
    """Kernels that hold what the real ones hold, and count the FLOPs that those spend."""

    class Flex(torch.autograd.Function):
        @staticmethod
        def forward(context, query, key, value, flops):
            assert query.dtype == key.dtype == value.dtype
            output, context.flops = torch.empty_like(query), flops
            context.save_for_backward(query, key, value, output)
            device.account.flops += flops
            return output

        @staticmethod
        def backward(context, gradient):
            device.account.flops += 2.5 * context.flops
            return *map(torch.empty_like, context.saved_tensors[:3]), None

    make_mask = flex.block_mask

    def counted_mask(ranges, keys, on):
        mask, on_host = make_mask(ranges, keys, on), make_mask(ranges, keys, torch.device("cpu"))
        mask.tiles = int(on_host.kv_num_blocks.sum() + on_host.full_kv_num_blocks.sum())
        return mask

    def flex_kernel(query, key, value, block_mask, enable_gqa):
        _, heads, _, size = query.shape
        return Flex.apply(query, key, value, 4 * block_mask.tiles * flex.TILE**2 * heads * size)

    def causal_kernel(query, key, value, **options):
        device.account.flops += 2 * query.numel() * key.shape[2]
        return torch.empty_like(query)

    flex.block_mask, flex._kernel = counted_mask, lambda: flex_kernel
    attention.scaled_dot_product_attention = causal_kernel


def no_values():
    """Weights without values are neither saved nor read."""
    checkpoints.save_state = native.NativeFormat.write = _nothing
    checkpoints.restore_draft = TrainingCallback.best_weights = _nothing
    TrainingCallback._check_skipped = _nothing  # it would read that no sample was trained on
    Mtp.read = lambda self, target: (self.header(target), {})
