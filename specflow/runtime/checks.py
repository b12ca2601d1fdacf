"""Check specflow's attention, cache and teacher against a loaded target's own forward pass."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from specflow.base.errors import UserError, first_line
from specflow.target.head import load_head
from specflow.target.images import ImageProcessor, images_error
from specflow.target.verification import mismatch

if TYPE_CHECKING:
    from specflow.runtime.runner import TargetRunner

_DECODED = 4  # how many of the probe's tokens are fed one at a time
_SHORT_PROMPT = 7  # tokens of a second sequence, which shares the batch
# Two passes round differently in every layer, and may then route a token to other experts.
_SLACK = 4


class Probe(NamedTuple):
    """What the target's own forward pass, with no cache, gives for a few tokens."""

    tokens: list[int]
    last_state: Tensor  # [tokens, H], before the final norm
    logits: Tensor  # [tokens, V]


def fast_path_mismatch(runner: "TargetRunner") -> str | None:
    """Say how specflow's attention and cache fail to give the probe's logits, if they do."""
    tokens, _, reference = runner.probe
    half = len(tokens) // 2
    try:
        # The second half follows a cached one, and another sequence, in its pass.
        cache = runner.new_cache(slots=2, capacity=len(tokens))
        runner.feed(cache, slots=[1], tokens=[tokens[:half]])
        _, output = runner.feed(cache, [0, 1], tokens=[tokens[-_SHORT_PROMPT:], tokens[half:]])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code may raise anything
        return first_line(error)
    logits = runner.logits(output[_SHORT_PROMPT:])
    return mismatch(logits, reference[half:], runner.embedding.dtype, _SLACK)


def can_pad_batches(runner: "TargetRunner") -> bool:
    """Whether Transformers' cache gives a padded row its true logits. Not all families mask it.

    Raises `UserError` if it does not give them even to a sequence that is alone.
    """
    tokens, _, reference = runner.probe

    def cached_mismatch(other_prompts: list[list[int]]) -> str | None:
        steps: list[Tensor] = []

        def follow_probe(logits: Tensor) -> tuple[list[int], bool]:
            steps.append(logits[0])
            return [tokens[_SHORT_PROMPT + len(steps) - 1]] * len(logits), False

        prompts = [tokens[:_SHORT_PROMPT], *other_prompts]
        try:
            runner.decode_with_own_cache(prompts, _DECODED, follow_probe)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return first_line(error)
        expected = reference[_SHORT_PROMPT - 1 :][:_DECODED]
        return mismatch(torch.stack(steps), expected, runner.embedding.dtype, _SLACK)

    if cached_mismatch([tokens]) is None:
        return True
    reason = cached_mismatch([])
    if reason:
        raise UserError(
            f"In Transformers, {runner.target.path} does not decode with a cache as it does "
            f"without ({reason}). Use generate.backend=vllm."
        )
    return False


def check_images(runner: "TargetRunner", processor: ImageProcessor) -> None:
    """Stop unless a prompt that is fed piece by piece gets the logits of the target's own pass."""
    (tokens, images), inputs = processor.probe()
    cache, end = runner.new_cache(slots=1, capacity=len(tokens)), images[0].stop
    runner.prefill(cache, [0], [tokens[:end]], [images])
    _, output = runner.feed(cache, [0], [tokens[end:]])
    reference = runner.own_logits(inputs)[end:]
    error = mismatch(runner.logits(output), reference, runner.embedding.dtype, _SLACK)
    if error:
        raise images_error(runner.target, f"against its own pass, {error}")


def check_teacher(runner: "TargetRunner") -> None:
    """Stop unless the logits that training rebuilds from the last hidden state are the target's."""
    target = runner.target
    rebuilt = load_head(target).logits(runner.probe.last_state)
    error = mismatch(rebuilt, runner.probe.logits, runner.embedding.dtype)
    if error:
        raise UserError(
            f"specflow cannot rebuild {target.path}'s logits from its last hidden state: "
            f"{error}. A draft would learn the wrong thing. Use another target, or report this."
        )
