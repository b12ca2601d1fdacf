"""A target's sizes, from its `config.json`. Imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.target.families import ATTENTION_LAYER_TYPES, RECURRENT_CONFIG_KEYS, Family, family_of

if TYPE_CHECKING:
    from specflow.target.config import Target


@dataclass(frozen=True)
class TargetShape:
    """The text model's sizes, from `config.json`."""

    architecture: str  # the Transformers class, such as LlamaForCausalLM
    model_type: str
    layers: int
    hidden_size: int
    vocab_size: int
    intermediate_size: int  # of a dense MLP
    heads: int
    kv_heads: int
    head_dim: int
    parameters: float  # an estimate
    active_parameters: float  # those in the layers that one token is multiplied by

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def recurrent(self) -> bool:
        return self.family.recurrent


def read_shape(target: "Target") -> TargetShape:
    outer = target.read_file("config.json")
    config = outer.get("text_config") or outer  # a multimodal model nests its text model's
    _check_architecture(target, config, outer.get("model_type"))

    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    # Some configs leave this to their config class, at the cost of a slow import.
    vocab_size = config.get("vocab_size") or int(target.text_config().vocab_size)
    heads = config.get("num_attention_heads") or max(hidden // 128, 1)
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or hidden // heads
    intermediate = config.get("intermediate_size") or 4 * hidden

    # A dense MLP counts as one expert.
    experts = config.get("num_experts") or config.get("num_local_experts") or 1
    experts_per_token = min(config.get("num_experts_per_tok") or 1, experts)
    expert_weights = 3 * hidden * (config.get("moe_intermediate_size") or intermediate)
    attention_weights = 2 * hidden * head_dim * (heads + kv_heads)
    is_tied = outer.get("tie_word_embeddings", True)
    embedding_and_head = vocab_size * hidden * (1 if is_tied else 2)
    return TargetShape(
        architecture=(outer.get("architectures") or [""])[0],
        model_type=config.get("model_type", ""),
        layers=layers,
        hidden_size=hidden,
        vocab_size=vocab_size,
        intermediate_size=intermediate,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        parameters=layers * (attention_weights + experts * expert_weights) + embedding_and_head,
        active_parameters=layers * (attention_weights + experts_per_token * expert_weights),
    )


def _check_architecture(
    target: "Target", text_config: dict[str, Any], model_type: str | None
) -> None:
    may_be_recurrent = family_of(text_config.get("model_type")).recurrent
    if RECURRENT_CONFIG_KEYS & text_config.keys() and not may_be_recurrent:
        raise UserError(
            f"target.path: '{target.path}' ({model_type}) has a recurrent state, "
            "which cannot roll back. docs/targets.md lists the families that work."
        )
    if not {"num_hidden_layers", "hidden_size"} <= text_config.keys():
        raise UserError(
            f"target.path: '{target.path}' ({model_type}) is not a Llama-style "
            "decoder. docs/targets.md lists the families that work."
        )
    other_types = set(text_config.get("layer_types") or []) - ATTENTION_LAYER_TYPES
    if other_types and not may_be_recurrent:
        raise UserError(
            f"target.path: '{target.path}' has {', '.join(sorted(other_types))} layers, whose "
            "state cannot roll back. docs/targets.md lists the families that work."
        )
