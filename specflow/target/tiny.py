"""A tiny seeded Llama for the debug experiment, written without torch or a network.

Its files are hashed into artifact keys, so they have to stay the same bit for bit. Even the order
in which the random matrices are drawn matters.
"""

import shutil
import tempfile
from pathlib import Path

from specflow.base.files import user_cache, write_json

_FOLDER = "tiny-target-1"  # a changed model needs a new name
_SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LAYERS = 8
_HIDDEN = 64
_INTERMEDIATE = 128
_HEADS = 2
_HEAD_DIM = 32
_VOCAB = 320  # more than the tokenizer has, as with real targets


def tiny_target() -> Path:
    """The model's folder in the user's cache, made on first use."""
    folder = user_cache() / _FOLDER
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        printable_ids = _write_tokenizer(unfinished)
        _write_weights(unfinished, printable_ids)
        _write_config(unfinished)
        try:
            unfinished.rename(folder)
        except OSError:  # another process was quicker
            shutil.rmtree(unfinished)
    return folder


def _write_tokenizer(folder: Path) -> list[int]:
    """Write a token per byte, so that any text fits. Returns the ids of printable ASCII."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": _SPECIAL[0],
        "bos_token": _SPECIAL[1],
        "eos_token": _SPECIAL[2],
        "chat_template": _TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", config)
    printable_ascii = "".join(map(chr, range(32, 127)))
    return list(tokenizer.encode(printable_ascii).ids)


def _write_weights(folder: Path, printable_ids: list[int]) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    random = np.random.RandomState(0)  # the legacy generator, whose stream NumPy keeps fixed

    def matrix(rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
        return (random.standard_normal((rows, columns)) * gain / columns**0.5).astype(np.float32)

    # Only printable tokens can win, so that replies are text. Layers add enough to the residual
    # that the next token depends on context, and little enough that a draft learns it in seconds.
    head = np.zeros((_VOCAB, _HIDDEN), np.float32)
    head[printable_ids] = matrix(len(printable_ids), _HIDDEN, gain=6.0)
    ones = np.ones(_HIDDEN, np.float32)
    weights = {
        "model.embed_tokens.weight": matrix(_VOCAB, _HIDDEN, gain=_HIDDEN**0.5),
        "model.norm.weight": 1 + 0.1 * random.standard_normal(_HIDDEN).astype(np.float32),
        "lm_head.weight": head,
    }
    for index in range(_LAYERS):
        layer = {
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
            "self_attn.q_proj": matrix(_HEADS * _HEAD_DIM, _HIDDEN),
            "self_attn.k_proj": matrix(_HEAD_DIM, _HIDDEN),
            "self_attn.v_proj": matrix(_HEAD_DIM, _HIDDEN),
            "self_attn.o_proj": matrix(_HIDDEN, _HEADS * _HEAD_DIM, gain=0.3),
            "mlp.gate_proj": matrix(_INTERMEDIATE, _HIDDEN),
            "mlp.up_proj": matrix(_INTERMEDIATE, _HIDDEN),
            "mlp.down_proj": matrix(_HIDDEN, _INTERMEDIATE, gain=0.5),
        }
        weights |= {f"model.layers.{index}.{name}.weight": value for name, value in layer.items()}
    save_file(weights, str(folder / "model.safetensors"), metadata={"format": "pt"})


def _write_config(folder: Path) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": _LAYERS,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": 1,
        "head_dim": _HEAD_DIM,
        "vocab_size": _VOCAB,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
        "tie_word_embeddings": False,
        "dtype": "float32",
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    write_json(folder / "config.json", config)
