"""Compare logits that specflow computes with those of the target itself."""

import random

import torch
from torch import Tensor

from specflow.target.config import Target

_PROBE_LENGTH = 48
# The largest difference that rounding explains, as a share of how widely the logits spread.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}


def probe_tokens(target: Target) -> list[int]:
    """Seeded tokens to compare on. They avoid the vocabulary's ends, where special tokens are."""
    vocab_size = target.shape().vocab_size
    ordinary = range(vocab_size // 8, vocab_size // 2)
    return random.Random(0).choices(ordinary, k=_PROBE_LENGTH)


def mismatch(
    rebuilt: Tensor, reference: Tensor, dtype: torch.dtype, slack: float = 1
) -> str | None:
    """Say how far two sets of logits, [tokens, n], differ, if rounding in `dtype` cannot be why.

    A constant added to a row changes no probability, so either may be log-probabilities.
    `slack` multiplies the tolerance.
    """
    rebuilt, reference = (rows.float().cpu() for rows in (rebuilt, reference))
    if not reference.isfinite().all():
        return "the target's own logits are not finite"
    centred = reference - reference.mean(-1, keepdim=True)
    difference = rebuilt - rebuilt.mean(-1, keepdim=True) - centred
    # A large logit is rounded more coarsely, however close its neighbours are.
    rounding = torch.finfo(dtype).eps * _rms(reference)
    if _rms(difference) <= slack * _TOLERANCES[dtype] * _rms(centred) + rounding:
        return None
    same_best = (rebuilt.argmax(-1) == reference.argmax(-1)).float().mean()
    return (
        f"the logits differ by up to {difference.abs().max():.3g}, "
        f"and {same_best:.0%} of the best tokens agree"
    )


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
