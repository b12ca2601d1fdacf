"""DFlash2's settings, and the sizes that its checkpoints record. Imports no torch."""

from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from specflow.drafts.config import DraftWork
from specflow.drafts.dflash.config import DFlash, DFlashArchitecture
from specflow.target.config import Target


class DFlash2Architecture(DFlashArchitecture):
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16
    # The head's logits x become logit_cap * tanh(x / logit_cap). Only imports have a cap.
    logit_cap: PositiveFloat | None = Field(default=None, exclude_if=lambda cap: not cap)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.hidden_size % self.conv_group_size:
            raise ValueError(
                f"Set draft.conv_group_size to a divisor of the hidden size, {self.hidden_size}."
            )
        if self.conv_kernel_size > self.block_size or self.selector_top_k > self.vocab_size:
            raise ValueError(
                "draft.conv_kernel_size exceeds the block, or draft.selector_top_k the vocabulary. "
                "Lower it."
            )
        if self.draft_vocab_size != self.vocab_size:
            raise ValueError("DFlash2 needs the target's whole vocabulary. Use another draft.")
        return self


class DFlash2(DFlash):
    """The settings of `draft=dflash2`. Engines run it only over the target's whole vocabulary."""

    name = "dflash2"
    shape = DFlash2Architecture
    network = "specflow.drafts.dflash2.model.DFlash2Draft"

    conv_kernel_size: PositiveInt = 2  # slots that a convolution sees, its own included
    conv_group_size: PositiveInt = 16  # channels that share a kernel's changing part
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16  # candidates in each slot
    selector_weight: PositiveFloat = 1.0  # of its loss

    unkeyed = {*DFlash.unkeyed, "vocab_size"}

    def draft_vocab_size(self, target_vocab_size: int) -> int:
        return target_vocab_size

    def check(self, target: Target) -> None:
        super().check(target)
        self.header(target)  # for the checks of its architecture

    def work(self) -> DraftWork:
        taps = 4 * self.conv_kernel_size  # a layer has four convolutions
        activations = 2 * taps  # each saves its input and its kernel for the backward pass
        plain = super().work()
        return plain._replace(token_columns=self.selector_rank, extra_activations=activations)
