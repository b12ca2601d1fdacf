"""Run the target, in Transformers or in vLLM, to write replies and to extract hidden states.

A backend loads the target on first use, so that making one costs nothing. Planning imports this
module, which is why torch is imported only inside methods.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from specflow.base.errors import UserError
from specflow.base.requests import Reply, Request
from specflow.engines.engine import EngineLoad
from specflow.engines.vllm import client, extraction, support
from specflow.generation.config import Generation
from specflow.generation.served_model import check_replies, probe_requests
from specflow.generation.server import ServerWriter
from specflow.grammars.state import Grammars
from specflow.target.checks import check_architecture, check_transformers
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.runtime.runner import TargetRunner
    from specflow.states.files import StoredTensors

_MAX_KEPT_BYTES = 4 << 30  # of hidden states that may be held in memory along with the replies


class ReplyWriter(Protocol):
    """Anything that can have the target answer prompts."""

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        """Return the replies in the order of the requests, and call `on_reply` as each ends."""


class HiddenStateExtractor(Protocol):
    """Anything that can compute the target's hidden states for sequences of tokens."""

    def states(self, sequences: Sequence[Sequence[int]]) -> Iterator["StoredTensors"]:
        """Yield each sequence's states in their stored form, in order, as soon as they are ready.

        They are converted where they were computed, and may still be on that device.
        """


class Backends(ExitStack):
    """Makes the writers and extractors that the settings ask for. Closing it unloads them all."""

    def __init__(self, target: Target, settings: Generation, max_length: int) -> None:
        super().__init__()
        self.target = target
        self.settings = settings
        self.load = EngineLoad(settings.batch_size, max_length)

    def writer(self, layers: Sequence[int] | None = None) -> ReplyWriter:
        """Make a reply writer. With `layers`, its replies may come with their hidden states."""
        if self.settings.server.url:
            return ServerBackend(self)
        if self.settings.backend == "vllm":
            return VllmBackend(self, layers=None)
        return TransformersBackend(self, layers)

    def extractor(self, layers: Sequence[int]) -> HiddenStateExtractor:
        """Make an extractor for the inputs of `layers`, followed by the last hidden state."""
        if self.settings.backend == "vllm":
            return VllmBackend(self, layers)
        return TransformersBackend(self, layers)

    def verify_extractor(self, layers: Sequence[int]) -> None:
        """Load an extractor and unload it, since it refuses a wrong teacher as it loads."""
        with Backends(self.target, self.settings, self.load.max_length) as backends:
            if self.settings.backend == "vllm":
                _ = VllmBackend(backends, layers)._client
            else:
                _ = TransformersBackend(backends, layers)._runner


def check_backend(target: Target, settings: Generation) -> None:
    """Refuse a backend that cannot run this target, and suggest the other one."""
    check_architecture(target)
    if settings.backend == "vllm":
        support.check_usable(target, "generate.backend=transformers", needs_states=True)
    else:
        check_transformers(target, "generate.backend=vllm")


class ServerBackend:
    """Has `generate.server.url` write the replies, once it is shown to serve the target."""

    def __init__(self, backends: Backends) -> None:
        self.backends = backends
        self._server = ServerWriter(backends.settings.server, backends.target)
        self._is_checked = False

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        if requests and not self._is_checked:
            self._check(requests)
            self._is_checked = True
        return self._server.write(requests, on_reply)

    def _check(self, requests: Sequence[Request]) -> None:
        """Load the target for a moment, as whatever computes its hidden states will later."""
        target = self.backends.target
        probes = probe_requests(target, requests)
        replies = self._server.write(probes, lambda: None)
        unrounded = self.backends.settings.model_copy(update={"storage": "auto"})
        with Backends(target, unrounded, max(map(_max_length, probes))) as backends:
            check_replies(self._server.url, target, backends.extractor([1]), probes, replies)


class TransformersBackend:
    """Runs the target in this process. One copy both writes replies and extracts states."""

    def __init__(self, backends: Backends, layers: Sequence[int] | None) -> None:
        self.backends = backends
        self.layers = layers
        self._grammars = Grammars(backends.target)

    @cached_property
    def _runner(self) -> "TargetRunner":
        from specflow.runtime.checks import check_teacher
        from specflow.runtime.runner import TargetRunner

        runner = TargetRunner(self.backends.target, self.layers or ())
        self.backends.callback(runner.close)
        check_teacher(runner)
        return runner

    @cached_property
    def _can_pad_batches(self) -> bool:
        from specflow.runtime.checks import can_pad_batches

        return can_pad_batches(self._runner)

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        """Decode the replies. If their states fit in memory they come too, which saves a pass."""
        from specflow.decoding.loop import Decoder

        if self._runner.own_cache_reason:
            return self._write_with_own_cache(requests, on_reply)
        bytes_per_token = (len(self.layers or ()) + 1) * self._runner.embedding[0].nbytes
        states_bytes = bytes_per_token * sum(map(_max_length, requests))
        keep_states = self.layers is not None and states_bytes <= _MAX_KEPT_BYTES
        batch_size = self._batch_size(requests)
        decoder = Decoder(
            self._runner, batch_size, keep_states=keep_states, grammars=self._grammars
        )
        return decoder.decode(requests, on_reply)

    def _write_with_own_cache(
        self, requests: Sequence[Request], on_reply: Callable[[], None]
    ) -> list[Reply]:
        from specflow.generation.fallback import write_batch

        batch_size = self.backends.settings.batch_size if self._can_pad_batches else 1
        replies = []
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            replies += write_batch(self._runner, self._grammars, batch, on_reply)
        return replies

    def _batch_size(self, requests: Sequence[Request]) -> int:
        """Return `generate.batch_size`, or fewer if the KV cache has no room for that many."""
        batch_size = self.backends.settings.batch_size
        longest = max(map(_max_length, requests), default=1)
        slots = self._runner.cache_slots(longest)
        if slots is None:
            return batch_size
        if slots < 2:  # the decoder keeps one for the prefix that all prompts share
            raise UserError(
                f"Beside the target, the GPU has no room for a KV cache of {longest} tokens. Lower "
                "data.max_length, or spread the target over GPUs with target.device_map=auto."
            )
        return min(batch_size, slots - 1)

    def states(self, sequences: Sequence[Sequence[int]]) -> Iterator["StoredTensors"]:
        from specflow.states.files import encode_states

        for tokens in sequences:
            yield encode_states(self._runner.states(tokens), self.backends.settings.storage)


def _max_length(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens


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

    def states(self, sequences: Sequence[Sequence[int]]) -> Iterator["StoredTensors"]:
        return extraction.states(self._client, sequences)
