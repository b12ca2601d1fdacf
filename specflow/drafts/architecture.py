"""The sizes and options that a checkpoint records of its draft. Imports no torch."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from specflow.base.settings import Settings


class Architecture(Settings):
    """What every draft's checkpoint records. An algorithm's subclass adds its own fields."""

    hidden_size: PositiveInt
    vocab_size: PositiveInt  # the target's
    draft_vocab_size: PositiveInt
    layer_ids: list[int]  # the target layers whose inputs the draft reads
    # Only if the draft has an embedding of its own, as it must if this is not `hidden_size`.
    target_hidden_size: PositiveInt | None = Field(default=None, exclude_if=lambda size: not size)


class Layers(Architecture):
    """The architecture of a draft that is made of decoder layers."""

    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rms_norm_eps: float
    rope_parameters: dict[str, Any]
    max_position_embeddings: PositiveInt
    num_hidden_layers: PositiveInt = 1
    windows: list[PositiveInt | None] | None = None  # by layer; None if no layer slides

    def window(self, layer: int) -> int | None:
        """Return a layer's sliding window, or None for full attention."""
        return self.windows[layer] if self.windows else None


class Masked(Architecture):
    """The architecture of a draft that reads a mask token in place of its own guesses."""

    mask_token_id: NonNegativeInt

    @model_validator(mode="after")
    def _mask_token_is_in_vocabulary(self) -> Self:
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id is past the vocabulary. Export the draft again.")
        return self


def state_size(architecture: dict[str, Any]) -> int:
    """Return the width of the target's hidden states."""
    return int(architecture.get("target_hidden_size") or architecture["hidden_size"])
