"""Reads and writes the layout of the original EAGLE-3 code, which SpecForge and SGLang use.

Its first layer is called `midlayer`. DeepSpec's and ModelOpt's EAGLE-3 differ only in a few keys.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.drafts.architecture import state_size
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.drafts.weights import Weights, draft_vocabulary_mask, load_weights, save_weights
from specflow.formats.about import ABOUT_FILE, read_about, write_about
from specflow.formats.declared import agreed, check_files, check_keys, harmless, read
from specflow.formats.format import Export, Format
from specflow.formats.layers import (
    LAYER_KEYS,
    beyond_plain_eagle3,
    layer_config,
    read_layers,
    width_config,
    with_target_context,
)
from specflow.formats.sglang_layers import ids_to_save, readings
from specflow.target.config import Target

_LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
_LATER_INPUT_NORM = re.compile(r"(layers\.[1-9]\d*)\.input_layernorm\.weight")
_SPECFORGE_CLASSES = (["LlamaForCausalLMEagle3"], ["LlamaForCausalLM"], None)
# These have norms on their queries and keys. The others build Llama's layers, whatever they name.
_QWEN3_CLASSES = (["Qwen3Eagle3Model"], ["Eagle3Qwen3ForCausalLM"])
_CLASSES = (
    *_SPECFORGE_CLASSES,
    *_QWEN3_CLASSES,
    *([f"{family}ForCausalLM"] for family in ("Qwen2", "Qwen3")),  # from the original code
    *([f"Eagle3{family}ForCausalLM"] for family in ("Llama", "MiniMaxM2", "Qwen2_5vl", "Qwen3vl")),
)
_NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm")
_KEYS = {
    **LAYER_KEYS,
    **read(f"draft_vocab_size target_layer_ids {_LAYER_IDS_KEY} norm_output"),
    **read(" ".join(_NORM_FLAGS)),
    # How DeepSpec and SpecForge trained it
    **harmless("ttt_length step_loss_decay num_target_layers draft_num_hidden_layers"),
    **harmless("target_model_name_or_path target_model_type"),
    "architectures": _CLASSES,
    "is_causal": (True,),
    "use_aux_norm": (False,),
    "eagle_config": {
        **read(f"{_LAYER_IDS_KEY} use_aux_hidden_state"),
        **read(" ".join(_NORM_FLAGS)),
        # ModelOpt's
        "use_input_layernorm_in_first_layer": (True,),
        "use_last_layernorm": (True,),
        "use_mtp_layernorm": (False,),
        "next_layer_regular": (True,),
        "parallel_draft_step": (1,),
        **harmless("parallel_draft_heads_num_layers"),
    },
}


def older_eagle_error(repository: Repository) -> UserError:
    return UserError(
        f"{repository.name} is an EAGLE-1 or EAGLE-2 checkpoint, and specflow reads EAGLE-3. "
        "Use an EAGLE-3 draft for this target, or train one."
    )


def _is_eagle3(config: dict[str, Any]) -> bool:
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def _read_layer_ids(header: DraftHeader, config: dict[str, Any], repository: Repository) -> None:
    """Set the header's layer ids, which up to three keys may give."""
    # At the top level, this key counts as specflow does, and DeepSpec's names the layers' outputs.
    deepspec_ids = [output_id + 1 for output_id in config.get("target_layer_ids") or []]
    top_level = [
        {_LAYER_IDS_KEY: ids or None} for ids in (config.get(_LAYER_IDS_KEY), deepspec_ids)
    ]
    vllm_ids = agreed(_LAYER_IDS_KEY, *top_level)
    nested_ids = list((config.get("eagle_config") or {}).get(_LAYER_IDS_KEY) or [])
    header.architecture["layer_ids"] = vllm_ids or [id_ + 1 for id_ in nested_ids] or None
    if nested_ids:
        is_own_export = repository.has(ABOUT_FILE)
        header.layer_readings = partial(readings, nested_ids, vllm_ids, is_own_export)


def _later_input_norms(weights: Weights) -> Weights:
    """SGLang's name for the input norm of each layer after the first, with that norm's weight."""
    matches = filter(None, map(_LATER_INPUT_NORM.fullmatch, weights))
    return {f"{match[1]}.hidden_norm.weight": weights[match[0]].clone() for match in matches}


class SglangFormat(Format, CheckpointReader):
    name = "sglang"

    def recognises(self, config: dict[str, Any]) -> bool:
        # One layer without EAGLE-3's keys is an older EAGLE, which `read_header` refuses by name.
        return _is_eagle3(config) or config.get("num_hidden_layers") == 1

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        if not _is_eagle3(config):
            raise older_eagle_error(repository)
        check_keys(config, _KEYS, repository.name)
        check_files(repository)
        eagle_config = config.get("eagle_config") or {}
        architecture = read_layers(config, repository.name) | {
            "model_type": "qwen3" if config.get("architectures") in _QWEN3_CLASSES else "llama",
            "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
            "norm_output": config.get("norm_output") or False,
            **{flag: agreed(flag, config, eagle_config, default=False) for flag in _NORM_FLAGS},
        }
        # SpecForge and the engines both have a key `norm_output`, with different meanings.
        may_be_specforges = config.get("architectures") in _SPECFORGE_CLASSES
        may_be_specforges &= not repository.has(ABOUT_FILE)
        if config.get("norm_output") is False and may_be_specforges:
            raise UserError(
                f"{repository.name} has SpecForge's norm_output=false, a head without a norm "
                "before it, which neither specflow nor an engine runs. If another tool trained it, "
                "remove that key from its config.json."
            )
        header = DraftHeader(
            "eagle3",
            architecture,
            read_about(repository),
            reads_final_state=eagle_config.get("use_aux_hidden_state") is False,
            norm_output_is_ambiguous=bool(architecture["norm_output"]) and may_be_specforges,
        )
        _read_layer_ids(header, config, repository)
        return header

    def read_weights(self, repository: Repository) -> Weights:
        weights = {}
        for name, tensor in load_weights(repository).items():
            for wrapper in ("module.", "draft_model.", "model."):
                name = name.removeprefix(wrapper)
            weights[name.replace("midlayer.", "layers.0.")] = tensor
        for name, tensor in _later_input_norms(weights).items():
            if name in weights and weights[name].equal(tensor):
                del weights[name]
        return weights

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        supported = ["norm_before_fc", "fc_norm", "norm_output", "target_hidden_size"]
        obstacles = beyond_plain_eagle3(header, [*supported, "num_hidden_layers", "layer_ids"])
        if obstacles:
            return obstacles
        architecture, shape = header.architecture, target.shape()
        layer_ids = architecture["layer_ids"]
        # SGLang applies `fc` only to states that are wider or narrower than the draft.
        if len(layer_ids) * state_size(architecture) == architecture["hidden_size"]:
            return ["a single one of draft.layer_ids"]
        if ids_to_save(layer_ids, shape) is None:
            return [
                f"draft.layer_ids={layer_ids}, which SGLang cannot capture from a "
                f"{shape.model_type} target (it can from 2 to {shape.layers - 1})"
            ]
        return []

    def write(self, folder: Path, export: Export) -> None:
        architecture, target = export.header.architecture, export.target
        tensors = {
            name.replace("layers.0.", "midlayer."): tensor
            for name, tensor in (export.weights | _later_input_norms(export.weights)).items()
        }
        if "embedding" in tensors:
            tensors["embed_tokens.weight"] = tensors.pop("embedding")
        tensors["t2d"] = draft_vocabulary_mask(tensors["d2t"], architecture["vocab_size"])
        save_weights(folder, tensors)

        dtype = target.saved_dtype() if target.dtype == "auto" else target.dtype
        layer_ids = architecture["layer_ids"]
        saved_ids = ids_to_save(layer_ids, target.shape())
        config = layer_config(with_target_context(architecture, target)) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": architecture["draft_vocab_size"],
            "fc_norm": architecture["fc_norm"],
            "norm_before_fc": architecture["norm_before_fc"],
            "eagle_config": {_LAYER_IDS_KEY: saved_ids, "use_aux_hidden_state": True},
            _LAYER_IDS_KEY: layer_ids,  # for vLLM
            "dtype": dtype,  # without one, SGLang would load the draft in float16
            "torch_dtype": dtype,  # the same, for Transformers 4
            **width_config(architecture),
        }
        if architecture["norm_output"]:  # to SpecForge, false would mean a head without a norm
            config["norm_output"] = True
        config.setdefault("rope_scaling", None)
        del config["rope_parameters"]  # the original code reads RoPE as Transformers 4 had it
        write_json(folder / "config.json", config)
        write_about(folder, export.header.about)
