"""A target's sizes, from its `config.json`. Imports no torch."""

import math
from typing import TYPE_CHECKING, Any

from specflow.target.config_json import text_section
from specflow.target.families import (
    ATTENTION_LAYER_TYPES,
    RECURRENT_CONFIG_KEYS,
    RECURRENT_LAYER_TYPES,
    family_of,
    unsupported_target,
)

if TYPE_CHECKING:
    from specflow.target.config import Target

_REQUIRED = ("num_hidden_layers", "hidden_size", "vocab_size")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class TargetShape:
    """The text model's sizes, from `config.json`."""

    def __init__(self, target: "Target") -> None:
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

        self.architecture: str = (outer.get("architectures") or [""])[0]  # such as LlamaForCausalLM
        self.model_type: str = config.get("model_type", "")
        self.family = family_of(self.model_type)
        self.layers: int = config["num_hidden_layers"]
        self.hidden_size: int = config["hidden_size"]
        self.vocab_size: int = config["vocab_size"]
        self.heads: int = config.get("num_attention_heads") or max(self.hidden_size // 128, 1)
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.head_dim: int = config.get("head_dim") or self.hidden_size // self.heads
        self.intermediate_size = _largest(config.get("intermediate_size")) or 4 * self.hidden_size

        dense, routed, routed_share = _mlp_parameters(config, self.intermediate_size)
        dense += self.layers * 2 * self.hidden_size * self.head_dim * (self.heads + self.kv_heads)
        self.dense_parameters = dense  # those in the layers that every token is multiplied by
        self.routed_parameters = routed  # those in the experts that a router chooses among
        self.routed_share = routed_share  # of those experts, that one token goes through
        self.active_parameters = dense + routed_share * routed  # all that one token meets there
        self.head_parameters = self.vocab_size * self.hidden_size
        tables = 1 if outer.get("tie_word_embeddings", True) else 2
        self.parameters = dense + routed + tables * self.head_parameters  # an estimate

        self.kv_values = 2 * self.kv_heads * self.head_dim  # in one layer's cache, for a token
        if config.get("kv_lora_rank"):  # latent attention caches one vector for all the heads
            self.kv_values = config["kv_lora_rank"] + (config.get("qk_rope_head_dim") or 0)
        layer_types = config.get("layer_types") or ["full_attention"] * self.layers
        window = config.get("sliding_window") or math.inf
        self.windows: list[float] = [  # of each layer that has such a cache
            window if layer_type == "sliding_attention" else math.inf
            for layer_type in layer_types
            if layer_type not in RECURRENT_LAYER_TYPES
        ]
        # Whether some layers have a recurrent state, or an attention that specflow's does not run.
        kinds = set(layer_types)
        self.recurrent = bool(RECURRENT_CONFIG_KEYS & set(config) or RECURRENT_LAYER_TYPES & kinds)
        self.own_attention = self.family.own_attention or not kinds <= ATTENTION_LAYER_TYPES

    def visible_keys(self, length: float) -> float:
        """Count the tokens that the last of a sequence attends to, over all the layers."""
        return sum(min(window, length) for window in self.windows)


class TowerShape:
    """The sizes of a target's vision tower, which is taken to be a vision transformer."""

    def __init__(self, config: dict[str, Any], text_width: int) -> None:
        def size(*names: str, default: int) -> int:
            return next(filter(None, (_largest(config.get(name)) for name in names)), default)

        # A config may leave out the sizes that it shares with ViT-Base.
        self.layers = size("num_hidden_layers", "depth", default=12)
        self.width = size("embed_dim", "hidden_size", default=768)
        patch_size = size("patch_size", default=16)
        # How many of the processor's pixel values make one patch.
        self.patch_values = 3 * patch_size**2 * size("temporal_patch_size", default=1)
        # How many patches attend to each other; infinite if a whole image's do.
        self.tile_patches = (size("image_size", default=0) // patch_size) ** 2 or math.inf

        mlp_matrices = 3 if config.get("hidden_act") == "silu" else 2  # with SiLU, it has a gate
        mlp = mlp_matrices * self.width * size("intermediate_size", default=4 * self.width)
        self.layer_parameters = self.layers * (4 * self.width**2 + mlp)  # which every patch meets
        # An MLP turns neighbouring patches into a token. DeepStack has one more for each level.
        merged_width = self.width * size("spatial_merge_size", default=1) ** 2
        projections = 1 + len(config.get("deepstack_visual_indexes") or [])
        projection = merged_width * (merged_width + text_width)
        self.parameters = self.layer_parameters + projections * projection  # an estimate

    def flops(self, pixel_values: int) -> float:
        """Count the FLOPs of one image, of which the processor makes so many values."""
        patches = pixel_values / self.patch_values
        attention = 4 * self.layers * self.width * min(patches, self.tile_patches)
        return patches * (2 * self.layer_parameters + attention)


def read_tower(target: "Target") -> TowerShape | None:
    config = target.read_file("config.json").get("vision_config")
    return TowerShape(config, target.shape().hidden_size) if config else None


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
