"""Splits chats into training, validation and held-out rows, in constant memory.

Rows that repeat or extend one another are one conversation (see `overlaps.py`). Conversations are
ranked by a seeded hash. Of those that no earlier draft has learned, the lowest ranks are held out,
and the next lowest are for validation. So the split does not depend on the order of the rows.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from specflow.base.errors import UserError
from specflow.base.files import json_line, read_jsonl
from specflow.chat.messages import Chat
from specflow.data.overlaps import ConversationIndex
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts, request_keys

SPLITS = ("train", "validation", "held_out")
# In a small data set, only one in so many prompts is set aside.
_PROMPTS_PER_HELD_OUT_ROW = 5
_PROMPTS_PER_VALIDATION_ROW = 10
_NO_PROMPTS = Prompts()


def chat_to_row(chat: Chat) -> dict[str, Any]:
    not_stored = ("form", "ambiguous_date")
    return {name: value for name, value in vars(chat).items() if value and name not in not_stored}


def read_split(folder: Path, split: str) -> Iterator[Chat]:
    return (Chat(**row) for row in read_jsonl(folder / f"{split}.jsonl"))


def trained_prompts(folder: Path) -> Prompts:
    """The prompts that a draft has learned, once it is trained on the rows in `folder`."""
    if (folder / TRAINED_PROMPTS).exists():
        return Prompts.read(folder / TRAINED_PROMPTS)
    return Prompts.of(read_split(folder, "train"))  # a user's own stage need not write that file


def rows_set_aside(prompts: int, held_out: int, validation: int) -> tuple[int, int]:
    """Cap the requested numbers of held-out and validation rows, given the distinct prompts."""
    max_held_out = max(prompts // _PROMPTS_PER_HELD_OUT_ROW, 1)
    max_validation = max(prompts // _PROMPTS_PER_VALIDATION_ROW, 1)
    spare_prompts = max(prompts - 2, 0)  # one is held out and one is trained on
    return min(held_out, max_held_out), min(validation, max_validation, spare_prompts)


def write_splits(
    chats: Iterable[Chat],
    folder: Path,
    held_out: int,
    validation: int,
    seed: int,
    measurable_part: Callable[[Chat], Chat | None] = lambda chat: chat,
    on_distinct_rows: Callable[[int], None] = lambda count: None,
    trained: Prompts = _NO_PROMPTS,
    withheld: Prompts = _NO_PROMPTS,
) -> dict[str, int]:
    """Write a JSONL file per split, and count the rows of each, and those that are left out.

    A row that another extends is "merged" into that. A "duplicate" repeats a row that is set aside,
    or is a logged request that repeats any row. Other repeats are trained on, each with its reply.
    Rows whose settings differ are neither merged nor duplicates, but are set aside together.

    Args:
        measurable_part: What of a chat would be set aside, or None if it may not be.
        on_distinct_rows: Is told how many of the rows differ from each other.
        trained: What an earlier draft has learned. It is never set aside.
        withheld: What is measured elsewhere. A row that has one of these is held out, or left out.
    """
    with ExitStack() as stack:
        all_rows = stack.enter_context(TemporaryFile(dir=folder))
        index = stack.enter_context(closing(ConversationIndex(seed)))
        for chat in chats:
            index.add(all_rows.tell(), chat)
            all_rows.write(json_line(chat_to_row(chat)).encode())
        conversations = index.group()
        if conversations < 2:
            raise UserError(
                f"The data has {conversations} distinct usable prompts. At least 2 are needed, one "
                "to train on and one to measure on: add rows, or raise data.max_samples."
            )
        on_distinct_rows(index.distinct_rows())
        held_out, validation = rows_set_aside(conversations, held_out, validation)
        candidates = _candidates(index, all_rows, trained, measurable_part)
        set_aside = {
            offset: ("held_out" if rank < held_out else "validation", chat)
            for rank, variants in enumerate(islice(candidates, held_out + validation))
            for offset, chat in variants.items()
        }
        if trained and not set_aside:
            raise UserError(
                "No prompt is left to measure on: the draft was trained on all of the data, or "
                "refresh.earlier has it too. Set data.path to data that also has new prompts."
            )
        if not set_aside:
            raise UserError(
                "No chat can be held out: they open alike, and are too long where they start to "
                "differ. Raise data.max_length."
            )
        return _write_rows(index, all_rows, set_aside, withheld, folder)


def _candidates(
    index: ConversationIndex,
    all_rows: IO[bytes],
    trained: Prompts,
    measurable_part: Callable[[Chat], Chat | None],
) -> Iterator[dict[int, Chat]]:
    """Yield the conversations that can be set aside, the lowest rank first, as chats by offset."""
    for offsets in index.ranked():
        variants = {}
        for offset in offsets:
            all_rows.seek(offset)
            chat = Chat(**json.loads(all_rows.readline()))
            is_trained = [trained.has_same(key) for key in request_keys(chat).values()]
            if is_trained[-1]:
                break
            chat.shared_turns = max(index.shared_turns(chat), sum(is_trained))
            part = measurable_part(chat)
            if part is None:
                break
            variants[offset] = part
        else:
            yield variants


def _write_rows(
    index: ConversationIndex,
    all_rows: IO[bytes],
    set_aside: dict[int, tuple[str, Chat]],
    withheld: Prompts,
    folder: Path,
) -> dict[str, int]:
    """Copy each row to its split. `set_aside` has the split and the chat, by the row's offset."""
    counts = Counter(dict.fromkeys([*SPLITS, "duplicate", "merged"], 0))
    with ExitStack() as stack:
        files = {
            split: stack.enter_context((folder / f"{split}.jsonl").open("wb")) for split in SPLITS
        }
        all_rows.seek(0)
        for first_offset in index.first_rows():
            offset, line = all_rows.tell(), all_rows.readline()
            if first_offset is None:
                split = "merged"
            elif offset in set_aside:
                split, chat = set_aside[offset]
                line = json_line(chat_to_row(chat)).encode()
            elif first_offset != offset and (
                first_offset in set_aside or json.loads(line).get("is_logged")
            ):
                split = "duplicate"
            else:
                split = "train"
            is_learned = split in ("train", "validation")  # the second chooses the checkpoint
            if withheld and is_learned and withheld.has_part_of(Chat(**json.loads(line))):
                split = "withheld"
            counts[split] += 1
            if split in files:
                files[split].write(line)
    return dict(counts)
