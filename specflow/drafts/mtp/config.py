"""The settings of MTP fine-tuning. Imports no torch."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.config import Algorithm, Architecture, DraftWork
from specflow.target.config import Target
from specflow.target.families import FAMILIES

if TYPE_CHECKING:
    from specflow.drafts.draft import Draft


class MtpArchitecture(Architecture):
    config: dict[str, Any]  # of the target's text model; the head is one more of its layers


class Mtp(Algorithm):
    """The settings of `draft=mtp`. It always starts from a head that exists already."""

    name = "mtp"
    shape = MtpArchitecture  # what its checkpoints record
    served_format = "stitched"  # a copy of the target, with the head inserted
    in_target = True  # engines load that copy as the target, and no separate draft

    ttt_steps: int = Field(default=3, ge=1, le=16)  # steps of training-time test
    step_decay: float = Field(default=0.6, gt=0)  # step k weighs step_decay ** k in the loss

    unkeyed = {*Algorithm.unkeyed, "vocab_size", "layer_ids"}

    def layers(self, target: Target) -> list[int]:
        """An MTP head reads only the target's last state, which is always stored."""
        return []

    def check_images(self) -> None:
        raise UserError(
            "vLLM gives an MTP head an image's embeddings, which specflow does not train it on. "
            "Use draft=eagle3 or draft=dflash, or data.images=skip."
        )

    def source(self, target: Target) -> Repository:
        if target.shape().family.mtp is None:
            with_heads = sorted({family.name for family in FAMILIES.values() if family.mtp})
            raise UserError(
                f"{target.path} ({target.shape().model_type}) has no MTP head. draft=mtp "
                f"fine-tunes those of {', '.join(with_heads)}. Use draft=eagle3."
            )
        return self.checkpoint() or target.repository()

    def work(self) -> DraftWork:
        """Each reply token goes through the layer and the head once for each step."""
        return DraftWork(rows=self.ttt_steps, guesses=self.ttt_steps)

    def build(self, architecture: dict[str, Any]) -> "Draft":
        from specflow.drafts.mtp.model import MtpDraft

        return MtpDraft(architecture, self.ttt_steps, self.step_decay)
