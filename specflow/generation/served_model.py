"""Check that the model behind `generate.server.url` is the target, whatever its name there.

The server writes short greedy replies, and the target says which tokens it would have written.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from specflow.base.errors import UserError
from specflow.base.requests import Reply, Request
from specflow.chat.template import ChatTemplate
from specflow.engines.endpoint import PROBE_PROMPTS
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.generation.backends import HiddenStateExtractor

_PROMPTS = 16
_REPLY_TOKENS = 32
# Rounding and quantisation change some of the best tokens, but seldom one that has a clear lead.
_MIN_AGREEMENT = 0.8
_CLEAR_LEAD = 1.0  # in logits
_MAX_CLEAR_MISSES = 0.03


def probe_requests(target: Target, requests: Sequence[Request]) -> list[Request]:
    """Greedy requests for the shortest of the prompts, and for general ones if those are few.

    The run's own prompts come first, because a fine-tune differs from its base most on those.
    """
    template = ChatTemplate(target)
    distinct = {tuple(request.prompt): request for request in requests}
    chosen = sorted(distinct.values(), key=lambda request: len(request.prompt))
    for text in PROBE_PROMPTS:
        prompt = template.prompt([{"role": "user", "content": text}])
        chosen.append(Request(prompt, _REPLY_TOKENS, template.stop_ids))
    return [
        replace(
            request,
            max_new_tokens=min(request.max_new_tokens, _REPLY_TOKENS),
            temperature=0.0,
            grammar=None,  # which would overrule the best token
        )
        for request in chosen[:_PROMPTS]
    ]


def check_replies(
    url: str,
    target: Target,
    extractor: "HiddenStateExtractor",
    requests: Sequence[Request],
    replies: Sequence[Reply],
) -> None:
    """Raise `UserError` unless the server's greedy replies are the target's own best tokens."""
    import torch

    from specflow.states.files import decode_states
    from specflow.target.head import load_head

    pairs = zip(requests, replies, strict=True)
    answered = [(request.prompt, reply.tokens) for request, reply in pairs if reply.tokens]
    if not answered:
        raise UserError(f"{url} gave no reply to check: {replies[0].refusal}.")
    all_states = extractor.states([prompt + tokens[:-1] for prompt, tokens in answered])
    last_states = [
        decode_states(states)[-len(tokens) :, -1].cpu()
        for states, (_, tokens) in zip(all_states, answered, strict=True)
    ]
    logits = load_head(target).logits(torch.cat(last_states))  # [tokens, V]
    written = torch.tensor([token for _, tokens in answered for token in tokens])
    leads = logits.amax(-1) - logits[torch.arange(len(written)), written]  # of the best token
    leads = leads[leads.isfinite()]  # a row on which the target overflows is skipped later
    agreement = float((leads == 0).float().mean())
    clear_misses = float((leads > _CLEAR_LEAD).float().mean())
    if not (agreement >= _MIN_AGREEMENT and clear_misses <= _MAX_CLEAR_MISSES):
        raise UserError(
            f"{url} serves another model than {target.path}: {agreement:.0%} of its greedy tokens "
            f"are the target's, and {clear_misses:.0%} are far from that. Serve the target there, "
            "or remove generate.server.url."
        )
