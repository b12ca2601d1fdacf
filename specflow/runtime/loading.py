"""Load the target's weights into a Transformers model."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import Mxfp4Config

from specflow.base.errors import UserError, first_line
from specflow.target.anatomy import auto_class
from specflow.target.checks import check_transformers
from specflow.target.config import Target
from specflow.target.integrity import check_loaded


def load_model(target: Target, device: torch.device | None) -> Any:
    """The target as a frozen Transformers model. Quantised weights become plain ones."""
    check_transformers(target, "generate.backend=vllm and engine=vllm")
    options = {
        "dtype": target.compute_dtype(),
        "device_map": device or target.device_map or ("cuda" if target.on_gpu() else "cpu"),
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # so that they are in the report, which is checked
        # Newer Transformers would swap in layers from the hub's kernel repositories.
        "use_kernels": False,
    }
    load = _load_files if target.quantisation() in (None, "mxfp4") else _load_dequantised
    try:
        model, report = load(target, options)
    except (OSError, SafetensorError, ImportError, ValueError) as error:
        raise UserError(f"Transformers cannot load {target.path}: {first_line(error)}") from error
    except RuntimeError as error:
        if "automatic conversion" not in str(error):
            raise
        raise UserError(
            f"Transformers cannot put together some of {target.path}'s tensors, such as those of "
            "its experts. One may be missing or misshapen; its report in the log says which."
        ) from error
    check_loaded(target.path, model, report)
    return model.eval().requires_grad_(False)


def _load_files(target: Target, options: dict[str, Any]) -> Any:
    config = target.full_config()
    options = options | target.loading_options()
    if target.quantisation() == "mxfp4":  # its kernels need particular GPUs
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    if target.shape().family.runs_as:
        options["config"] = config
    return auto_class(config).from_pretrained(target.path, **options)


def _load_dequantised(target: Target, options: dict[str, Any]) -> Any:
    from specflow.runtime.dequantising import plain_weights

    config = target.full_config()
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if options["dtype"] == "auto":
        options = options | {"dtype": target.saved_dtype()}
    with torch.device("meta"):  # an auto class cannot find a model's own code without its path
        empty = auto_class(config).from_config(config, trust_remote_code=target.trust_remote_code)
    weights = plain_weights(target.repository())
    return type(empty).from_pretrained(None, config=empty.config, state_dict=weights, **options)
