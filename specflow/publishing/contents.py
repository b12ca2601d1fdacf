"""Copies a draft or a merged target out of the store, checked in full and with nothing private."""

import json
import shutil
from pathlib import Path

from specflow.base.checksums import checksum
from specflow.base.errors import UserError
from specflow.base.files import read_json, write_json
from specflow.flow.manifest import read_manifest
from specflow.formats.about import ABOUT_FILE
from specflow.publishing.anonymising import DOTTED, WORD, Anonymiser
from specflow.target.model_files import CONFIG_FILES, WEIGHTS_INDEX, companion_names, weight_names

_CONFIGS = {*CONFIG_FILES, WEIGHTS_INDEX, ABOUT_FILE}


def copy_export(exported: Path, destination: Path) -> None:
    """Copy the files that `convert` wrote into one of its subfolders, and no later ones."""
    names = {
        name.removeprefix(f"{exported.name}/"): recorded
        for name, recorded in _recorded(exported).items()
        if name.startswith(f"{exported.name}/")
    }
    _copy_checked(exported, destination, names)


def copy_merged(merged: Path, destination: Path) -> None:
    recorded, names = _recorded(merged), [*weight_names(merged), *companion_names(merged)]
    _copy_checked(merged, destination, {name: recorded.get(name) for name in names})


def _recorded(subfolder: Path) -> dict[str, str | None]:
    return dict((read_manifest(subfolder.parent) or {}).get("checksums", {}))


def _copy_checked(source: Path, destination: Path, checksums: dict[str, str | None]) -> None:
    """It is the copies that are checked, so a fault in writing them is found too."""
    for name, recorded in checksums.items():
        copy = destination / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, copy)
        if checksum(copy, copy.stat().st_size) != recorded:
            raise UserError(
                f"{source / name} does not match a checksum of the whole file in the store. Unpin "
                f"and prune {source.parent.name} with `specflow store`, and run this again."
            )


def anonymise(folder: Path, anonymiser: Anonymiser, is_whole_model: bool) -> None:
    """Remove what is private from the configs and from the headers of the weights.

    A draft's own config has only its architecture's fields, whose text may be a class's name.
    """
    for file in folder.rglob("*"):
        if file.suffix == ".safetensors":
            _clear_metadata(file)
        elif file.name in _CONFIGS:
            has_names = "quant" in file.name or (file.name == "config.json" and not is_whole_model)
            values = read_json(file)
            public = anonymiser.public(values, DOTTED if has_names else WORD)
            if public != values:
                write_json(file, public)


def _clear_metadata(file: Path) -> None:
    """A trainer may note anything there. Padding keeps the header's length, so no tensor moves."""
    with file.open("r+b") as weights:
        length = int.from_bytes(weights.read(8), "little")
        header = json.loads(weights.read(length))
        metadata = header.get("__metadata__") or {}
        if metadata.keys() - {"format"}:
            header["__metadata__"] = {"format": "pt"} if "format" in metadata else {}
            text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
            weights.seek(8)
            weights.write(text.encode().ljust(length))
