"""The built-in decoder from Python: load a target and a draft, then generate or stream."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specflow.base.acceptance import DRAFT_TOKENS, acceptance
from specflow.base.errors import UserError
from specflow.base.hub import find_repository
from specflow.base.requests import Reply
from specflow.base.settings import parse
from specflow.data.chat import Message
from specflow.data.template import ChatTemplate, Rejected
from specflow.decoding.pieces import Piece, PieceSplitter
from specflow.drafts.builtin import METHODS
from specflow.drafts.checkpoints import NotADraft, read_header
from specflow.drafts.config import Method
from specflow.engines.builtin import Torch, make_decoder
from specflow.engines.engine import Speculation
from specflow.evaluation.config import Evaluation
from specflow.evaluation.prompts import DEFAULT_NEW_TOKENS
from specflow.grammars.source import GrammarSetting, check_grammar
from specflow.target.config import Target, refuse

Prompt = str | Sequence[Message]
PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # with the stop token, if one ended it
    acceptance_length: float
    tokens_per_second: float  # the prompt's pass included


class Stream:
    """Iterate it for the reply's pieces. `completion` is the reply so far."""

    def __init__(self, steps: Iterator[Any], template: ChatTemplate) -> None:
        self._template, self._reply, self._seconds = template, Reply([]), 0.0
        self._pieces = self._split(steps)

    def __iter__(self) -> Iterator[Piece]:
        return self

    def __next__(self) -> Piece:
        started = time.perf_counter()
        try:
            return next(self._pieces)
        finally:
            self._seconds += time.perf_counter() - started

    def _split(self, steps: Iterator[Any]) -> Iterator[Piece]:
        splitter = PieceSplitter(self._template, special=False)
        for item in steps:
            self._reply = item.reply
            yield from splitter.new_pieces(item.reply, item.finished)

    @property
    def completion(self) -> Completion:
        tokens = list(self._reply.tokens)
        return Completion(
            self._template.decode(tokens, special=False),
            tokens,
            acceptance(self._reply.accepted, 0)["acceptance_length"],
            len(tokens) / self._seconds if tokens else 0.0,
        )


class Speculator:
    """A target with its draft, as `load` returns it."""

    def __init__(self, target: Target, speculation: Speculation | None) -> None:
        self._template = ChatTemplate(target)
        self._decoder = make_decoder(target, speculation, 1)

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        grammar: PathName | dict[str, Any] | None = None,
    ) -> Stream:
        """Answer a user's message, or a list of messages."""
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        checked = parse(Evaluation, sampling)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            tokens = self._template.prompt(list(messages))
        except Rejected as error:
            raise UserError(f"The prompt cannot be used: {error}") from None
        room = min(max_new_tokens, self._template.context - len(tokens))
        if room < 1:
            raise UserError(
                f"There is no room for a reply: the prompt has {len(tokens)} of "
                f"{self._template.context} tokens, and max_new_tokens is {max_new_tokens}."
            )
        source: GrammarSetting | None = (
            os.fspath(grammar) if isinstance(grammar, os.PathLike) else grammar
        )
        text = check_grammar(source, "grammar")
        request = checked.request(tokens, room, self._template.stop_ids, seed, text)
        return Stream(self._decoder.steps([request]), self._template)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """As `stream`, with the whole reply at once."""
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        return stream.completion


def load(
    target: PathName | None = None,
    draft: PathName | None = None,
    *,
    num_draft_tokens: int = DRAFT_TOKENS,
    tree_width: int = 1,
    tree_tokens: int | None = None,
    min_lead: float | None = None,
    lookup: int | None = None,
    mask_draft: bool = True,
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Speculator:
    """Load a target, by default the one that the draft was trained for.

    `draft` is a trained draft or a smaller LLM (a folder or hub name), "ngram", or None for plain
    decoding. The other arguments are those of the `eval` and `target` settings.
    """
    shape = {"num_draft_tokens": num_draft_tokens, "mask_draft": mask_draft, "lookup": lookup}
    tree = {"tree_width": tree_width, "tree_tokens": tree_tokens, "min_lead": min_lead}
    settings = parse(Evaluation, shape | tree)
    method, about = _method(os.fspath(draft)) if draft else (None, {})
    if not (path := os.fspath(target) if target else about.get("target")):
        raise UserError("Name a target: only a trained draft knows its own.")
    loading = {"dtype": dtype, "device": device, "trust_remote_code": trust_remote_code}
    options = {"path": path, "template_options": about.get("template_options", {})}
    model = parse(Target, loading | options).resolve()
    model.check_rollback("vLLM")
    refuse(model.problems())
    model.check_transformers("engine=vllm")
    if method is None:
        return Speculator(model, None)
    method.check(model)
    Torch().check(model, method, settings)
    return Speculator(model, Speculation(method, None, settings.drafting(method)))


def _method(draft: str) -> tuple[Method, dict[str, Any]]:
    if draft == "ngram":
        return METHODS[draft](), {}
    with suppress(NotADraft):
        header = read_header(find_repository(draft, None, "draft"))
        if header.algorithm not in METHODS:
            raise UserError(f"{draft} is a {header.algorithm} draft, which is not built in.")
        return METHODS[header.algorithm](path=draft).resolve(), header.about
    return METHODS["model"](path=draft).resolve(), {}
