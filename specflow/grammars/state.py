"""Where a reply stands in its grammar."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np

from specflow.base.errors import UserError
from specflow.grammars.source import compiled, shorten
from specflow.target.config import Target
from specflow.target.tokenizer import TargetTokenizer


class GrammarState:
    """Answers for any beginning of a reply, by rolling back to what it shares with the last."""

    def __init__(self, matcher: Any, size: int, stop_ids: list[int]) -> None:
        self._matcher, self._size, self._stop_ids = matcher, size, stop_ids
        self._tokens: list[int] = []

    def copy(self) -> "GrammarState":
        other = GrammarState(self._matcher.deep_copy(), self._size, self._stop_ids)
        other._tokens = list(self._tokens)
        return other

    def allowed(self, reply: Sequence[int]) -> np.ndarray:
        """[V], true for the tokens that may come next."""
        bits = np.frombuffer(self._after(reply).compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The tokens that have to come next, if any."""
        matcher = self._after(reply)
        if matcher.is_stopped():
            return self._stop_ids if len(self._stop_ids) == 1 else []
        return list(matcher.compute_ff_tokens())

    def accepts(self, reply: Sequence[int], tokens: Sequence[int]) -> int:
        """How many of `tokens` may follow."""
        matcher = self._after(reply)
        if matcher.is_stopped():
            return int(bool(tokens) and tokens[0] in self._stop_ids)
        return int(matcher.validate_tokens(list(tokens)))

    def _after(self, reply: Sequence[int]) -> Any:
        reply = list(reply)
        shared = len(commonprefix([self._tokens, reply]))
        if shared < len(self._tokens):
            self._matcher.rollback(len(self._tokens) - shared)
            # llguidance keeps its last mask through a rollback, and would reuse it on another
            # branch that looks alike to its lexer. This takes that mask's place.
            self._matcher.compute_bitmask()
        if shared < len(reply):
            self._matcher.consume_tokens(reply[shared:])
        self._tokens = reply
        self._check()
        return self._matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UserError(
                f"A grammar failed {len(self._tokens)} tokens into a reply: "
                f"{shorten(self._matcher.get_error())}. Simplify the grammar."
            )


class Grammars:
    """Compiles grammars for a target's tokenizer, which it loads on first use."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._compile = lru_cache(maxsize=64)(self._fresh)

    def start(self, text: str) -> GrammarState:
        return self._compile(text).copy()

    @cached_property
    def _vocabulary(self) -> tuple[Any, int, list[int]]:
        from llguidance.hf import from_tokenizer

        template, size = TargetTokenizer(self._target), self._target.shape().vocab_size
        count = max(size, len(template.tokenizer))
        return from_tokenizer(template.tokenizer, count, template.stop_ids), size, template.stop_ids

    def _fresh(self, text: str) -> GrammarState:
        from llguidance import LLMatcher

        tokenizer, size, stop_ids = self._vocabulary
        return GrammarState(LLMatcher(tokenizer, compiled(text), log_level=0), size, stop_ids)
