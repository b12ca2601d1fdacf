"""OpenVINO IR of a target and its EAGLE-3 draft, for GenAI's pipeline. Imports no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import content_digest, link_file, read_json
from specflow.drafts.checkpoints import DraftHeader
from specflow.flow.store import made_once
from specflow.formats.config import OpenVinoWeights
from specflow.formats.format import Export, Format
from specflow.formats.layers import beyond_plain_eagle3, first_layer_read
from specflow.target.config import Target

TARGET, DRAFT = "target", "draft"
QUIET = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
_VERSION = 1  # of the target's export
_TOKENIZER = [f"openvino_{p}tokenizer.{kind}" for p in ("", "de") for kind in ("xml", "bin")]


def _require_packages() -> None:
    if not all(map(find_spec, ("openvino", "openvino_tokenizers", "nncf"))):
        raise UserError("Exporting needs OpenVINO. Install specflow's 'openvino' extra.")


def _given(target: Target) -> Path | None:
    if not target.openvino_path:
        return None
    folder = Path(target.openvino_path).expanduser().absolute()
    for name in ["openvino_model.xml", "openvino_model.bin", *_TOKENIZER]:
        if not (folder / name).is_file():
            raise UserError(
                f"target.openvino_path: {folder} has no {name}. Give the folder that "
                "`optimum-cli export openvino` wrote, with its tokenizer."
            )
    return folder


def target_identity(target: Target) -> str | None:
    folder = _given(target)
    return content_digest(folder) if folder else None


def check_target(target: Target) -> None:
    """That it has been exported, or can be."""
    shape, config = target.shape(), target.read_file("config.json")
    if folder := _given(target):
        theirs = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
        for name in ("hidden_size", "num_hidden_layers", "vocab_size"):
            if theirs.get(name, config.get(name)) != config.get(name):
                raise UserError(
                    f"target.openvino_path: {folder} has {name} {theirs[name]}, and {target.path} "
                    f"has {config.get(name)}. Give the export of that target."
                )
        return
    _require_packages()
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    beyond = {
        f"of the family {shape.model_type}": not shape.family.exports_to_openvino,
        "with a sliding window": config.get("sliding_window")
        and config.get("use_sliding_window", 1),
        "with dynamic RoPE": rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"),
        "that is quantised": target.quantisation(),
    }
    if found := [trait for trait, present in beyond.items() if present]:
        raise UserError(
            f"specflow does not export a model {found[0]} to OpenVINO. Export {target.path} with "
            "optimum-intel, and set target.openvino_path."
        )


@contextmanager
def exported(target: Target, weights: OpenVinoWeights, store: Path) -> Iterator[Path]:
    """The target's IR: the user's, or one that all runs on this store share."""

    def export(folder: Path) -> None:
        os.environ.update(QUIET)
        from specflow.formats.openvino.models import write_target

        write_target(folder, target, weights)

    if folder := _given(target):
        yield folder
    else:
        key: Any = ["openvino", _VERSION, target.repository().identity(), weights]
        with made_once(store, "exports", key, export) as folder:
            yield folder


class OpenVinoFormat(Format):
    name = "openvino"

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        _require_packages()
        check_target(target)
        return beyond_plain_eagle3(header, "norm_before_residual") + first_layer_read(header)

    def write(self, folder: Path, export: Export) -> None:
        os.environ.update(QUIET)
        from specflow.formats.openvino.models import write_draft

        with exported(export.target, export.settings.openvino_weights, export.store) as source:
            write_draft(folder / DRAFT, export)
            for file in source.iterdir():
                if file.name in [*_TOKENIZER, "generation_config.json"]:
                    link_file(file, folder / DRAFT / file.name)
                if not export.target.openvino_path:
                    link_file(file, folder / TARGET / file.name)
