"""vLLM loads this connector to save hidden states in their stored form, with or without a GPU.

vLLM's own connector needs CUDA streams, and copies the states to the host at their full size. This
one converts them first, on the device.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
    extract_from_kv_cache,
)

from specflow.base.transfers import to_device
from specflow.engines.vllm.extraction import PROBE_REQUEST
from specflow.states.files import StoredTensors, encode_states


class StatesConnector(ExampleHiddenStatesConnector):
    """Writes a finished request's hidden states, which vLLM keeps in a KV cache, to a file."""

    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero:
            return
        device, block_size = self._kv_cache.device, self._block_size
        positions = torch.arange(len(pending.token_ids))
        blocks = torch.tensor(pending.block_ids)[positions // block_size]
        slots = blocks * block_size + positions % block_size
        # [tokens, layers, hidden]
        states = extract_from_kv_cache(self._kv_cache, to_device(slots, device), len(slots))
        if self._kv_transfer_config.get_from_extra_config("repeat_last", False):
            states = torch.cat([states, states[:, -1:]], dim=1)
        storage = self._kv_transfer_config.get_from_extra_config("storage", "auto")
        if pending.req_id.startswith(PROBE_REQUEST):  # it is compared at full precision
            storage = "auto"
        # From a GPU, these copies go to pinned memory, and the engine does not wait for them.
        tensors = {
            name: tensor.contiguous().to("cpu", non_blocking=True)
            for name, tensor in encode_states(states, storage).items()
        }
        tensors["token_ids"] = pending.token_ids.clone()
        copy_done = torch.get_device_module(device).Event()
        copy_done.record()
        written = self._executor.submit(_write, tensors, copy_done, Path(pending.filename))
        self._req_copy_events[pending.req_id] = copy_done
        written.add_done_callback(partial(self._on_write_done, pending.req_id))


def _write(tensors: StoredTensors, copy_done: Any, path: Path) -> None:
    """Save the tensors once they have reached the host. The file appears whole, or not at all."""
    copy_done.synchronize()
    unfinished = path.with_suffix(".tmp")
    save_file(tensors, unfinished)
    unfinished.rename(path)
