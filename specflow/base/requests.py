"""What to decode, how to draft for it, and what came of it, in every engine. Imports no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    stop_ids: list[int] = field(default_factory=list)
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    grammar: str | None = None


@dataclass
class Reply:
    tokens: list[int]  # with the stop token, if one ended it
    accepted: list[int] = field(default_factory=list)  # draft tokens, per verification step
    states: "Tensor | None" = field(default=None, compare=False)  # of all tokens but the last
    refusal: str | None = None  # why a server wrote no reply


@dataclass(frozen=True)
class Drafting:
    """What is drafted in one step."""

    tokens: int  # guesses in a row: the length of a chain, or the depth of a tree
    tree_width: int = 1  # branches that grow at each depth
    tree_tokens: int | None = None  # the likeliest guesses that are verified; None: width x depth
    min_lead: float | None = None  # stop where the best guess is not this many times the second
    lookup: tuple[int, int] | None = None  # the shortest and longest n-gram to look up
    mask: bool = True  # guess only what the grammar allows
    force: bool = True  # add the tokens that the grammar forces

    @property
    def guesses(self) -> int:
        return self.tree_tokens or self.tokens * self.tree_width
