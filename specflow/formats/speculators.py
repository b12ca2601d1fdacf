"""Reads and writes the speculators format, which vLLM serves.

specflow uses this format's layer ids and tensor names, so only the config is translated. The few
block drafts that vLLM would misread from such a config get z-lab's in its place.
"""

from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.drafts.dflash2.config import OWN_KEYS as DFLASH2_KEYS
from specflow.drafts.dspark.config import OWN_KEYS as DSPARK_KEYS
from specflow.drafts.eagle3.config import NORM_FLAGS
from specflow.drafts.sizes import window_of_all_layers
from specflow.drafts.weights import Weights, draft_vocabulary_mask, save_weights
from specflow.formats.about import read_about, write_about
from specflow.formats.block_options import (
    MASK_FILE,
    Folded,
    mask_files,
    read_mask_embedding,
    write_mask_embedding,
)
from specflow.formats.declared import (
    TRANSFORMERS_KEYS,
    agreed,
    check_files,
    check_keys,
    harmless,
    read,
)
from specflow.formats.format import Export, Format
from specflow.formats.layers import (
    LAYER_KEYS,
    layer_config,
    read_layers,
    width_config,
    with_target_context,
)
from specflow.formats.sglang import older_eagle_error
from specflow.formats.zlab import needs_zlab_config, zlab_config
from specflow.target.config import Target

_LAYERS = "transformer_layer_config"
_LAYER_ID_KEYS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
_KEYS = {
    **TRANSFORMERS_KEYS,
    **read("speculators_model_type draft_vocab_size target_hidden_size"),
    **read(" ".join(_LAYER_ID_KEYS)),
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

# What vLLM assumes for a config that lacks the key, where speculators now assumes otherwise.
_VLLM_DEFAULTS = {
    "dflash": {"sliding_window_non_causal": True},
    "dflash2": {"sliding_window_non_causal": True},
    "dspark": {"sample_from_anchor": False},
}


def _direction(config: dict[str, Any], windows: list[int | None], name: str) -> dict[str, Any]:
    """Return the direction of attention within a block, if the layers' config sets one."""
    is_causal = config[_LAYERS].get("is_causal")  # in vLLM, it overrides all else
    if is_causal and not all(windows):
        raise UserError(f"{name} sets is_causal, which specflow does not run. Use another draft.")
    return {} if is_causal is None else {"sliding_window_non_causal": not is_causal}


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


class SpeculatorsFormat(Format, CheckpointReader):
    name = "speculators"

    def recognises(self, config: dict[str, Any]) -> bool:
        return "speculators_model_type" in config

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        if config["speculators_model_type"] == "eagle":
            raise older_eagle_error(repository)
        if config["speculators_model_type"] == "mtp":
            raise UserError(
                f"{repository.name} is an MTP head outside its target. Stitch it in with "
                "speculators, and give that folder."
            )
        algorithm = config["speculators_model_type"]
        # A user's own algorithm may have any option here. `Algorithm.header` checks those.
        other_keys = tuple(key for key in config if key not in (*_KEYS, _LAYERS))
        options, own_keys = _ALGORITHMS.get(algorithm, (other_keys, _BLOCK_KEYS))
        check_keys(config, _KEYS | own_keys | dict.fromkeys(options, "read"), repository.name)
        check_files(repository, *mask_files(algorithm))

        width = {"target_hidden_size": agreed("target_hidden_size", config, config[_LAYERS])}
        layers = {"model_type": "llama"} | config[_LAYERS] | width
        architecture = read_layers(layers, repository.name)
        architecture |= _VLLM_DEFAULTS.get(algorithm, {})
        architecture |= {key: config[key] for key in options if key in config}
        architecture["draft_vocab_size"] = (
            config.get("draft_vocab_size") or architecture["vocab_size"]
        )
        id_lists = [{"its layer ids": config.get(key) or None} for key in _LAYER_ID_KEYS]
        architecture["layer_ids"] = agreed("its layer ids", *id_lists)
        if "block_size" in config:
            windows = architecture["windows"] or [None]
            architecture |= _direction(config, windows, repository.name)
        if repository.has(MASK_FILE):
            architecture["has_mask_embedding"] = True
        verifier = config["speculators_config"]["verifier"]
        about = {
            "target": verifier["name_or_path"],
            "architectures": verifier.get("architectures", []),
        }
        about |= read_about(repository)
        folded = Folded.of(config[_LAYERS]).model_dump(exclude_defaults=True)
        return DraftHeader(algorithm, architecture, about, folded=folded)

    def read_weights(self, repository: Repository) -> Weights:
        config, weights = repository.read("config.json"), super().read_weights(repository)
        head_dim = read_layers(config[_LAYERS], repository.name)["head_dim"]
        weights = Folded.of(config[_LAYERS]).fold(weights, head_dim)
        return weights | read_mask_embedding(repository, config.get("mask_token_id", -1))

    def write(self, folder: Path, export: Export) -> None:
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
            write_mask_embedding(folder, mask_embedding)
        if needs_zlab_config(header.algorithm, architecture):
            config = zlab_config(header.algorithm, architecture)
        else:
            config = self._config(export, architecture)
        write_json(folder / "config.json", config)
        write_about(folder, header.about)

    def _config(self, export: Export, architecture: dict[str, Any]) -> dict[str, Any]:
        header, layers = export.header, layer_config(architecture)
        layers["num_aux_hidden_states"] = len(architecture["layer_ids"])
        own_config = export.algorithm.speculators_config(architecture)
        layers |= own_config.get("transformer_layer_config", {})
        draft_tokens = export.algorithm.draft_tokens(export.target)
        return {
            **own_config,
            "speculators_model_type": header.algorithm,
            "draft_vocab_size": architecture["draft_vocab_size"],
            **width_config(architecture),
            "tie_word_embeddings": False,
            "transformer_layer_config": layers,
            "speculators_config": {
                "algorithm": header.algorithm,
                "default_proposal_method": "greedy",
                "proposal_methods": [
                    {"proposal_type": "greedy", "speculative_tokens": draft_tokens}
                ],
                "verifier": {
                    "name_or_path": header.about["target"],
                    "architectures": header.about["architectures"],
                },
            },
        }
