"""Predict the acceptance that an engine will measure, from teacher-forced guesses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

import torch

from specflow.base.acceptance import DRAFT_TOKENS, acceptance, accepted_per_step, prompt_key
from specflow.states.packing import Pack
from specflow.training.distillation import Distillation, PassResult
from specflow.training.distributed import reshard
from specflow.training.sharding import gathered


@dataclass
class Prediction:
    index: int
    prompt: str  # its `prompt_key`
    runs: list[int]  # as `accepted_per_step` takes them
    draft_tokens: int | None = None  # if the runs hold only for this many


@torch.no_grad()
def predict(
    distillation: Distillation, packs: Iterable[Pack], depth: int, limit: int, bf16: bool
) -> tuple[float, list[Prediction]]:
    """The mean loss and the predictions for a split. Every rank must call this.

    `limit` is the number of a reply's tokens that an engine will be asked for.
    """
    loss, tokens = 0.0, 0
    found: list[Prediction] = []
    for pack in packs:
        with torch.autocast(pack.tokens.device.type, torch.bfloat16, enabled=bf16):
            outcome = distillation(pack, depth)
        loss, tokens = loss + float(outcome.loss), tokens + int(outcome.tokens)
        found += predictions(pack, outcome, depth, limit)
    reshard(distillation)
    losses, counts, by_rank = zip(*gathered((loss, tokens, found)), strict=True)
    everyone = sorted(chain(*by_rank), key=lambda row: row.index)
    return sum(losses) / max(sum(counts), 1), everyone


def predictions(pack: Pack, outcome: PassResult, depth: int, limit: int) -> Iterator[Prediction]:
    """One for each document, which is a prompt and the target's greedy reply."""
    hits = torch.zeros(depth, len(pack.mask), dtype=torch.long)  # by depth and start
    hits[outcome.depth, outcome.token - 1 - outcome.depth] = outcome.hit.cpu().long()
    parts = (hits.cumprod(0).sum(0), pack.tokens.cpu(), pack.mask)
    documents = zip(pack.indices, *(part.split(pack.lengths) for part in parts), strict=False)
    grammars = chain(pack.grammars, repeat(None))
    usable = pack.usable_documents().tolist()
    for (index, runs, tokens, mask), grammar in compress(
        zip(documents, grammars, strict=False), usable
    ):
        key = prompt_key(tokens[~mask].tolist(), grammar)
        yield Prediction(index, key, runs[mask][:limit].tolist())


def predicted_acceptance(found: list[Prediction]) -> dict[str, Any]:
    steps = (accepted for row in found for accepted in accepted_per_step(row.runs, DRAFT_TOKENS))
    return acceptance(steps, DRAFT_TOKENS)
