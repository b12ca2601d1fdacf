"""The first stage: read the chats, skip those that cannot be used, and split the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from specflow.base.errors import UserError
from specflow.base.text import printable_name
from specflow.chat.messages import BadRow, Chat
from specflow.chat.row_warnings import warning_metrics
from specflow.chat.template import ChatTemplate
from specflow.data.config import Data
from specflow.data.lengths import measurable_part
from specflow.data.overview import Overview, show_chat
from specflow.data.own_images import image_prompts
from specflow.data.own_prompts import MAX_DOCUMENT_TOKENS, document_prompts, own_prompts
from specflow.data.request_filter import RequestFilter, describe_left_out
from specflow.data.same_prompt import Prompts, measured_keys
from specflow.data.screening import RowFilter, check_first_rows, check_stored_skipped
from specflow.data.split import read_split, trained_prompts, write_splits
from specflow.data.workers import worker_count
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.stage import Context, Metrics, Stage
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation, writer_identity
from specflow.target.checks import check_machine
from specflow.target.config import Target

_DOCUMENT_LENGTH = MAX_DOCUMENT_TOKENS + 96  # with its lead-in, even if each letter is a token


@dataclass(kw_only=True)
class PrepareResult(Result):
    """`other` counts the rows that a `RequestFilter` left out, or that have a `RowWarning`."""

    rows: int  # that are usable, and divide into the next six
    train_rows: int
    validation_rows: int
    held_out_rows: int
    withheld_rows: int = ABSENT
    duplicate_rows: int = ABSENT
    merged_rows: int = ABSENT
    skipped_rows: int
    rows_with_replies: int
    image_rows: int = ABSENT  # of the usable ones
    turns: int = ABSENT
    prompt_tokens: int = ABSENT
    characters: int = ABSENT
    left_out_token_share: float = ABSENT  # by data.max_length; an estimate
    files: list[str] = ABSENT  # the local ones, in reading order
    forms: list[str] = ABSENT  # what the rows were read as

    def summary(self) -> str:
        text = f"{self.rows} rows, {self.held_out_rows} held out, {self.skipped_rows} skipped"
        if self.image_rows:
            text += f", {self.image_rows} with images"
        if self.duplicate_rows:
            text += f", {self.duplicate_rows} duplicates dropped"
        if self.merged_rows:
            text += f", {self.merged_rows} merged into longer ones"
        if left_out := describe_left_out(self.other):
            text += f"; left out {left_out}"
        if self.left_out_token_share:
            text += f"; {self.left_out_token_share:.1%} of the tokens do not fit"
        return text


class Prepare(Stage):
    """Writes the train, validation and held-out chats. With no data, the target invents prompts.

    An optional input `earlier` has the rows that a draft in service was made from. Its training
    rows are not set aside here, and its held-out rows are not trained on.
    """

    version = 2
    result_type = PrepareResult

    target: Target
    data: Data
    generate: Generation = Field(default_factory=Generation)  # if the target writes the prompts
    # `separation.py` sets these two, where the rows would otherwise be both learned and measured.
    trained: list[Path] | None = None  # drafts' records of the prompts that they have learned
    withheld: list[int] | None = None  # hashes of the prompts that another stage measures
    path_setting: str = "data.path"  # what messages call the data

    unkeyed = {"generate", "path_setting"}

    def identity(self) -> dict[str, Any]:
        if not self.data.target_writes_prompts():
            return super().identity()
        writer = {"writer": self.generate.writer(), **writer_identity(self.target, self.generate)}
        return super().identity() | writer

    def resolve(self) -> Self:
        stage = super().resolve()  # which also sets images=skip for a target that takes none
        if stage.data.images == "skip" and stage.data.has_images():
            raise UserError(
                f"{self.target.path} takes no images, or data.images=skip leaves them out. Set "
                "data.own_images=null."
            )
        return stage

    def check(self, store: Path) -> None:
        if sources := self.data.sources():
            check_first_rows(sources, self.data.request_filter(self.path_setting))
        elif self.data.target_writes_prompts():
            check_machine(self.target)
            check_backend(self.target, self.generate)

    def check_cached(self, folder: Path, metrics: Metrics) -> None:
        check_stored_skipped(folder, metrics, self.data.max_skipped)

    def run(self, context: Context) -> PrepareResult:
        data, template = self.data, ChatTemplate(self.target)
        max_prompt_tokens = min(data.max_length, template.context) - 1  # a reply needs one
        report = context.folder / "skipped.jsonl"
        row_filter = RowFilter(
            template,
            max_prompt_tokens,
            data.max_skipped,
            report,
            keeps_early_turns=True,
            workers=worker_count(),
        )
        request_filter = data.request_filter(self.path_setting)
        overview = Overview()
        files = [printable_name(file) for source in data.sources() for file in source.files()]
        if files:
            more = f", and {len(files) - 20} more (see the metric files)" if files[20:] else ""
            context.note(f"Files, in reading order: {', '.join(files[:20])}{more}.")

        def with_progress(chats: Iterable[Chat]) -> Iterator[Chat]:
            for chat in chats:
                if overview.add(chat):
                    context.note(f"Reading {chat.form}, as in {chat.origin}.", show_chat(chat))
                context.progress("rows", row_filter.rows, data.max_samples)
                yield chat

        earlier_training, withheld = Prompts(), Prompts(self.withheld or [])
        if earlier := context.inputs.get("earlier"):
            earlier_training = trained_prompts(earlier)
            withheld |= Prompts.matching(measured_keys(read_split(earlier, "held_out"), "all"))
        usable = row_filter.usable(
            self._read_rows(template, request_filter, context), data.max_samples
        )
        rows_by_split = write_splits(
            with_progress(usable),
            context.folder,
            data.held_out,
            data.validation,
            data.seed,
            measurable_part=partial(measurable_part, template, max_prompt_tokens),
            on_distinct_rows=overview.set_distinct_rows,
            trained=Prompts.read(*self.trained or []) | earlier_training,
            withheld=withheld,
        )
        if not rows_by_split["train"]:
            raise UserError(
                "No row is left to train on: they are all among the prompts that are measured, "
                "such as those of eval.prompts. Train and measure on different prompts."
            )
        (Prompts.of(read_split(context.folder, "train")) | earlier_training).write(context.folder)
        if rows := rows_by_split.get("withheld"):
            context.note(f"{rows} rows are not trained on, because their prompts are measured.")
        warnings = overview.warnings()
        if data.sources() and data.model and not request_filter.models:
            warnings.append(f"No row of {self.path_setting} names a model, so all are taken.")
        for warning in warnings:  # also here, while the run can still be stopped
            context.note(warning)
        self._note_omissions(context, request_filter, row_filter)
        row_counts: Metrics = {"rows_with_images": 0, **request_filter.left_out}
        row_counts |= warning_metrics(row_filter.warnings)
        split_rows: Metrics = {f"{split}_rows": rows for split, rows in rows_by_split.items()}
        return PrepareResult(
            rows=row_filter.rows,
            **split_rows,
            skipped_rows=row_filter.skipped,
            rows_with_replies=row_filter.rows_with_replies,
            image_rows=row_filter.image_rows or ABSENT,
            turns=row_filter.turns,
            prompt_tokens=row_filter.prompt_tokens,
            characters=row_filter.characters,
            left_out_token_share=row_filter.left_out_tokens / row_filter.tokens,
            files=files,
            forms=overview.forms,
            warnings=warnings + row_counts.pop("warnings"),
            other=row_counts,
        )

    def _note_omissions(
        self, context: Context, request_filter: RequestFilter, row_filter: RowFilter
    ) -> None:
        if request_filter.left_out:
            context.note(request_filter.note())
        if row_filter.skipped:
            context.note(
                f"Skipped {row_filter.skipped} rows, such as {row_filter.examples[0]}. "
                f"All are in {context.destination / row_filter.report.name}"
            )
        if row_filter.left_out_tokens:
            context.note(
                f"The limit of {row_filter.max_prompt_tokens + 1} tokens (data.max_length) leaves "
                f"out about {row_filter.left_out_tokens:,} of the rows' {row_filter.tokens:,} "
                f"tokens, or {row_filter.left_out_tokens / row_filter.tokens:.1%}. A long chat "
                "keeps the turns that fit."
            )
        if self.data.sources() and row_filter.rows == self.data.max_samples:
            context.note(f"Took the first {row_filter.rows} usable rows (data.max_samples).")

    def _read_rows(
        self, template: ChatTemplate, request_filter: RequestFilter, context: Context
    ) -> Iterable[Chat | BadRow]:
        if sources := self.data.sources():
            return request_filter.read(sources, self.data.seed)
        # With no data, the target writes the prompts that have no image.
        total, document_count, image_count = self.data.own_prompt_counts()
        images = image_prompts(image_count, self.data.seed)
        total -= image_count
        if not total:
            return images
        written = count(1)

        def show_progress() -> None:
            context.progress("writing prompts", min(next(written), total), total)

        max_length = len(template.user_prefix()) + (_DOCUMENT_LENGTH if document_count else 64)
        with Backends(self.target, self.generate, max_length) as backends:
            write = partial(backends.writer().write, on_reply=show_progress)
            documents = list(document_prompts(template, write, document_count, self.data.seed))
            wanted, openings = total - len(documents), self.data.own_openings
            questions = own_prompts(template, write, wanted, self.data.seed, openings)
            return [*questions, *documents, *images]
