"""Grow each sequence's draft from a proposer's guesses, n-gram lookup and the grammar.

The draft is EAGLE-2's dynamic tree, and a chain is such a tree of width 1. Each round continues
only the `tree_width` likeliest paths of the round before, the *frontier*. With a depth of 2, a
width of 2 and `tree_tokens=4`, and with each path's probability beside it:

           round 1         round 2
    ROOT -+- a 0.6 * ---+- c 0.42 *
          |             +- d 0.12
          +- b 0.3 * ---+- e 0.15 *
                        +- f 0.06

The four likeliest guesses, marked *, go to the target. Two sources add tokens that need no model:
wherever a grammar leaves no choice, its *forced* tokens are appended to the path, and n-gram lookup
adds one more path from the start.

A probabilistic draft is a chain whose guesses are drawn from the proposer's distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log

import numpy as np
import torch
from torch import Tensor

from specflow.base.decode_requests import Drafting, Request
from specflow.decoding.lookup import look_up
from specflow.decoding.proposer import CacheLimits, Frontier, MakeProposer
from specflow.decoding.sampling import NextToken, draw_guesses
from specflow.decoding.tree import ROOT, DrawnGuess, Tree
from specflow.grammars.state import GrammarState

MAX_FORCED_TOKENS = 24  # in one draft

Guess = tuple[int, int, float]  # a node, a token to follow it, and that token's log-probability


@dataclass
class DraftContext:
    """What the drafter knows of one sequence at the start of a step."""

    request: Request
    reply: list[int]  # the tokens so far
    states: Tensor  # the target's hidden states that are new since the last draft
    grammar: GrammarState | None  # a copy, so that drafting leaves the target's state alone


def draft_cache_tokens(drafting: Drafting) -> int:
    """The most tokens that a draft puts into a cache, the target's or the proposer's."""
    return drafting.guesses + drafting.tokens * (drafting.tree_width + 1) + MAX_FORCED_TOKENS


class Drafter:
    """Drafts a tree for every running sequence, with one call to the proposer for each depth."""

    def __init__(
        self, drafting: Drafting, make_proposer: MakeProposer | None, limits: CacheLimits
    ) -> None:
        is_chain = drafting.tree_width == 1 and not drafting.lookup
        assert is_chain or drafting.sample_method == "greedy", "only a chain can be sampled"
        self.drafting = drafting
        self.proposer = make_proposer(limits) if make_proposer else None
        self._target_ids = (  # for each of the proposer's logits
            self.proposer.vocabulary.cpu().numpy() if self.proposer else np.empty(0, int)
        )

    def move(self, source: int, destination: int) -> None:
        """Follow a sequence that the decoder has moved to another slot."""
        if self.proposer:
            self.proposer.move(source, destination)

    def draft(self, contexts: Sequence[DraftContext]) -> list[Tree]:
        """A tree for each sequence. `contexts` are in the order of their slots."""
        builders = [_TreeBuilder(context, self.drafting) for context in contexts]
        if self.proposer:
            sequences = [context.request.prompt + context.reply for context in contexts]
            self.proposer.read(sequences, [context.states for context in contexts])
            for _ in range(self.drafting.tokens):
                frontier = [
                    (slot, node)
                    for slot, builder in enumerate(builders)
                    for node in builder.frontier
                ]
                if not frontier:
                    break
                trees = [builder.tree for builder in builders]
                logits = self.proposer.logits(trees, frontier).float()
                self._add_guesses(builders, frontier, logits)
        return [builder.finish() for builder in builders]

    def _add_guesses(
        self, builders: list["_TreeBuilder"], frontier: Frontier, logits: Tensor
    ) -> None:
        """Give each node of the frontier its `tree_width` likeliest tokens, or one drawn token."""
        for row, (slot, node) in enumerate(frontier):  # leave out what a grammar forbids
            allowed = builders[slot].allowed_after(node)
            if allowed is not None:
                banned = torch.from_numpy(~allowed[self._target_ids]).to(logits.device)
                logits[row].masked_fill_(banned, -inf)

        width = self.drafting.tree_width
        min_log_lead = log(self.drafting.min_lead or 1)
        # Even a chain needs the second-best token, to tell the lead of the best.
        top = logits.log_softmax(-1).topk(min(max(width, 2), logits.shape[1]))
        top_tokens = self._target_ids[top.indices.cpu().numpy()].tolist()
        top_log_probs = top.values.tolist()
        drawn_by_row = self._draw(builders, frontier, logits)

        guesses_by_slot: list[list[Guess]] = [[] for _ in builders]
        for row, (slot, node) in enumerate(frontier):
            tokens, log_probs = top_tokens[row], top_log_probs[row]
            runner_up = log_probs[1] if len(log_probs) > 1 else -inf
            # Where nothing is allowed, the log-probabilities are NaN, and this is false.
            if not log_probs[0] - runner_up >= min_log_lead:
                continue
            drawn = drawn_by_row.get(row)
            if drawn:
                tree = builders[slot].tree
                tree.drawn[len(tree.path(node))] = drawn
                tokens = [drawn.token]  # a chain has no use for its log-probability
            guesses_by_slot[slot] += [
                (node, token, log_prob)
                for token, log_prob in zip(tokens[:width], log_probs, strict=False)
                if log_prob > -inf
            ]
        for builder, guesses in zip(builders, guesses_by_slot, strict=True):
            builder.grow(guesses)

    def _draw(
        self, builders: list["_TreeBuilder"], frontier: Frontier, logits: Tensor
    ) -> dict[int, DrawnGuess]:
        """If the draft is probabilistic, sample a guess for each row whose request samples."""
        if self.drafting.sample_method == "greedy":
            return {}
        choices = {
            row: builders[slot].choice_after(node)
            for row, (slot, node) in enumerate(frontier)
            if builders[slot].context.request.temperature
        }
        if not choices:
            return {}
        assert self.proposer
        columns, probabilities = draw_guesses(logits[list(choices)], list(choices.values()))
        return {
            row: DrawnGuess(int(self._target_ids[column]), distribution, self.proposer.vocabulary)
            for row, column, distribution in zip(choices, columns, probabilities, strict=True)
        }


class _TreeBuilder:
    """Builds one sequence's draft: call `grow` once for each depth, and then `finish`."""

    def __init__(self, context: DraftContext, drafting: Drafting) -> None:
        self.context = context
        self.drafting = drafting
        self.tree = Tree()
        self._masking_grammar = context.grammar if drafting.mask else None
        self._forced_tokens_left = MAX_FORCED_TOKENS
        self._path_log_probs: dict[int, float] = {}  # by guessed node
        self._forced_ends: dict[int, int] = {}  # guessed node -> the last node that it forces
        self._start = self._add_forced_tokens(ROOT)  # the node where guessing starts
        # The nodes to continue in the next round, with the log-probabilities of their paths.
        self.frontier = {} if self._is_stop(self._start) else {self._start: 0.0}

    def allowed_after(self, node: int) -> np.ndarray | None:
        """[V], true for the tokens that may be guessed after `node`. None if all may."""
        grammar = self._masking_grammar
        return grammar.allowed(self._reply_up_to(node)) if grammar else None

    def choice_after(self, node: int) -> NextToken:
        """What drawing a guess after `node` depends on. Its logits have been masked already."""
        return NextToken(self.context.request, len(self._reply_up_to(node)), allowed=None)

    def grow(self, guesses: list[Guess]) -> None:
        """Add one round of guesses, and make the likeliest of them the next frontier."""
        grammar = self._masking_grammar
        new_log_probs: dict[int, float] = {}
        for parent, token, log_prob in guesses:
            # Should a mask be stale, the grammar's state must not take in what it cannot parse.
            if grammar and not grammar.accepts(self._reply_up_to(parent), [token]):
                continue
            node = self.tree.extend(parent, [token])
            new_log_probs[node] = self.frontier[parent] + log_prob
        self._path_log_probs |= new_log_probs

        self.frontier = {}
        for node in _likeliest(new_log_probs, self.drafting.tree_width):
            end = self._forced_ends[node] = self._add_forced_tokens(node)
            if not self._is_stop(end):
                self.frontier[end] = new_log_probs[node]

    def finish(self) -> Tree:
        """The tree to verify: the likeliest guesses, what they force, and the looked-up path."""
        kept_nodes = [self._start, *_likeliest(self._path_log_probs, self.drafting.guesses)]
        paths = [self.tree.path_tokens(self._forced_ends.get(node, node)) for node in kept_nodes]
        looked_up = self._look_up()

        # The likeliest paths go in first, so that the cache seldom has to move the accepted one.
        self.tree = Tree(drawn=self.tree.drawn)
        for path in paths:
            self.tree.extend(ROOT, path)
        if looked_up:
            forced_at_start = paths[0]
            self._add_forced_tokens(self.tree.extend(ROOT, forced_at_start + looked_up))
        return self.tree

    def _look_up(self) -> list[int]:
        """What n-gram lookup offers after the start, up to a stop token or a grammar's veto."""
        if not self.drafting.lookup or self._is_stop(self._start):
            return []
        request, reply = self.context.request, self._reply_up_to(self._start)
        tokens = look_up(
            request.prompt + reply,
            sizes=self.drafting.lookup,
            count=self.drafting.tokens,
            # Beside a proposer's guesses, filling would only make the verification longer.
            fill=not self._path_log_probs,
        )
        for index, token in enumerate(tokens):
            if token in request.stop_ids:
                tokens = tokens[: index + 1]
                break
        grammar = self._masking_grammar
        return tokens[: grammar.accepts(reply, tokens)] if grammar else tokens

    def _add_forced_tokens(self, node: int) -> int:
        """Append the tokens that the grammar forces after `node`. Returns the path's new end."""
        grammar = self.context.grammar if self.drafting.force else None
        while grammar and self._forced_tokens_left and not self._is_stop(node):
            reply, path_tokens = self.context.reply, self.tree.path_tokens(node)
            # Guesses that were not masked may have broken the grammar already.
            if not self.drafting.mask and grammar.accepts(reply, path_tokens) < len(path_tokens):
                break
            forced = grammar.forced(reply + path_tokens)[: self._forced_tokens_left]
            if not forced:
                break
            self._forced_tokens_left -= len(forced)
            node = self.tree.extend(node, forced)
        return node

    def _reply_up_to(self, node: int) -> list[int]:
        """The reply as it would be if the path to `node` were accepted."""
        return self.context.reply + self.tree.path_tokens(node)

    def _is_stop(self, node: int) -> bool:
        return node != ROOT and self.tree.tokens[node] in self.context.request.stop_ids


def _likeliest(log_probs: dict[int, float], count: int) -> list[int]:
    """The `count` likeliest nodes, best first. In a tie, the older node wins."""
    return sorted(log_probs, key=lambda node: -log_probs[node])[:count]
