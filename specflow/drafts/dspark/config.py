"""DSpark's settings, and the sizes that its checkpoints record. Imports no torch."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from specflow.drafts.config import DraftWork
from specflow.drafts.dflash.config import DFlash, DFlashArchitecture


class DSparkArchitecture(DFlashArchitecture):
    # Tools differ in their defaults, so an export names every key.
    sample_from_anchor: bool = True  # type: ignore[assignment]
    markov_rank: PositiveInt = 256
    markov_head_type: Literal["vanilla"] = "vanilla"  # engines have no weights for the others
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True


class DSpark(DFlash):
    """The settings of `draft=dspark`."""

    name = "dspark"
    shape = DSparkArchitecture
    network = "specflow.drafts.dspark.model.DSparkDraft"

    markov_rank: PositiveInt = 256
    markov_lr_scale: PositiveFloat = 0.15  # its tables' share of the learning rate
    confidence_weight: NonNegativeFloat = 1.0  # of its loss; 0 leaves the confidence head out

    def options(self, target_config: Any) -> dict[str, Any]:
        has_head = self.confidence_weight > 0
        return super().options(target_config) | {"enable_confidence_head": has_head}

    def work(self) -> DraftWork:
        work = super().work()
        return work._replace(
            guesses=work.rows, token_columns=self.markov_rank, bias_rank=self.markov_rank
        )
