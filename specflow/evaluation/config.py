"""The `eval` settings, which say what a draft is measured on and how. Imports no torch."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from specflow.base.errors import UserError
from specflow.base.files import digest, file_digest
from specflow.chat.messages import BadRow, Chat, Turns
from specflow.data.config import Paths, pin_revisions, sources_of
from specflow.data.image_settings import ImageSettings
from specflow.data.readers import Source
from specflow.data.request_filter import Models, RequestFilter
from specflow.data.screening import check_first_rows
from specflow.data.split import read_split
from specflow.engines.options import DecodingOptions
from specflow.evaluation.suites import SUITES, Suite, SuiteName, find_files, read_suite
from specflow.flow.stage import Context
from specflow.grammars.source import check_grammar, read_grammar

# Benchmarks that `eval.prompts` takes by name.
NAMED_SETS: dict[str, dict[str, Any]] = {
    "mtbench": {
        "path": "hf://datasets/HuggingFaceH4/mt_bench_prompts",
        "split": "train",
        "columns": {"turns": "prompt"},
    },
    "humaneval": {"path": "hf://datasets/openai/openai_humaneval", "split": "test"},
    "gsm8k": {"path": "hf://datasets/openai/gsm8k", "config": "main", "split": "test"},
}


class Evaluation(DecodingOptions, ImageSettings):
    """Adds the prompts, and any running server, to the settings that an engine is given."""

    suite: SuiteName | None = None  # conf/config.yaml takes the other settings' defaults from it
    prompts: Paths | None = None  # null: the held-out rows, or the hub's copy of the suite
    prompts_model: Models | None = None  # whose requests to take from them; by default, data.model
    turns: Turns | None = None  # null: the last of a logged request, and else the first
    max_prompts: PositiveInt | None = None
    max_new_tokens: int | None = Field(default=None, ge=2)  # null: as the held-out replies had
    repeats: PositiveInt | None = None  # timings with the draft, and as many without; null: 3
    near_tie_margin: PositiveFloat | None = None  # null: by the engine's precision
    url: str | None = None  # of a running vLLM server, to measure that
    model: str | None = None  # its name for the model, if it serves several

    # `identity` has what these stand for.
    unkeyed = {"prompts", "prompts_model", "images", "grammar"}

    @model_validator(mode="after")
    def _a_server_has_no_suite(self) -> Self:
        if self.suite and self.url:
            raise ValueError(
                "A server's counters do not tell a suite's categories apart. Remove eval.url, and "
                "give the draft as draft.path."
            )
        return self

    def protocol(self) -> Suite | None:
        return SUITES[self.suite] if self.suite else None

    def refuse_suite(self, chooser: str) -> None:
        """Stop anything that would choose a draft or a setting by a suite's prompts."""
        if self.suite:
            raise UserError(
                f"{chooser} would choose by eval.suite={self.suite}, whose figures would then "
                "flatter the choice. Set eval.suite=null, and use prompts of your own."
            )

    def sources(self) -> list[Source]:
        """Where the prompts come from. The list is empty if they are the held-out rows."""
        prompts = self.prompts or (SUITES[self.suite].hub if self.suite else None)
        entries: list[str | dict[str, Any]] = []
        for entry in [prompts] if isinstance(prompts, str) else prompts or []:
            # A benchmark's name, in any spelling, gives its source, unless a file has that name.
            if isinstance(entry, str) and not Path(entry).exists():
                entry = NAMED_SETS.get(entry.lower().replace("-", "").replace("_", ""), entry)
            entries.append(entry)
        return sources_of(entries, "eval.prompts")

    def resolve(self) -> Self:
        if suite := self.protocol():
            find_files(suite, self.sources())  # first, as its errors say how to get a copy
        return self.model_copy(update={"prompts": pin_revisions(self.sources()) or None})

    def for_stage(self, stage: Any) -> Self:
        if self.suite or not self.sources():
            return self.model_copy(update={"images": "skip"})
        if not self.url:
            return super().for_stage(stage)
        # A server's model need not be named, or be within reach. Then only data.images can tell.
        with suppress(UserError):
            return self if self.images else super().for_stage(stage)
        return self

    def identity(self) -> dict[str, Any]:
        if suite := self.protocol():
            files = find_files(suite, self.sources())
            sources: list[Any] = [[name, file_digest(file)] for name, file in files.items()]
        else:
            sources = [source.identity() for source in self.sources()]
            if sources and self.prompts_model:
                sources.append({"model": self.prompts_model})
        return super().identity() | {
            "sources": sources,
            **self.image_identity(),
            "grammar": digest(read_grammar(self.grammar, "eval.grammar")),
        }

    def check(self) -> None:
        """Refuse prompts or a grammar that cannot be read."""
        if not self.suite_chats():  # which refuses a faulty copy
            check_first_rows(self.sources(), self.request_filter())
            if not any(source.is_hub for source in self.sources()):
                list(self.given_chats(seed=0))  # a second model may come late in a log
        check_grammar(self.grammar, "eval.grammar")

    def suite_chats(self) -> list[Chat]:
        """The rows that `suite` measures. There are none without one."""
        return self._suite_chats

    @cached_property
    def _suite_chats(self) -> list[Chat]:  # pydantic would take a public name for a setting
        suite = self.protocol()
        return read_suite(suite, find_files(suite, self.sources())) if suite else []

    def request_filter(self) -> RequestFilter:
        return RequestFilter(
            "eval.prompts",
            "eval.prompts_model",
            self.prompts_model,
            uses_images=self.images == "use",
        )

    def given_chats(self, seed: int) -> Iterator[Chat]:
        """Up to `max_prompts` chats of `suite` or `prompts`."""
        rows = self.suite_chats() or self.request_filter().read(self.sources(), seed)
        return islice((row for row in rows if isinstance(row, Chat)), self.max_prompts)

    def rows(
        self, context: Context, seed: int, request_filter: RequestFilter
    ) -> Iterable[Chat | BadRow]:
        """The rows of `suite` or `prompts`, or else the held-out rows of the input `prepare`."""
        if self.sources():
            return self.suite_chats() or request_filter.read(self.sources(), seed)
        return read_split(context.inputs["prepare"], "held_out")
