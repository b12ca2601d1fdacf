"""Write and read a folder's `manifest.json`.

A manifest has a checksum of its own and a spare copy, since days of work hang on this one file.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import digest, read_json, write_json

FORMAT = 1
MANIFEST = "manifest.json"
SPARE_MANIFEST = ".manifest.json"
# What an artifact's manifest has had in every version. A shared folder's has fewer.
_FIELDS = {"format": int, "stamp": str, "metrics": dict, "files": dict}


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
        if unknown["format"] > FORMAT and "versions" in unknown:  # which version 0.1 did not write
            raise UserError(f"{folder} is from a newer specflow. Upgrade, or set another store.")
    return None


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
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    if "checksum" in manifest:
        return manifest if manifest["checksum"] == _checksum(manifest) else None
    has_fields = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
    return manifest if has_fields or manifest.get("shared") else None


def _checksum(manifest: dict[str, Any]) -> str:
    """Hash all that a run relies on. The libraries' versions are only there to be looked up."""
    relied_on = {name: manifest[name] for name in manifest.keys() - {"checksum", "versions"}}
    return digest(relied_on)[:20]
