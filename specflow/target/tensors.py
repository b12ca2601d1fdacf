"""Find some of a model's tensors, and download or read only the files that hold them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.base.hub import WEIGHTS_INDEX, Repository

if TYPE_CHECKING:
    from torch import Tensor

# Multimodal checkpoints put `language_model.` before or after `model.`.
_TEXT_MODEL = r"(language_model\.)?model\.(language_model\.)?"
NAMES = {  # the patterns of the tensors that drafts share with the target
    "embed_tokens": re.compile(rf"{_TEXT_MODEL}embed_tokens\.weight"),
    "norm": re.compile(rf"{_TEXT_MODEL}norm\.weight"),
    "lm_head": re.compile(r"(language_model\.)?lm_head\.weight"),
}
# Tensors that the text model's outputs do not depend on.
UNUSED = re.compile(
    r"(.+\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_?modal_projector)\..+"
    r"|.+\.(inv_freq|cos_cached|sin_cached|masked_bias)"  # buffers that older releases saved
    r"|.+\.(k|v|kv|q|prob)_(scale|zero_point)"  # for an engine's quantised KV cache
    r"|(.+\.)?(mtp|mtp_layers|mtp_block)\..+"
)


@contextmanager
def open_weights(path: Path, framework: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def tensor_names(repository: Repository) -> list[str]:
    """The names of all of a model's tensors, as they are saved."""
    file_by_tensor = repository.read(WEIGHTS_INDEX).get("weight_map")
    if file_by_tensor:
        return list(file_by_tensor)
    (path,) = weight_files(repository, re.compile(".*"))
    with open_weights(path, "numpy") as file:
        return list(file.keys())


def weight_files(repository: Repository, pattern: re.Pattern[str]) -> list[Path]:
    """The weight files that hold a tensor whose name matches `pattern`."""
    file_by_tensor = repository.read(WEIGHTS_INDEX).get("weight_map")
    if file_by_tensor:
        matches = filter(pattern.fullmatch, file_by_tensor)
        file_names = sorted({file_by_tensor[name] for name in matches})
    else:
        file_names = ["model.safetensors"]

    paths = []
    for name in file_names:
        path = repository.file(name)
        if path is None:
            raise UserError(f"{repository.name} lacks {name}. Download or copy it again.")
        with open_weights(path, "numpy") as file:  # "pt" would import torch
            if any(map(pattern.fullmatch, file.keys())):
                paths.append(path)
    return paths


def find_tensors(repository: Repository, pattern: re.Pattern[str]) -> dict[str, "Tensor"]:
    """The tensors whose names match `pattern`, by name."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(repository, pattern):
        with open_weights(path, "pt") as file:
            for name in filter(pattern.fullmatch, file.keys()):
                tensors[name] = file.get_tensor(name).clone()
    return tensors
