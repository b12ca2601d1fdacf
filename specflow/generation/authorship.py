"""Find the training rows whose replies the target wrote, so that it need not write them again.

The target reads a reply, and ranks each of its tokens among those that it might have drawn there.
A token's rank is the probability of all the likelier ones, plus half of its own. For the target's
own tokens, that has a mean of one half under any sampling, and a variance that follows from the
probabilities. Another author's tokens rank further back. When the sampling is greedy, the best
token ranks one half, and every other ranks 1.
"""

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from specflow.base.decode_requests import Request, TargetInput
from specflow.chat.messages import Chat
from specflow.chat.replies import AnsweredChat
from specflow.chat.sampling import Sampling
from specflow.chat.template import ChatTemplate
from specflow.decoding.sampling import NextToken, target_distribution
from specflow.generation.backends import Backends
from specflow.states.files import decode_states
from specflow.target.head import load_head

_BATCH_ROWS = 16
_MAX_RANKED_TOKENS = 128  # of a row, spread evenly over its replies
# How far a mean rank may be from one half. Rounding changes a few of the best tokens, and so does
# tokenizing a reply's text again. Greedily, these allow for 10% and 5% of the tokens.
_ROW_TOLERANCE = 0.05
_POOLED_TOLERANCE = 0.025
_STANDARD_ERRORS = 3  # the tolerance for sampled tokens, where this is wider
# Reading ends once nearly all of the rows have failed or passed, and at the latest at the limit.
_MIN_PASSED_SHARE = 1 / 8
_TRUSTED_SHARE = 31 / 32
_MIN_ROWS_TO_TRUST = 64
_MAX_ROWS = 4096


@dataclass
class Authorship:
    """Which rows have the target's replies, by their numbers in the training split."""

    passed: list[int] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    trusts_others: bool = False  # whether the rows that were not read count as the target's

    def target_wrote(self, row: int) -> bool:
        return row not in self.failed if self.trusts_others else row in self.passed


class Ranks(NamedTuple):
    """Sums over some tokens."""

    tokens: int = 0
    excess: float = 0.0  # of their ranks over one half
    variance: float = 0.0  # that their ranks have if the target drew them

    def fit(self, tolerance: float) -> bool:
        bound = max(tolerance * self.tokens, _STANDARD_ERRORS * math.sqrt(self.variance))
        return self.tokens > 0 and abs(self.excess) <= bound


def pooled(all_ranks: Sequence[Ranks]) -> Ranks:
    return Ranks(*map(sum, zip(*all_ranks, strict=True)))


def rank_tokens(logits: Tensor, tokens: Tensor, sampling: Sampling) -> Ranks:
    """Rank `tokens` [n] by the target's `logits` [n, V] for them."""
    if not (len(tokens) and logits.isfinite().all()):
        return Ranks()
    is_likelier = logits > logits.gather(1, tokens[:, None])
    if not sampling.temperature:
        return Ranks(len(tokens), excess=int(is_likelier.any(-1).sum()) / 2)
    choice = NextToken(Request([], 1, **asdict(sampling)), position=0, allowed=None)
    probs = target_distribution(logits, [choice] * len(tokens))
    ranks = (probs * is_likelier).sum(-1) + probs.gather(1, tokens[:, None])[:, 0] / 2
    variances = (1 - probs.pow(3).sum(-1)).clamp(min=0) / 12
    return Ranks(len(tokens), float((ranks - 0.5).sum()), float(variances.sum()))


def judge(ranks_by_row: Iterator[tuple[int, Ranks]]) -> Authorship:
    """Take rows, which come in a random order, until it is clear who wrote the rest."""
    found, passed_ranks = Authorship(), []
    while batch := list(islice(ranks_by_row, _BATCH_ROWS)):
        for row, ranks in batch:
            if ranks.fit(_ROW_TOLERANCE):
                found.passed.append(row)
                passed_ranks.append(ranks)
            else:
                found.failed.append(row)
        rows = len(found.passed) + len(found.failed)
        share = len(found.passed) / rows
        # Some replies of a similar model pass one by one, but they do not pass together.
        if share < _MIN_PASSED_SHARE or not pooled(passed_ranks).fit(_POOLED_TOLERANCE):
            return Authorship(failed=found.passed + found.failed)
        found.trusts_others = rows >= _MIN_ROWS_TO_TRUST and share >= _TRUSTED_SHARE
        if found.trusts_others or rows >= _MAX_ROWS:
            break
    return found


def rank_rows(
    split_file: Path,
    as_written: Callable[[Chat], AnsweredChat | None],
    template: ChatTemplate,
    backends: Backends,
    layers: Sequence[int],
) -> Iterator[tuple[int, Ranks]]:
    """Have the target read the rows that `as_written` gives, in a seeded random order."""
    rows = ((number, row) for number, chat in _shuffled(split_file) if (row := as_written(chat)))
    extractor, head = backends.extractor(layers), None
    while batch := list(islice(rows, _BATCH_ROWS)):
        head = head or load_head(backends.target)
        samples = [(row.chat, sample) for _, row in batch for sample in row.transcript.samples]
        inputs = [
            TargetInput(sample.tokens[:-1], template.images(sample.tokens, chat.messages))
            for chat, sample in samples
        ]
        all_states = [decode_states(states)[:, -1].cpu() for states in extractor.states(inputs)]
        for number, row in batch:
            own_samples = row.transcript.samples
            last_states = torch.cat([all_states.pop(0) for _ in own_samples])
            tokens = torch.cat([torch.tensor(sample.tokens[1:]) for sample in own_samples])
            is_reply = torch.cat([torch.tensor(sample.mask[1:]) for sample in own_samples])
            # A reply that a limit has cut off ends in a stop token that nobody wrote.
            is_stop = torch.isin(tokens, torch.tensor(template.stop_ids))
            positions = (is_reply & ~is_stop).nonzero()[:, 0]
            positions = positions[:: max(math.ceil(len(positions) / _MAX_RANKED_TOKENS), 1)]
            logits = head.logits(last_states[positions])
            sampling = backends.settings.sampling(row.chat)
            yield number, rank_tokens(logits, tokens[positions], sampling)


def _shuffled(split_file: Path) -> Iterator[tuple[int, Chat]]:
    with split_file.open("rb") as file:
        offsets = list(enumerate(accumulate(map(len, file), initial=0)))[:-1]
        random.Random(0).shuffle(offsets)
        for number, offset in offsets:
            file.seek(offset)
            yield number, Chat(**json.loads(file.readline()))
