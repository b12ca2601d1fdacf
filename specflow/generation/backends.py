"""Run the target, in Transformers or in vLLM, to write replies and to extract hidden states.

A backend loads the target on first use, so that making one costs nothing. Planning imports this
module, which is why torch is imported only inside functions.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from specflow.base.decode_requests import Reply, Request, TargetInput
from specflow.base.errors import UserError
from specflow.chat.replies import NextTurn
from specflow.engines.endpoint import PROBE_PROMPTS
from specflow.engines.engine import EngineLoad
from specflow.engines.vllm import client, extraction, serve, support
from specflow.generation.config import Generation
from specflow.generation.server import ServerWriter
from specflow.target.checks import check_architecture, check_transformers, why_it_needs_own_cache
from specflow.target.config import Target
from specflow.target.images import images_error

if TYPE_CHECKING:
    from specflow.generation.transformers_backend import TransformersBackend
    from specflow.states.files import StoredTensors

# For the check that a server serves the target.
_PROBES = 16
_PROBE_TOKENS = 32
# Rounding and quantisation change some of the best tokens, but seldom one that has a clear lead.
_MIN_AGREEMENT = 0.8
_CLEAR_LEAD = 1.0  # in logits
_MAX_CLEAR_MISSES = 0.03


class ReplyWriter(Protocol):
    """Anything that can have the target answer prompts."""

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        """Return the replies in the order of the requests, and call `on_reply` as each ends."""


class HiddenStateExtractor(Protocol):
    """Anything that can compute the target's hidden states for sequences of tokens."""

    def states(self, sequences: Sequence[TargetInput]) -> Iterator["StoredTensors"]:
        """Yield each sequence's states in their stored form, in order, as soon as they are ready.

        They are converted where they were computed, and may still be on that device.
        """


class Backends(ExitStack):
    """Makes the writers and extractors that the settings ask for. Closing it unloads them all."""

    def __init__(
        self, target: Target, settings: Generation, max_length: int, images: bool = False
    ) -> None:
        super().__init__()
        self.target = target
        self.settings = settings
        self.load = EngineLoad(settings.batch_size, max_length, images=images)

    def writer(self, layers: Sequence[int] | None = None) -> ReplyWriter:
        """Make a reply writer. With `layers`, its replies may come with their hidden states."""
        if self.settings.server.url:
            return ServerBackend(self.target, self.settings)
        return self._backend(None if self.settings.backend == "vllm" else layers)

    def extractor(self, layers: Sequence[int]) -> HiddenStateExtractor:
        """Make an extractor for the inputs of `layers`, followed by the last hidden state."""
        return self._backend(layers)

    def _backend(self, layers: Sequence[int] | None) -> "VllmBackend | TransformersBackend":
        if self.settings.backend == "vllm":
            return VllmBackend(self, layers)
        from specflow.generation.transformers_backend import TransformersBackend

        return TransformersBackend(self.target, self.settings, layers, cleanup=self)

    def unrounded(self) -> "Backends":
        """Return a copy for checks, whose states are not rounded to `generate.storage`."""
        settings = self.settings.model_copy(update={"storage": "auto"})
        return Backends(self.target, settings, self.load.max_length, self.load.images)

    def verify_extractor(self, layers: Sequence[int]) -> None:
        """Load vLLM's extractor and unload it, since it refuses a wrong teacher as it loads."""
        with self.unrounded() as backends:
            _ = VllmBackend(backends, layers)._client


def check_backend(target: Target, settings: Generation) -> None:
    """Refuse a backend that cannot run this target, and suggest the other one."""
    check_architecture(target)
    if settings.backend == "vllm":
        support.check_usable(target, "generate.backend=transformers", needs_states=True)
    else:
        check_transformers(target, "generate.backend=vllm")


def check_backend_images(target: Target, settings: Generation) -> None:
    """Refuse a backend that would not show images to the target."""
    if settings.server.url:
        raise UserError(
            "generate.server.url is sent prompts as token ids, which cannot hold an image. Use "
            "generate.backend=vllm in its place, or data.images=skip."
        )
    if settings.backend == "vllm":
        serve.check_image_arguments(target)
    elif reason := why_it_needs_own_cache(target):
        raise images_error(target, f"it has {reason}")


class VllmBackend:
    """Runs the target in a vLLM worker process.

    The two jobs need differently configured engines, so an object does only one of them: it
    extracts states if it has `layers`, and otherwise it writes replies.
    """

    def __init__(self, backends: Backends, layers: Sequence[int] | None) -> None:
        self.backends = backends
        self.layers = layers

    @cached_property
    def _client(self) -> client.WorkerClient:
        target, load, settings = self.backends.target, self.backends.load, self.backends.settings
        if self.layers is None:
            engine = client.start(target, load, {}, settings.timeout)
        else:
            engine = extraction.start(target, load, self.layers, settings.storage, settings.timeout)
        return self.backends.enter_context(engine)

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        return self._client.generate(requests, on_reply)

    def converse(
        self, requests: dict[int, Request], next_turn: NextTurn, on_reply: Callable[[], None]
    ) -> None:
        """Give a chat's place in the batch to its next turn, while vLLM still has it cached.

        vLLM serves requests in the order of their arrival, so the other chats wait here.
        """
        waiting, running = deque(requests.items()), 0
        while waiting or running:
            free = min(self.backends.load.concurrency - running, len(waiting))
            joining = [waiting.popleft() for _ in range(free)]
            sent = [(index, vars(request)) for index, request in joining]
            finished = list(self._client.call("advance", joining=sent))
            running += len(joining) - len(finished)
            for index, tokens, _ in finished:
                on_reply()
                if request := next_turn(index, Reply(tokens)):
                    waiting.appendleft((index, request))

    def states(self, sequences: Sequence[TargetInput]) -> Iterator["StoredTensors"]:
        return extraction.states(self._client, sequences)


class ServerBackend(ServerWriter):
    """Has `generate.server.url` write the replies, once it is shown to serve the target.

    Its name there shows nothing. So it first writes short greedy replies, and the target says which
    tokens it would have written.
    """

    def __init__(self, target: Target, settings: Generation) -> None:
        super().__init__(settings.server, target)
        self._settings = settings
        self._is_checked = False

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        if requests and not self._is_checked:
            probes = self._probe_requests(requests)
            self._check_replies(probes, super().write(probes, lambda: None))
            self._is_checked = True
        return super().write(requests, on_reply)

    def _probe_requests(self, requests: Sequence[Request]) -> list[Request]:
        """Greedy requests for the shortest of the prompts, and for general ones if those are few.

        The run's own prompts come first, because a fine-tune differs from its base most on those.
        """
        distinct = {tuple(request.prompt): request for request in requests}
        chosen = sorted(distinct.values(), key=lambda request: len(request.prompt))
        for text in PROBE_PROMPTS:
            prompt = self._template.prompt([{"role": "user", "content": text}])
            chosen.append(Request(prompt, _PROBE_TOKENS, self._template.stop_ids))
        return [
            replace(
                request,
                max_new_tokens=min(request.max_new_tokens, _PROBE_TOKENS),
                temperature=0.0,
                grammar=None,  # which would overrule the best token
            )
            for request in chosen[:_PROBES]
        ]

    def _check_replies(self, requests: Sequence[Request], replies: Sequence[Reply]) -> None:
        """Raise `UserError` unless the server's greedy replies are the target's own best tokens."""
        import torch

        from specflow.states.files import decode_states
        from specflow.target.head import load_head

        pairs = zip(requests, replies, strict=True)
        answered = [(request.prompt, reply.tokens) for request, reply in pairs if reply.tokens]
        if not answered:
            raise UserError(f"{self.url} gave no reply to check: {replies[0].refusal}.")
        # The target is loaded for a moment, as whatever computes its hidden states will later.
        max_length = max(len(request.prompt) + request.max_new_tokens for request in requests)
        with Backends(self.target, self._settings, max_length).unrounded() as backends:
            sequences = [TargetInput(prompt + tokens[:-1]) for prompt, tokens in answered]
            all_states = backends.extractor([1]).states(sequences)
            last_states = [
                decode_states(states)[-len(tokens) :, -1].cpu()
                for states, (_, tokens) in zip(all_states, answered, strict=True)
            ]
        logits = load_head(self.target).logits(torch.cat(last_states))  # [tokens, V]
        written = torch.tensor([token for _, tokens in answered for token in tokens])
        # How far the target's best token is ahead of the one that the server wrote.
        leads = logits.amax(-1) - logits[torch.arange(len(written)), written]
        leads = leads[leads.isfinite()]  # a row on which the target overflows is skipped later
        agreement = float((leads == 0).float().mean())
        clear_misses = float((leads > _CLEAR_LEAD).float().mean())
        if not (agreement >= _MIN_AGREEMENT and clear_misses <= _MAX_CLEAR_MISSES):
            raise UserError(
                f"{self.url} serves another model than {self.target.path}: {agreement:.0%} of its "
                f"greedy tokens are the target's, and {clear_misses:.0%} are far from that. Serve "
                "the target there, or remove generate.server.url."
            )
