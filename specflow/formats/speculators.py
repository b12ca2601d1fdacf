"""Reads and writes the speculators format, which vLLM serves.

specflow uses this format's layer ids and tensor names, so only the config is translated. The few
block drafts that vLLM would misread from such a config get z-lab's in its place.
"""

from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.formats.block_options import (
    DFLASH2_KEYS,
    DSPARK_KEYS,
    MASK_FILE,
    folded_options,
    mask_files,
)
from specflow.formats.checkpoint import (
    DraftHeader,
    draft_vocabulary_mask,
    read_about,
    save_weights,
    write_about,
)
from specflow.formats.declared import TRANSFORMERS_KEYS, agreed, check_declared, harmless, read
from specflow.formats.format import Export, Format
from specflow.formats.layers import (
    LAYER_KEYS,
    NORM_FLAGS,
    layer_config,
    read_layers,
    size_config,
    window_of_all_layers,
    with_target_context,
)
from specflow.formats.sglang import older_eagle_error
from specflow.formats.zlab import needs_zlab_config, zlab_config
from specflow.target.config import Target

_LAYERS = "transformer_layer_config"
_LAYER_ID_KEYS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
_KEYS = {
    **TRANSFORMERS_KEYS,
    **read("speculators_model_type draft_vocab_size target_hidden_size", *_LAYER_ID_KEYS),
    # `speculators_model_type` chooses the class, and the embedding is compared with the target's.
    **harmless("architectures model_type speculators_version embed_requires_grad"),
    **harmless("has_no_defaults_at_init base_model_ep_plan base_model_tp_plan base_model_pp_plan"),
    "speculators_config": {
        **harmless("algorithm default_proposal_method"),
        "proposal_methods": harmless(
            "proposal_type speculative_tokens verifier_accept_k accept_tolerance"
        ),
        "verifier": read("name_or_path architectures"),
    },
}
_LAYER_KEYS = LAYER_KEYS | harmless("architectures")
_EAGLE_KEYS = {_LAYERS: _LAYER_KEYS | {"is_causal": (True,)}}
_BLOCK_KEYS = {
    _LAYERS: _LAYER_KEYS | read("is_causal is_neox_style"),
    **harmless("max_anchors"),
}
_BLOCK_OPTIONS = ("block_size", "mask_token_id", "sliding_window_non_causal", "sample_from_anchor")
# For each algorithm, the top-level keys that are fields of its architecture, and its other keys.
_ALGORITHMS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "eagle3": (NORM_FLAGS, _EAGLE_KEYS),
    "peagle": (
        (*NORM_FLAGS, "mask_token_id"),
        _EAGLE_KEYS | harmless("num_depths down_sample_ratio down_sample_ratio_min max_anchors"),
    ),
    "dflash": (_BLOCK_OPTIONS, _BLOCK_KEYS),
    "dflash2": ((*_BLOCK_OPTIONS, *DFLASH2_KEYS), _BLOCK_KEYS),
    "dspark": ((*_BLOCK_OPTIONS, *DSPARK_KEYS), _BLOCK_KEYS),
}
_CLASSES = {
    "eagle3": "Eagle3DraftModel",
    "peagle": "PEagleDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "DSparkSpeculator",
}
# What vLLM assumes for a config that lacks the key, where speculators now assumes otherwise.
_VLLM_DEFAULTS = {
    "dflash": {"sliding_window_non_causal": True},
    "dflash2": {"sliding_window_non_causal": True},
    "dspark": {"sample_from_anchor": False},
}


def _as_served(architecture: dict[str, Any], target: Target) -> dict[str, Any]:
    """Spell out what vLLM would otherwise take from the target.

    It gives a layer without a window the one that all of the target's layers have. So such a draft
    gets a window as long as its context.
    """
    architecture = with_target_context(architecture, target)
    windows = architecture["windows"] or [None]
    if all(windows) or not window_of_all_layers(target.read_file("config.json")):
        return architecture
    if any(windows):
        raise UserError(
            f"vLLM would give the window of {target.path} to the draft's layers that have none. "
            "Use a draft with a window in all its layers, or in none."
        )
    windows = [architecture["max_position_embeddings"]] * architecture["num_hidden_layers"]
    return architecture | {"windows": windows, "sliding_window_non_causal": True}


def read_header(config: dict[str, Any], repository: Repository) -> DraftHeader:
    algorithm, name = config["speculators_model_type"], repository.name
    if algorithm == "eagle":
        raise older_eagle_error(repository)
    if algorithm == "mtp":
        raise UserError(
            f"{name} is an MTP head outside its target. Stitch it in with speculators, and give "
            "that folder."
        )
    # A user's own algorithm may have any option here. `Algorithm.header` checks those.
    other_keys = tuple(key for key in config if key not in (*_KEYS, _LAYERS))
    options, own_keys = _ALGORITHMS.get(algorithm, (other_keys, _BLOCK_KEYS))
    keys: dict[str, Any] = _KEYS | own_keys | dict.fromkeys(options, "read")
    check_declared(repository, config, keys, *mask_files(algorithm))

    layers = config[_LAYERS]
    sizes = {key: agreed(key, config, layers) for key in ("target_hidden_size", "draft_vocab_size")}
    architecture = read_layers({"model_type": "llama"} | layers | sizes, name)
    architecture |= _VLLM_DEFAULTS.get(algorithm, {})
    architecture |= {key: config[key] for key in options if key in config}
    id_lists = [{"its layer ids": config.get(key) or None} for key in _LAYER_ID_KEYS]
    architecture["layer_ids"] = agreed("its layer ids", *id_lists)
    if "block_size" in config and layers.get("is_causal") is not None:  # vLLM puts this key first
        if layers["is_causal"] and not all(architecture["windows"] or [None]):
            raise UserError(
                f"{name} sets is_causal, which specflow does not run. Use another draft."
            )
        architecture["sliding_window_non_causal"] = not layers["is_causal"]
    if repository.has(MASK_FILE):
        architecture["has_mask_embedding"] = True
    verifier = config["speculators_config"]["verifier"]
    about = {"target": verifier["name_or_path"], "architectures": verifier.get("architectures", [])}
    about |= read_about(repository)
    return DraftHeader(algorithm, architecture, about, folded=folded_options(layers))


def _config(export: Export, architecture: dict[str, Any]) -> dict[str, Any]:
    algorithm, about = export.header.algorithm, export.header.about
    layers = layer_config(architecture) | {"num_aux_hidden_states": len(architecture["layer_ids"])}
    # A user's own algorithm derives from DFlash, and all its other fields are written too.
    written = (*layers, *size_config(architecture), "layer_ids", "windows", "has_mask_embedding")
    other_fields = [key for key in architecture if key not in written]
    options, _ = _ALGORITHMS.get(algorithm, (other_fields, _BLOCK_KEYS))
    config = {key: architecture[key] for key in options}
    is_block_draft = "block_size" in config
    ids_key = "aux_hidden_state_layer_ids" if is_block_draft else "eagle_aux_hidden_state_layer_ids"
    config[ids_key] = architecture["layer_ids"]
    if is_block_draft and not architecture["windows"]:
        config["sliding_window_non_causal"] = True  # vLLM applies this key to every layer
    if algorithm != "dspark" and config.get("sample_from_anchor") is False:
        del config["sample_from_anchor"]
    if algorithm == "dspark" and architecture["windows"] and config["sliding_window_non_causal"]:
        layers["is_causal"] = False  # which vLLM reads for DSpark, in the place of that key
    draft_tokens = export.algorithm.draft_tokens(export.target)
    return config | {
        "architectures": [_CLASSES.get(algorithm, "DFlashDraftModel")],
        "speculators_model_type": algorithm,
        **size_config(architecture),
        "tie_word_embeddings": False,
        _LAYERS: layers,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
            "verifier": {"name_or_path": about["target"], "architectures": about["architectures"]},
        },
    }


class SpeculatorsFormat(Format):
    name = "speculators"

    def write(self, folder: Path, export: Export) -> None:
        import torch

        header = export.header
        architecture = _as_served(header.architecture, export.target)
        tensors = dict(export.weights)
        tensors.pop("embedding", None)
        # vLLM would share the target's, but speculators would leave its own uninitialised.
        tensors["embed_tokens.weight"] = export.embedding()
        offsets = tensors.pop("d2t")
        # vLLM refuses a vocabulary map that it has no use for.
        if architecture["draft_vocab_size"] < architecture["vocab_size"]:
            tensors["d2t"] = offsets
            tensors["t2d"] = draft_vocabulary_mask(offsets, architecture["vocab_size"])
        mask_embedding = tensors.pop("mask_embedding", None)
        save_weights(folder, tensors)
        if mask_embedding is not None:
            torch.save(mask_embedding.clone(), folder / MASK_FILE)
        if needs_zlab_config(header.algorithm, architecture):
            config = zlab_config(header.algorithm, architecture)
        else:
            config = _config(export, architecture)
        write_json(folder / "config.json", config)
        write_about(folder, header.about)
