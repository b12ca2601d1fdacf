"""Replies as text, split by whether the draft or the target supplied it."""

from itertools import groupby
from typing import NamedTuple

from specflow.base.requests import Reply
from specflow.data.template import ChatTemplate


class Piece(NamedTuple):
    """A run of a reply's text."""

    text: str
    drafted: bool  # whether it is accepted draft tokens


class PieceSplitter:
    """Follows one reply as it grows."""

    def __init__(self, template: ChatTemplate, special: bool = True) -> None:
        self._template, self._special = template, special
        self._tokens = self._characters = 0  # that have been given out

    def new_pieces(self, reply: Reply, finished: bool) -> list[Piece]:
        drafted = [False]  # the first token comes with the prompt's pass
        for accepted in reply.accepted:
            drafted += [True] * accepted + [False]
        drafted += [False] * (len(reply.tokens) - len(drafted))
        found = []
        for from_draft, run in groupby(drafted[self._tokens : len(reply.tokens)]):
            self._tokens += len(list(run))
            text = self._template.decode(reply.tokens[: self._tokens], self._special)
            if not (finished and self._tokens == len(reply.tokens)):
                text = text.rstrip("\ufffd")  # a character goes with the run that completes it
            if len(text) > self._characters:
                found.append(Piece(text[self._characters :], from_draft))
                self._characters = len(text)
        return found


def pieces(reply: Reply, template: ChatTemplate) -> list[Piece]:
    return PieceSplitter(template).new_pieces(reply, True)
