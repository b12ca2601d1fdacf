"""What differs between model families. This is the only table of them.

A family that is not listed is taken to be like Llama: its logits are `lm_head` of an RMS norm of
the last state, with no bias and no scale, and every layer has a plain KV cache. To add one that
differs, give it a row here (and `Family` a field, if none says how it differs), a case in
`tests/target/families.py`, and a line in `docs/targets.md`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class MtpHead:
    """How to build a family's multi-token prediction head from Transformers' classes."""

    package: str  # under `transformers.models`
    class_prefix: str  # of its decoder layer and its norm
    rotary_prefix: str  # of its rotary embedding
    position_axes: tuple[int, ...] = ()  # leading axes of the positions, if it also reads images
    # MiMo's head takes the state before the target's final norm, puts it before the embedding, and
    # gets no embedding at position 0. Qwen's does none of these.
    mimo_layout: bool = False


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, and which engines can serve it with a draft."""

    name: str = "this family"  # for messages
    # Whether some layers have a recurrent state, which cannot roll back. Such a target runs with
    # Transformers' cache, and not in the built-in decoder.
    recurrent: bool = False
    norm_adds_one: bool = False  # its RMS norms multiply by 1 + weight
    runs_as: str | None = None  # the `model_type` whose classes Transformers is to run it with
    vllm_gives_states: bool = True  # whether vLLM hands its inner hidden states to a draft
    exports_to_openvino: bool = False  # whether specflow's own export has been tested on it
    mtp: MtpHead | None = None  # if its checkpoints come with a multi-token prediction head


def _qwen_hybrid(name: str, mtp: MtpHead) -> Family:
    return Family(name, recurrent=True, norm_adds_one=True, mtp=mtp)


# By the `model_type` of `config.json`, without the `_text` of a wrapper's text model.
FAMILIES = {
    "llama": Family("Llama", exports_to_openvino=True),
    "mistral": Family("Mistral", exports_to_openvino=True),
    "qwen2": Family("Qwen2", exports_to_openvino=True),
    "qwen3": Family("Qwen3", exports_to_openvino=True),
    "gemma": Family("Gemma", norm_adds_one=True),
    "gemma2": Family("Gemma 2", norm_adds_one=True),
    "gemma3": Family("Gemma 3", norm_adds_one=True, vllm_gives_states=False),
    # MiMo is Qwen2 with an MTP head, and its own code is written for an older Transformers.
    "mimo": Family(
        "MiMo",
        runs_as="qwen2",
        vllm_gives_states=False,
        mtp=MtpHead("qwen2", "Qwen2", "Qwen2", mimo_layout=True),
    ),
    "qwen3_next": _qwen_hybrid("Qwen3-Next", MtpHead("qwen3_next", "Qwen3Next", "Qwen3Next")),
    "qwen3_5": _qwen_hybrid("Qwen3.5", MtpHead("qwen3_5", "Qwen3_5", "Qwen3_5Text", (3,))),
    "qwen3_5_moe": _qwen_hybrid(
        "Qwen3.5", MtpHead("qwen3_5_moe", "Qwen3_5Moe", "Qwen3_5MoeText", (3,))
    ),
}


# A family with no row above is refused if its `config.json` shows a recurrent state: by one of
# these keys (of Mamba, RWKV, Griffin, gated-delta layers and their hybrids), or by a layer type
# that is not attention.
RECURRENT_CONFIG_KEYS = {
    "conv_L_cache",
    "linear_conv_kernel_dim",
    "lru_width",
    "mamba_d_state",
    "rescale_every",
    "ssm_state_size",
    "state_size",
}
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}


def family_of(model_type: str | None) -> Family:
    """The row for a `model_type`, or the defaults if it has none."""
    return FAMILIES.get((model_type or "").removesuffix("_text"), Family())
