"""specflow's own format holds any algorithm, with nothing translated. `train` writes it."""

from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.formats.checkpoint import DraftHeader, save_weights
from specflow.formats.declared import check_declared, read
from specflow.formats.format import Export, Format

_FORMAT_VERSION = 1
# `Algorithm.header` checks the keys of the architecture.
_KEYS = read("specflow_format algorithm architecture about")


def read_header(config: dict[str, Any], repository: Repository) -> DraftHeader:
    if config["specflow_format"] > _FORMAT_VERSION:
        raise UserError(f"{repository.name} is from a newer specflow. Upgrade to read it.")
    check_declared(repository, config, _KEYS)
    return DraftHeader(config["algorithm"], config["architecture"], config["about"])


class NativeFormat(Format):
    name = "specflow"

    def write(self, folder: Path, export: Export) -> None:
        save_weights(folder, export.weights)
        config = {
            "specflow_format": _FORMAT_VERSION,
            "algorithm": export.header.algorithm,
            "architecture": export.header.architecture,
            "about": export.header.about,
        }
        write_json(folder / "config.json", config)
