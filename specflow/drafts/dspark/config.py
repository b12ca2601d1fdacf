"""DSpark's settings, and the sizes that its checkpoints record. Imports no torch."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from specflow.drafts.architecture import Architecture
from specflow.drafts.config import DraftWork
from specflow.drafts.dflash.config import DFlash, DFlashArchitecture

if TYPE_CHECKING:
    from specflow.drafts.draft import Draft

OWN_KEYS = (
    "sample_from_anchor",
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
)


class DSparkArchitecture(DFlashArchitecture):
    # The defaults are speculators'. vLLM's differ, so an export names every key.
    sample_from_anchor: bool = True  # type: ignore[assignment]
    markov_rank: PositiveInt = 256
    markov_head_type: Literal["vanilla"] = "vanilla"  # vLLM has no weights for the others
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True


class DSpark(DFlash):
    """The settings of `draft=dspark`."""

    name = "dspark"
    shape: ClassVar[type[Architecture]] = DSparkArchitecture

    init_from_target: bool | None = True
    markov_rank: PositiveInt = 256
    markov_lr_scale: PositiveFloat = 0.15  # its tables' share of the learning rate
    confidence_weight: NonNegativeFloat = 1.0  # of its loss; 0 leaves the confidence head out

    def options(self, target_config: Any) -> dict[str, Any]:
        return super().options(target_config) | {
            "markov_rank": self.markov_rank,
            "enable_confidence_head": self.confidence_weight > 0,
        }

    def work(self) -> DraftWork:
        work = super().work()
        return work._replace(
            guesses=work.rows, token_columns=self.markov_rank, bias_rank=self.markov_rank
        )

    def build(self, architecture: dict[str, Any]) -> "Draft":
        from specflow.drafts.dspark.model import DSparkDraft

        return DSparkDraft(DSparkArchitecture(**architecture), self)

    def speculators_config(self, architecture: dict[str, Any]) -> dict[str, Any]:
        config = super().speculators_config(architecture) | {"architectures": ["DSparkSpeculator"]}
        if architecture["windows"] and architecture["sliding_window_non_causal"]:
            # For DSpark, vLLM reads this key in the place of `sliding_window_non_causal`.
            config["transformer_layer_config"] = {"is_causal": False}
        return config | {key: architecture[key] for key in OWN_KEYS}
