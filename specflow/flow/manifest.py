"""Write and read a folder's `manifest.json`.

A manifest has a checksum of its own and a spare copy, since days of work hang on this one file.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from specflow.base.errors import UserError
from specflow.base.files import digest, read_json, write_json

FORMAT = 2  # of the store. Format 1 has other keys, and `store migrate` carries it over
MANIFEST = "manifest.json"
SPARE_MANIFEST = ".manifest.json"


class Recipe(BaseModel):
    """All that it takes to repeat a run, without its experiment file or its environment."""

    folder: str  # the working folder, at which relative paths start
    config: dict[str, Any]  # with interpolations filled in, and hub revisions fixed


class Provenance(BaseModel):
    """How an artifact was made."""

    stage: str  # its name in the pipeline
    subject: dict[str, str]  # its target, data and draft, in a few words each
    settings: dict[str, Any]  # the stage's, keyed or not
    identity: dict[str, Any]  # what went into the key, beside the code and the inputs
    code: list[Any]  # the stage's version, and the hashes of a plug-in's source files
    recipe: Recipe


def provenance_of(manifest: dict[str, Any]) -> Provenance | None:
    """Shared folders have none, and nor have the artifacts of the first release."""
    record = manifest.get("provenance")
    return Provenance.model_validate(record) if record else None


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    manifest = json.loads(json.dumps(manifest, default=str))  # as it will be read back
    for name in (SPARE_MANIFEST, MANIFEST):
        write_json(folder / name, manifest | {"checksum": _checksum(manifest)})


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest or else its spare copy, or None if both are missing or damaged."""
    if manifest := _read_whole(folder / MANIFEST) or _read_whole(folder / SPARE_MANIFEST):
        return manifest
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        unknown = read_json(folder / MANIFEST)
        if unknown["format"] > FORMAT:
            raise UserError(f"{folder} is from a newer specflow. Upgrade, or set another store.")
    return None


def read_metrics(folder: Path) -> dict[str, Any]:
    """Return an artifact's metrics. Their paths lead into the store even if that has been moved."""
    manifest = read_manifest(folder)
    if manifest is None:
        raise UserError(f"Another process removed {folder}. Run the same command again.")
    store = str(folder.parent.parent)
    return dict(replace_folder(manifest["metrics"], manifest.get("store", store), store))


def replace_folder(value: Any, old: str, new: str) -> Any:
    """Change how paths begin, in all the strings of plain data, and in those of JSON inside it."""
    if isinstance(value, dict):
        return {name: replace_folder(item, old, new) for name, item in value.items()}
    if isinstance(value, list):
        return [replace_folder(item, old, new) for item in value]
    if not isinstance(value, str):
        return value
    if f"{value}/".startswith(f"{old}/"):
        return new + value.removeprefix(old)
    pattern = rf"(?<![\w/.]){re.escape(_as_in_json(old))}(?![\w.-])"
    return re.sub(pattern, lambda _: _as_in_json(new), value)


def stored_folders_in(value: Any, store: Path) -> list[Path]:
    """Return the folders of the store that the strings of plain data name."""
    # JSON inside a string is escaped twice.
    text = json.dumps(value).replace("\\", "")
    prefix = _as_in_json(str(store)).replace("\\", "")
    names = re.findall(rf"{re.escape(prefix)}/(\w+/[0-9a-f]{{20}})", text)
    return [store / name for name in names]


def _as_in_json(text: str) -> str:
    return json.dumps(text)[1:-1]


def restore_manifest(folder: Path) -> bool:
    """Replace a damaged manifest with its spare copy. Return whether that was needed."""
    if _read_whole(folder / MANIFEST) or not (spare := _read_whole(folder / SPARE_MANIFEST)):
        return False
    with suppress(OSError):  # a store that is read-only can still be read
        write_json(folder / MANIFEST, spare)
    return True


def _read_whole(path: Path) -> dict[str, Any] | None:
    try:
        manifest = read_json(path)
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") not in (1, FORMAT):
        return None
    is_unchecked = manifest["format"] == 1 and "checksum" not in manifest
    return manifest if is_unchecked or manifest.get("checksum") == _checksum(manifest) else None


def _checksum(manifest: dict[str, Any]) -> str:
    """Hash all that a run relies on. The libraries' versions are only there to be looked up."""
    relied_on = {name: manifest[name] for name in manifest.keys() - {"checksum", "versions"}}
    return digest(relied_on)[:20]
