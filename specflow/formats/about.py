"""Keeps a draft's metadata (`DraftHeader.about`) in `specflow.json`, beside another tool's config.

That config has no keys for it, and this way it survives an export and a later import.
"""

from pathlib import Path
from typing import Any

from specflow.base.files import read_json, write_json
from specflow.base.hub import Repository

_FORMAT_VERSION = 1
ABOUT_FILE = "specflow.json"


def read_about(repository: Repository) -> dict[str, Any]:
    """The result is empty for a checkpoint that specflow did not write."""
    file = repository.file(ABOUT_FILE)
    return dict(read_json(file)["about"]) if file else {}


def write_about(folder: Path, about: dict[str, Any]) -> None:
    write_json(folder / ABOUT_FILE, {"format": _FORMAT_VERSION, "about": about})
