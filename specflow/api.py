"""The Python interface to the built-in decoder: load a target and a draft, then generate."""

import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.acceptance import acceptance
from specflow.base.decode_requests import DraftSampleMethod, Reply
from specflow.base.errors import UserError
from specflow.base.files import user_cache
from specflow.base.images import lossless_url
from specflow.base.settings import parse
from specflow.chat.messages import BadRow, Chat, ChatRejected, Message
from specflow.chat.template import ChatTemplate
from specflow.data.readers.images import (
    image_reference,
    is_image_part,
    load_images,
    locate_images,
    place_images,
)
from specflow.data.readers.messages import Conversation
from specflow.data.values import RowError
from specflow.decoding.pieces import Piece, PieceSplitter
from specflow.drafts.builtin import identify_draft
from specflow.engines.builtin import Torch, make_decoder
from specflow.engines.engine import Speculation
from specflow.evaluation.config import Evaluation
from specflow.evaluation.prompts import DEFAULT_NEW_TOKENS
from specflow.grammars.source import check_grammar
from specflow.target.checks import check_machine, check_rollback, check_transformers
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.decoding.loop import RunningRequest

Prompt = str | Sequence[Message]
PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Completion:
    """A reply, with how well the draft did on it."""

    text: str
    tokens: list[int]  # with the stop token, if one ended it
    acceptance_length: float  # tokens per verification step
    tokens_per_second: float  # the prefill's time included


class Stream:
    """A reply that is written as you iterate over its pieces. `completion` is the reply so far."""

    def __init__(self, steps: Iterator["RunningRequest"], template: ChatTemplate) -> None:
        self._template = template
        self._reply = Reply([])
        self._seconds = 0.0  # spent decoding, and not in the caller's loop
        self._pieces = self._split_into_pieces(steps)

    def __iter__(self) -> Iterator[Piece]:
        return self

    def __next__(self) -> Piece:
        started = time.perf_counter()
        try:
            return next(self._pieces)
        finally:
            self._seconds += time.perf_counter() - started

    def _split_into_pieces(self, steps: Iterator["RunningRequest"]) -> Iterator[Piece]:
        splitter = PieceSplitter(self._template, special=False)
        for running in steps:
            self._reply = running.reply
            if running.reply.refusal:
                raise UserError(f"The reply cannot be written: {running.reply.refusal}.")
            yield from splitter.new_pieces(running.reply, running.finished)

    @property
    def completion(self) -> Completion:
        tokens = list(self._reply.tokens)
        return Completion(
            text=self._template.decode(tokens, special=False),
            tokens=tokens,
            acceptance_length=acceptance(self._reply.accepted, 0)["acceptance_length"],
            tokens_per_second=len(tokens) / self._seconds if tokens else 0.0,
        )


def _with_images(message: Message) -> Message:
    """Bring a message that has image parts to the form of `Chat`."""
    parts = message.get("content")
    if not (isinstance(parts, list) and any(map(is_image_part, parts))):
        return message
    conversation = Conversation(uses_images=message["role"] in ("user", "tool"))
    try:
        message = message | conversation.message(message["role"], list(map(_as_in_a_row, parts)))
        if conversation.had_media:
            raise RowError("of all media, only a user's or a tool's images are taken")
        place_images([message], [])
    except (RowError, ValueError) as error:
        raise UserError(f"The prompt cannot be used: {error}") from None
    locate_images([message], Path("/"))  # the caller may name any file
    loaded = load_images(Chat([message]))
    if isinstance(loaded, BadRow):
        raise UserError(f"The prompt cannot be used: {loaded.reason}")
    return message


def _as_in_a_row(part: Any) -> Any:
    """Make a data URL of a part's PIL image, and make its path absolute."""
    if not is_image_part(part):
        return part
    image: Any = part.get("image") or part.get("path") or image_reference(part)
    if hasattr(image, "getexif"):
        image = lossless_url(image)
    elif isinstance(image, str | os.PathLike) and not re.match(r"data:|\w+://", str(image)):
        image = str(Path(image).expanduser().absolute())
    return {"type": "image", "image": image}


class Speculator:
    """A target with its draft, as `load` returns it."""

    def __init__(self, target: Target, speculation: Speculation | None) -> None:
        self._template = ChatTemplate(target)
        self._method = speculation.method if speculation else None
        self._decoder = make_decoder(target, speculation, batch_size=1)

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
        """Answer a user's message, or a list of messages, piece by piece.

        An image is a part of a message: {"type": "image", "image": PATH, DATA_URL or PIL_IMAGE}.
        `grammar` is a `.gbnf` or JSON-schema file, or a JSON schema as a dict.
        """
        sampling = parse(Evaluation, {"temperature": temperature, "top_k": top_k, "top_p": top_p})
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = list(map(_with_images, given))
        try:
            tokens = self._template.prompt(list(messages))
            self._template.check_tokens(self._template.decode(tokens))
        except ChatRejected as error:
            raise UserError(f"The prompt cannot be used: {error}") from None
        reply_limit = min(max_new_tokens, self._template.context - len(tokens))
        if reply_limit < 1:
            raise UserError(
                f"There is no room for a reply: the prompt has {len(tokens)} of "
                f"{self._template.context} tokens, and max_new_tokens is {max_new_tokens}."
            )
        if isinstance(grammar, os.PathLike):
            grammar = os.fspath(grammar)
        grammar_text = check_grammar(grammar, "grammar")
        request = sampling.request(tokens, reply_limit, self._template.stop_ids, seed, grammar_text)
        request = replace(request, images=self._template.images(tokens, list(messages)))
        if request.images and self._method:
            self._method.check_images()
        return Stream(self._decoder.steps([request]), self._template)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Return the whole reply at once. It takes the options of `stream`."""
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        return stream.completion


def load(
    target: PathName | None = None,
    draft: PathName | None = None,
    *,
    num_draft_tokens: int | None = None,
    tree_width: int = 1,
    tree_tokens: int | None = None,
    min_lead: float | None = None,
    lookup: int | None = None,
    mask_draft: bool = True,
    draft_sample_method: DraftSampleMethod = "greedy",
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Speculator:
    """Load a target, by default the one that the draft was trained for.

    `draft` is a trained draft or a smaller LLM (a folder or hub name), "ngram", or None for plain
    decoding. The other arguments are those of the `eval` and `target` settings.
    """
    settings = parse(
        Evaluation,
        {
            "num_draft_tokens": num_draft_tokens,
            "mask_draft": mask_draft,
            "lookup": lookup,
            "tree_width": tree_width,
            "tree_tokens": tree_tokens,
            "min_lead": min_lead,
            "draft_sample_method": draft_sample_method,
        },
    )
    method, about_draft = identify_draft(os.fspath(draft), "draft") if draft else (None, {})
    target_path = os.fspath(target) if target else about_draft.get("target")
    if not target_path:
        raise UserError("Name a target: only a trained draft knows its own.")
    target_settings = parse(
        Target,
        {
            "path": target_path,
            "dtype": dtype,
            "device": device,
            "trust_remote_code": trust_remote_code,
            "template_options": about_draft.get("template_options", {}),
        },
    ).resolve()
    with ExitStack() as claims:  # there is no store, so an adapter is merged into the user's cache
        target_settings = target_settings.materialise(user_cache(), claims, note=lambda text: None)

    check_rollback(target_settings, "vLLM")
    check_machine(target_settings)
    check_transformers(target_settings, "engine=vllm")
    if method is None:
        return Speculator(target_settings, speculation=None)
    method = method.resolve()
    method.check(target_settings)
    for warning in method.trained().warnings(target_settings) if method.is_trained else []:
        warnings.warn(warning, stacklevel=2)
    settings = settings.for_draft(method, target_settings)
    Torch().check(target_settings, method, settings)
    return Speculator(target_settings, Speculation(method, None, settings.drafting(method)))
