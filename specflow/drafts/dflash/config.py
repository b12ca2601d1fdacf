"""DFlash's settings. Imports no torch."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, field_validator

from specflow.drafts.architecture import Architecture, Layers, Masked
from specflow.drafts.config import DraftWork
from specflow.drafts.layered import MaskTokenAlgorithm

if TYPE_CHECKING:
    from specflow.drafts.draft import Draft


class DFlashArchitecture(Layers, Masked):
    model_type: str = "qwen3"
    block_size: int = Field(ge=2)
    sliding_window_non_causal: bool = False
    sample_from_anchor: Literal[False] = False

    @field_validator("model_type")
    @classmethod
    def _always_qwen3(cls, _: str) -> str:
        """speculators builds Qwen3's layers whatever its config names."""
        return "qwen3"

    def is_causal(self, layer: int) -> bool:
        """Within a block."""
        return bool(self.window(layer)) and not self.sliding_window_non_causal


class DFlash(MaskTokenAlgorithm):
    name = "dflash"
    shape: ClassVar[type[Architecture]] = DFlashArchitecture

    num_layers: int = Field(default=2, ge=1, le=16)
    block_size: int = Field(default=8, ge=2, le=64)  # the anchor, and its guesses
    anchor_share: float = Field(default=0.25, gt=0, le=1)  # of the reply tokens, in each epoch
    slot_weights: Literal["decay", "dpace"] = "decay"
    slot_decay: PositiveFloat = 4.0  # guess d weighs exp(-d / slot_decay)
    sliding_window_non_causal: bool = False

    def options(self, target_config: Any) -> dict[str, Any]:
        return super().options(target_config) | {
            "block_size": self.block_size,
            "sliding_window_non_causal": self.sliding_window_non_causal or not self.sliding_window,
        }

    def work(self) -> DraftWork:
        rows = self.anchor_share * self.block_size
        guesses = rows - self.anchor_share
        return DraftWork(self.num_layers, self.intermediate_size, rows=rows, guesses=guesses)

    def build(self, architecture: dict[str, Any]) -> "Draft":
        from specflow.drafts.dflash.model import DFlashDraft

        return DFlashDraft(DFlashArchitecture(**architecture), self)

    def speculators_config(self, architecture: dict[str, Any]) -> dict[str, Any]:
        # vLLM applies this key to every layer, so a draft with full attention has to say true.
        both_ways = architecture["sliding_window_non_causal"] or not architecture["windows"]
        return {
            "architectures": ["DFlashDraftModel"],
            "aux_hidden_state_layer_ids": architecture["layer_ids"],
            "sliding_window_non_causal": both_ways,
            **{key: architecture[key] for key in ("block_size", "mask_token_id")},
        }
