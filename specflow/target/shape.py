"""A target's sizes, from its `config.json`. Imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from specflow.target.config_json import text_section
from specflow.target.families import (
    ATTENTION_LAYER_TYPES,
    RECURRENT_CONFIG_KEYS,
    RECURRENT_LAYER_TYPES,
    Family,
    family_of,
    unsupported_target,
)

if TYPE_CHECKING:
    from specflow.target.config import Target

_REQUIRED = ("num_hidden_layers", "hidden_size", "vocab_size")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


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
    recurrent: bool  # whether some layers have a recurrent state
    own_attention: bool  # whether some have a kind of attention that specflow's does not run

    @property
    def family(self) -> Family:
        return family_of(self.model_type)


def read_shape(target: "Target") -> TargetShape:
    outer = target.read_file("config.json")
    config = text_section(outer)
    if not all(config.get(key) for key in _REQUIRED):
        # It leaves sizes to its class in Transformers, or has other names for them.
        completed = target.text_config()
        names = (*_REQUIRED, "num_attention_heads")
        config = completed.to_dict() | {name: getattr(completed, name, None) for name in names}
    if outer.get("is_encoder_decoder") or not all(config[key] for key in _REQUIRED):
        reason = "is not a decoder-only model"
        raise unsupported_target(target.path, outer.get("model_type"), reason)

    layers, hidden, vocab_size = (config[key] for key in _REQUIRED)
    layer_types = set(config.get("layer_types") or [])
    family = family_of(config.get("model_type"))
    heads = config.get("num_attention_heads") or max(hidden // 128, 1)
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or hidden // heads
    intermediate = _largest(config.get("intermediate_size")) or 4 * hidden

    # A dense MLP counts as one expert.
    expert_counts = (config.get(key) for key in _EXPERT_COUNTS)
    experts = _largest(next(filter(None, expert_counts), 1))
    experts_per_token = min(_largest(config.get("num_experts_per_tok")) or 1, experts)
    expert_weights = 3 * hidden * (_largest(config.get("moe_intermediate_size")) or intermediate)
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
        recurrent=bool(
            RECURRENT_CONFIG_KEYS & config.keys() or RECURRENT_LAYER_TYPES & layer_types
        ),
        own_attention=family.own_attention or not layer_types <= ATTENTION_LAYER_TYPES,
    )


def _largest(size: int | list[int] | None) -> int:
    """A size that some configs give for each layer. It is 0 if they leave it out."""
    return max(size) if isinstance(size, list) else size or 0
