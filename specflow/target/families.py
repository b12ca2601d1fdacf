"""What specflow has to be told about a model family. This is the only table of them.

A family needs no row to work: `anatomy.py` finds its parts, and `runtime/checks.py` verifies them.
A row records what cannot be found out that way, and spares a common family the seconds that
examining it takes before the first stage.
"""

from dataclasses import dataclass

from specflow.base.errors import UserError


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
    """What is known of a family beforehand."""

    name: str = "this family"  # for messages
    # Whether its attention does what specflow's does not, although its config does not show it.
    own_attention: bool = False
    runs_as: str | None = None  # the `model_type` whose classes Transformers is to run it with
    exports_to_openvino: bool = False  # whether specflow's own export has been tested on it
    mtp: MtpHead | None = None  # if its checkpoints come with a multi-token prediction head


# By the `model_type` of `config.json`, without the `_text` of a wrapper's text model.
FAMILIES = {
    "llama": Family("Llama", exports_to_openvino=True),
    "mistral": Family("Mistral", exports_to_openvino=True),
    "qwen2": Family("Qwen2", exports_to_openvino=True),
    "qwen3": Family("Qwen3", exports_to_openvino=True),
    "qwen3_moe": Family("Qwen3-MoE"),
    "gpt_oss": Family("gpt-oss"),
    "phi3": Family("Phi-3"),
    "gemma": Family("Gemma"),
    "gemma2": Family("Gemma 2"),
    "gemma3": Family("Gemma 3"),
    "stablelm": Family("StableLM"),  # which uses the attention interface, but does not declare it
    "diffllama": Family("DiffLlama", own_attention=True),
    "doge": Family("Doge", own_attention=True),
    "phimoe": Family("Phi-MoE", own_attention=True),
    # MiMo is Qwen2 with an MTP head, and its own code is written for an older Transformers.
    "mimo": Family(
        "MiMo",
        runs_as="qwen2",
        mtp=MtpHead("qwen2", "Qwen2", "Qwen2", mimo_layout=True),
    ),
    "qwen3_next": Family("Qwen3-Next", mtp=MtpHead("qwen3_next", "Qwen3Next", "Qwen3Next")),
    "qwen3_5": Family("Qwen3.5", mtp=MtpHead("qwen3_5", "Qwen3_5", "Qwen3_5Text", (3,))),
    "qwen3_5_moe": Family(
        "Qwen3.5", mtp=MtpHead("qwen3_5_moe", "Qwen3_5Moe", "Qwen3_5MoeText", (3,))
    ),
}


# A config shows a recurrent state by one of these keys (of Mamba, RWKV, Griffin, gated-delta layers
# and their hybrids), or by one of these types of layer.
RECURRENT_CONFIG_KEYS = {
    "conv_L_cache",
    "linear_conv_kernel_dim",
    "lru_width",
    "mamba_d_state",
    "rescale_every",
    "ssm_state_size",
    "state_size",
}
RECURRENT_LAYER_TYPES = {"linear_attention", "mamba", "conv", "hybrid"}
# The types of layer that specflow's attention runs.
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


def family_of(model_type: str | None) -> Family:
    """The row for a `model_type`, or the defaults if it has none."""
    return FAMILIES.get((model_type or "").removesuffix("_text"), Family())


def is_listed(model_type: str | None) -> bool:
    return (model_type or "").removesuffix("_text") in FAMILIES


def unsupported_target(path: str | None, model_type: str | None, reason: str) -> UserError:
    """The refusal of an architecture. `reason` continues a sentence that starts with its name."""
    return UserError(
        f"target.path: '{path}' ({model_type}) {reason}, so specflow cannot train a draft for it. "
        "docs/targets.md lists the families that work."
    )
