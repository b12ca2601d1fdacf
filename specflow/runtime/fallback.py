"""Decode with Transformers' own attention and cache, for targets that specflow's cannot run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

# From the next token's logits, [B, V], to a token for each row, and whether to stop after it.
ChooseTokens = Callable[[Tensor], tuple[list[int], bool]]


@torch.no_grad()
def decode_batch(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, choose: ChooseTokens
) -> None:
    """Continue the prompts as one batch, padded on the left, with the tokens that `choose` gives.

    It goes through `generate`, which alone knows every family's cache and positions.
    """
    longest = max(map(len, prompts))
    device = model.get_input_embeddings().weight.device
    # No mask hides a NaN, so a row is padded with a token that it has to read anyway.
    padded = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    is_done = False

    def force_chosen_tokens(_: Tensor, logits: Tensor) -> Tensor:
        nonlocal is_done
        tokens, is_done = choose(logits)
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def stop_when_done(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(tokens),), is_done, device=tokens.device)

    model.generation_config = GenerationConfig()  # without the checkpoint's penalties and stops
    model.generate(
        input_ids=torch.tensor(padded, device=device),
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=max_new_tokens,
        logits_processor=[force_chosen_tokens],
        stopping_criteria=[stop_when_done],
    )
