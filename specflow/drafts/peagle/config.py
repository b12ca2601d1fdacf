"""P-EAGLE's settings, and the sizes that its checkpoints record. Imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from specflow.drafts.architecture import Architecture, Masked
from specflow.drafts.eagle3.config import NORM_FLAGS, Eagle3Architecture, Eagle3Network
from specflow.drafts.layered import MaskTokenAlgorithm

if TYPE_CHECKING:
    from specflow.drafts.draft import Draft


class PEagleArchitecture(Eagle3Architecture, Masked):
    norm_before_residual: bool = False
    fc_norm: Literal[False] = False  # vLLM would ignore it


class PEagle(MaskTokenAlgorithm, Eagle3Network):
    """The settings of `draft=peagle`."""

    name = "peagle"
    shape: ClassVar[type[Architecture]] = PEagleArchitecture

    depths: int = Field(default=8, ge=2, le=32)  # the most guesses in a run
    # Depth d trains on max(depth_share ** d, min_depth_share) of the starts.
    depth_share: float = Field(default=0.7, gt=0, le=1)
    min_depth_share: float = Field(default=0.2, ge=0, le=1)

    def depth_shares(self) -> list[float]:
        return [max(self.depth_share**depth, self.min_depth_share) for depth in range(self.depths)]

    def options(self, target_config: Any) -> dict[str, Any]:
        return super().options(target_config) | {
            "norm_before_residual": self.norm_before_residual,
            "norm_before_fc": self.norm_before_fc,
        }

    def build(self, architecture: dict[str, Any]) -> "Draft":
        from specflow.drafts.peagle.model import PEagleDraft

        return PEagleDraft(PEagleArchitecture(**architecture), self)

    def speculators_config(self, architecture: dict[str, Any]) -> dict[str, Any]:
        return {
            "architectures": ["PEagleDraftModel"],
            "eagle_aux_hidden_state_layer_ids": architecture["layer_ids"],
            **{key: architecture[key] for key in (*NORM_FLAGS, "mask_token_id")},
        }

    def vllm_config(self, folder: Path | None) -> dict[str, Any]:
        return {"method": "eagle3", "model": str(folder), "parallel_drafting": True}
