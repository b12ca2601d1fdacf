"""How many tokens a run will handle, from a sample of its data."""

import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from specflow.base.files import json_line
from specflow.data.chat import Chat
from specflow.data.config import Data
from specflow.data.own_prompts import MAX_PROMPT_TOKENS
from specflow.data.readers import read_chats
from specflow.data.split import SPLITS, chat_to_row, read_split, rows_set_aside
from specflow.data.template import is_reply, reply_points
from specflow.generation.config import Generation
from specflow.generation.token_counts import CHARACTERS_PER_TOKEN, TokenCounter
from specflow.target.config import Target

_SAMPLED_ROWS = 512
_COUNTED_ROWS = 200_000  # reading on would keep the user waiting
_OWN_PROMPT_BYTES = 400
# Longer than most that a target writes, so that the disk is not underestimated.
_LONG_OWN_PROMPT = (
    "I am planning a trip through the mountains with two of my friends next summer. Could you "
    "suggest a route for five days, and tell me what we should pack for the cold nights?"
)
_USUAL_REPLY = 550  # tokens, of this year's chat models on UltraChat


@dataclass(frozen=True)
class DataSample:
    chats: list[Chat]  # empty if the target writes its own prompts
    rows: int
    counted: bool = True  # if not, `rows` is a guess


def sample_sources(data: Data, rows: int | None) -> DataSample:
    """With `rows`, the data is taken to be a sample of a set that has so many."""
    if not (sources := data.sources()):
        return DataSample([], data.max_samples or data.own_prompts)
    # A hub set is not downloaded for this. It is taken to have as many rows as were asked for.
    counts = not (rows or any(source.is_hub for source in sources))
    limit = min(_COUNTED_ROWS if counts else _SAMPLED_ROWS, data.max_samples or _COUNTED_ROWS)
    chats = (row for row in read_chats(sources, data.seed) if isinstance(row, Chat))
    sample, count = _reservoir(islice(chats, limit))
    if count < limit and not rows:
        return DataSample(sample, count)
    known = min(filter(None, [rows, data.max_samples]), default=None)
    return DataSample(sample, known or _COUNTED_ROWS, counted=known is not None)


def sample_prepared(folder: Path, rows: int) -> DataSample:
    chats = (chat for split in SPLITS for chat in read_split(folder, split))
    return DataSample(_reservoir(islice(chats, 40 * _SAMPLED_ROWS))[0], rows)


def _reservoir(chats: Iterable[Chat]) -> tuple[list[Chat], int]:
    """An even sample, and how many there were."""
    sample: list[Chat] = []
    generator, count = random.Random(0), 0
    for count, chat in enumerate(chats, 1):
        if len(sample) < _SAMPLED_ROWS:
            sample.append(chat)
        elif (place := generator.randrange(count)) < _SAMPLED_ROWS:
            sample[place] = chat
    return sample, count


class _Turn(NamedTuple):
    prompt: int  # tokens that it adds before its reply
    reply: int  # tokens


@dataclass
class Tokens:
    """Sums over some samples."""

    samples: float = 0
    tokens: float = 0
    reply_tokens: float = 0
    attended: float = 0  # pairs of a token and one at or before it in its sample
    longest: int = 0

    def add(self, length: int, reply_tokens: int, times: float) -> None:
        self.samples += times
        self.tokens += times * length
        self.reply_tokens += times * reply_tokens
        self.attended += times * length * (length + 1) / 2
        self.longest = max(self.longest, length)


@dataclass
class Workload:
    rows: int
    data_bytes: float  # of the rows as they are prepared
    train: Tokens  # of one epoch, with replies of the usual length
    held_out: Tokens
    validation: Tokens
    most: Tokens  # of all the splits, were every reply as long as it may be
    counted: bool = True
    assumptions: list[str] = field(default_factory=list)

    @property
    def likely_tokens(self) -> float:
        return self.train.tokens + self.held_out.tokens + self.validation.tokens


def measure_workload(
    sample: DataSample,
    target: Target,
    data: Data,
    settings: Generation,
    reply_tokens: int | None = None,
) -> Workload:
    counter, limit = TokenCounter(target), settings.max_new_tokens
    usual = min(reply_tokens or max(_USUAL_REPLY, limit // 4), limit)
    chats = [list(_turns(chat, counter)) for chat in sample.chats]
    own_prompt = min(counter.count(_LONG_OWN_PROMPT), MAX_PROMPT_TOKENS)
    chats = chats or [[_Turn(counter.opening + own_prompt, 0)]]
    chats = [turns for turns in chats if turns and turns[0].prompt < data.max_length] or [[]]
    held_out_rows, validation_rows = rows_set_aside(sample.rows, data.held_out, data.validation)
    train_rows = sample.rows - held_out_rows - validation_rows
    row_bytes = [len(json_line(chat_to_row(chat)).encode()) for chat in sample.chats]
    data_bytes = sample.rows * fmean(row_bytes or [_OWN_PROMPT_BYTES])
    found = Workload(
        sample.rows, data_bytes, Tokens(), Tokens(), Tokens(), Tokens(), sample.counted
    )
    for turns in chats:
        if settings.replies == "data":
            likely = longest = list(takewhile(lambda turn: turn.reply, turns))
        else:
            likely = [_Turn(turn.prompt, usual) for turn in turns[: settings.max_turns]]
            longest = [_Turn(turn.prompt, limit) for turn in likely]
        for length, replies in _samples(likely, data.max_length, counter.rewrites_turns):
            found.train.add(length, replies, train_rows / len(chats))
        # A reply that is tokenised otherwise when it is read back also starts a new sample.
        may_split = counter.rewrites_turns or settings.replies == "target"
        for length, replies in _samples(longest, data.max_length, may_split):
            found.most.add(length, replies, train_rows / len(chats))
        for split, rows in [(found.held_out, held_out_rows), (found.validation, validation_rows)]:
            for prompt, _ in turns[:1]:
                longest_reply = settings.held_out_length()
                reply = min(longest_reply, reply_tokens or _USUAL_REPLY)
                split.add(prompt + reply, reply, rows / len(chats))
                found.most.add(prompt + longest_reply, longest_reply, rows / len(chats))
    found.assumptions = _assumptions(sample, counter, settings, usual, found.train)
    return found


def _turns(chat: Chat, counter: TokenCounter) -> Iterator[_Turn]:
    """With the data's own replies, which have no tokens where it has none."""
    start = 0
    for point in reply_points(chat.messages):
        added = chat.messages[start:point]
        prompt = sum(map(counter.count_message, added))
        if start:
            prompt += counter.turn
        else:
            prompt += counter.opening + counter.turn * (len(added) - 1) // 2
            prompt += counter.count(json.dumps(chat.tools)) if chat.tools else 0
        replies = filter(is_reply, chat.messages[point : point + 1])
        yield _Turn(prompt, sum(counter.count_message(reply) + 1 for reply in replies))
        start = point + 1


def _samples(turns: list[_Turn], max_length: int, each_turn: bool) -> list[tuple[int, int]]:
    """The length and the reply tokens of a chat's samples."""
    samples, length = [], 0
    for turn in turns:
        if length + turn.prompt >= max_length:
            break
        reply = min(turn.reply, max_length - length - turn.prompt)
        length += turn.prompt + reply
        samples.append((length, reply))
    if each_turn or not samples:
        return samples
    return [(length, sum(reply for _, reply in samples))]


def _assumptions(
    sample: DataSample, counter: TokenCounter, settings: Generation, usual: int, train: Tokens
) -> list[str]:
    lines = [
        f"{sample.rows:,} rows give {train.samples:,.0f} training samples of about "
        f"{train.tokens / max(train.samples, 1):,.0f} tokens."
    ]
    if not sample.counted:
        lines.append("That number of rows is a guess. Set data.max_samples or plan.rows.")
    if settings.replies == "target":
        lines.append(
            f"A reply has {usual} tokens (plan.reply_tokens). Disk is for replies that all reach "
            f"the limit of {settings.max_new_tokens}."
        )
    if counter.tokenizer is None:
        lines.append(f"With no tokenizer.json, a token is {CHARACTERS_PER_TOKEN} characters.")
    return lines
