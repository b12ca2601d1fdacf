"""Read the chats, skip those that cannot be used, and set some aside."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import Field

from specflow.data.chat import BadRow, Chat
from specflow.data.config import Data
from specflow.data.own_prompts import own_prompts
from specflow.data.readers import read_chats
from specflow.data.screening import RowFilter, check_first_rows
from specflow.data.split import write_splits
from specflow.data.template import ChatTemplate
from specflow.flow.stage import Context, Metrics, Stage
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation
from specflow.target.config import Target, refuse


class Prepare(Stage):
    target: Target
    data: Data
    generate: Generation = Field(default_factory=Generation)  # if the target writes the prompts

    unkeyed = {"generate"}

    def identity(self) -> dict[str, Any]:
        writer = {} if self.data.sources() else {"writer": self.generate.writer()}
        return super().identity() | writer

    def check(self, store: Path) -> None:
        if sources := self.data.sources():
            check_first_rows(sources, "data.path")
        else:
            refuse(self.target.problems())
            check_backend(self.target, self.generate)

    def run(self, context: Context) -> Metrics:
        data, template = self.data, ChatTemplate(self.target)
        room = min(data.max_length, template.context) - 1
        screen = RowFilter(template, room, data.max_skipped, context.folder / "skipped.jsonl")

        def shown(chats: Iterable[Chat]) -> Iterator[Chat]:
            for chat in chats:
                context.progress("rows", screen.rows, data.max_samples)
                yield chat

        usable = shown(screen.usable(self._rows(template, context), data.max_samples))
        counts = write_splits(usable, context.folder, data.held_out, data.validation, data.seed)
        if screen.skipped:
            first = screen.examples[0]
            context.note(
                f"Skipped {screen.skipped} rows, such as {first.origin}: {first.reason}. "
                f"All are in {context.destination / screen.report.name}"
            )
        if data.sources() and screen.rows == data.max_samples:
            context.note(f"Took the first {screen.rows} usable rows (data.max_samples).")
        return {
            "rows": screen.rows,
            "skipped_rows": screen.skipped,
            **{f"{split}_rows": number for split, number in counts.items()},
            "rows_with_replies": screen.rows_with_replies,
            "turns": screen.turns,
            "prompt_tokens": screen.prompt_tokens,
            "characters": screen.characters,
        }

    def _rows(self, template: ChatTemplate, context: Context) -> Iterable[Chat | BadRow]:
        if sources := self.data.sources():
            return read_chats(sources, self.data.seed)
        wanted, done = self.data.max_samples or self.data.own_prompts, count(1)

        def progress() -> None:
            context.progress("writing prompts", min(next(done), wanted), wanted)

        with Backends(self.target, self.generate, len(template.user_prefix()) + 64) as backends:
            write = partial(backends.writer().write, on_reply=progress)
            return list(own_prompts(template, write, wanted, self.data.seed))
