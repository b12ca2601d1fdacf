"""Copies an exported draft without what is private: local paths, and the text of a grammar."""

import shutil
from pathlib import Path
from typing import Any

from specflow.base.files import read_json, write_json
from specflow.formats.about import ABOUT_FILE

# The files in which specflow or Transformers may have recorded a path.
_CONFIG_FILES = {ABOUT_FILE, "config.json", "tokenizer_config.json", "generation_config.json"}
_KEYS_OF_THE_TARGET = {"target", "name_or_path", "_name_or_path"}


def is_local_path(text: str) -> bool:
    """specflow records paths as absolute ones. A token such as "/think" is none."""
    return text.startswith("/") and (text.count("/") > 1 or Path(text).exists())


def copy_anonymised(source: Path, destination: Path, target_name: str) -> None:
    """Copy the files themselves, never links to them. The target is called `target_name`."""
    for file in filter(Path.is_file, source.iterdir()):
        if file.name in _CONFIG_FILES:
            write_json(destination / file.name, _anonymised(read_json(file), "", target_name))
        else:
            shutil.copyfile(file, destination / file.name)


def _anonymised(value: Any, key: str, target_name: str) -> Any:
    if isinstance(value, dict):
        names = [name for name in value if (key, name) != ("about", "grammar")]
        return {name: _anonymised(value[name], name, target_name) for name in names}
    if isinstance(value, list):
        return [_anonymised(item, key, target_name) for item in value]
    if isinstance(value, str) and key in _KEYS_OF_THE_TARGET:
        return target_name
    return Path(value).name if isinstance(value, str) and is_local_path(value) else value
