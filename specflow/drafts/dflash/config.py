"""DFlash's settings, and the sizes that its checkpoints record. Imports no torch."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from specflow.drafts.config import DraftWork
from specflow.drafts.layered import Layers, Masked, MaskTokenAlgorithm
from specflow.target.config import Target


class DFlashArchitecture(Layers, Masked):
    """What a DFlash checkpoint records. A subclass adds the sizes of its own head."""

    model_type: str = "qwen3"
    block_size: int = Field(ge=2)
    sliding_window_non_causal: bool = False
    # Whether the anchor's slot guesses too, so that each slot guesses the token after its own.
    # Engines do not run DFlash so. The network can, for a subclass that widens this type.
    sample_from_anchor: Literal[False] = False
    # Whether the mask token has a vector of its own, in the place of the target's. Only imports do.
    has_mask_embedding: bool = Field(default=False, exclude_if=lambda has_one: not has_one)

    @field_validator("model_type")
    @classmethod
    def _always_qwen3(cls, _: str) -> str:
        """speculators builds Qwen3's layers whatever its config names."""
        return "qwen3"

    @property
    def first_guess_slot(self) -> int:
        return 0 if self.sample_from_anchor else 1

    def is_causal(self, layer: int) -> bool:
        """Whether a slot sees only the earlier slots of its block, in this layer."""
        return bool(self.window(layer)) and not self.sliding_window_non_causal


class DFlash(MaskTokenAlgorithm):
    """The settings of `draft=dflash`.

    To add a head, subclass it with another `name`, `shape` and `build`. Unless an engine knows that
    head, also set `served_format = "specflow"`. See examples/own_head.
    """

    name = "dflash"
    shape = DFlashArchitecture
    network = "specflow.drafts.dflash.model.DFlashDraft"

    num_layers: int = Field(default=2, ge=1, le=16)
    block_size: int = Field(default=8, ge=2, le=64)  # the anchor, and its guesses
    anchor_share: float = Field(default=0.25, gt=0, le=1)  # of the reply tokens, in each epoch
    slot_weights: Literal["decay", "dpace"] = "decay"
    slot_decay: PositiveFloat = 4.0  # guess d weighs exp(-d / slot_decay)
    sliding_window_non_causal: bool = False
    init_from_target: bool | None = True  # see initialisation.py

    @model_validator(mode="after")
    def _has_a_layer_to_copy_in(self) -> Self:
        if self.fits_copying() and self.num_layers < 2:
            raise ValueError(
                "A block draft copies in its second layer. Set draft.num_layers=2, or "
                "draft.copy_range=null."
            )
        return self

    def can_fit_copying(self) -> bool:
        return bool(self.init_from_target) and self.num_layers > 1

    def fits_copying(self) -> bool:
        """Whether the first weights include copying heads."""
        return bool(self.copy_range and self.init_from_target and not self.path)

    def draft_tokens(self, target: Target) -> int:
        """A block's slots see each other, so it guesses best in the shape that it learned in."""
        if self.source(target):
            saved = self.header(target).architecture
            block_size, anchor_guesses = saved["block_size"], saved["sample_from_anchor"]
        else:
            block_size = self.block_size
            anchor_guesses = self.shape.model_fields["sample_from_anchor"].default
        return block_size if anchor_guesses else block_size - 1

    def longest_draft(self, target: Target) -> int:
        return self.draft_tokens(target)

    def options(self, target_config: Any) -> dict[str, Any]:
        options = super().options(target_config)
        if not options["windows"]:
            options["sliding_window_non_causal"] = True
        return options

    def work(self) -> DraftWork:
        rows = self.anchor_share * self.block_size
        return DraftWork(
            layers=self.num_layers,
            intermediate_size=self.intermediate_size,
            rows=rows,
            guesses=rows - self.anchor_share,  # the anchor's own row makes none
            is_parallel=True,
        )
