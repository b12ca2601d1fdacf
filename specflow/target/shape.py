"""A target's sizes, from its `config.json`. Imports no torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    dense_parameters: float  # those in the layers that every token is multiplied by
    routed_parameters: float  # those in the experts that a router chooses among
    routed_share: float  # of those experts, that one token goes through
    kv_values: int  # that one layer's cache holds for a token
    windows: tuple[float, ...]  # of each layer that has such a cache; infinite for full attention
    recurrent: bool  # whether some layers have a recurrent state
    own_attention: bool  # whether some have a kind of attention that specflow's does not run

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def active_parameters(self) -> float:
        """Those in the layers that one token is multiplied by."""
        return self.dense_parameters + self.routed_share * self.routed_parameters

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    def visible_keys(self, length: float) -> float:
        """Count the tokens that the last of a sequence attends to, over all the layers."""
        return sum(min(window, length) for window in self.windows)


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

    dense, routed, routed_share = _mlp_parameters(config, intermediate)
    dense += layers * 2 * hidden * head_dim * (heads + kv_heads)
    is_tied = outer.get("tie_word_embeddings", True)
    # Latent attention, as in DeepSeek's models, caches one compressed vector for all the heads.
    latent_values = (config.get("kv_lora_rank") or 0) + (config.get("qk_rope_head_dim") or 0)
    window = config.get("sliding_window") or math.inf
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
        parameters=dense + routed + vocab_size * hidden * (1 if is_tied else 2),
        dense_parameters=dense,
        routed_parameters=routed,
        routed_share=routed_share,
        kv_values=latent_values if config.get("kv_lora_rank") else 2 * kv_heads * head_dim,
        windows=tuple(
            window if layer_type == "sliding_attention" else math.inf
            for layer_type in config.get("layer_types") or ["full_attention"] * layers
            if layer_type not in RECURRENT_LAYER_TYPES
        ),
        recurrent=bool(
            RECURRENT_CONFIG_KEYS & config.keys() or RECURRENT_LAYER_TYPES & layer_types
        ),
        own_attention=family.own_attention or not layer_types <= ATTENTION_LAYER_TYPES,
    )


@dataclass(frozen=True)
class TowerShape:
    """The sizes of a target's vision tower, which is taken to be a vision transformer."""

    layers: int
    width: int
    layer_parameters: int  # those that every patch is multiplied by
    parameters: int  # with the projections into the text model; an estimate
    patch_values: int  # how many of the processor's pixel values make one patch
    tile_patches: float  # how many attend to each other; infinite if a whole image's do

    def flops(self, pixel_values: int) -> float:
        """Count the FLOPs of one image, of which the processor makes so many values."""
        patches = pixel_values / self.patch_values
        attention = 4 * self.layers * self.width * min(patches, self.tile_patches)
        return patches * (2 * self.layer_parameters + attention)


def read_tower(target: "Target") -> TowerShape | None:
    config = target.read_file("config.json").get("vision_config")
    if not config:
        return None

    def size(*names: str, default: int) -> int:
        return next(filter(None, (_largest(config.get(name)) for name in names)), default)

    # A config may leave out the sizes that it shares with ViT-Base.
    layers = size("num_hidden_layers", "depth", default=12)
    width = size("embed_dim", "hidden_size", default=768)
    patch_size = size("patch_size", default=16)
    mlp_matrices = 3 if config.get("hidden_act") == "silu" else 2  # with SiLU, it has a gate
    mlp = mlp_matrices * width * size("intermediate_size", default=4 * width)
    layer_parameters = layers * (4 * width**2 + mlp)
    # An MLP turns neighbouring patches into a token. DeepStack has one more for each of its levels.
    merged_width = width * size("spatial_merge_size", default=1) ** 2
    projections = 1 + len(config.get("deepstack_visual_indexes") or [])
    projection = merged_width * (merged_width + target.shape().hidden_size)
    return TowerShape(
        layers=layers,
        width=width,
        layer_parameters=layer_parameters,
        parameters=layer_parameters + projections * projection,
        patch_values=3 * patch_size**2 * size("temporal_patch_size", default=1),
        tile_patches=(size("image_size", default=0) // patch_size) ** 2 or math.inf,
    )


def _mlp_parameters(config: dict[str, Any], intermediate_size: int) -> tuple[float, float, float]:
    """Count the MLPs' dense and routed weights, and the share of the latter that a token uses."""
    layers, column = config["num_hidden_layers"], 3 * config["hidden_size"]
    experts = _largest(next(filter(None, map(config.get, _EXPERT_COUNTS)), 1))
    if experts == 1:
        return layers * column * intermediate_size, 0, 0
    expert_size = _largest(config.get("moe_intermediate_size")) or intermediate_size
    shared_size = _largest(config.get("shared_expert_intermediate_size"))
    shared_size += _largest(config.get("n_shared_experts")) * expert_size
    sparse_layers = max(layers - _largest(config.get("first_k_dense_replace")), 0)
    dense = column * ((layers - sparse_layers) * intermediate_size + sparse_layers * shared_size)
    experts_per_token = min(_largest(config.get("num_experts_per_tok")) or 1, experts)
    return dense, column * sparse_layers * experts * expert_size, experts_per_token / experts


def _largest(size: int | list[int] | None) -> int:
    """A size that some configs give for each layer. It is 0 if they leave it out."""
    return max(size) if isinstance(size, list) else size or 0
