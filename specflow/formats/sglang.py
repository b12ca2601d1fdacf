"""Reads and writes the layout of the original EAGLE-3 code, which SpecForge and SGLang use.

Its first layer is called `midlayer`. DeepSpec's and ModelOpt's EAGLE-3 differ only in a few keys.

In an `eagle_config`, SpecForge, ModelOpt and SGLang mostly name a state by the layer whose output
it is, which is one less than specflow's id. Other writers put specflow's own ids under that key.
"""

import re
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.formats.checkpoint import (
    ABOUT_FILE,
    DraftHeader,
    Weights,
    draft_vocabulary_mask,
    load_weights,
    read_about,
    save_weights,
    state_size,
    write_about,
)
from specflow.formats.declared import agreed, check_declared, harmless, read
from specflow.formats.format import Export, Format
from specflow.formats.layers import (
    LAYER_KEYS,
    beyond_plain_eagle3,
    engine_default_layers,
    layer_config,
    read_layers,
    size_config,
    with_target_context,
)
from specflow.target.config import Target
from specflow.target.shape import TargetShape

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
# The families that SGLang 1.0 runs with its code for DeepSeek, or with a copy of that.
_DEEPSEEK_KIN = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"),
    *("glm4_moe_lite", "glm_moe_dsa"),
)
_KEYS = {
    **LAYER_KEYS,
    **read("draft_vocab_size target_layer_ids norm_output", _LAYER_IDS_KEY, *_NORM_FLAGS),
    # How DeepSpec and SpecForge trained it
    **harmless("ttt_length step_loss_decay num_target_layers draft_num_hidden_layers"),
    **harmless("target_model_name_or_path target_model_type"),
    "architectures": _CLASSES,
    "is_causal": (True,),
    "use_aux_norm": (False,),
    "eagle_config": {
        **read("use_aux_hidden_state", _LAYER_IDS_KEY, *_NORM_FLAGS),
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


def is_eagle3(config: dict[str, Any]) -> bool:
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def read_header(config: dict[str, Any], repository: Repository) -> DraftHeader:
    if not is_eagle3(config):
        raise older_eagle_error(repository)
    check_declared(repository, config, _KEYS)
    eagle_config, is_own_export = config.get("eagle_config") or {}, repository.has(ABOUT_FILE)
    reads_final_state = eagle_config.get("use_aux_hidden_state") is False

    # At the top level, this key counts as specflow does, and DeepSpec's names the layers' outputs.
    deepspec_ids = [output_id + 1 for output_id in config.get("target_layer_ids") or []]
    top_level = [
        {_LAYER_IDS_KEY: ids or None} for ids in (config.get(_LAYER_IDS_KEY), deepspec_ids)
    ]
    vllm_ids = agreed(_LAYER_IDS_KEY, *top_level)
    nested_ids = list(eagle_config.get(_LAYER_IDS_KEY) or [])
    architecture = read_layers(config, repository.name) | {
        "model_type": "qwen3" if config.get("architectures") in _QWEN3_CLASSES else "llama",
        "layer_ids": vllm_ids or [id_ + 1 for id_ in nested_ids] or None,
        "norm_output": config.get("norm_output") or False,
        **{flag: agreed(flag, config, eagle_config, default=False) for flag in _NORM_FLAGS},
    }
    # SpecForge and the engines both have a key `norm_output`, with different meanings.
    may_be_specforges = config.get("architectures") in _SPECFORGE_CLASSES and not is_own_export
    if config.get("norm_output") is False and may_be_specforges:
        raise UserError(
            f"{repository.name} has SpecForge's norm_output=false, a head without a norm before "
            "it, which neither specflow nor an engine runs. If another tool trained it, remove "
            "that key from its config.json."
        )

    def settle(target: TargetShape, settings: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if reads_final_state:
            fields = {"layer_ids": [target.layers], "norm_before_fc": True, "fc_norm": False}
        elif nested_ids:
            readings = _readings(nested_ids, vllm_ids, is_own_export, target)
            chosen = settings["layer_ids"]
            if len(readings) > 1 and chosen not in readings:
                options = " or ".join(f"draft.layer_ids={ids}".replace(" ", "") for ids in readings)
                raise UserError(
                    f"{repository.name}'s layer ids are ambiguous: tools differ in whether they "
                    f"name the layers' inputs or outputs. Set {options}; the right one accepts "
                    "more. For a baseline, convert it so first."
                )
            fields["layer_ids"] = chosen if chosen in readings else readings[0]
        if config.get("norm_output") and may_be_specforges:
            if settings["norm_output"] is None:
                raise UserError(
                    f"{repository.name} has norm_output=true. To SpecForge, that is a norm before "
                    "the head. To vLLM and SGLang, each step passes its normalised output on. Set "
                    "draft.norm_output=false if SpecForge trained it, and otherwise "
                    "draft.norm_output=true. For a baseline, convert it so first."
                )
            fields["norm_output"] = settings["norm_output"]
        return fields

    about = read_about(repository)
    return DraftHeader("eagle3", architecture, about, _load_weights, settle, reads_final_state)


def _captured(saved_ids: list[int], target: TargetShape) -> list[int]:
    """Return the layers whose inputs SGLang gives to a draft with these ids."""
    if target.model_type in _DEEPSEEK_KIN and saved_ids[0] != 1:
        return saved_ids
    return [saved_id + 1 for saved_id in saved_ids]


def _ids_to_save(layer_ids: list[int], target: TargetShape) -> list[int] | None:
    """Return the ids with which SGLang captures these layers, or None if there are none."""
    if target.layers in layer_ids and target.model_type != "gpt_oss":
        return None  # it captures the last state of no other family
    output_ids = [layer_id - 1 for layer_id in layer_ids]
    for saved_ids in (output_ids, layer_ids):
        if min(saved_ids) >= 0 and _captured(saved_ids, target) == layer_ids:
            return saved_ids
    return None


def _readings(
    saved_ids: list[int], vllm_ids: list[int] | None, is_own_export: bool, target: TargetShape
) -> list[list[int]]:
    """Return each list of layers that a checkpoint may mean, in specflow's numbers.

    `vllm_ids` are those that its config gives to vLLM under another key, if any. specflow's own
    exports either have those, or name the layers' outputs whatever the family.
    """
    captured = _captured(saved_ids, target)
    if target.layers in saved_ids:  # no layer has that number, as in [24, 30, 36] for gpt-oss-120b
        possible = [saved_ids]
    elif is_own_export and vllm_ids is None:
        possible = [[saved_id + 1 for saved_id in saved_ids]]
    elif captured != saved_ids == engine_default_layers(target.layers):
        possible = [saved_ids, captured]  # drafts are published with these ids in both senses
    else:
        possible = [captured]
    if vllm_ids is None:
        return possible
    return [vllm_ids] if vllm_ids in possible else [vllm_ids, *possible]


def _later_input_norms(weights: Weights) -> Weights:
    """SGLang's name for the input norm of each layer after the first, with that norm's weight."""
    matches = filter(None, map(_LATER_INPUT_NORM.fullmatch, weights))
    return {f"{match[1]}.hidden_norm.weight": weights[match[0]].clone() for match in matches}


def _load_weights(repository: Repository) -> Weights:
    weights = {}
    for name, tensor in load_weights(repository).items():
        for wrapper in ("module.", "draft_model.", "model."):
            name = name.removeprefix(wrapper)
        weights[name.replace("midlayer.", "layers.0.")] = tensor
    for name, tensor in _later_input_norms(weights).items():
        if name in weights and weights[name].equal(tensor):
            del weights[name]
    return weights


class SglangFormat(Format):
    name = "sglang"

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        supported = ["norm_before_fc", "fc_norm", "norm_output", "target_hidden_size"]
        features = beyond_plain_eagle3(header, [*supported, "num_hidden_layers", "layer_ids"])
        if header.about.get("trained_on_images"):
            features.append("training on images, whose embeddings SGLang gives it in place of ids")
        if features:
            return features
        architecture, shape = header.architecture, target.shape()
        layer_ids = architecture["layer_ids"]
        # SGLang applies `fc` only to states that are wider or narrower than the draft.
        if len(layer_ids) * state_size(architecture) == architecture["hidden_size"]:
            return ["a single one of draft.layer_ids"]
        if _ids_to_save(layer_ids, shape) is None:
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
        saved_ids = _ids_to_save(layer_ids, target.shape())
        config = layer_config(with_target_context(architecture, target)) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "fc_norm": architecture["fc_norm"],
            "norm_before_fc": architecture["norm_before_fc"],
            "eagle_config": {_LAYER_IDS_KEY: saved_ids, "use_aux_hidden_state": True},
            _LAYER_IDS_KEY: layer_ids,  # for vLLM
            "dtype": dtype,  # without one, SGLang would load the draft in float16
            "torch_dtype": dtype,  # the same, for Transformers 4
            **size_config(architecture),
        }
        if architecture["norm_output"]:  # to SpecForge, false would mean a head without a norm
            config["norm_output"] = True
        config.setdefault("rope_scaling", None)
        del config["rope_parameters"]  # the original code reads RoPE as Transformers 4 had it
        write_json(folder / "config.json", config)
        write_about(folder, export.header.about)
