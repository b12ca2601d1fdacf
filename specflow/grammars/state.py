"""Follows a reply through its grammar, to tell which tokens may come next."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np

from specflow.base.errors import UserError
from specflow.base.quotes import quote
from specflow.grammars.source import compile_grammar, shorten_error
from specflow.target.config import Target
from specflow.target.tokenizer import TargetTokenizer


class GrammarState:
    """One reply's position in a grammar, kept in an llguidance matcher.

    Each method takes the whole reply so far. The matcher rolls back to the prefix that this reply
    shares with the previous call's, so callers need not undo rejected draft tokens themselves.
    """

    def __init__(self, matcher: Any, vocab_size: int, stop_ids: list[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._consumed_tokens: list[int] = []

    def copy(self) -> "GrammarState":
        clone = GrammarState(self._matcher.deep_copy(), self._vocab_size, self._stop_ids)
        clone._consumed_tokens = list(self._consumed_tokens)
        return clone

    def allowed(self, reply: Sequence[int]) -> np.ndarray:
        """Return a [vocab_size] mask that is true for the tokens that may follow `reply`."""
        self._move_to(reply)
        packed_mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return np.unpackbits(packed_mask, count=self._vocab_size, bitorder="little").view(bool)

    def forced(self, reply: Sequence[int]) -> list[int]:
        """Return the tokens that have to follow `reply`: none, if the grammar leaves a choice."""
        self._move_to(reply)
        if self._matcher.is_stopped():
            return self._stop_ids if len(self._stop_ids) == 1 else []
        return list(self._matcher.compute_ff_tokens())

    def accepts(self, reply: Sequence[int], tokens: Sequence[int]) -> int:
        """Count how many of `tokens`, from the first on, may follow `reply`."""
        self._move_to(reply)
        if self._matcher.is_stopped():
            return 1 if tokens and tokens[0] in self._stop_ids else 0
        return int(self._matcher.validate_tokens(list(tokens)))

    def _move_to(self, reply: Sequence[int]) -> None:
        reply = list(reply)
        shared_length = len(commonprefix([self._consumed_tokens, reply]))
        if shared_length < len(self._consumed_tokens):
            self._matcher.rollback(len(self._consumed_tokens) - shared_length)
            # llguidance keeps its last mask through a rollback, and would reuse it on another
            # branch that looks alike to its lexer. Computing a mask here replaces that one.
            self._matcher.compute_bitmask()
        if shared_length < len(reply):
            self._matcher.consume_tokens(reply[shared_length:])
        self._consumed_tokens = reply
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise UserError(
                f"A grammar failed {len(self._consumed_tokens)} tokens into a reply: "
                f"{quote(shorten_error(self._matcher.get_error()))}. Simplify the grammar."
            )


class Grammars:
    """Compiles and caches grammars for a target's tokenizer, which it loads on first use."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._initial_state = lru_cache(maxsize=64)(self._compile)

    def start(self, text: str) -> GrammarState:
        """Return a state for a new reply that has to follow the grammar `text`."""
        return self._initial_state(text).copy()

    @cached_property
    def _vocabulary(self) -> tuple[Any, int, list[int]]:
        """llguidance's tokenizer, the width of the target's logits, and its stop tokens."""
        from llguidance.hf import from_tokenizer

        target_tokenizer = TargetTokenizer(self._target)
        stop_ids = target_tokenizer.stop_ids
        vocab_size = self._target.shape().vocab_size
        # The target's head may be padded beyond its tokenizer, or lack the last added tokens.
        mask_size = max(vocab_size, len(target_tokenizer.tokenizer))
        tokenizer = from_tokenizer(target_tokenizer.tokenizer, mask_size, stop_ids)
        return tokenizer, vocab_size, stop_ids

    def _compile(self, text: str) -> GrammarState:
        from llguidance import LLMatcher

        tokenizer, vocab_size, stop_ids = self._vocabulary
        matcher = LLMatcher(tokenizer, compile_grammar(text), log_level=0)
        return GrammarState(matcher, vocab_size, stop_ids)
