"""Refuse weights that hold a NaN or an infinity, in memory or on disk. Imports no torch."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from specflow.base.errors import UserError
from specflow.base.files import file_digest, user_cache, write_json
from specflow.base.hub import Repository
from specflow.target.tensors import UNUSED, open_weights

if TYPE_CHECKING:
    from torch import Tensor

# For each float type of safetensors, its size in bytes and the bits that are all set in a value
# that is not finite.
_FLOAT_TYPES = {
    "F64": (8, 0x7FF0 << 48),
    "F32": (4, 0x7F80 << 16),
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F8_E5M2": (1, 0x7C),
    "F8_E4M3": (1, 0x7F),
}
_BLOCK_BYTES = 4 << 20


def is_finite(tensor: "Tensor") -> bool:
    """The extremes show any NaN or infinity, and take no memory to find."""
    if not (tensor.numel() and tensor.is_floating_point()):
        return True
    if tensor.element_size() == 1:  # torch cannot compare 8-bit floats
        tensor = tensor.bfloat16()
    return all(extreme.isfinite() for extreme in tensor.detach().aminmax())


def check_tensors(source: str, tensors: dict[str, "Tensor"]) -> None:
    for name, tensor in tensors.items():
        if not is_finite(tensor):
            raise _not_finite(source, name)


def check_files(repository: Repository) -> None:
    """Check a whole LLM without loading it. A file that has passed is not read again."""
    for path in filter(None, map(repository.file, repository.weight_file_names())):
        record = user_cache() / "finite" / file_digest(path)
        if record.exists():
            continue
        for name in _tensors_that_are_not_finite(path):
            if not UNUSED.fullmatch(name):
                raise _not_finite(repository.name, name)
        with suppress(OSError):
            write_json(record, True)


def _tensors_that_are_not_finite(path: Path) -> Iterator[str]:
    """Look at the bits, since NumPy has neither bfloat16 nor 8-bit floats."""
    import numpy as np

    with open_weights(path, "numpy") as checked:  # which validates the header
        names = checked.keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name in names:
            if header[name]["dtype"] not in _FLOAT_TYPES:
                continue
            size, bits = _FLOAT_TYPES[header[name]["dtype"]]
            start, end = header[name]["data_offsets"]
            file.seek(data_start + start)
            for offset in range(start, end, _BLOCK_BYTES):
                values = np.frombuffer(file.read(min(_BLOCK_BYTES, end - offset)), f"<u{size}")
                if (values & bits).max() == bits:
                    yield name
                    break


def _not_finite(source: str, tensor_name: str) -> UserError:
    return UserError(
        f"{source} is damaged: {tensor_name} is not finite. Copy or export it again or, if its "
        "training diverged, use an earlier checkpoint."
    )
