"""Load the target's weights into a Transformers model."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, Mxfp4Config

from specflow.base.errors import UserError, first_line
from specflow.target.config import Target


def load_model(target: Target, device: torch.device | None) -> Any:
    """The target as a frozen Transformers model."""
    options = target.loading_options()
    if target.quantisation() == "mxfp4":  # its kernels need particular GPUs
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    if target.shape().family.runs_as:
        options["config"] = target.text_config()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            target.path,
            dtype=target.compute_dtype(),
            device_map=device or target.device_map or ("cuda" if target.on_gpu() else "cpu"),
            attn_implementation="sdpa" if target.shape().recurrent else "specflow",
            output_loading_info=True,
            # Newer Transformers would swap in layers from the hub's kernel repositories.
            use_kernels=False,
            **options,
        )
    except (OSError, SafetensorError, ImportError, ValueError) as error:
        raise UserError(f"Transformers cannot load {target.path}: {first_line(error)}") from error
    # Transformers would go on with random values in their place.
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{target.path} lacks {len(missing)} tensors, such as {missing[0]}. "
            "Download or copy the target again."
        )
    return model.eval().requires_grad_(False)
