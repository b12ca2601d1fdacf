"""An EAGLE-3 draft for llama.cpp. Its layer ids are ours, and its `d2t` holds absolute ids."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.checkpoints import DraftHeader
from specflow.drafts.weights import Weights, target_ids
from specflow.formats.format import Export, Format
from specflow.formats.layers import beyond_plain_eagle3
from specflow.target.config import Target

FILE = "draft.gguf"
_NAMES = {
    "fc": "fc",
    "norm": "output_norm",
    "input_norm": "enc.output_norm",
    "lm_head": "output",
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def require_package() -> None:
    if not find_spec("gguf"):
        raise UserError("GGUF needs the gguf package. Install specflow's 'gguf' extra.")


def begin(path: Path, kind: str, shape: dict[str, Any], target: Target) -> Any:
    """A writer with the keys of Llama-style layers, and the target's tokens."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, kind)
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_key_length(shape["head_dim"])
    writer.add_value_length(shape["head_dim"])
    writer.add_rope_dimension_count(shape["head_dim"])
    writer.add_rope_freq_base(shape["rope_parameters"]["rope_theta"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    writer.add_vocab_size(shape["vocab_size"])
    _add_tokens(writer, target, shape["vocab_size"])
    return writer


def finish(writer: Any, weights: Weights, head_dim: int) -> None:
    for name, tensor in weights.items():
        parts = name.split(".")
        if parts[-2] in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, and we halves
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        block = f"blk.{parts[1]}." if parts[0] == "layers" else ""
        writer.add_tensor(f"{block}{_NAMES[parts[-2]]}.weight", tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokens(writer: Any, target: Target, size: int) -> None:
    """llama.cpp wants a vocabulary in every model, though only the target's ever reads text."""
    from gguf import TokenType

    from specflow.data.template import ChatTemplate

    tokenizer = ChatTemplate(target).tokenizer
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    added = {entry["id"]: entry["special"] for entry in described["added_tokens"]}
    kinds = dict.fromkeys(known, TokenType.NORMAL)
    kinds |= {i: TokenType.CONTROL if on else TokenType.USER_DEFINED for i, on in added.items()}
    writer.add_token_list([known.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([int(kinds.get(index, TokenType.UNUSED)) for index in range(size)])
    if "ByteLevel" in json.dumps(described["decoder"]):
        pairs = described["model"].get("merges") or [["Ġ", "Ġ"]]  # an empty list cannot be stored
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("default")
        writer.add_token_merges([p if isinstance(p, str) else " ".join(p) for p in pairs])
    else:
        writer.add_tokenizer_model("llama")
    ends = (tokenizer.bos_token_id, tokenizer.eos_token_id)
    for add, token in zip((writer.add_bos_token_id, writer.add_eos_token_id), ends, strict=True):
        if token is not None:
            add(token)


class GgufFormat(Format):
    name = "gguf"

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        require_package()
        found = beyond_plain_eagle3(header, "norm_before_residual", "norm_before_fc")
        scaled = not found and header.architecture["rope_parameters"]["rope_type"] != "default"
        reads_last = target.shape().layers in header.architecture["layer_ids"]
        return found + ["RoPE scaling"] * scaled + ["the last state among its layers"] * reads_last

    def write(self, folder: Path, export: Export) -> None:
        shape, weights = export.header.architecture, dict(export.weights)
        folder.mkdir(parents=True, exist_ok=True)
        writer = begin(folder / FILE, "eagle3", shape, export.target)
        writer.add_array("eagle3.target_layers", shape["layer_ids"])
        writer.add_uint32("eagle3.target_hidden_size", shape["hidden_size"])
        for flag in ("norm_before_residual", "norm_before_fc"):
            writer.add_bool(f"eagle3.{flag}", shape[flag])
        offsets = weights.pop("d2t")
        if shape["draft_vocab_size"] < shape["vocab_size"]:
            writer.add_tensor("d2t", target_ids(offsets).numpy())
        finish(writer, weights, shape["head_dim"])
