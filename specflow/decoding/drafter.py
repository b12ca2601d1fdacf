"""Grow each sequence's draft from a proposer's guesses, n-gram lookup and the grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log

import numpy as np
import torch
from torch import Tensor

from specflow.base.requests import Drafting, Request
from specflow.decoding.lookup import look_up
from specflow.decoding.proposer import CacheLimits, Frontier, MakeProposer
from specflow.decoding.tree import ROOT, Tree
from specflow.grammars.state import GrammarState

MAX_FORCED = 24  # tokens in one draft


@dataclass
class DraftContext:
    """What a draft has to continue."""

    request: Request
    reply: list[int]
    states: Tensor  # the target's, since the last draft
    grammar: GrammarState | None  # the drafter's own copy


def draft_cache_tokens(shape: Drafting) -> int:
    """The most tokens that a draft puts into a cache, the target's or the proposer's."""
    return shape.guesses + shape.tokens * (shape.tree_width + 1) + MAX_FORCED


class _Growth:
    """One draft on its way: an EAGLE-2 tree, which keeps the likeliest paths."""

    def __init__(self, context: DraftContext, shape: Drafting) -> None:
        self.context, self.shape, self.tree = context, shape, Tree()
        self._spare = MAX_FORCED
        self._start = self._force(ROOT)
        self._scores: dict[int, float] = {}  # of each guess: its path's log-probability
        self._ends: dict[int, int] = {}  # of the run that a guess forces
        self.frontier = {} if self._has_stopped(self._start) else {self._start: 0.0}

    def allowed(self, node: int) -> np.ndarray | None:
        grammar = self.context.grammar
        return grammar.allowed(self._reply(node)) if grammar and self.shape.mask else None

    def grow(self, guesses: list[tuple[int, int, float]]) -> None:
        """From (node, token, log-probability)."""
        if (grammar := self.context.grammar) and self.shape.mask:
            # Should a mask be stale, the drafter's state must not take in what it cannot parse.
            guesses = [own for own in guesses if grammar.accepts(self._reply(own[0]), [own[1]])]
        new = {self.tree.extend(n, [token]): self.frontier[n] + p for n, token, p in guesses}
        self._scores |= new
        self.frontier = {}
        for node in sorted(new, key=lambda node: -new[node])[: self.shape.tree_width]:
            end = self._ends[node] = self._force(node)
            if not self._has_stopped(end):
                self.frontier[end] = new[node]

    def finish(self) -> Tree:
        best = sorted(self._scores, key=lambda node: -self._scores[node])[: self.shape.guesses]
        paths = [self.tree.words(self._ends.get(node, node)) for node in [self._start, *best]]
        found = self._look_up()
        self.tree = Tree()  # likeliest first, so that the cache seldom has to move a path
        for path in paths:
            self.tree.extend(ROOT, path)
        if found:
            self._force(self.tree.extend(ROOT, paths[0] + found))
        return self.tree

    def _look_up(self) -> list[int]:
        if not self.shape.lookup or self._has_stopped(self._start):
            return []
        reply, grammar = self._reply(self._start), self.context.grammar
        tokens = self.context.request.prompt + reply
        # Beside a proposer's guesses, filling would only make the verification longer.
        found = look_up(tokens, self.shape.lookup, self.shape.tokens, fill=not self._scores)
        stops = [at for at, token in enumerate(found) if token in self.context.request.stop_ids]
        found = found[: stops[0] + 1] if stops else found
        return found[: grammar.accepts(reply, found)] if grammar and self.shape.mask else found

    def _force(self, node: int) -> int:
        grammar = self.context.grammar if self.shape.force else None
        while grammar and self._spare and not self._has_stopped(node):
            reply, words = self.context.reply, self.tree.words(node)
            if not self.shape.mask and grammar.accepts(reply, words) < len(words):
                break
            if not (forced := grammar.forced(reply + words)[: self._spare]):
                break
            self._spare -= len(forced)
            node = self.tree.extend(node, forced)
        return node

    def _reply(self, node: int) -> list[int]:
        return self.context.reply + self.tree.words(node)

    def _has_stopped(self, node: int) -> bool:
        return node != ROOT and self.tree.tokens[node] in self.context.request.stop_ids


class Drafter:
    def __init__(self, shape: Drafting, make: MakeProposer | None, room: CacheLimits) -> None:
        self.shape = shape
        self.proposer = make(room) if make else None
        self._ids = self.proposer.vocabulary.cpu().numpy() if self.proposer else np.empty(0, int)

    def move(self, source: int, destination: int) -> None:
        if self.proposer:
            self.proposer.move(source, destination)

    def draft(self, contexts: Sequence[DraftContext]) -> list[Tree]:
        growths = [_Growth(context, self.shape) for context in contexts]
        if self.proposer:
            sequences = [context.request.prompt + context.reply for context in contexts]
            self.proposer.read(sequences, [context.states for context in contexts])
            for _ in range(self.shape.tokens):
                asked = [(slot, node) for slot, g in enumerate(growths) for node in g.frontier]
                if asked:
                    logits = self.proposer.logits([growth.tree for growth in growths], asked)
                    self._grow(growths, asked, self._masked(growths, asked, logits.float()))
        return [growth.finish() for growth in growths]

    def _masked(self, growths: list[_Growth], asked: Frontier, logits: Tensor) -> Tensor:
        for row, (slot, node) in enumerate(asked):
            if (allowed := growths[slot].allowed(node)) is not None:
                banned = torch.from_numpy(~allowed[self._ids]).to(logits.device)
                logits[row].masked_fill_(banned, -inf)
        return logits

    def _grow(self, growths: list[_Growth], asked: Frontier, logits: Tensor) -> None:
        width, lead = self.shape.tree_width, log(self.shape.min_lead or 1)
        top = logits.log_softmax(-1).topk(min(max(width, 2), logits.shape[1]))
        tokens = self._ids[top.indices.cpu().numpy()].tolist()
        guesses: list[list[tuple[int, int, float]]] = [[] for _ in growths]
        for (slot, node), own, scores in zip(asked, tokens, top.values.tolist(), strict=True):
            if scores[0] - [*scores, -inf][1] >= lead:  # false for NaN, where nothing is allowed
                best = zip(own[:width], scores, strict=False)
                guesses[slot] += [(node, token, score) for token, score in best if score > -inf]
        for growth, own_guesses in zip(growths, guesses, strict=True):
            growth.grow(own_guesses)
