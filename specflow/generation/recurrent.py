"""Replies of a target with a recurrent state, over Transformers' own cache."""

from collections.abc import Callable, Sequence

import torch

from specflow.base.requests import Reply, Request
from specflow.base.transfers import to_device
from specflow.decoding.loop import RunningRequest
from specflow.decoding.sampling import Sampler
from specflow.grammars.state import Grammars
from specflow.runtime.runner import TargetRunner


@torch.inference_mode()
def write_batch(
    runner: TargetRunner,
    grammars: Grammars,
    requests: Sequence[Request],
    on_reply: Callable[[], None],
) -> list[Reply]:
    """Rows cannot leave that cache, so a batch takes as long as its longest reply."""
    items = [RunningRequest(row, request) for row, request in enumerate(requests)]
    for item in items:
        item.grammar = grammars.start(item.request.grammar) if item.request.grammar else None
    longest = max(len(request.prompt) for request in requests)
    padded = [[-1] * (longest - len(request.prompt)) + request.prompt for request in requests]
    fed = torch.tensor(padded, device=runner.device)
    seen, cache = fed >= 0, None
    while waiting := [item for item in items if not item.finished]:
        output = runner.model.get_decoder()(
            input_ids=fed.clamp(min=0),
            attention_mask=seen.long(),
            position_ids=(seen.cumsum(1) - 1).clamp(min=0)[:, -fed.shape[1] :],
            past_key_values=cache,
            use_cache=True,
        )
        rows = to_device(torch.tensor([item.index for item in waiting]), runner.device)
        choose = Sampler(runner.logits(output.last_hidden_state[rows, -1]))
        tokens = choose.for_all_rows([item.next_token() for item in waiting])
        for item, token in zip(waiting, tokens, strict=True):
            item.reply.tokens.append(token)
            if item.finished:
                on_reply()
        fed = to_device(torch.tensor([item.reply.tokens[-1:] for item in items]), runner.device)
        seen, cache = torch.cat([seen, fed >= 0], dim=1), output.past_key_values
    return [item.reply for item in items]
