"""specflow's own format, which holds any algorithm. `train` writes it."""

from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.drafts.weights import save_weights
from specflow.formats.format import DraftHeader, Export
from specflow.target.config import Target

FORMAT = 1


def recognises(config: dict[str, Any]) -> bool:
    return "specflow_format" in config


def read_header(config: dict[str, Any], repository: Repository) -> DraftHeader:
    if config["specflow_format"] > FORMAT:
        raise UserError(f"{repository.name} is from a newer specflow. Upgrade to read it.")
    return DraftHeader(config["algorithm"], config["architecture"], config["about"])


def obstacles(header: DraftHeader, target: Target) -> list[str]:
    return []


def write(folder: Path, export: Export) -> None:
    save_weights(folder, export.weights)
    fields = {name: getattr(export.header, name) for name in ("algorithm", "architecture", "about")}
    write_json(folder / "config.json", {"specflow_format": FORMAT, **fields})
