"""How an engine is to draft and to sample: that part of the `eval` settings. Imports no torch."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.requests import Drafting, Request
from specflow.base.settings import Settings
from specflow.drafts.config import Method
from specflow.grammars.source import GrammarSetting

_LONGEST_LOOKUP = 8


class DecodingOptions(Settings):
    num_draft_tokens: int = Field(default=DRAFT_TOKENS, ge=1, le=32)
    temperature: NonNegativeFloat = 0.0
    top_k: NonNegativeInt = 0
    top_p: float = Field(default=1.0, gt=0, le=1)
    concurrency: PositiveInt = 1
    tree_width: int = Field(default=1, ge=1, le=32)
    tree_tokens: int | None = Field(default=None, ge=1, le=1024)
    min_lead: float | None = Field(default=None, ge=1)
    lookup: int | None = Field(default=None, ge=1, le=32)  # the shortest n-gram
    grammar: GrammarSetting | None = None  # for rows without their own
    mask_draft: bool = True

    def drafting(self, method: Method) -> Drafting:
        sizes = (self.lookup, max(self.lookup, _LONGEST_LOOKUP)) if self.lookup else None
        tree = (self.tree_width, self.tree_tokens, self.min_lead)
        aware = self.mask_draft
        return Drafting(self.num_draft_tokens, *tree, method.lookup() or sizes, aware, aware)

    def drafting_options(self) -> set[str]:
        """Those in use that not every engine has."""
        used = {name for name in ("tree_tokens", "min_lead", "lookup") if getattr(self, name)}
        return used | ({"tree_width"} if self.tree_width > 1 else set())

    def request(
        self, prompt: list[int], room: int, stop_ids: list[int], seed: int, grammar: str | None
    ) -> Request:
        sampling = (self.temperature, self.top_k, self.top_p, seed)
        return Request(prompt, room, stop_ids, *sampling, grammar)
