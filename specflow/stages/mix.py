"""The `mix` stage, which adds some of a draft's earlier training rows to the new ones."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, filterfalse

from pydantic import Field

from specflow.base.files import copy_file, write_jsonl
from specflow.chat.messages import Chat, image_urls, is_reply
from specflow.data.same_prompt import Prompts, measured_keys
from specflow.data.split import SPLITS, chat_to_row, read_split, trained_prompts
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.stage import Context, Stage

_SET_ASIDE = ("validation", "held_out")


@dataclass(kw_only=True)
class MixResult(Result):
    rows: int
    train_rows: int
    earlier_rows: int
    rows_with_replies: int
    image_rows: int = ABSENT

    def summary(self) -> str:
        text = f"{self.train_rows} training rows, {self.earlier_rows} of them earlier ones"
        return f"{text}; {self.image_rows} of all rows have images" if self.image_rows else text


class Mix(Stage):
    """Joins two `prepare` artifacts into one of the same form. Only new rows are set aside."""

    version = 2
    inputs = ("prepare", "earlier")
    isolated = False
    result_type = MixResult

    earlier_share: float = Field(ge=0, lt=1)  # of the training rows
    seed: int = 0

    def run(self, context: Context) -> MixResult:
        new, earlier = context.inputs["prepare"], context.inputs["earlier"]
        prepared = context.metrics_of("prepare")
        # The two data sets may overlap, and a row that is set aside must not be trained on.
        set_aside = (chat for split in _SET_ASIDE for chat in read_split(new, split))
        measured = Prompts.matching(measured_keys(set_aside, "all"))

        def candidates() -> Iterator[Chat]:
            return filterfalse(measured.has_part_of, read_split(earlier, "train"))

        available = sum(1 for _ in candidates())
        wanted = round(prepared["train_rows"] * self.earlier_share / (1 - self.earlier_share))
        chosen = set(random.Random(self.seed).sample(range(available), min(wanted, available)))
        added = (chat for index, chat in enumerate(candidates()) if index in chosen)
        rows = map(chat_to_row, chain(read_split(new, "train"), added))
        write_jsonl(context.folder / "train.jsonl", rows)
        for split in _SET_ASIDE:
            copy_file(new / f"{split}.jsonl", context.folder / f"{split}.jsonl")
        (trained_prompts(new) | trained_prompts(context.folder)).write(context.folder)

        rows_with_replies = image_rows = 0
        for split in SPLITS:
            for chat in read_split(context.folder, split):
                rows_with_replies += bool(chat.recorded) or any(map(is_reply, chat.messages))
                image_rows += bool(image_urls(chat.messages))
        warnings = []
        if available < wanted:
            warnings.append(
                f"refresh.earlier_share asks for {wanted} earlier rows, and there are {available}."
            )
        return MixResult(
            train_rows=prepared["train_rows"] + len(chosen),
            earlier_rows=len(chosen),
            rows=prepared["rows"] + len(chosen),
            rows_with_replies=rows_with_replies,
            image_rows=image_rows or ABSENT,
            warnings=warnings,
        )
