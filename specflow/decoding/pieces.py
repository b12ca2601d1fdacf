"""Turn a reply into pieces of text, split by whether the draft or the target supplied them."""

from itertools import groupby
from typing import NamedTuple

from specflow.base.decode_requests import Reply
from specflow.chat.template import ChatTemplate

_INCOMPLETE_CHARACTER = "\ufffd"  # what a tokenizer decodes a part of a character's bytes to


class Piece(NamedTuple):
    """A stretch of a reply's text that came either from the draft or from the target."""

    text: str
    drafted: bool  # whether it consists of accepted draft tokens


class PieceSplitter:
    """Follows one reply as it grows, and gives out each part of its text once."""

    def __init__(self, template: ChatTemplate, special: bool = True) -> None:
        """`special` says whether the text shows special tokens."""
        self._template = template
        self._special = special
        self._tokens_done = 0
        self._characters_done = 0

    def new_pieces(self, reply: Reply, finished: bool) -> list[Piece]:
        """The text that the reply has gained since the last call."""
        new_pieces = []
        for drafted, run in groupby(_drafted_flags(reply)[self._tokens_done :]):
            self._tokens_done += len(list(run))
            # Decode from the start, as a token's text can depend on the tokens before it.
            text = self._template.decode(reply.tokens[: self._tokens_done], self._special)
            is_last_run = finished and self._tokens_done == len(reply.tokens)
            if not is_last_run:  # a character goes with the run that completes it
                text = text.rstrip(_INCOMPLETE_CHARACTER)
            if len(text) > self._characters_done:
                new_pieces.append(Piece(text[self._characters_done :], drafted))
                self._characters_done = len(text)
        return new_pieces


def _drafted_flags(reply: Reply) -> list[bool]:
    """For each token of the reply, whether it is an accepted draft token."""
    flags = [False]  # the first token comes from the prefill
    for accepted in reply.accepted:
        flags += [True] * accepted + [False]  # a step ends with a token of the target's
    flags += [False] * (len(reply.tokens) - len(flags))  # plain decoding records no steps
    return flags[: len(reply.tokens)]


def pieces(reply: Reply, template: ChatTemplate) -> list[Piece]:
    """All the pieces of a finished reply."""
    return PieceSplitter(template).new_pieces(reply, finished=True)
