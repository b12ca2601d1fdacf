"""Predict the acceptance length that an engine will measure, without decoding anything.

The target writes each validation and held-out reply as its row asks, greedily or by sampling.
Either way, an engine accepts the draft's best guess exactly when it equals the reply's token and
all earlier guesses were accepted too. One teacher-forced pass over a reply therefore shows how many
would be accepted from each position.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from specflow.base.decode_requests import prompt_key
from specflow.states.packing import Pack
from specflow.training.distillation import Distillation, PassResult
from specflow.training.distributed import gathered, reshard

_SURE = 0.5  # the least probability of a token that the target is sure of


@dataclass
class Prediction:
    """How the draft does on one reply. Its fields make a line of predictions.jsonl."""

    index: int  # of the sample in its split
    prompt: str  # its `prompt_key`, by which `evaluate` finds this prediction
    runs: list[int]  # for each reply token, how many guesses in a row are right after it
    reply: list[int]  # its tokens
    unsure: list[int]  # the positions in `reply` where the target was unsure of its own token
    draft_tokens: int | None = None  # set if `runs` holds only for this many draft tokens


@torch.no_grad()
def predict(
    distillation: Distillation,
    packs: Iterable[Pack],
    depth: int,
    measured_tokens: int,
    bf16: bool,
    marks_unsure: bool = False,
) -> tuple[float, list[Prediction]]:
    """Return a split's mean loss and its predictions. Every rank calls this with its own packs.

    `depth` is the number of draft tokens to guess from each position, and `measured_tokens` the
    number of a reply's tokens that an engine will be asked for. `marks_unsure` costs another pass
    through the teacher's head.
    """
    loss_sum, token_count = 0.0, 0
    predictions: list[Prediction] = []
    for pack in packs:
        with torch.autocast(pack.tokens.device.type, torch.bfloat16, enabled=bf16):
            result = distillation(pack, depth)
        loss_sum += float(result.loss)
        token_count += int(result.tokens)
        is_unsure = torch.zeros_like(pack.mask)
        if marks_unsure:
            is_unsure = distillation.teacher_probs(pack) < _SURE
        predictions += _pack_predictions(pack, result, is_unsure, depth, measured_tokens)
    reshard(distillation)

    by_rank = gathered((loss_sum, token_count, predictions))
    loss_sums, token_counts, rank_predictions = zip(*by_rank, strict=True)
    mean_loss = sum(loss_sums) / max(sum(token_counts), 1)
    return mean_loss, sorted(chain(*rank_predictions), key=lambda prediction: prediction.index)


def _pack_predictions(
    pack: Pack, result: PassResult, is_unsure: Tensor, depth: int, measured_tokens: int
) -> Iterator[Prediction]:
    """Yield a prediction for each usable document, which is a prompt and its reply."""
    # hits[d, t] says whether guess d is right when drafting starts after token t.
    hits = torch.zeros(depth, len(pack.mask), dtype=torch.long)
    starts = result.token - 1 - result.depth
    hits[result.depth, starts] = result.hit.cpu().long()
    run_lengths = hits.cumprod(0).sum(0)  # [T]; the first miss ends a run

    runs = run_lengths.split(pack.lengths)
    tokens = pack.tokens.cpu().split(pack.lengths)
    reply_masks = pack.mask.split(pack.lengths)
    unsure_masks = is_unsure.split(pack.lengths)
    is_usable = pack.usable_documents().tolist()
    for document, index in enumerate(pack.indices):
        if not is_usable[document]:
            continue
        is_reply = reply_masks[document]
        grammar = pack.grammars[document] if pack.grammars else None
        images = pack.images[document] if pack.images else ()
        yield Prediction(
            index=index,
            prompt=prompt_key(tokens[document][~is_reply].tolist(), grammar, images),
            runs=runs[document][is_reply][:measured_tokens].tolist(),
            reply=tokens[document][is_reply][:measured_tokens].tolist(),
            unsure=unsure_masks[document][is_reply][:measured_tokens].nonzero()[:, 0].tolist(),
        )
