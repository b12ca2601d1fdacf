"""Reads and writes a target's whole checkpoint with an MTP head inside it, as vLLM serves it.

specflow names the head's tensors as Qwen does, without the prefix `mtp.`. MiMo's are translated.
"""

import re
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import copy_file, link_file
from specflow.base.hub import Repository
from specflow.formats.checkpoint import DraftHeader, Weights, read_about, save_weights, write_about
from specflow.formats.format import Export, Format
from specflow.target.config import Target
from specflow.target.config_json import text_section
from specflow.target.model_files import companion_names, weight_names
from specflow.target.tensors import NAMES, find_tensors, weight_files

_HEAD = re.compile(r"(mtp|model\.mtp_layers)\..+")
_EXPERT = re.compile(r"(?P<group>.+\.experts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\.weight")
_MIMO_PREFIX = "model.mtp_layers.0."
# MiMo keeps these modules inside its decoder layer, and Qwen beside it.
_MIMO_MODULES = {
    "token_layernorm": "pre_fc_norm_embedding",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "input_proj": "fc",
    "final_layernorm": "norm",
}


def _specflow_name(saved_name: str) -> str:
    if not saved_name.startswith(_MIMO_PREFIX):
        return saved_name.removeprefix("mtp.")
    module, _, rest = saved_name.removeprefix(_MIMO_PREFIX).partition(".")
    module = _MIMO_MODULES.get(module, f"layers.0.{module}")
    return f"{module}.{rest}"


def _stack_experts(weights: Weights) -> None:
    """Replace experts that were saved one by one with the stacked tensors that Transformers holds.

    Raises `KeyError` if an expert's tensor is missing.
    """
    import torch

    experts = list(filter(None, map(_EXPERT.fullmatch, weights)))
    count = 1 + max((int(expert["index"]) for expert in experts), default=-1)
    for group in {expert["group"] for expert in experts}:
        stacked = {}
        for part in ("gate", "up", "down"):
            names = [f"{group}.{index}.{part}_proj.weight" for index in range(count)]
            stacked[part] = torch.stack([weights.pop(name) for name in names])  # [experts, out, in]
        weights[f"{group}.gate_up_proj"] = torch.cat([stacked["gate"], stacked["up"]], 1)
        weights[f"{group}.down_proj"] = stacked["down"]


def _tensor_to_save(saved_name: str, weights: Weights) -> Any:
    """The trained tensor for a name in the target's files. This undoes `_stack_experts`."""
    name = _specflow_name(saved_name)
    expert = _EXPERT.fullmatch(name)
    if not expert:
        return weights[name]
    group, index = expert["group"], int(expert["index"])
    if expert["part"] == "down":
        return weights[f"{group}.down_proj"][index]
    gate, up = weights[f"{group}.gate_up_proj"][index].chunk(2)
    return gate if expert["part"] == "gate" else up


def read_header(config: dict[str, Any], repository: Repository) -> DraftHeader:
    if not weight_files(repository, _HEAD):
        raise UserError(
            f"{repository.name} has no MTP head: it was saved without its mtp tensors. Use the "
            "makers' own checkpoint, or draft=eagle3."
        )
    text_config = text_section(config)
    architecture = {
        "hidden_size": text_config["hidden_size"],
        "vocab_size": text_config["vocab_size"],
        "draft_vocab_size": text_config["vocab_size"],
        "layer_ids": [],
        "config": text_config,
    }
    about = {"target": repository.name} | read_about(repository)
    return DraftHeader("mtp", architecture, about, _load_head)


def _load_head(repository: Repository) -> Weights:
    saved = find_tensors(repository, _HEAD)
    weights = {_specflow_name(name): tensor for name, tensor in saved.items()}
    try:
        _stack_experts(weights)
    except KeyError as name:
        raise UserError(f"{repository.name}'s MTP head lacks {name}. Copy it again.") from None
    if "mtp.fc.weight" in saved:  # Qwen's head reads the target's state after its final norm
        for tensor in find_tensors(repository, NAMES["norm"]).values():
            weights["target_norm.weight"] = tensor
    return weights


class StitchedFormat(Format):
    name = "stitched"

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        return [] if header.algorithm == "mtp" else [f"draft={header.algorithm}"]

    def write(self, folder: Path, export: Export) -> None:
        """Only the files that hold some of the head are written; the other weights are linked."""
        from safetensors.torch import load_file

        repository = export.target.repository()
        source, head_files = repository.folder(), weight_files(repository, _HEAD)
        for file_name in [*weight_names(source), *companion_names(source)]:
            file, copy = source / file_name, folder / file_name
            if file in head_files:
                tensors = load_file(file)
                for name in filter(_HEAD.fullmatch, list(tensors)):
                    trained = _tensor_to_save(name, export.weights)
                    tensors[name] = trained.to(tensors[name].dtype, copy=True)
                save_weights(copy.parent, tensors, copy.name)
            elif file.suffix == ".safetensors":
                link_file(file, copy)
            else:
                copy_file(file, copy)
        write_about(folder, export.header.about)
