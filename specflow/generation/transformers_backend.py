"""Run the target in Transformers, to write replies and to extract hidden states."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property

from torch import Tensor

from specflow.base.decode_requests import Reply, Request, TargetInput
from specflow.base.errors import UserError
from specflow.decoding.loop import Decoder, RunningRequest
from specflow.decoding.sampling import Sampler
from specflow.generation.config import Generation
from specflow.grammars.state import Grammars
from specflow.runtime import checks
from specflow.runtime.runner import TargetRunner
from specflow.states.files import StoredTensors, encode_states
from specflow.target.config import Target

_MAX_KEPT_BYTES = 4 << 30  # of hidden states that may be held in memory along with the replies


class TransformersBackend:
    """Runs the target in this process. One copy both writes replies and extracts states."""

    def __init__(
        self, target: Target, settings: Generation, layers: Sequence[int] | None, cleanup: ExitStack
    ) -> None:
        self.target = target
        self.settings = settings
        self.layers = layers
        self._grammars = Grammars(target)
        self._cleanup = cleanup

    @cached_property
    def _runner(self) -> TargetRunner:
        runner = TargetRunner(self.target, self.layers or ())
        self._cleanup.callback(runner.close)
        checks.check_teacher(runner)
        return runner

    @cached_property
    def _can_pad_batches(self) -> bool:
        return checks.can_pad_batches(self._runner)

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        """Decode the replies. If their states fit in memory they come too, which saves a pass."""
        if self._runner.own_cache_reason:
            self._runner.refuse_images([request.images for request in requests])
            size = self.settings.batch_size if self._can_pad_batches else 1
            replies = []
            for start in range(0, len(requests), size):
                replies += self._write_with_own_cache(requests[start : start + size], on_reply)
            return replies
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
        """Decode one batch with a target that needs Transformers' own cache, as recurrent ones do.

        A row cannot leave that cache, so a finished one is fed its last token again until the
        longest reply ends.
        """
        batch = [RunningRequest(row, request) for row, request in enumerate(requests)]
        for running, request in zip(batch, requests, strict=True):
            running.grammar = self._grammars.start(request.grammar) if request.grammar else None

        def sample(logits: Tensor) -> tuple[list[int], bool]:
            unfinished = [running for running in batch if not running.finished]
            sampler = Sampler(logits[[running.index for running in unfinished]])
            tokens = sampler.for_all_rows([running.next_token() for running in unfinished])
            for running, token in zip(unfinished, tokens, strict=True):
                running.append(token)
                if running.finished:
                    on_reply()
            last_tokens = [(row.reply.tokens or row.request.prompt)[-1] for row in batch]
            return last_tokens, all(running.finished for running in batch)

        max_new_tokens = max(request.max_new_tokens for request in requests)
        prompts = [request.prompt for request in requests]
        self._runner.decode_with_own_cache(prompts, max_new_tokens, sample)
        return [running.reply for running in batch]

    def _batch_size(self, requests: Sequence[Request]) -> int:
        """Return `generate.batch_size`, or fewer if the KV cache cannot hold that many."""
        longest = max(map(_max_length, requests), default=1)
        slots = self._runner.cache_slots(longest)
        if slots is None:
            return self.settings.batch_size
        if slots < 2:  # the decoder keeps one for the prefix that all prompts share
            raise UserError(
                f"Beside the target, the GPU has no room for a KV cache of {longest} tokens. Lower "
                "data.max_length, or spread the target over GPUs with target.device_map=auto."
            )
        return min(self.settings.batch_size, slots - 1)

    def states(self, sequences: Sequence[TargetInput]) -> Iterator[StoredTensors]:
        for tokens, images in sequences:
            yield encode_states(self._runner.states(tokens, images), self.settings.storage)


def _max_length(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens
