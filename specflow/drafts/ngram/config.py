"""The settings of n-gram lookup. The lookup itself is in `decoding/lookup.py`."""

from typing import Self

from pydantic import Field, model_validator

from specflow.drafts.config import Method


class Ngram(Method):
    """The settings of `draft=ngram`, which guesses what followed the last few tokens before."""

    name = "ngram"

    min_size: int = Field(default=2, ge=1, le=32)
    max_size: int = Field(default=4, ge=1, le=32)

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.min_size > self.max_size:
            raise ValueError("draft.min_size is above draft.max_size. Swap them.")
        if self.path:
            raise ValueError("draft=ngram has no checkpoint. Remove draft.path.")
        return self

    def lookup(self) -> tuple[int, int]:
        return self.min_size, self.max_size
