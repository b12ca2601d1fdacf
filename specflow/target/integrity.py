"""Refuse weights that are not finite, or that load as another model. Imports no torch."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
_LAYER_INDEX = re.compile(r"\blayers\.(\d+)\.")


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
        if not record.exists():
            _check_file(repository.name, path)
            with suppress(OSError):
                write_json(record, True)


def _check_file(source: str, path: Path) -> None:
    """Look at the bits, since NumPy has neither bfloat16 nor 8-bit floats."""
    import numpy as np

    with open_weights(path, "numpy") as checked:  # which validates the header
        names = checked.keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name in names:
            if header[name]["dtype"] not in _FLOAT_TYPES or UNUSED.fullmatch(name):
                continue
            size, bits = _FLOAT_TYPES[header[name]["dtype"]]
            start, end = header[name]["data_offsets"]
            file.seek(data_start + start)
            for offset in range(start, end, _BLOCK_BYTES):
                values = np.frombuffer(file.read(min(_BLOCK_BYTES, end - offset)), f"<u{size}")
                if (values & bits).max() == bits:
                    raise _not_finite(source, name)


def _not_finite(source: str, tensor_name: str) -> UserError:
    return UserError(
        f"{source} is damaged: {tensor_name} is not finite. Copy or export it again or, if its "
        "training diverged, use an earlier checkpoint."
    )


def check_loaded(name: str | None, model: Any, report: dict[str, Any]) -> None:
    """Check the result of `from_pretrained`, with `output_loading_info`. It reads each weight once.

    Transformers only logs these errors. It fills a gap with random values, and skips a tensor
    that it has no place for, such as the scale of a quantised weight.
    """
    config = model.config.get_text_config()
    ignored = [key for key in report["unexpected_keys"] if not _is_harmless(key, config)]
    if ignored:
        raise UserError(
            f"{name} has {len(ignored)} tensors that loading would ignore, such as {min(ignored)}. "
            "Check that config.json belongs to these weights, and names their quantisation if "
            "they have one."
        )
    missing = report["missing_keys"]
    if missing:
        raise UserError(
            f"{name} lacks {len(missing)} tensors, such as {min(missing)}. "
            "Download or copy the target again."
        )
    if report["mismatched_keys"]:
        key, saved, expected = min(report["mismatched_keys"])
        raise UserError(
            f"{name}: {key} has the shape {list(saved)}, and config.json calls for "
            f"{list(expected)}. Check that config.json belongs to these weights."
        )
    check_finite(name, model)


def _is_harmless(key: str, config: Any) -> bool:
    """Transformers has left those that the model's class declares ignorable out already."""
    if UNUSED.fullmatch(key):
        return True
    # DeepSeek and GLM number their MTP layers on from the last decoder layer.
    layer = _LAYER_INDEX.search(key)
    mtp_layers = getattr(config, "num_nextn_predict_layers", None) or 0
    return bool(layer and mtp_layers and 0 <= int(layer[1]) - config.num_hidden_layers < mtp_layers)


def check_finite(name: str | None, model: Any) -> None:
    """Check the weights in the dtype that they were loaded in, which they may overflow."""
    for key, weight in model.named_parameters():
        if not (weight.is_meta or UNUSED.fullmatch(key) or is_finite(weight)):
            dtype = str(weight.dtype).removeprefix("torch.")
            too_large = ", or set target.dtype=bfloat16" if dtype == "float16" else ""
            raise UserError(
                f"{name}: {key} is not finite in {dtype}. "
                f"Download or save the target again{too_large}."
            )
