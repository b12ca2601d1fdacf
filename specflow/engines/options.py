"""The `eval` settings that tell an engine how to draft and sample. Imports no torch."""

from dataclasses import asdict
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.decode_requests import Drafting, DraftSampleMethod, Request
from specflow.chat.messages import Chat
from specflow.chat.sampling import Sampling, SamplingSettings
from specflow.drafts.config import Method
from specflow.grammars.source import GrammarSetting
from specflow.target.config import Target

_LONGEST_LOOKUP = 8  # tokens in the longest n-gram that `eval.lookup` tries


class DecodingOptions(SamplingSettings):
    """How to draft and how to sample. `Drafting` and `Request` describe the fields."""

    num_draft_tokens: int | None = Field(default=None, ge=1, le=64)  # null: see `for_draft`
    # Null measures greedy drafting, and leaves the serve command's method to the prediction.
    draft_sample_method: DraftSampleMethod | None = None
    concurrency: PositiveInt = 1
    tree_width: int = Field(default=1, ge=1, le=32)
    tree_tokens: int | None = Field(default=None, ge=1, le=1024)
    min_lead: float | None = Field(default=None, ge=1)
    lookup: int | None = Field(default=None, ge=1, le=32)  # the shortest n-gram
    grammar: GrammarSetting | None = None  # for rows without their own
    mask_draft: bool = True

    @model_validator(mode="after")
    def _only_a_chain_is_sampled(self) -> Self:
        if self.draft_sample_method == "probabilistic" and (self.tree_width > 1 or self.lookup):
            raise ValueError(
                "eval.draft_sample_method=probabilistic drafts a single chain. Remove it, or "
                "eval.tree_width and eval.lookup."
            )
        return self

    def for_draft(self, method: Method, target: Target) -> Self:
        """Fill in the draft's own length, unless one is set. Engines get only such settings."""
        tokens = self.num_draft_tokens or method.draft_tokens(target)
        return self.model_copy(update={"num_draft_tokens": tokens})

    @property
    def draft_tokens(self) -> int:
        return self.num_draft_tokens or DRAFT_TOKENS

    def with_sampling(self, sampling: Sampling) -> Self:
        """Fill in the temperature, top-k and top-p. An engine's `check` gets only such settings."""
        return self.model_copy(update=asdict(sampling))

    def drafting(self, method: Method) -> Drafting:
        """What to draft in each step with this draft."""
        lookup_sizes = (self.lookup, max(self.lookup, _LONGEST_LOOKUP)) if self.lookup else None
        return Drafting(
            tokens=self.draft_tokens,
            tree_width=self.tree_width,
            tree_tokens=self.tree_tokens,
            min_lead=self.min_lead,
            lookup=method.lookup() or lookup_sizes,
            mask=self.mask_draft,
            force=self.mask_draft,
            sample_method=self.draft_sample_method or "greedy",
        )

    def drafting_options(self) -> set[str]:
        """The names of the settings in use that go beyond a plain chain of draft tokens."""
        in_use = {name for name in ("tree_tokens", "min_lead", "lookup") if getattr(self, name)}
        if self.tree_width > 1:
            in_use.add("tree_width")
        return in_use

    def request(
        self,
        prompt: list[int],
        max_tokens: int,
        stop_ids: list[int],
        seed: int,
        grammar: str | None,
        chat: Chat | None = None,
    ) -> Request:
        """A request for up to `max_tokens` tokens, sampled as these settings or else `chat` say."""
        sampling = asdict(self.sampling(chat))
        return Request(prompt, max_tokens, stop_ids, seed=seed, grammar=grammar, **sampling)
