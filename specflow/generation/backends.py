"""What runs the target, to write replies and to give hidden states. Each loads it on first use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from specflow.base.errors import UserError
from specflow.base.requests import Reply, Request
from specflow.engines.engine import EngineLoad
from specflow.engines.vllm import client, extraction
from specflow.generation.config import Generation
from specflow.generation.server import ServerWriter
from specflow.grammars.state import Grammars
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.runtime.runner import TargetRunner
    from specflow.states.files import StoredTensors

_MAX_KEPT_BYTES = 4 << 30  # of states that come with a shard's replies


class ReplyWriter(Protocol):
    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]: ...


class HiddenStateExtractor(Protocol):
    def states(self, sequences: Sequence[Sequence[int]]) -> Iterator["StoredTensors"]:
        """Each sequence's states in their stored form, in order, and as soon as it is ready.

        They are converted where they were computed, and may still be on that device.
        """


class Backends(ExitStack):
    """A copy of the target in each role that it is asked for. Closing it unloads them."""

    def __init__(self, target: Target, settings: Generation, max_length: int) -> None:
        super().__init__()
        self.target, self.settings = target, settings
        self.load = EngineLoad(settings.batch_size, max_length)

    def writer(self, layers: Sequence[int] | None = None) -> ReplyWriter:
        """With `layers`, replies may come with their states."""
        if self.settings.server.url:
            return ServerWriter(self.settings.server, self.target)
        return (
            VllmBackend(self, None)
            if self.settings.backend == "vllm"
            else TransformersBackend(self, layers)
        )

    def extractor(self, layers: Sequence[int]) -> HiddenStateExtractor:
        return (VllmBackend if self.settings.backend == "vllm" else TransformersBackend)(
            self, layers
        )


def check_backend(target: Target, settings: Generation) -> None:
    if settings.backend == "vllm":
        client.check_usable(target, "generate.backend=transformers")
        client.check_states(target, "generate.backend=transformers")
    else:
        target.check_transformers("generate.backend=vllm")


class TransformersBackend:
    def __init__(self, owner: Backends, layers: Sequence[int] | None) -> None:
        self.owner, self.layers = owner, layers
        self._grammars = Grammars(owner.target)

    @cached_property
    def _runner(self) -> "TargetRunner":
        from specflow.runtime.runner import TargetRunner

        runner = TargetRunner(self.owner.target, self.layers or ())
        self.owner.callback(runner.close)
        return runner

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        """Where they fit in memory, the states come with the replies, which saves a pass."""
        from specflow.decoding.loop import Decoder
        from specflow.generation.recurrent import write_batch

        if self._runner.recurrent:
            count = self.owner.load.concurrency
            batches = (requests[at : at + count] for at in range(0, len(requests), count))
            return [
                reply
                for own in batches
                for reply in write_batch(self._runner, self._grammars, own, on_reply)
            ]
        per_token = (len(self.layers or ()) + 1) * self._runner.embedding[0].nbytes
        size = per_token * sum(len(r.prompt) + r.max_new_tokens for r in requests)
        keep = self.layers is not None and size <= _MAX_KEPT_BYTES
        decoder = Decoder(
            self._runner, self._batch_size(requests), keep_states=keep, grammars=self._grammars
        )
        return decoder.decode(requests, on_reply)

    def _batch_size(self, requests: Sequence[Request]) -> int:
        """As many sequences as were asked for, or as the KV cache has room for."""
        longest = max((len(r.prompt) + r.max_new_tokens for r in requests), default=1)
        slots = self._runner.cache_slots(longest)
        if slots is None:
            return self.owner.load.concurrency
        if slots < 2:  # the decoder keeps one for the start that all prompts share
            raise UserError(
                f"Beside the target, the GPU has no room for a KV cache of {longest} tokens. Lower "
                "data.max_length, or spread the target over GPUs with target.device_map=auto."
            )
        return min(self.owner.load.concurrency, slots - 1)

    def states(self, sequences: Sequence[Sequence[int]]) -> Iterator["StoredTensors"]:
        from specflow.states.files import encode_states

        for tokens in sequences:
            yield encode_states(self._runner.states(tokens), self.owner.settings.storage)


class VllmBackend:
    """Writing and tapping take differently configured engines, so use each object for one."""

    def __init__(self, owner: Backends, layers: Sequence[int] | None) -> None:
        self.owner, self.layers = owner, layers

    @cached_property
    def _client(self) -> client.WorkerClient:
        target, load = self.owner.target, self.owner.load
        if self.layers is not None:
            storage = self.owner.settings.storage
            return self.owner.enter_context(extraction.start(target, load, self.layers, storage))
        return self.owner.enter_context(client.start(target, load, {}))

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        return self._client.generate(requests, on_reply)

    def states(self, sequences: Sequence[Sequence[int]]) -> Iterator["StoredTensors"]:
        return extraction.states(self._client, sequences)
