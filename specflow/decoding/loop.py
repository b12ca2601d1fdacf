"""One decoding loop, with continuous batching, for plain and speculative decoding alike.

Between steps, the target's cache holds all of a sequence but its last token, which has been chosen
and not yet read. A speculative step for the text "a b c" goes like this:

    1. draft      the drafter offers "x y"            cache: a b
    2. score      the target reads "c x y" at once    cache: a b c x y
    3. accept     it chooses x after c, q after x     text:  a b c x q
    4. roll back  y is dropped                        cache: a b c x

Plain decoding reads only "c", and chooses one token. Either way, every token of a reply is the
target's choice, so a draft changes the speed and not how likely any text is.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from os.path import commonprefix

import torch
from torch import Tensor

from specflow.base.decode_requests import Drafting, Reply, Request
from specflow.base.transfers import lists_to_device
from specflow.decoding.drafter import DraftContext, Drafter, draft_cache_tokens
from specflow.decoding.proposer import CacheLimits, MakeProposer
from specflow.decoding.sampling import NO_TOKEN, NextToken, Sampler, next_token
from specflow.decoding.tree import Tree, verify
from specflow.grammars.state import Grammars, GrammarState
from specflow.runtime.runner import TargetRunner

NOT_FINITE = "the target's logits are NaN or infinite (try target.dtype=float32)"


@dataclass
class RunningRequest:
    """A request with its reply so far, and the state that decoding keeps for it."""

    index: int  # in the list of requests
    request: Request
    reply: Reply = field(default_factory=lambda: Reply([]))
    # The target's hidden states: those of the latest pass, which the drafter reads next, and with
    # `Decoder.keep_states` those of every pass.
    new_states: Tensor = field(default_factory=lambda: torch.empty(0))
    states: list[Tensor] = field(default_factory=list)
    grammar: GrammarState | None = None
    draft_grammar: GrammarState | None = None  # the drafter's copy

    @property
    def finished(self) -> bool:
        if self.reply.refusal:
            return True
        tokens = self.reply.tokens
        return bool(tokens) and (
            len(tokens) >= self.request.max_new_tokens or tokens[-1] in self.request.stop_ids
        )

    def append(self, token: int) -> None:
        """Add the sampler's choice to the reply, or give the reply up if there was none."""
        if token == NO_TOKEN:
            self.reply.refusal = NOT_FINITE
        else:
            self.reply.tokens.append(token)

    def next_token(self) -> NextToken:
        """What the sampler needs to choose this reply's next token."""
        return next_token(self.request, self.reply.tokens, self.grammar)

    def draft_context(self) -> DraftContext:
        return DraftContext(self.request, self.reply.tokens, self.new_states, self.draft_grammar)


@dataclass
class Decoder:
    """Writes replies with the target. It keeps no cache between calls, so calls can overlap."""

    runner: TargetRunner
    batch_size: int = 1  # the most requests that run at a time
    drafting: Drafting | None = None  # None means plain decoding
    proposer: MakeProposer | None = None  # without one, drafts come from lookup and the grammar
    keep_states: bool = False  # whether `decode` fills in `Reply.states`
    grammars: Grammars | None = None  # pass one in to share compiled grammars between decoders

    def __post_init__(self) -> None:
        self.grammars = self.grammars or Grammars(self.runner.target)

    def decode(
        self, requests: Sequence[Request], on_reply: Callable[[], None] = lambda: None
    ) -> list[Reply]:
        """The replies, in the order of the requests. `on_reply` is called as each is finished."""
        replies = {}
        for running in self.steps(requests):
            if running.finished:
                if self.keep_states and not running.reply.refusal:
                    running.reply.states = torch.cat(running.states).cpu()
                replies[running.index] = running.reply
                on_reply()
        return [replies[index] for index in range(len(requests))]

    @torch.inference_mode()
    def steps(self, requests: Sequence[Request]) -> Iterator[RunningRequest]:
        """Yield a request each time that its reply has grown."""
        if not requests:
            return
        batch = _Batch(self, requests)
        waiting = deque(RunningRequest(index, request) for index, request in enumerate(requests))
        while waiting or batch.active:
            can_join = min(batch.slots - len(batch.active), len(waiting))
            # A prefill reads all the weights, so requests join a large batch several at a time.
            worth_a_prefill = can_join >= min(batch.slots // 8, len(waiting))
            if can_join and worth_a_prefill:
                yield from batch.admit([waiting.popleft() for _ in range(can_join)])
            else:
                yield from batch.step()
            batch.release_finished()


class _Batch:
    """The running requests of one call to the decoder, with the target's cache and the drafter."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request]) -> None:
        assert decoder.grammars
        self.grammars = decoder.grammars
        self.runner = decoder.runner
        self.keep_states = decoder.keep_states
        self.slots = min(decoder.batch_size, len(requests))
        self.active: list[RunningRequest] = []  # a request's index here is its slot in the caches

        capacity = max(len(request.prompt) + request.max_new_tokens for request in requests)
        self.drafter = None
        drafting = decoder.drafting
        if drafting:
            capacity += draft_cache_tokens(drafting)
            limits = CacheLimits(slots=self.slots, capacity=capacity, depth=drafting.tokens)
            self.drafter = Drafter(drafting, decoder.proposer, limits)

        # What all prompts start with, usually a system message, is computed once, in a spare slot.
        # A prompt's last token is left out, as its own prefill needs one to get logits from.
        # It also ends before any image, since different images have the same ids.
        beginnings = [
            request.prompt[: request.images[0].start if request.images else -1]
            for request in requests
        ]
        prefix = list(commonprefix(beginnings)) if len(requests) > 1 else []
        self.prefix_length = len(prefix)
        self.prefix_slot = self.slots
        self.prefix_states: list[Tensor] = []  # one tensor, if there is a prefix
        self.cache = self.runner.new_cache(self.slots + 1 if prefix else self.slots, capacity)
        if prefix:
            self.prefix_states, _ = self.runner.prefill(self.cache, [self.prefix_slot], [prefix])

    def admit(self, joining: list[RunningRequest]) -> list[RunningRequest]:
        """Prefill these requests into the free slots, and give each its first token."""
        slots = range(len(self.active), len(self.active) + len(joining))
        for slot in slots:
            if self.prefix_length:
                self.cache.copy(self.prefix_slot, slot, self.prefix_length)
            else:
                self.cache.roll_back(slot, 0)
        suffixes = [running.request.prompt[self.prefix_length :] for running in joining]
        images = [running.request.images for running in joining]
        states, output = self.runner.prefill(self.cache, slots, suffixes, images)
        for running, suffix_states in zip(joining, states, strict=True):
            if running.request.grammar:
                running.grammar = self.grammars.start(running.request.grammar)
                running.draft_grammar = running.grammar.copy() if self.drafter else None
            self._record_states(running, torch.cat([*self.prefix_states, suffix_states]))
        self._sample_one_token(joining, output)
        self.active += joining
        return joining

    def step(self) -> list[RunningRequest]:
        """Run the target once, which adds at least one token to every active request."""
        if self.drafter:
            self._speculative_step(self.drafter)
        else:
            last_tokens = [running.reply.tokens[-1:] for running in self.active]
            states, output = self.runner.feed(self.cache, range(len(self.active)), last_tokens)
            for running, token_states in zip(self.active, states.split(1), strict=True):
                self._record_states(running, token_states)
            self._sample_one_token(self.active, output)
        return self.active

    def release_finished(self) -> None:
        """Drop finished requests. The last one fills each gap, to keep the slots consecutive."""
        for slot in reversed(range(len(self.active))):
            if self.active[slot].finished:
                last_slot = len(self.active) - 1
                self.cache.copy(last_slot, slot, self.cache.lengths[last_slot])
                if self.drafter:
                    self.drafter.move(last_slot, slot)
                self.active[slot] = self.active[last_slot]
                self.active.pop()

    def _speculative_step(self, drafter: Drafter) -> None:
        # 1. Draft.
        trees = drafter.draft([running.draft_context() for running in self.active])

        # 2. Score. A sequence feeds its last token, the tree's root, and then the nodes in order.
        # So node n lies n + 1 after the root, both in the cache and in the rows of the output.
        # That holds for ROOT too, which is -1.
        root_places = self.cache.lengths[: len(self.active)]
        states, sampler = self._score(trees, root_places)
        bounds = accumulate((1 + len(tree) for tree in trees), initial=0)
        are_finite = [sampler.is_finite(slice(*rows)) for rows in pairwise(bounds)]
        if not all(are_finite):
            # A NaN in one node spoils its whole tree, though the target may never choose that node.
            trees = [tree if ok else Tree() for tree, ok in zip(trees, are_finite, strict=True)]
            for slot, root_place in enumerate(root_places):
                self.cache.erase(slot, root_place)
            states, sampler = self._score(trees, root_places)

        # 3. Accept, and 4. roll back to the root and the accepted nodes.
        kept_rows = []  # by slot
        root_row = 0
        for slot, running in enumerate(self.active):
            tree, first_node_place = trees[slot], root_places[slot] + 1
            nodes = self._accept(running, tree, sampler, root_row)
            path = [first_node_place + node for node in nodes]
            self.cache.roll_back(slot, first_node_place, path)
            kept_rows.append([root_row, *(root_row + 1 + node for node in nodes)])
            root_row += 1 + len(tree)

        # The next draft starts from the hidden states of the tokens that were kept.
        row_indices = lists_to_device(kept_rows, states.device)
        for running, rows in zip(self.active, row_indices, strict=True):
            self._record_states(running, states[rows])

    def _score(self, trees: list[Tree], root_places: list[int]) -> tuple[Tensor, Sampler]:
        """Feed the trees to the target. Returns its states, and a sampler of its logits."""
        tokens, parent_places = [], []
        for running, tree, root_place in zip(self.active, trees, root_places, strict=True):
            tokens.append([running.reply.tokens[-1], *tree.tokens])
            parent_places.append(root_place - 1)
            parent_places += [root_place + 1 + parent for parent in tree.parents]
        states, output = self.runner.feed(self.cache, range(len(tokens)), tokens, parent_places)
        return states, Sampler(self.runner.logits(output))

    def _accept(
        self, running: RunningRequest, tree: Tree, sampler: Sampler, root_row: int
    ) -> list[int]:
        """Extend the reply with the target's choices. Returns the nodes that stay in the cache."""
        request, reply = running.request, running.reply
        if not sampler.is_finite(slice(root_row, root_row + 1)):
            reply.refusal = NOT_FINITE
            return []

        def choose_after(node: int, new_tokens: list[int]) -> int:
            row = root_row + 1 + node
            guess = tree.drawn.get(len(new_tokens))
            return sampler(row, request, reply.tokens + new_tokens, running.grammar, guess)

        accepted_nodes, new_tokens = verify(tree, choose_after, request.stop_ids)
        # Like vLLM, count accepted tokens even if they lie past `max_new_tokens`.
        reply.accepted.append(len(accepted_nodes))
        new_tokens = new_tokens[: request.max_new_tokens - len(reply.tokens)]
        reply.tokens += new_tokens
        return accepted_nodes[: len(new_tokens) - 1]  # the last token is never in the cache

    def _sample_one_token(self, requests: list[RunningRequest], output: Tensor) -> None:
        """Add a token to each reply, from the target's `output` [len(requests), H]."""
        sampler = Sampler(self.runner.logits(output))
        tokens = sampler.for_all_rows([running.next_token() for running in requests])
        for running, token in zip(requests, tokens, strict=True):
            running.append(token)

    def _record_states(self, running: RunningRequest, states: Tensor) -> None:
        running.new_states = states
        if self.keep_states:
            running.states.append(states)
