"""Define the requests and replies of every engine, and how it drafts. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from specflow.base.files import digest

if TYPE_CHECKING:
    from torch import Tensor

# Whether a draft offers its likeliest token or draws one, when the request samples. vLLM's words.
DraftSampleMethod = Literal["greedy", "probabilistic"]


class PromptImage(NamedTuple):
    """An image in a prompt. Different images have the same ids there."""

    url: str  # a data URL
    start: int  # its tokens are prompt[start:stop]
    stop: int


Images = Sequence[PromptImage]


class TargetInput(NamedTuple):
    """All that decides the target's hidden states."""

    tokens: list[int]
    images: Images = ()


@dataclass(frozen=True)
class Request:
    """One prompt as token ids, with how to sample its reply and when to stop."""

    prompt: list[int]
    max_new_tokens: int
    stop_ids: list[int] = field(default_factory=list)
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    grammar: str | None = None  # the text of a GBNF grammar or of a JSON schema
    images: Images = ()

    @property
    def key(self) -> str:
        return prompt_key(self.prompt, self.grammar, self.images)


def prompt_key(prompt: list[int], grammar: str | None = None, images: Images = ()) -> str:
    """Return the key under which training stores its prediction for a request, for evaluate."""
    if images:
        return digest([prompt, grammar, [image.url for image in images]])
    return digest([prompt, grammar] if grammar else prompt)


@dataclass
class Reply:
    """The tokens that an engine wrote for one request."""

    tokens: list[int]  # with the stop token, if one ended it
    accepted: list[int] = field(default_factory=list)  # draft tokens, per verification step
    # The hidden states of all tokens but the last, where they were asked for.
    states: "Tensor | None" = field(default=None, compare=False)
    refusal: str | None = None  # why there is no reply, or only the start of one


@dataclass(frozen=True)
class Drafting:
    """The chain or tree of tokens that the draft proposes in each verification step."""

    tokens: int  # guesses in a row: the length of a chain, or the depth of a tree
    tree_width: int = 1  # branches that grow at each depth
    tree_tokens: int | None = None  # the likeliest guesses that are verified; None: width x depth
    min_lead: float | None = None  # stop where the best guess is under this many times the second
    lookup: tuple[int, int] | None = None  # the shortest and longest n-gram to look up
    mask: bool = True  # guess only what the grammar allows
    force: bool = True  # add the tokens that the grammar forces
    sample_method: DraftSampleMethod = "greedy"  # only a chain can be probabilistic

    @property
    def guesses(self) -> int:
        """The number of draft tokens that the target verifies in a step."""
        grown = self.tree_width + (self.tokens - 1) * self.tree_width**2  # for a chain, `tokens`
        return min(self.tree_tokens or self.tokens * self.tree_width, grown)
