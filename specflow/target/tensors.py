"""Find some of a model's tensors, and download or read only the files that hold them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository

if TYPE_CHECKING:
    from torch import Tensor

_TEXT_MODEL = r"(language_model\.)?model\.(language_model\.)?"
NAMES = {
    "embed_tokens": re.compile(rf"{_TEXT_MODEL}embed_tokens\.weight"),
    "norm": re.compile(rf"{_TEXT_MODEL}norm\.weight"),
    "lm_head": re.compile(r"(language_model\.)?lm_head\.weight"),
}


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def weight_files(repository: Repository, pattern: re.Pattern[str]) -> list[Path]:
    """Those with a tensor whose name matches."""
    index = repository.read("model.safetensors.index.json").get("weight_map")
    names = {index[key] for key in filter(pattern.fullmatch, index)} if index else None
    found = []
    for name in ["model.safetensors"] if names is None else sorted(names):
        if (path := repository.file(name)) is None:
            raise UserError(f"{repository.name} lacks {name}. Download or copy it again.")
        with _opened(path, "numpy") as file:
            found += [path] * any(map(pattern.fullmatch, file.keys()))
    return found


def find_tensors(repository: Repository, pattern: re.Pattern[str]) -> dict[str, "Tensor"]:
    found: dict[str, Tensor] = {}
    for path in weight_files(repository, pattern):
        with _opened(path, "pt") as file:
            names = filter(pattern.fullmatch, file.keys())
            found |= {name: file.get_tensor(name).clone() for name in names}
    return found
