"""The settings of drafts that are new decoder layers of the target's size. Imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from specflow.base.errors import UserError
from specflow.base.hardware import is_another_machine
from specflow.drafts.config import Algorithm
from specflow.drafts.sizes import llama_sizes, window_of_all_layers
from specflow.target.config import Target

if TYPE_CHECKING:
    from torch import Tensor

COPYING_EXAMPLE_TOKENS = 98304  # for `copy_range`; on 16k, a fit does more harm than good
# These are norms of a token's embedding, as multiples of the median token's.
_ORDINARY_NORMS = (0.5, 2.0)
_EMPTY_NORM = 0.01


class LayeredAlgorithm(Algorithm):
    """An algorithm whose draft is new decoder layers, with the target's width and heads."""

    served_format = "speculators"

    num_layers: int = Field(default=1, ge=1, le=16)
    intermediate_size: PositiveInt | None = None  # null: the target's
    # null: the target's, if all its layers have one; 0: full attention
    sliding_window: Literal[0] | Annotated[int, Field(ge=2)] | None = None
    scale_inputs: bool = True  # divide each channel of the target's states by its RMS
    copy_range: int | None = Field(default=None, ge=16, le=32768)  # tokens; see each copying.py

    def options(self, target_config: Any) -> dict[str, Any]:
        sizes = llama_sizes(target_config)
        if self.copy_range:
            # The frequency after the fastest quarter then turns half a radian within the range.
            frequencies = sizes["head_dim"] // 2
            theta = (2.0 * self.copy_range) ** (frequencies / max(frequencies // 4, 1))
            sizes["rope_parameters"]["rope_theta"] = theta
        window = self.sliding_window
        if window is None:
            window = window_of_all_layers(vars(target_config))
        return sizes | {
            "num_hidden_layers": self.num_layers,
            "windows": [window] * self.num_layers if window else None,
            "intermediate_size": self.intermediate_size or sizes["intermediate_size"],
        }

    def derived(self, target: Target) -> dict[str, Any]:
        if self.source(target):
            header = self.header(target)
            options = header.folded | {"logit_cap": header.architecture.get("logit_cap")}
        elif self.sliding_window is None:
            options = {"sliding_window": window_of_all_layers(target.read_file("config.json"))}
        else:
            options = {}
        return {name: value for name, value in options.items() if value is not None}

    def vllm_config(self, folder: Path | None) -> dict[str, Any] | None:
        if self.served_format == "specflow":  # a subclass with weights that vLLM does not know
            return None
        return {"method": self.name, "model": str(folder)}


class MaskTokenAlgorithm(LayeredAlgorithm):
    """An algorithm whose draft reads mask tokens. Its `shape` derives from `Masked`."""

    mask_token_id: NonNegativeInt | None = None  # null: see `for_embedding`

    def identity(self) -> dict[str, Any]:
        # A stage's `version`, for these drafts alone. Version 1 took the last token as the mask
        # whatever its embedding, and validated and served a block of any size with 3 guesses.
        return super().identity() | {"version": 2}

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
        token = target_config.vocab_size - 1 if self.mask_token_id is None else self.mask_token_id
        return super().options(target_config) | {"mask_token_id": token}


def _relative_norms(embedding: "Tensor") -> "Tensor":
    """Return the norm of each token's embedding, over the median of those that are not zero."""
    norms = embedding.norm(dim=1).float()
    return norms / norms[norms > 0].median()
