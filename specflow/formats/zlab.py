"""Reads block drafts in z-lab's layout, which DeepSpec and SpecForge use too.

Their tensors have the same names as specflow's. A state is named by the layer whose output it is.
The algorithms that extend DFlash have configs that look like its own, so they are told apart here.
Read as DFlash, they would silently lose their own heads.
"""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.formats.block_options import (
    DFLASH2_KEYS,
    DSPARK_KEYS,
    MASK_FILE,
    folded_options,
    mask_files,
)
from specflow.formats.checkpoint import DraftHeader, Weights, load_weights, read_about
from specflow.formats.declared import agreed, check_declared, harmless, read
from specflow.formats.layers import LAYER_KEYS, layer_config, read_layers, size_config

# Each variant, with a key that only its configs have. That identifies one that does not name it.
_VARIANTS: dict[str, Any] = {
    "DSpine": "transition_top_k",
    "LiLiCorr": "lilicorr_candidate_topk",
    "Domino": None,
    "DFly": None,
    "XPress": None,
    # These come last, as the others may have their keys too.
    "DSpark": "markov_rank",
    "DFlash2": "selector_rank",
}
_CLASSES = {
    "dflash": (["DFlashDraftModel"],),
    "dflash2": (["DFlash2DraftModel"],),
    "dspark": (["Qwen3DSparkModel"], ["DSparkDraftModel"], ["DFlashDraftModel"]),
}
# These may stand at the top level, or in `dflash_config`.
_SHARED_KEYS = {
    **read("target_layer_ids block_size mask_token_id sample_from_anchor projector_type"),
    **harmless("num_target_layers num_anchors loss_decay_gamma target_model_name_or_path"),
    "attention_mode": ("gqa", "mha"),
    "pure_draft_prefix_len": (0,),
    "shift_label": (False,),
    "use_aux_hidden_state": (True,),
}
_ALGORITHM_KEYS = {
    # With no head after them, a scale and a cap keep the logits' order, and vLLM applies neither.
    "dflash": harmless("output_multiplier final_logit_softcapping") | {"markov_rank": (0,)},
    "dflash2": read(*DFLASH2_KEYS),
    "dspark": read(*DSPARK_KEYS, "confidence_head_alpha"),
}
_TOP_KEYS = {
    **LAYER_KEYS,
    **read("draft_vocab_size is_neox_style eagle_aux_hidden_state_layer_ids"),
    "is_causal": (False,),
    "add_swa_attention_sink_bias": (False,),
}
_NESTED_KEYS = {
    **read("attention_value_scale"),
    **dict.fromkeys(["causal", "use_swa", "attention_sink_bias"], (False,)),
    "swa_window_size": (),
    "input_embedding_scale": (1,),
}
_DFLASH2_NESTED_KEYS = read("input_embedding_scale output_multiplier final_logit_softcapping")


def variant_of(config: dict[str, Any], name: str) -> str | None:
    """Return "dspark" or "dflash2" for a config of that variant. Any other variant is refused."""
    dflash_config = config.get("dflash_config")
    values = config | (dflash_config if isinstance(dflash_config, dict) else {})
    naming_keys = ("architectures", "speculators_model_type", "projector_type")
    names = " ".join(str(values.get(key) or "") for key in naming_keys).lower()
    found = [each for each, key in _VARIANTS.items() if each.lower() in names or values.get(key)]
    projector = str(values.get("projector_type") or "")
    if projector and not any(variant.lower() in projector.lower() for variant in _VARIANTS):
        found = [projector]
    if found and found[0] not in ("DSpark", "DFlash2"):
        raise UserError(
            f"{name} is a {found[0]} draft, which adds a head of its own to DFlash, and "
            "which specflow does not run. Use a DFlash, DFlash2 or DSpark draft."
        )
    return found[0].lower() if found else None


def read_header(config: dict[str, Any], repository: Repository) -> DraftHeader:
    algorithm = variant_of(config, repository.name) or "dflash"
    anywhere = _SHARED_KEYS | _ALGORITHM_KEYS[algorithm]
    nested_keys = anywhere | _NESTED_KEYS | (_DFLASH2_NESTED_KEYS if algorithm == "dflash2" else {})
    own_keys: dict[str, Any] = {"architectures": _CLASSES[algorithm], "dflash_config": nested_keys}
    check_declared(repository, config, anywhere | _TOP_KEYS | own_keys, *mask_files(algorithm))
    nested = config.get("dflash_config") or {}
    values = {key: agreed(key, config, nested) for key in anywhere}
    values = {key: value for key, value in values.items() if value is not None}

    layer_ids = [output_id + 1 for output_id in values["target_layer_ids"]]
    key = "eagle_aux_hidden_state_layer_ids"  # which vLLM prefers
    architecture = read_layers(config, repository.name) | {
        "layer_ids": agreed(key, config, {key: layer_ids}),
        "block_size": values["block_size"],
        "mask_token_id": values["mask_token_id"],
        "sliding_window_non_causal": False in (nested.get("causal"), config.get("is_causal")),
        "sample_from_anchor": values.get("sample_from_anchor", False),
        "has_mask_embedding": repository.has(MASK_FILE),
    }
    options = {"is_neox_style": config.get("is_neox_style")} | nested
    if algorithm == "dflash2":
        architecture |= {key: values[key] for key in DFLASH2_KEYS}
        architecture["logit_cap"] = nested.get("final_logit_softcapping") or None
    else:
        options.pop("output_multiplier", None)
    folded = folded_options(options)
    # With an embedding scale of s, folding makes the input of every norm s times smaller.
    architecture["rms_norm_eps"] /= folded.get("input_embedding_scale", 1) ** 2
    header = DraftHeader(algorithm, architecture, read_about(repository), folded=folded)
    if algorithm == "dspark":
        # In this layout, a confidence head is absent unless a key says otherwise.
        is_trained = bool(values.get("confidence_head_alpha"))
        architecture |= {
            "sample_from_anchor": values.get("sample_from_anchor", True),
            "markov_rank": values["markov_rank"] or 1,
            "markov_head_type": values.get("markov_head_type", "vanilla"),
            "enable_confidence_head": values.get("enable_confidence_head", is_trained),
            "confidence_head_with_markov": values.get("confidence_head_with_markov", False),
        }
        if values["markov_rank"] == 0:
            header.load_weights = _load_with_empty_markov_head
    return header


def _load_with_empty_markov_head(repository: Repository) -> Weights:
    """DeepSpec's DFlash is a DSpark with no Markov head. One of zeros computes the same."""
    import torch

    vocab_size = repository.read("config.json")["vocab_size"]
    tables = {f"markov_head.markov_w{index}.weight": torch.zeros(vocab_size, 1) for index in (1, 2)}
    return load_weights(repository) | tables


def needs_zlab_config(algorithm: str, architecture: dict[str, Any]) -> bool:
    """Whether vLLM would run this draft wrongly from a speculators config.

    From that it reads no cap, and for DFlash and DFlash2 one direction of attention for all layers.
    """
    if algorithm not in ("dflash", "dflash2"):
        return False
    windows = architecture["windows"] or []
    is_mixed = any(windows) and not all(windows) and not architecture["sliding_window_non_causal"]
    return is_mixed or "logit_cap" in architecture


def zlab_config(algorithm: str, architecture: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a DFlash or DFlash2 draft in this layout."""
    nested = {key: architecture[key] for key in DFLASH2_KEYS if key in architecture}
    nested["mask_token_id"] = architecture["mask_token_id"]
    nested["target_layer_ids"] = [layer_id - 1 for layer_id in architecture["layer_ids"]]
    if "logit_cap" in architecture:
        nested["final_logit_softcapping"] = architecture["logit_cap"]
    if architecture["sliding_window_non_causal"]:
        nested["causal"] = False
    return layer_config(architecture) | {
        "architectures": _CLASSES[algorithm][0],
        "block_size": architecture["block_size"],
        "dflash_config": nested,
        **size_config(architecture),
    }
