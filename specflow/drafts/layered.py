"""The settings of drafts that are new decoder layers of the target's size. Imports no torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from specflow.base.errors import UserError
from specflow.base.hardware import is_another_machine
from specflow.drafts.config import Algorithm, Architecture
from specflow.formats.layers import llama_sizes, window_of_all_layers
from specflow.target.config import Target

if TYPE_CHECKING:
    from torch import Tensor

    from specflow.drafts.draft import Draft

# These are norms of a token's embedding, as multiples of the median token's.
_ORDINARY_NORMS = (0.5, 2.0)
_EMPTY_NORM = 0.01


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


class LayeredAlgorithm(Algorithm):
    """An algorithm whose draft is new decoder layers, with the target's width and heads."""

    served_format = "speculators"
    network: ClassVar[str]  # its `Draft` class, by name, since that module imports torch

    num_layers: int = Field(default=1, ge=1, le=16)
    intermediate_size: PositiveInt | None = None  # null: the target's
    # null: the target's, if all its layers have one; 0: full attention
    sliding_window: Literal[0] | Annotated[int, Field(ge=2)] | None = None
    scale_inputs: bool = True  # divide each channel of the target's states by its RMS
    copy_range: int | None = Field(default=None, ge=16, le=32768)  # tokens; see each copying.py

    def build(self, architecture: dict[str, Any]) -> "Draft":
        return resolve_name(self.network)(self.shape(**architecture), self)

    def window(self, target: Target) -> int | None:
        """Return a new draft's sliding window, or None for full attention."""
        if self.sliding_window is None:
            return window_of_all_layers(target.read_file("config.json"))
        return self.sliding_window or None

    def can_fit_copying(self) -> bool:
        """Whether `copy_range` would give a new draft copying heads."""
        return False

    def options(self, target_config: Any) -> dict[str, Any]:
        """A setting that is not null goes into the field of `shape` that has its name."""
        sizes = llama_sizes(target_config)
        if self.copy_range:
            # The frequency after the fastest quarter then turns half a radian within the range.
            frequencies = sizes["head_dim"] // 2
            theta = (2.0 * self.copy_range) ** (frequencies / max(frequencies // 4, 1))
            sizes["rope_parameters"]["rope_theta"] = theta
        window = self.sliding_window
        if window is None:
            window = window_of_all_layers(vars(target_config))
        sizes["num_hidden_layers"] = self.num_layers
        sizes["windows"] = [window] * self.num_layers if window else None
        fields = self.shape.model_fields.keys() - Architecture.model_fields.keys()
        return sizes | {name: value for name, value in self if name in fields and value is not None}

    def derived(self, target: Target) -> dict[str, Any]:
        if self.source(target):
            header = self.header(target)
            options = header.folded | {"logit_cap": header.architecture.get("logit_cap")}
        elif self.sliding_window is None:
            options = {"sliding_window": self.window(target)}
        else:
            options = {}
        return {name: value for name, value in options.items() if value is not None}


class MaskTokenAlgorithm(LayeredAlgorithm):
    """An algorithm whose draft reads mask tokens. Its `shape` derives from `Masked`."""

    mask_token_id: NonNegativeInt | None = None  # null: see `for_embedding`

    def check(self, target: Target) -> None:
        super().check(target)
        if self.mask_token_id is None:
            return
        vocab_size = target.shape().vocab_size
        if self.mask_token_id >= vocab_size:
            raise UserError(
                f"draft.mask_token_id={self.mask_token_id} is past the target's {vocab_size} "
                "tokens. Lower it, or leave it null."
            )
        if not (self.source(target) or is_another_machine()):
            from specflow.target.head import load_embedding

            if _relative_norms(load_embedding(target))[self.mask_token_id] < _EMPTY_NORM:
                raise UserError(
                    f"draft.mask_token_id={self.mask_token_id} has an embedding of zero in "
                    f"{target.path}, so the draft could not tell its masked slots apart. Leave "
                    "it null."
                )

    def for_embedding(self, embedding: "Tensor") -> Self:
        """The default mask is the last token with an ordinary embedding, as high ids are rare.

        Llama 3's reserved tokens have zeros. The embedding is frozen and no layer has a bias, so
        with one of those, the first layer's queries at masked slots would be zero for good.
        """
        if self.mask_token_id is not None:
            return self
        norms, (lowest, highest) = _relative_norms(embedding), _ORDINARY_NORMS
        is_ordinary = (lowest <= norms) & (norms <= highest)
        return self.model_copy(update={"mask_token_id": int(is_ordinary.nonzero().max())})

    def options(self, target_config: Any) -> dict[str, Any]:
        # It is still null in the checks before a run, which read no weights and need only a shape.
        return {"mask_token_id": target_config.vocab_size - 1} | super().options(target_config)


def _relative_norms(embedding: "Tensor") -> "Tensor":
    """Return the norm of each token's embedding, over the median of those that are not zero."""
    norms = embedding.norm(dim=1).float()
    return norms / norms[norms > 0].median()
