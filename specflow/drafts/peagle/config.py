"""P-EAGLE's settings, and the sizes that its checkpoints record. Imports no torch."""

from typing import Literal

from pydantic import Field

from specflow.drafts.config import DraftWork
from specflow.drafts.eagle3.config import Eagle3Architecture, Eagle3Network
from specflow.drafts.layered import Masked, MaskTokenAlgorithm


class PEagleArchitecture(Eagle3Architecture, Masked):
    norm_before_residual: bool = False
    fc_norm: Literal[False] = False  # engines would ignore it


class PEagle(MaskTokenAlgorithm, Eagle3Network):
    """The settings of `draft=peagle`."""

    name = "peagle"
    shape = PEagleArchitecture
    network = "specflow.drafts.peagle.model.PEagleDraft"

    depths: int = Field(default=8, ge=2, le=32)  # the most guesses in a run
    # Depth d trains on max(depth_share ** d, min_depth_share) of the starts.
    depth_share: float = Field(default=0.7, gt=0, le=1)
    min_depth_share: float = Field(default=0.2, ge=0, le=1)

    def depth_shares(self) -> list[float]:
        return [max(self.depth_share**depth, self.min_depth_share) for depth in range(self.depths)]

    def work(self) -> DraftWork:
        return super().work()._replace(is_parallel=True)
