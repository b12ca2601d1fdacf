"""A target's whole checkpoint, with an MTP head inside it. Our names are Qwen's, less `mtp.`."""

import re
from pathlib import Path
from shutil import copyfile
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import link_file
from specflow.base.hub import BESIDE_WEIGHTS, Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.drafts.weights import Weights, save_weights
from specflow.formats.about import FILE, read_about, write_about
from specflow.formats.format import Export, Format
from specflow.target.config import Target
from specflow.target.families import family_of
from specflow.target.tensors import NAMES, find_tensors, weight_files

_HEAD = re.compile(r"(mtp|model\.mtp_layers)\..+")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_MIMO = {
    "token_layernorm": "pre_fc_norm_embedding",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "input_proj": "fc",
    "final_layernorm": "norm",
}


def _our_name(name: str) -> str:
    if not name.startswith("model.mtp_layers.0."):
        return name.removeprefix("mtp.")
    part, _, rest = name.removeprefix("model.mtp_layers.0.").partition(".")
    return f"{_MIMO.get(part, f'layers.0.{part}')}.{rest}"


def _as_saved(name: str, weights: Weights) -> Any:
    if not (found := _EXPERT.fullmatch(ours := _our_name(name))):
        return weights[ours]
    group, index, part = found.groups()
    if part == "down":
        return weights[f"{group}.down_proj"][int(index)]
    return weights[f"{group}.gate_up_proj"][int(index)].chunk(2)[part == "up"]


class StitchedFormat(Format, CheckpointReader):
    name = "stitched"

    def recognises(self, config: dict[str, Any]) -> bool:
        return family_of(config.get("model_type")).mtp is not None

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        if not weight_files(repository, _HEAD):
            raise UserError(
                f"{repository.name} has no MTP head: it was saved without its mtp tensors. Use the "
                "makers' own checkpoint, or draft=eagle3."
            )
        text = config.get("text_config") or config
        shape = {name: text[name] for name in ("hidden_size", "vocab_size")}
        shape |= {"draft_vocab_size": text["vocab_size"], "layer_ids": [], "config": text}
        return DraftHeader("mtp", shape, {"target": repository.name} | read_about(repository))

    def read_weights(self, repository: Repository) -> Weights:
        """Experts that are saved one by one are stacked, as Transformers holds them."""
        import torch

        saved = find_tensors(repository, _HEAD)
        weights = {_our_name(name): tensor for name, tensor in saved.items()}
        for group in {found[1] for name in weights if (found := _EXPERT.fullmatch(name))}:
            count = 1 + max(int(found[2]) for name in weights if (found := _EXPERT.fullmatch(name)))
            try:
                gate, up, down = (
                    torch.stack(
                        [weights.pop(f"{group}.{i}.{part}_proj.weight") for i in range(count)]
                    )
                    for part in ("gate", "up", "down")
                )
            except KeyError as name:
                raise UserError(
                    f"{repository.name}'s MTP head lacks {name}. Copy it again."
                ) from None
            weights |= {
                f"{group}.gate_up_proj": torch.cat([gate, up], 1),
                f"{group}.down_proj": down,
            }
        if "mtp.fc.weight" in saved:
            for tensor in find_tensors(repository, NAMES["norm"]).values():
                weights["target_norm.weight"] = tensor
        return weights

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        return [] if header.algorithm == "mtp" else [f"draft={header.algorithm}"]

    def write(self, folder: Path, export: Export) -> None:
        """Only the files that hold some of the head are written; the other weights are linked."""
        from safetensors.torch import load_file

        repository = export.target.repository()
        changed = weight_files(repository, _HEAD)
        folder.mkdir(parents=True)
        for file in filter(Path.is_file, repository.folder().iterdir()):
            if file in changed:
                tensors = load_file(file)
                for name in filter(_HEAD.fullmatch, list(tensors)):
                    tensors[name] = _as_saved(name, export.weights).to(
                        tensors[name].dtype, copy=True
                    )
                save_weights(folder, tensors, file.name)
            elif file.suffix == ".safetensors":
                link_file(file, folder / file.name)
            elif file.suffix in BESIDE_WEIGHTS and file.name != FILE:
                copyfile(file, folder / file.name)
        write_about(folder, export.header.about)
