"""What specflow knows of a draft, in a file beside another tool's config."""

from pathlib import Path
from typing import Any

from specflow.base.files import read_json, write_json
from specflow.base.hub import Repository

FORMAT = 1
FILE = "specflow.json"


def read_about(repository: Repository) -> dict[str, Any]:
    file = repository.file(FILE)
    return dict(read_json(file)["about"]) if file else {}


def write_about(folder: Path, about: dict[str, Any]) -> None:
    write_json(folder / FILE, {"format": FORMAT, "about": about})
