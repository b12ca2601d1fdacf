"""Exports a target and its draft as OpenVINO IR, for OpenVINO GenAI. Imports no torch.

`models.py` builds torch modules of both, and `tracing.py` turns each into a stateful model.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import content_digest, link_file, read_json
from specflow.flow.store import build_once
from specflow.formats.block_options import vllm_only_options
from specflow.formats.checkpoint import DraftHeader
from specflow.formats.format import Export, Format, OpenVinoWeights
from specflow.formats.layers import beyond_plain_eagle3
from specflow.target.config import Target

TARGET, DRAFT = "target", "draft"  # the export's subfolders
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
_TARGET_EXPORT_VERSION = 1  # raise it when the same target comes to give another IR
_TOKENIZER_FILES = [
    "openvino_tokenizer.xml",
    "openvino_tokenizer.bin",
    "openvino_detokenizer.xml",
    "openvino_detokenizer.bin",
]


def _require_packages() -> None:
    if not all(map(find_spec, ("openvino", "openvino_tokenizers", "nncf"))):
        raise UserError("Exporting needs OpenVINO. Install specflow's 'openvino' extra.")


def _users_export(target: Target) -> Path | None:
    """The checked folder at `target.openvino_path`, if that is set."""
    if not target.openvino_path:
        return None
    folder = Path(target.openvino_path).expanduser().absolute()
    for name in ["openvino_model.xml", "openvino_model.bin", *_TOKENIZER_FILES]:
        if not (folder / name).is_file():
            raise UserError(
                f"target.openvino_path: {folder} has no {name}. Give the folder that "
                "`optimum-cli export openvino` wrote, with its tokenizer."
            )
    return folder


def target_identity(target: Target) -> str | None:
    """A digest of the user's own export of the target, for cache keys."""
    folder = _users_export(target)
    return content_digest(folder) if folder else None


def check_target(target: Target) -> None:
    """Raise `UserError` unless the user's export is of this target, or specflow can export it."""
    shape, config = target.shape(), target.read_file("config.json")
    folder = _users_export(target)
    if folder:
        config_file = folder / "config.json"
        ir_config = read_json(config_file) if config_file.is_file() else {}
        for name in ("hidden_size", "num_hidden_layers", "vocab_size"):
            if name in ir_config and ir_config[name] != config.get(name):
                raise UserError(
                    f"target.openvino_path: {folder} has {name} {ir_config[name]}, and "
                    f"{target.path} has {config.get(name)}. Give the export of that target."
                )
        return
    _require_packages()
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    unsupported = {
        f"of the family {shape.model_type}": not shape.family.exports_to_openvino,
        "with a sliding window": has_window,
        "with dynamic RoPE": rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"),
        "that is quantised": target.quantisation(),
    }
    for trait, is_present in unsupported.items():
        if is_present:
            raise UserError(
                f"specflow does not export a model {trait} to OpenVINO. Export {target.path} with "
                "optimum-intel, and set target.openvino_path."
            )


@contextmanager
def exported(target: Target, weights: OpenVinoWeights, store: Path) -> Iterator[Path]:
    """Yield the folder of an LLM's IR: the user's, or one that is exported once for each store."""

    def export(folder: Path) -> None:
        os.environ.update(NO_TELEMETRY)
        from specflow.formats.openvino.models import write_target

        write_target(folder, target, weights)

    folder = _users_export(target)
    if folder:
        yield folder
    else:
        key: Any = ["openvino", _TARGET_EXPORT_VERSION, target.repository().identity(), weights]
        with build_once(store, "exports", key, export) as folder:
            yield folder


class OpenVinoFormat(Format):
    name = "openvino"

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        _require_packages()
        check_target(target)
        if header.algorithm == "dflash":
            features = ["draft.sliding_window"] if header.architecture["windows"] else []
            features += vllm_only_options(header.architecture)
        else:
            features = beyond_plain_eagle3(header, supported=["norm_before_residual"])
        if 0 in header.architecture["layer_ids"]:  # GenAI names states as the outputs of layers
            features.append("0 among draft.layer_ids")
        return features

    def write(self, folder: Path, export: Export) -> None:
        os.environ.update(NO_TELEMETRY)
        from specflow.formats.openvino.models import write_draft

        with exported(export.target, export.settings.openvino_weights, export.store) as target_ir:
            write_draft(folder / DRAFT, export)
            for file in target_ir.iterdir():
                if file.name in [*_TOKENIZER_FILES, "generation_config.json"]:
                    link_file(file, folder / DRAFT / file.name)
                if not export.target.openvino_path:  # the user's own export stays where it is
                    link_file(file, folder / TARGET / file.name)
