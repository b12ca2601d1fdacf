"""The settings of drafts that are new decoder layers of the target's size. Imports no torch."""

from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from specflow.base.errors import UserError
from specflow.drafts.config import Algorithm
from specflow.drafts.sizes import llama_sizes
from specflow.target.config import Target

COPYING_EXAMPLE_TOKENS = 98304  # for `copy_range`; on 16k, a fit does more harm than good


class LayeredAlgorithm(Algorithm):
    """An algorithm whose draft is new decoder layers, with the target's width and heads."""

    served_format = "speculators"

    num_layers: int = Field(default=1, ge=1, le=16)
    intermediate_size: PositiveInt | None = None  # null: the target's
    sliding_window: int | None = Field(default=None, ge=2)
    scale_inputs: bool = True  # divide each channel of the target's states by its RMS
    copy_range: int | None = Field(default=None, ge=16, le=32768)  # tokens; see each copying.py

    def options(self, target_config: Any) -> dict[str, Any]:
        sizes = llama_sizes(target_config)
        if self.copy_range:
            # The frequency after the fastest quarter then turns half a radian within the range.
            frequencies = sizes["head_dim"] // 2
            theta = (2.0 * self.copy_range) ** (frequencies / max(frequencies // 4, 1))
            sizes["rope_parameters"]["rope_theta"] = theta
        return sizes | {
            "num_hidden_layers": self.num_layers,
            "windows": [self.sliding_window] * self.num_layers if self.sliding_window else None,
            "intermediate_size": self.intermediate_size or sizes["intermediate_size"],
        }

    def vllm_config(self, folder: Path | None) -> dict[str, Any] | None:
        if self.served_format == "specflow":  # a subclass with weights that vLLM does not know
            return None
        return {"method": self.name, "model": str(folder)}


class MaskTokenAlgorithm(LayeredAlgorithm):
    """An algorithm whose draft reads mask tokens. Its `shape` derives from `Masked`."""

    # null: the target's last token, which is padding, reserved or at least rare
    mask_token_id: NonNegativeInt | None = None

    def check(self, target: Target) -> None:
        super().check(target)
        vocab_size = target.shape().vocab_size
        if self.mask_token_id is not None and self.mask_token_id >= vocab_size:
            raise UserError(
                f"draft.mask_token_id={self.mask_token_id} is past the target's {vocab_size} "
                "tokens. Lower it, or leave it null."
            )

    def options(self, target_config: Any) -> dict[str, Any]:
        token = target_config.vocab_size - 1 if self.mask_token_id is None else self.mask_token_id
        return super().options(target_config) | {"mask_token_id": token}
