"""Writes an EAGLE-3 or a block draft as a GGUF file for llama.cpp.

llama.cpp numbers the target's layers as specflow does, but its `d2t` holds the target's token ids
rather than offsets.
"""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.formats.block_options import DFLASH2_KEYS, vllm_only_options
from specflow.formats.checkpoint import DraftHeader, Weights, target_ids
from specflow.formats.format import Export, Format
from specflow.formats.layers import OTHER_WIDTH, beyond_plain_eagle3, with_target_context
from specflow.target.config import Target

FILE = "draft.gguf"
_NORM_FLAGS = ("norm_before_residual", "norm_before_fc")  # the only ones that llama.cpp has
# From the name of a weight's module to GGUF's name for it.
_TENSOR_NAMES = {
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
BLOCK_DRAFTS = ("dflash", "dflash2", "dspark")  # llama.cpp tells them apart by their tensors
# The tensors of block drafts that `_TENSOR_NAMES` does not fit, without any "layers.N.".
_BLOCK_TENSOR_NAMES = {
    "hidden_norm.weight": "enc.output_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "markov_head.markov_w1.weight": "markov_w1.weight",
    "markov_head.markov_w2.weight": "markov_w2.weight",
    "confidence_head.proj.weight": "conf_proj.weight",
    "confidence_head.proj.bias": "conf_proj.bias",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
}


def require_package() -> None:
    if not find_spec("gguf"):
        raise UserError("GGUF needs the gguf package. Install specflow's 'gguf' extra.")


def start_file(path: Path, model_type: str, sizes: dict[str, Any], target: Target) -> Any:
    """Return a `GGUFWriter` that has the sizes of Llama-style layers and the target's tokens."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, model_type)
    writer.add_block_count(sizes["num_hidden_layers"])
    writer.add_context_length(sizes["max_position_embeddings"])
    writer.add_embedding_length(sizes["hidden_size"])
    writer.add_feed_forward_length(sizes["intermediate_size"])
    writer.add_head_count(sizes["num_attention_heads"])
    writer.add_head_count_kv(sizes["num_key_value_heads"])
    writer.add_key_length(sizes["head_dim"])
    writer.add_value_length(sizes["head_dim"])
    writer.add_rope_dimension_count(sizes["head_dim"])
    writer.add_rope_freq_base(sizes["rope_parameters"]["rope_theta"])
    writer.add_layer_norm_rms_eps(sizes["rms_norm_eps"])
    writer.add_vocab_size(sizes["vocab_size"])
    _add_tokenizer(writer, target, sizes["vocab_size"])
    return writer


def finish_file(writer: Any, weights: Weights, head_dim: int) -> None:
    """Add the weights under GGUF's names, and write the file."""
    is_block_draft = writer.arch == "dflash"
    for name, tensor in weights.items():
        parts = name.split(".")  # such as layers.0.self_attn.q_proj.weight
        block, parts = (f"blk.{parts[1]}.", parts[2:]) if parts[0] == "layers" else ("", parts)
        gguf_name = _BLOCK_TENSOR_NAMES.get(".".join(parts)) if is_block_draft else None
        if parts[-2] in ("q_proj", "k_proj") and not is_block_draft:
            # RoPE pairs a head's channel i with i + head_dim / 2 here, and with i + 1 in llama.cpp.
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gguf_name = gguf_name or f"{_TENSOR_NAMES[parts[-2]]}.weight"
        writer.add_tensor(block + gguf_name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, target: Target, vocab_size: int) -> None:
    """llama.cpp wants a vocabulary in every model, though only the target's ever reads text."""
    from gguf import TokenType

    from specflow.chat.template import ChatTemplate

    tokenizer = ChatTemplate(target).tokenizer
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    token_types = dict.fromkeys(tokens, TokenType.NORMAL)
    for added in tokenizer_json["added_tokens"]:
        token_types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    # An embedding often has more rows than its tokenizer has tokens.
    ids = range(vocab_size)
    writer.add_token_list([tokens.get(token_id, f"[PAD{token_id}]") for token_id in ids])
    writer.add_token_types([int(token_types.get(token_id, TokenType.UNUSED)) for token_id in ids])
    if "ByteLevel" in json.dumps(tokenizer_json["decoder"]):
        merges = tokenizer_json["model"].get("merges") or [["Ġ", "Ġ"]]  # GGUF stores no empty list
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("default")
        writer.add_token_merges(
            [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
        )
    else:
        writer.add_tokenizer_model("llama")
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)


def _causal_layers(architecture: dict[str, Any]) -> set[bool]:
    """Whether the layers are causal within a block. llama.cpp has one value for all."""
    both_ways = architecture["sliding_window_non_causal"]
    return {bool(window) and not both_ways for window in architecture["windows"] or [None]}


def _beyond_plain_block(architecture: dict[str, Any]) -> list[str]:
    candidates = architecture.get("selector_top_k", 0)
    features = {
        OTHER_WIDTH: "target_hidden_size" in architecture,
        "both causal and two-way layers": len(_causal_layers(architecture)) > 1,
        # It returns the scores of all pairs of candidates in the place of a hidden state.
        "so high a draft.selector_top_k for its hidden size": candidates * (candidates + 1)
        > architecture["hidden_size"],
    }
    return [name for name, is_used in features.items() if is_used] + vllm_only_options(architecture)


def _add_block_keys(writer: Any, architecture: dict[str, Any]) -> None:
    writer.add_mask_token_id(architecture["mask_token_id"])
    writer.add_causal_attention(True in _causal_layers(architecture))
    for key in ("block_size", *DFLASH2_KEYS):
        if key in architecture:
            writer.add_uint32(f"dflash.{key}", architecture[key])
    windows = architecture["windows"]
    if windows:
        writer.add_sliding_window(max(filter(None, windows)))
        writer.add_sliding_window_pattern(list(map(bool, windows)))
    if "markov_rank" in architecture:
        writer.add_bool("dflash.sample_from_anchor", architecture["sample_from_anchor"])
        writer.add_bool("dflash.has_confidence_head", architecture["enable_confidence_head"])


class GgufFormat(Format):
    name = "gguf"

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        require_package()
        if header.algorithm in BLOCK_DRAFTS:
            features = _beyond_plain_block(header.architecture)
        else:
            features = beyond_plain_eagle3(header, supported=_NORM_FLAGS)
        # Other algorithms may have no RoPE to ask about.
        if not features and header.architecture["rope_parameters"]["rope_type"] != "default":
            features.append("RoPE scaling")
        if target.shape().layers in header.architecture["layer_ids"]:
            features.append("the last state among its layers")
        return features

    def write(self, folder: Path, export: Export) -> None:
        from torch.nn.functional import pad

        architecture = with_target_context(export.header.architecture, export.target)
        weights = dict(export.weights)
        folder.mkdir(parents=True, exist_ok=True)
        model_type = "dflash" if export.header.algorithm in BLOCK_DRAFTS else "eagle3"
        writer = start_file(folder / FILE, model_type, architecture, export.target)
        writer.add_array(f"{model_type}.target_layers", architecture["layer_ids"])
        if model_type == "dflash":
            _add_block_keys(writer, architecture)
            # llama.cpp's confidence head always reads the previous token too, if only with zeros.
            name = "confidence_head.proj.weight"
            if name in weights and not architecture["confidence_head_with_markov"]:
                weights[name] = pad(weights[name], (0, architecture["markov_rank"]))
        else:
            writer.add_uint32("eagle3.target_hidden_size", architecture["hidden_size"])
            for flag in _NORM_FLAGS:
                writer.add_bool(f"eagle3.{flag}", architecture[flag])
        offsets = weights.pop("d2t")
        if architecture["draft_vocab_size"] < architecture["vocab_size"]:
            writer.add_tensor("d2t", target_ids(offsets).numpy())
        finish_file(writer, weights, architecture["head_dim"])
