"""Traces a torch decoder into a stateful OpenVINO model, which keeps its own KV cache.

The module is traced with its cache as plain inputs and outputs, and each such pair then becomes a
state of the model.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from openvino._offline_transformations import apply_make_stateful_transformation
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.models.llama.modeling_llama import repeat_kv

from specflow.formats.format import OpenVinoWeights

ATTENTION = "specflow_export"  # the `attn_implementation` that uses a `TracedCache`


class TracedCache:
    """The KV cache of one traced pass, with the attention mask that goes with it.

    `past` is what the pass starts from and `present` what it ends with. Both are flat: layer 0's
    keys, layer 0's values, layer 1's keys and so on, each [batch, heads, tokens, head_dim].
    """

    def __init__(self, past: Sequence[Tensor], attention_mask: Tensor, input_ids: Tensor) -> None:
        self.past = past
        self.present: list[Tensor] = []
        key_positions = torch.arange(attention_mask.shape[1])
        query_positions = torch.arange(input_ids.shape[1]) + (
            attention_mask.shape[1] - input_ids.shape[1]
        )
        is_future = key_positions > query_positions[:, None]
        is_padding = attention_mask[:, None, None, :] == 0
        # Added to the scores: [batch, 1, queries, keys].
        self.mask = (is_future | is_padding).float() * torch.finfo(torch.float16).min

    def update(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append the next layer's new keys and values, and return all that it has."""
        index = len(self.present)
        key = torch.cat([self.past[index], key], 2)
        value = torch.cat([self.past[index + 1], value], 2)
        self.present += [key, value]
        return key, value


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, groups: int) -> Tensor:
    """Return [batch, queries, heads, head_dim]. `groups` query heads share each key head."""
    key, value = repeat_kv(key, groups), repeat_kv(value, groups)
    return nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, *, past: TracedCache, **__: Any
) -> tuple[Tensor, None]:
    key, value = past.update(key, value)
    return attend(query, key, value, past.mask, module.num_key_value_groups), None


AttentionInterface.register(ATTENTION, _attention)


def trace(module: nn.Module, config: Any, extra_inputs: dict[str, Tensor]) -> Any:
    """Convert a module that takes ids, mask, positions, `extra_inputs`, and then its flat cache.

    The example inputs are a batch of 2, with 5 cached tokens and 3 new ones.
    """
    heads = config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache_ports = {  # from each input's name to its output's
        f"past_key_values.{layer}.{part}": f"present.{layer}.{part}"
        for layer in range(config.num_hidden_layers)
        for part in ("key", "value")
    }
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.long),
        "attention_mask": torch.ones(2, 8, dtype=torch.long),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
        **extra_inputs,
        **{name: torch.zeros(2, heads, 5, head_dim) for name in cache_ports},
    }
    shapes = [  # -1 is a dynamic size
        [-1, heads, -1, head_dim] if name in cache_ports else [-1] * tensor.ndim
        for name, tensor in inputs.items()
    ]
    example = tuple(inputs.values())
    with torch.no_grad():
        traced = torch.jit.trace(module.eval(), example, check_trace=False)
        model = ov.convert_model(traced, example_input=example, input=shapes)
    for port, name in zip(model.inputs, inputs, strict=True):
        port.get_tensor().set_names({name})
        port.get_node().set_friendly_name(name)
    for port, name in zip(model.outputs, ["logits", *cache_ports.values()], strict=True):
        port.get_tensor().set_names({name})
    _make_stateful(model, cache_ports, heads, head_dim)
    return model


def _make_stateful(model: Any, cache_ports: dict[str, str], heads: int, head_dim: int) -> None:
    """Turn each pair of a cache input and its output into a state, as GenAI expects."""
    # GenAI reorders the cache's rows through this input.
    beams = ops.parameter([-1], np.int32, name="beam_idx")
    beams.output(0).get_tensor().set_names({"beam_idx"})
    model.add_parameters([beams])
    for name in cache_ports:
        port = model.input(name)
        readers = port.get_target_inputs()
        reordered = ops.gather(port, beams, ops.constant(0))
        for reader in readers:
            reader.replace_source_output(reordered.output(0))
    model.validate_nodes_and_infer_types()
    apply_make_stateful_transformation(model, cache_ports)
    # Each state starts empty, as [batch, heads, 0, head_dim].
    batch = ops.gather(ops.shape_of(model.input("input_ids")), ops.constant([0]), ops.constant(0))
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            other_sizes = ops.constant(np.array([heads, 0, head_dim], np.int64))
            empty_shape = ops.concat([batch, other_sizes], 0)
            node.set_arguments([ops.broadcast(ops.constant(0.0, np.float32), empty_shape)])
    model.validate_nodes_and_infer_types()


def save(model: Any, folder: Path, weights: OpenVinoWeights) -> None:
    """Write the model into `folder`, with its weights compressed to the given precision."""
    if weights == "int8":
        import nncf

        model = nncf.compress_weights(model)
    folder.mkdir(parents=True, exist_ok=True)
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=weights == "fp16")
