"""Checks that a draft differs from the one in service in nothing but the values of its weights."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import FILE_LIST, Repository
from specflow.base.settings import flatten_keys, parse
from specflow.drafts.builtin import identify_draft
from specflow.drafts.config import Method
from specflow.formats import read_header
from specflow.formats.block_options import MASK_FILE
from specflow.formats.checkpoint import ABOUT_FILE, WEIGHTS_FILE, DraftHeader
from specflow.formats.layers import engine_default_layers

_MAX_DIFFERENCES_SHOWN = 4

Summary = dict[str, Any]  # of a checkpoint, as the server's workers give it


def check_fit(drafts: dict[str, Any], target_layers: int) -> None:
    """Refuse a staged draft whose options or tensor shapes are not those of the served one."""
    served, staged = (
        _architecture(drafts[role], target_layers) | _shapes(drafts[role], drafts["shared"])
        for role in ("served", "staged")
    )
    differences = [
        f"{name} is {staged.get(name, 'missing')}, and not {served.get(name, 'absent')}"
        for name in served | staged
        if served.get(name) != staged.get(name)
    ]
    if differences:
        raise UserError(
            f"{drafts['staged']['name']} does not fit the draft in service: "
            f"{'; '.join(differences[:_MAX_DIFFERENCES_SHOWN])}. Only weights can be swapped, so "
            "restart the server with this draft."
        )


def _shapes(summary: Summary, shared: list[str]) -> dict[str, list[int]]:
    """The shapes of the tensors that vLLM loads, under the same names in every layout."""
    return {
        name.replace("midlayer.", "layers.0."): shape
        for name, shape in summary["shapes"].items()
        if name not in (*shared, "t2d") and not name.startswith("verifier_")
    }


def _architecture(summary: Summary, target_layers: int) -> dict[str, Any]:
    """Read a config as specflow does, so that two tools' spellings of one network compare equal."""
    method, header = read_summary(summary)
    saved, shape = header.architecture, method.trained().shape
    saved["layer_ids"] = saved.get("layer_ids") or engine_default_layers(target_layers)
    fields = parse(shape, {name: saved[name] for name in shape.model_fields if name in saved})
    architecture = fields.model_dump(exclude={"max_position_embeddings"})
    # An import folds some options into the weights, and the server takes the weights as they are.
    return {"the algorithm": method.name} | header.folded | flatten_keys(architecture)


def read_summary(summary: Summary) -> tuple[Method, DraftHeader]:
    """Import a draft's config beside empty files with the names of its own.

    So a swap refuses every key and file that an import does.
    """
    name, config = summary["name"], summary["config"]
    if MASK_FILE in summary["files"]:
        raise UserError(
            f"{name} has {MASK_FILE}, which a swap does not carry. Restart the server with the "
            "new draft."
        )
    # vLLM has read its first draft from all the shards, whose tensors are compared too.
    is_sharded = WEIGHTS_FILE not in summary["files"]
    files = [
        file for file in summary["files"] if not (is_sharded and file.endswith(".safetensors"))
    ]
    with TemporaryDirectory() as folder:
        for file in {*files, WEIGHTS_FILE} - {ABOUT_FILE, FILE_LIST}:  # which would be read
            Path(folder, Path(file).name).touch()
        write_json(Path(folder) / "config.json", config)
        try:
            method, _ = identify_draft(folder, "--draft")
        except UserError as error:
            raise UserError(str(error).replace(folder, name)) from None
        if not method.is_trained or "specflow_format" in config:
            raise UserError(
                f"{name} is no draft that vLLM loads. Give a published folder, or the "
                "speculators folder of a convert stage."
            )
        return method, read_header(Repository(folder))
