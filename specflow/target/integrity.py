"""Refuse a checkpoint that Transformers loads into another model than the one that was saved."""

import re
from typing import Any

from specflow.base.errors import UserError
from specflow.target.finite import is_finite
from specflow.target.tensors import UNUSED

_LAYER_INDEX = re.compile(r"\blayers\.(\d+)\.")


def check_loaded(name: str | None, model: Any, report: dict[str, Any]) -> None:
    """Check the result of `from_pretrained`, with `output_loading_info`. It reads each weight once.

    Transformers only logs these faults. It fills a gap with random values, and skips a tensor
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
    if missing := report["missing_keys"]:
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
