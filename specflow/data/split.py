"""Splits chats into training, validation and held-out rows, in constant memory.

Each chat is ranked by a seeded hash of its first question. The lowest ranks are held out, and the
next lowest are for validation. So the split does not depend on the order of the rows, and a
question that is measured on is never trained on.
"""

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
# In a small data set, only one in so many prompts is set aside.
_PROMPTS_PER_HELD_OUT_ROW = 5
_PROMPTS_PER_VALIDATION_ROW = 10


def chat_to_row(chat: Chat) -> dict[str, Any]:
    return {name: value for name, value in vars(chat).items() if value}


def chat_from_row(row: dict[str, Any]) -> Chat:
    return Chat(**row)


def read_split(folder: Path, split: str) -> Iterator[Chat]:
    return map(chat_from_row, read_jsonl(folder / f"{split}.jsonl"))


def rows_set_aside(prompts: int, held_out: int, validation: int) -> tuple[int, int]:
    """Cap the requested numbers of held-out and validation rows, given the distinct prompts."""
    max_held_out = max(prompts // _PROMPTS_PER_HELD_OUT_ROW, 1)
    max_validation = max(prompts // _PROMPTS_PER_VALIDATION_ROW, 1)
    spare_prompts = max(prompts - 2, 0)  # one is held out and one is trained on
    return min(held_out, max_held_out), min(validation, max_validation, spare_prompts)


def write_splits(
    chats: Iterable[Chat], folder: Path, held_out: int, validation: int, seed: int
) -> dict[str, int]:
    """Write a JSONL file per split, and count the rows of each.

    A chat that opens like one that is set aside is dropped, and counted as "duplicate".
    """
    # With this many distinct prompts nothing is capped, so there is no need to count further.
    enough_prompts = max(
        held_out * _PROMPTS_PER_HELD_OUT_ROW, validation * _PROMPTS_PER_VALIDATION_ROW, 3
    )
    ranked_file = folder / "all.jsonl"
    lowest_ranks = _write_ranked(chats, ranked_file, seed, keep=enough_prompts)
    if len(lowest_ranks) < 2:
        raise UserError(
            f"The data has {len(lowest_ranks)} distinct usable prompts. At least 2 are needed, one "
            "to train on and one to measure on: add rows, or raise data.max_samples."
        )
    held_out, validation = rows_set_aside(len(lowest_ranks), held_out, validation)
    split_by_rank = dict.fromkeys(lowest_ranks[:held_out], "held_out")
    split_by_rank |= dict.fromkeys(lowest_ranks[held_out : held_out + validation], "validation")

    counts = dict.fromkeys([*SPLITS, "duplicate"], 0)
    with ExitStack() as stack:
        files = {
            split: stack.enter_context((folder / f"{split}.jsonl").open("w", encoding="utf-8"))
            for split in SPLITS
        }
        for rank, row in read_jsonl(ranked_file):
            split = split_by_rank.get(rank, "train")
            counts[split] += 1
            if split in files:
                files[split].write(json_line(row))
            if rank in split_by_rank:
                split_by_rank[rank] = "duplicate"
    ranked_file.unlink()
    return counts


def _write_ranked(chats: Iterable[Chat], path: Path, seed: int, keep: int) -> list[int]:
    """Write each chat with its rank, and return the `keep` lowest distinct ranks in order."""
    lowest_ranks: set[int] = set()
    negated_heap: list[int] = []  # the same ranks, with the highest on top
    with path.open("w", encoding="utf-8") as file:
        for chat in chats:
            rank = _rank(chat, seed)
            file.write(json_line([rank, chat_to_row(chat)]))
            if rank not in lowest_ranks:
                lowest_ranks.add(rank)
                heapq.heappush(negated_heap, -rank)
                if len(negated_heap) > keep:
                    lowest_ranks.remove(-heapq.heappop(negated_heap))
    return sorted(lowest_ranks)


def _rank(chat: Chat, seed: int) -> int:
    """Hash a chat's first question, whatever its letter case and spacing."""
    question = next(
        message["content"]
        for message in chat.messages
        if message["role"] == "user" and message["content"]
    )
    words = unicodedata.normalize("NFKC", question).casefold().split()
    return int(digest([seed, words])[:24], 16)
