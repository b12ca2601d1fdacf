"""Write replies with a target that needs Transformers' own cache, such as a recurrent one."""

from collections.abc import Callable, Sequence

from torch import Tensor

from specflow.base.requests import Reply, Request
from specflow.decoding.loop import RunningRequest
from specflow.decoding.sampling import Sampler
from specflow.grammars.state import Grammars
from specflow.runtime.fallback import decode_batch
from specflow.runtime.runner import TargetRunner


def write_batch(
    runner: TargetRunner,
    grammars: Grammars,
    requests: Sequence[Request],
    on_reply: Callable[[], None],
) -> list[Reply]:
    """Decode the requests as one batch.

    A row cannot leave Transformers' cache, so a finished one is fed its last token again until the
    longest reply ends.
    """
    batch = [RunningRequest(row, request) for row, request in enumerate(requests)]
    for running, request in zip(batch, requests, strict=True):
        running.grammar = grammars.start(request.grammar) if request.grammar else None

    def sample(logits: Tensor) -> tuple[list[int], bool]:
        unfinished = [running for running in batch if not running.finished]
        sampler = Sampler(logits[[running.index for running in unfinished]])
        tokens = sampler.for_all_rows([running.next_token() for running in unfinished])
        for running, token in zip(unfinished, tokens, strict=True):
            running.append(token)
            if running.finished:
                on_reply()
        last_tokens = [(running.reply.tokens or running.request.prompt)[-1] for running in batch]
        return last_tokens, all(running.finished for running in batch)

    max_new_tokens = max(request.max_new_tokens for request in requests)
    decode_batch(runner.model, [request.prompt for request in requests], max_new_tokens, sample)
    return [running.reply for running in batch]
