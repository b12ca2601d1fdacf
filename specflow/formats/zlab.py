"""Reads block drafts in z-lab's layout, which DeepSpec and SpecForge use too.

Their tensors have the same names as specflow's. A state is named by the layer whose output it is.
"""

from typing import Any

from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.drafts.dflash2.config import OWN_KEYS as DFLASH2_KEYS
from specflow.drafts.weights import Weights
from specflow.formats.about import read_about
from specflow.formats.block_options import MASK_FILE, Folded, mask_files, read_mask_embedding
from specflow.formats.declared import agreed, check_files, check_keys, harmless, read
from specflow.formats.layers import LAYER_KEYS, layer_config, read_layers, width_config
from specflow.formats.variants import RUNNABLE, variant_of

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
    "dflash2": read(" ".join(DFLASH2_KEYS)),
    "dspark": read(
        "markov_rank markov_head_type enable_confidence_head confidence_head_with_markov "
        "confidence_head_alpha"
    ),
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


def _declared_keys(algorithm: str) -> dict[str, Any]:
    anywhere = _SHARED_KEYS | _ALGORITHM_KEYS[algorithm]
    nested = anywhere | _NESTED_KEYS | (_DFLASH2_NESTED_KEYS if algorithm == "dflash2" else {})
    return anywhere | _TOP_KEYS | {"architectures": _CLASSES[algorithm], "dflash_config": nested}


def _folded(config: dict[str, Any], algorithm: str) -> Folded:
    values = {"is_neox_style": config.get("is_neox_style")} | (config.get("dflash_config") or {})
    if algorithm != "dflash2":
        values.pop("output_multiplier", None)
    return Folded.of(values)


class ZlabReader(CheckpointReader):
    def recognises(self, config: dict[str, Any]) -> bool:
        is_plain = config.get("architectures") == ["DFlashDraftModel"]
        return "dflash_config" in config or is_plain or bool(variant_of(config))

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        algorithm = RUNNABLE[variant_of(config)]
        check_keys(config, _declared_keys(algorithm), repository.name)
        check_files(repository, *mask_files(algorithm))
        nested = config.get("dflash_config") or {}
        keys = (_SHARED_KEYS | _ALGORITHM_KEYS[algorithm]).keys()
        values = {key: agreed(key, config, nested) for key in keys}
        values = {key: value for key, value in values.items() if value is not None}

        layer_ids = [output_id + 1 for output_id in values["target_layer_ids"]]
        key = "eagle_aux_hidden_state_layer_ids"  # which vLLM prefers
        architecture = read_layers(config, repository.name) | {
            "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
            "layer_ids": agreed(key, config, {key: layer_ids}),
            "block_size": values["block_size"],
            "mask_token_id": values["mask_token_id"],
            "sliding_window_non_causal": False in (nested.get("causal"), config.get("is_causal")),
            "sample_from_anchor": values.get("sample_from_anchor", False),
            "has_mask_embedding": repository.has(MASK_FILE),
        }
        folded = _folded(config, algorithm)
        architecture["rms_norm_eps"] = folded.rms_norm_eps(architecture["rms_norm_eps"])
        if algorithm == "dspark":
            architecture |= _dspark_options(values)
        if algorithm == "dflash2":
            architecture |= {key: values[key] for key in DFLASH2_KEYS}
            architecture["logit_cap"] = nested.get("final_logit_softcapping") or None
        about, options = read_about(repository), folded.model_dump(exclude_defaults=True)
        return DraftHeader(algorithm, architecture, about, folded=options)

    def read_weights(self, repository: Repository) -> Weights:
        import torch

        config = repository.read("config.json")
        header = self.read_header(config, repository)
        weights = super().read_weights(repository)
        weights = Folded(**header.folded).fold(weights, header.architecture["head_dim"])
        markov_rank = agreed("markov_rank", config, config.get("dflash_config") or {})
        # DeepSpec's DFlash is a DSpark with no Markov head. One of zeros computes the same.
        if header.algorithm == "dspark" and markov_rank == 0:
            for table in ("markov_w1", "markov_w2"):
                weights[f"markov_head.{table}.weight"] = torch.zeros(config["vocab_size"], 1)
        return weights | read_mask_embedding(repository, header.architecture["mask_token_id"])


def _dspark_options(values: dict[str, Any]) -> dict[str, Any]:
    """In this layout, a confidence head is absent unless a key says otherwise."""
    is_trained = bool(values.get("confidence_head_alpha"))
    return {
        "sample_from_anchor": values.get("sample_from_anchor", True),
        "markov_rank": values["markov_rank"] or 1,  # see `read_weights`
        "markov_head_type": values.get("markov_head_type", "vanilla"),
        "enable_confidence_head": values.get("enable_confidence_head", is_trained),
        "confidence_head_with_markov": values.get("confidence_head_with_markov", False),
    }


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
        "draft_vocab_size": architecture["draft_vocab_size"],
        "dflash_config": nested,
        **width_config(architecture),
    }
