"""One decoding loop, with continuous batching, for plain and speculative decoding alike."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

import torch
from torch import Tensor

from specflow.base.requests import Drafting, Reply, Request
from specflow.base.transfers import lists_to_device
from specflow.decoding.drafter import DraftContext, Drafter, draft_cache_tokens
from specflow.decoding.proposer import CacheLimits, MakeProposer
from specflow.decoding.sampling import NextToken, Sampler, next_token
from specflow.decoding.tree import Tree, verify
from specflow.grammars.state import Grammars, GrammarState
from specflow.runtime.runner import TargetRunner


@dataclass
class RunningRequest:
    """One request on its way."""

    index: int
    request: Request
    reply: Reply = field(default_factory=lambda: Reply([]))
    new_states: Tensor = field(default_factory=lambda: torch.empty(0))  # since the last draft
    states: list[Tensor] = field(default_factory=list)  # so far, if they are kept
    grammar: GrammarState | None = None
    draft_grammar: GrammarState | None = None

    @property
    def finished(self) -> bool:
        tokens = self.reply.tokens
        return bool(tokens) and (
            len(tokens) >= self.request.max_new_tokens or tokens[-1] in self.request.stop_ids
        )

    def next_token(self) -> NextToken:
        return next_token(self.request, self.reply.tokens, self.grammar)

    def context(self) -> DraftContext:
        return DraftContext(self.request, self.reply.tokens, self.new_states, self.draft_grammar)


@dataclass
class Decoder:
    runner: TargetRunner
    batch_size: int = 1
    drafting: Drafting | None = None
    proposer: MakeProposer | None = None  # without one, only lookup and the grammar draft
    keep_states: bool = False
    grammars: Grammars | None = None  # give it to keep compiled grammars from decoder to decoder

    def __post_init__(self) -> None:
        self.grammars = self.grammars or Grammars(self.runner.target)

    def decode(
        self, requests: Sequence[Request], on_reply: Callable[[], None] = lambda: None
    ) -> list[Reply]:
        done = {}
        for item in self.steps(requests):
            if item.finished:
                if self.keep_states:
                    item.reply.states = torch.cat(item.states).cpu()
                done[item.index] = item.reply
                on_reply()
        return [done[index] for index in range(len(requests))]

    @torch.inference_mode()
    def steps(self, requests: Sequence[Request]) -> Iterator[RunningRequest]:
        """Yield a request each time that its reply has grown."""
        if not requests:
            return
        batch = _Batch(self, requests)
        waiting = deque(RunningRequest(index, request) for index, request in enumerate(requests))
        while waiting or batch.active:
            # Each pass reads all the weights, so rows join a large batch several at a time.
            free = min(batch.slots - len(batch.active), len(waiting))
            if free and free >= min(batch.slots // 8, len(waiting)):
                yield from batch.admit([waiting.popleft() for _ in range(free)])
            else:
                yield from batch.step()
            batch.release()


class _Batch:
    """The caches and sequences of one run."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request]) -> None:
        self.runner, self.keep_states, shape = decoder.runner, decoder.keep_states, decoder.drafting
        assert decoder.grammars
        self.grammars = decoder.grammars
        self.slots = min(decoder.batch_size, len(requests))
        self.active: list[RunningRequest] = []  # the place in this list is the slot
        capacity = max(len(r.prompt) + r.max_new_tokens for r in requests)
        self.drafter = None
        if shape:
            capacity += draft_cache_tokens(shape)
            self.drafter = Drafter(
                shape, decoder.proposer, CacheLimits(self.slots, capacity, shape.tokens)
            )
        # What all prompts start with, usually a system message, is computed once, in a spare slot.
        shared = list(commonprefix([r.prompt[:-1] for r in requests])) * (len(requests) > 1)
        self.cache = self.runner.new_cache(self.slots + bool(shared), capacity)
        self.shared = len(shared)
        self.prefix = self.runner.prefill(self.cache, [self.slots], [shared])[0] if shared else []

    def admit(self, joining: list[RunningRequest]) -> list[RunningRequest]:
        slots = range(len(self.active), len(self.active) + len(joining))
        for slot in slots:
            self.cache.copy(self.slots if self.shared else slot, slot, self.shared)
        rests = [item.request.prompt[self.shared :] for item in joining]
        states, output = self.runner.prefill(self.cache, slots, rests)
        for item, prompt_states in zip(joining, states, strict=True):
            if item.request.grammar:
                item.grammar = self.grammars.start(item.request.grammar)
                item.draft_grammar = item.grammar.copy() if self.drafter else None
            self._record(item, torch.cat([*self.prefix, prompt_states]))
        self._add_one_token(joining, output)
        self.active += joining
        return joining

    def _add_one_token(self, items: list[RunningRequest], output: Tensor) -> None:
        choose = Sampler(self.runner.logits(output))
        tokens = choose.for_all_rows([item.next_token() for item in items])
        for item, token in zip(items, tokens, strict=True):
            item.reply.tokens.append(token)

    def step(self) -> list[RunningRequest]:
        """One pass, which adds at least one token to every sequence."""
        if self.drafter:
            return self._verify(self.drafter.draft([item.context() for item in self.active]))
        fed = [item.reply.tokens[-1:] for item in self.active]
        states, output = self.runner.feed(self.cache, range(len(fed)), fed)
        for item, token_states in zip(self.active, states.split(1), strict=True):
            self._record(item, token_states)
        self._add_one_token(self.active, output)
        return self.active

    def _verify(self, trees: list[Tree]) -> list[RunningRequest]:
        active, roots = self.active, self.cache.lengths[: len(self.active)]
        fed, parents = [], []
        for item, tree, root in zip(active, trees, roots, strict=True):
            fed.append([item.reply.tokens[-1], *tree.tokens])
            parents += [root - 1, *(root + 1 + parent for parent in tree.parents)]
        states, output = self.runner.feed(self.cache, range(len(active)), fed, parents)
        choose, first, kept_rows = Sampler(self.runner.logits(output)), 0, []
        for slot, (item, tree, root) in enumerate(zip(active, trees, roots, strict=True)):
            nodes = self._accept(item, tree, choose, first)
            self.cache.keep(slot, root + 1, [root + 1 + node for node in nodes])
            kept_rows.append([first, *(first + 1 + node for node in nodes)])
            first += 1 + len(tree)
        for item, rows in zip(active, lists_to_device(kept_rows, states.device), strict=True):
            self._record(item, states[rows])
        return active

    def _accept(self, item: RunningRequest, tree: Tree, choose: Sampler, first: int) -> list[int]:
        """Extend the reply. Returns the nodes that stay in the cache."""
        request, reply = item.request, item.reply.tokens
        nodes, tokens = verify(
            tree,
            lambda node, new: choose(first + 1 + node, request, reply + new, item.grammar),
            request.stop_ids,
        )
        item.reply.accepted.append(len(nodes))  # also past the limit, as vLLM counts
        tokens = tokens[: request.max_new_tokens - len(reply)]
        reply += tokens
        return nodes[: len(tokens) - 1]

    def _record(self, item: RunningRequest, states: Tensor) -> None:
        item.new_states = states
        if self.keep_states:
            item.states.append(states)

    def release(self) -> None:
        """Fill finished slots from the end, so that those in use stay in a row."""
        for slot in reversed(range(len(self.active))):
            if self.active[slot].finished:
                last = len(self.active) - 1
                self.cache.copy(last, slot, self.cache.lengths[last])
                if self.drafter:
                    self.drafter.move(last, slot)
                self.active[slot] = self.active[last]
                self.active.pop()
