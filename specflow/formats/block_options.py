"""Imports the options that vLLM has for block drafts, and specflow's network has not.

Most are folded into the weights, so the plain network computes the same, in every engine. Only the
mask's own embedding and DFlash2's cap on its logits stay, as parts of the architecture.
"""

import pickle
from typing import Any

from pydantic import PositiveFloat

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.base.settings import Settings, parse
from specflow.formats.checkpoint import Weights

MASK_FILE = "mask_embedding.pt"  # vLLM takes this vector from no safetensors file
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
DSPARK_KEYS = (
    *("markov_rank", "markov_head_type"),
    *("enable_confidence_head", "confidence_head_with_markov"),
)
_ROTATED = ("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")


class Folded(Settings):
    """The options that are folded into the weights, under their names in a config."""

    is_neox_style: bool = True  # false: RoPE pairs channel 2i with 2i + 1
    attention_value_scale: PositiveFloat = 1.0
    input_embedding_scale: PositiveFloat = 1.0  # DFlash2's
    output_multiplier: PositiveFloat = 1.0  # DFlash2's, on the logits before the selector's scores

    def fold(self, weights: Weights, head_dim: int) -> Weights:
        """Return the weights with which the plain network gives the same scores."""
        shrink = 1 / self.input_embedding_scale
        factors = {
            "v_proj": self.attention_value_scale,
            # The embedding is the target's, so all that is added to it shrinks instead.
            "o_proj": shrink,
            "down_proj": shrink,
            # A norm follows each of these, and it has the same epsilon as the others.
            "q_proj": shrink,
            "k_proj": shrink,
            "fc": shrink,
            # The final norm feeds both the head, which may be the target's, and the selector.
            "norm": self.output_multiplier,
            "hidden_projection": 1 / self.output_multiplier,
        }
        folded = {}
        for name, tensor in weights.items():
            factor = factors.get(name.removesuffix(".weight").rpartition(".")[2], 1)
            if factor != 1:
                tensor = tensor.float() * factor  # half precision would round the product
            # A tensor of the wrong shape is left for the check of the weights to report.
            has_heads = tensor.ndim > 0 and len(tensor) % head_dim == 0
            if not self.is_neox_style and name.endswith(_ROTATED) and has_heads:
                tensor = tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            folded[name] = tensor
        return folded


def folded_options(section: dict[str, Any]) -> dict[str, Any]:
    """Return those options in a section of a config that differ from the plain network's."""
    values = {key: section[key] for key in Folded.model_fields if section.get(key) is not None}
    return parse(Folded, values, "The draft's config.json: ").model_dump(exclude_defaults=True)


def mask_files(algorithm: str) -> list[str]:
    """vLLM reads the mask's embedding from its file for these algorithms alone."""
    return [MASK_FILE] if algorithm in ("dflash", "dflash2") else []


def read_mask_embedding(repository: Repository, mask_token_id: int) -> Weights:
    """Return the vector that replaces the mask token's embedding, if the checkpoint has one."""
    import torch

    path = repository.file(MASK_FILE)
    if path is None:
        return {}
    try:
        saved: Any = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError):
        saved = None
    if isinstance(saved, dict) and saved.get("mask_token_id", mask_token_id) == mask_token_id:
        saved = saved.get("embedding")
    if not torch.is_tensor(saved):
        raise UserError(
            f"{path} is not a plain tensor for the mask token {mask_token_id} that config.json "
            "names. Copy or export the draft again."
        )
    return {"mask_embedding": saved.detach().flatten().clone()}


def vllm_only_options(architecture: dict[str, Any]) -> list[str]:
    """Name the options of an imported block draft that only vLLM has."""
    features = {"has_mask_embedding": MASK_FILE, "logit_cap": "final_logit_softcapping"}
    return [feature for key, feature in features.items() if key in architecture]
