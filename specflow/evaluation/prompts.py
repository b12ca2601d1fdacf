"""What an engine is measured on. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.files import digest
from specflow.base.requests import Drafting, Request
from specflow.base.settings import Settings
from specflow.data.chat import BadRow, Chat
from specflow.data.config import Paths, pinned, sources_of
from specflow.data.readers import Source, read_chats
from specflow.data.screening import Screen
from specflow.data.split import read_split
from specflow.data.template import ChatTemplate, opening
from specflow.drafts.config import Method
from specflow.flow.stage import Context
from specflow.grammars.source import GrammarSetting, read_grammar

DEFAULT_NEW_TOKENS = 256
MAX_SKIPPED = 0.2
_LONGEST_LOOKUP = 8
NAMED_SETS: dict[str, dict[str, Any]] = {
    "mtbench": {
        "path": "hf://datasets/HuggingFaceH4/mt_bench_prompts",
        "split": "train",
        "columns": {"turns": "prompt"},
    },
    "humaneval": {"path": "hf://datasets/openai/openai_humaneval", "split": "test"},
    "gsm8k": {"path": "hf://datasets/openai/gsm8k", "config": "main", "split": "test"},
}


class Evaluation(Settings):
    prompts: Paths | None = None  # null: the held-out rows
    max_prompts: PositiveInt | None = None
    max_new_tokens: int | None = Field(default=None, ge=2)  # null: as the held-out replies had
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
    url: str | None = None  # of a running vLLM server, to measure that
    model: str | None = None  # its name for the model, if it serves several

    unkeyed = {"prompts", "grammar"}

    def sources(self) -> list[Source]:
        listed = [self.prompts] if isinstance(self.prompts, str) else self.prompts or []
        return sources_of([_expand(entry) for entry in listed], "eval.prompts")

    def resolve(self) -> Self:
        return self.model_copy(update={"prompts": pinned(self.sources()) or None})

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "sources": [source.identity() for source in self.sources()],
            "grammar": digest(read_grammar(self.grammar, "eval.grammar")),
        }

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

    def rows(self, context: Context, seed: int) -> Iterable[Chat | BadRow]:
        if sources := self.sources():
            return read_chats(sources, seed)
        return read_split(context.inputs["prepare"], "held_out")


def _expand(entry: str | dict[str, Any]) -> str | dict[str, Any]:
    """A set's name, in any spelling, unless a file has that name."""
    if isinstance(entry, dict) or Path(entry).exists():
        return entry
    return NAMED_SETS.get(entry.lower().replace("-", "").replace("_", ""), entry)


@dataclass
class Workload:
    chats: list[Chat]
    requests: list[Request]
    max_new_tokens: int
    skipped: int

    @property
    def constrained(self) -> int:
        return sum(bool(request.grammar) for request in self.requests)

    @property
    def max_length(self) -> int:
        return max(len(request.prompt) + request.max_new_tokens for request in self.requests)


def make_workload(
    settings: Evaluation, template: ChatTemplate, about: dict[str, Any], context: Context, seed: int
) -> Workload:
    """The first turn of each row, as a request. `about` is what the draft says of itself."""
    limit = settings.max_new_tokens or about.get("held_out_tokens") or DEFAULT_NEW_TOKENS
    screen = Screen(template, template.context - 2, MAX_SKIPPED, context.folder / "skipped.jsonl")
    chats = list(screen.usable(settings.rows(context, seed), settings.max_prompts))
    grammar = read_grammar(settings.grammar, "eval.grammar")
    if not settings.sources():  # held-out rows are measured as their replies were written
        grammar = grammar or about.get("grammar")
    requests = []
    for index, chat in enumerate(chats):
        prompt = template.prompt(opening(chat), chat.tools)
        room = min(limit, template.context - len(prompt))
        own = chat.grammar or grammar
        requests.append(settings.request(prompt, room, template.stop_ids, seed + index, own))
    return Workload(chats, requests, limit, screen.skipped)
