"""Write replies with a target that has recurrent layers, using Transformers' own cache.

The built-in decoder's cache holds only keys and values, and so cannot run such a target.
"""

from collections.abc import Callable, Sequence

import torch

from specflow.base.requests import Reply, Request
from specflow.base.transfers import to_device
from specflow.decoding.loop import RunningRequest
from specflow.decoding.sampling import Sampler
from specflow.grammars.state import Grammars
from specflow.runtime.runner import TargetRunner

_PADDING = -1


@torch.inference_mode()
def write_batch(
    runner: TargetRunner,
    grammars: Grammars,
    requests: Sequence[Request],
    on_reply: Callable[[], None],
) -> list[Reply]:
    """Decode the requests as one batch, padded on the left.

    A row cannot leave Transformers' cache, so a finished one is fed its last token again until the
    longest reply ends.
    """
    batch = [RunningRequest(row, request) for row, request in enumerate(requests)]
    for running, request in zip(batch, requests, strict=True):
        running.grammar = grammars.start(request.grammar) if request.grammar else None
    longest = max(len(request.prompt) for request in requests)
    padded = [[_PADDING] * (longest - len(request.prompt)) + request.prompt for request in requests]
    input_ids = torch.tensor(padded, device=runner.device)  # [B, longest], and then [B, 1]
    attention_mask = input_ids != _PADDING  # [B, all tokens so far]
    cache = None
    while unfinished := [running for running in batch if not running.finished]:
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        output = runner.model.get_decoder()(
            input_ids=input_ids.clamp(min=0),
            attention_mask=attention_mask.long(),
            position_ids=positions[:, -input_ids.shape[1] :],
            past_key_values=cache,
            use_cache=True,
        )
        cache = output.past_key_values

        rows = to_device(torch.tensor([running.index for running in unfinished]), runner.device)
        sampler = Sampler(runner.logits(output.last_hidden_state[rows, -1]))
        tokens = sampler.for_all_rows([running.next_token() for running in unfinished])
        for running, token in zip(unfinished, tokens, strict=True):
            running.reply.tokens.append(token)
            if running.finished:
                on_reply()

        last_tokens = [running.reply.tokens[-1:] for running in batch]
        input_ids = to_device(torch.tensor(last_tokens), runner.device)
        attention_mask = torch.cat([attention_mask, input_ids != _PADDING], dim=1)
    return [running.reply for running in batch]
