"""Take a sample of a run's chats, and count its rows, without preparing them."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from specflow.chat.messages import Chat
from specflow.data.config import Data
from specflow.data.readers.images import load_images
from specflow.data.split import SPLITS, read_split

SAMPLE_SIZE = 512  # chats
# The most rows to read for a sample. Reading on would keep the user waiting.
_MAX_SOURCE_ROWS = 200_000
_MAX_PREPARED_ROWS = 40 * SAMPLE_SIZE


@dataclass(frozen=True)
class DataSample:
    """Some chats that stand for a whole data set."""

    chats: list[Chat]  # empty if the target writes its own prompts
    rows: int  # in the whole set
    counted: bool = True  # if not, `rows` is a guess


def sample_sources(data: Data, rows: int | None) -> DataSample:
    """Sample the user's data before `prepare` has run.

    `rows` is `plan.rows`. With it, the data is taken to be a sample of a set with that many rows.
    """
    sources = data.sources()
    if not sources:
        return DataSample(chats=[], rows=data.max_samples or data.own_prompts)
    # A hub set is not downloaded for this. It is taken to have as many rows as were asked for.
    should_count = not rows and not any(source.is_hub for source in sources)
    limit = _MAX_SOURCE_ROWS if should_count else SAMPLE_SIZE
    limit = min(limit, data.max_samples or limit)
    chosen = data.request_filter().skim(sources, data.seed)
    chats = (row for row in chosen if isinstance(row, Chat))
    sample, rows_read = _reservoir_sample(islice(chats, limit))
    sample = [row for row in map(load_images, sample) if isinstance(row, Chat)]
    if rows_read < limit and not rows:  # the data ended, so all of it was counted
        return DataSample(sample, rows_read)
    stated_sizes = [size for size in (rows, data.max_samples) if size]
    if stated_sizes:
        return DataSample(sample, min(stated_sizes))
    return DataSample(sample, _MAX_SOURCE_ROWS, counted=False)


def sample_prepared(folder: Path, rows: int) -> DataSample:
    """Sample a `prepare` artifact that has `rows` rows."""
    chats = (chat for split in SPLITS for chat in read_split(folder, split))
    sample, _ = _reservoir_sample(islice(chats, _MAX_PREPARED_ROWS))
    return DataSample(sample, rows)


def _reservoir_sample(chats: Iterable[Chat]) -> tuple[list[Chat], int]:
    """Return a uniform sample of the chats, and how many there were."""
    sample: list[Chat] = []
    generator, count = random.Random(0), 0
    for count, chat in enumerate(chats, 1):
        if len(sample) < SAMPLE_SIZE:
            sample.append(chat)
        elif generator.random() < SAMPLE_SIZE / count:
            sample[generator.randrange(SAMPLE_SIZE)] = chat
    return sample, count
