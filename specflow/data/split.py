"""Split chats into training, validation and held-out rows, in constant memory."""

import heapq
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import digest, json_line, read_jsonl
from specflow.data.chat import Chat

SPLITS = ("train", "validation", "held_out")
_MAX_HELD_OUT_SHARE = 5  # one prompt in five
_MAX_VALIDATION_SHARE = 10


def chat_to_row(chat: Chat) -> dict[str, Any]:
    return {name: value for name, value in vars(chat).items() if value}


def chat_from_row(row: dict[str, Any]) -> Chat:
    return Chat(**row)


def read_split(folder: Path, split: str) -> Iterator[Chat]:
    return map(chat_from_row, read_jsonl(folder / f"{split}.jsonl"))


def _rank(chat: Chat, seed: int) -> int:
    """A seeded order of chats, in which those that open with the same question tie."""
    question = next(m["content"] for m in chat.messages if m["role"] == "user" and m["content"])
    words = unicodedata.normalize("NFKC", question).casefold().split()
    return int(digest([seed, words])[:24], 16)


def rows_set_aside(prompts: int, held_out: int, validation: int) -> tuple[int, int]:
    """How many held-out and validation rows there are, of so many distinct prompts."""
    return (
        min(held_out, max(prompts // _MAX_HELD_OUT_SHARE, 1)),
        min(validation, max(prompts // _MAX_VALIDATION_SHARE, 1), max(prompts - 2, 0)),
    )


def write_splits(
    chats: Iterable[Chat], folder: Path, held_out: int, validation: int, seed: int
) -> dict[str, int]:
    """Write a JSONL file per split, and count the rows of each.

    A chat that opens like one that is set aside is dropped, so that it cannot be trained on.
    """
    enough = max(held_out * _MAX_HELD_OUT_SHARE, validation * _MAX_VALIDATION_SHARE, 3)
    heap: list[int] = []  # the lowest distinct ranks, negated
    lowest: set[int] = set()
    everything = folder / "all.jsonl"
    with everything.open("w", encoding="utf-8") as file:
        for chat in chats:
            rank = _rank(chat, seed)
            file.write(json_line([rank, chat_to_row(chat)]))
            if rank not in lowest:
                lowest.add(rank)
                heapq.heappush(heap, -rank)
                if len(heap) > enough:
                    lowest.remove(-heapq.heappop(heap))
    if len(lowest) < 2:
        raise UserError(
            f"The data has {len(lowest)} distinct usable prompts. At least 2 are needed, one to "
            "train on and one to measure on: add rows, or raise data.max_samples."
        )
    held_out, validation = rows_set_aside(len(lowest), held_out, validation)
    aside = dict.fromkeys(sorted(lowest)[: held_out + validation], "validation")
    aside |= dict.fromkeys(sorted(lowest)[:held_out], "held_out")

    counts = dict.fromkeys([*SPLITS, "duplicate"], 0)
    with ExitStack() as stack:
        paths = {split: folder / f"{split}.jsonl" for split in SPLITS}
        files = {s: stack.enter_context(p.open("w", encoding="utf-8")) for s, p in paths.items()}
        for rank, row in read_jsonl(everything):
            split = aside.get(rank, "train")
            counts[split] += 1
            if split in files:
                files[split].write(json_line(row))
            if rank in aside:
                aside[rank] = "duplicate"
    everything.unlink()
    return counts
