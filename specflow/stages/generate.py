"""The second stage: give the chats replies, and store the target's hidden states for them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.base.files import free_bytes, human_size, read_json, write_json, write_jsonl
from specflow.base.processes import environment
from specflow.chat.messages import BadRow
from specflow.chat.row_warnings import warning_metrics
from specflow.chat.template import ChatTemplate
from specflow.data.config import Data
from specflow.data.screening import check_skipped, check_stored_skipped
from specflow.data.split import trained_prompts
from specflow.drafts.config import Method
from specflow.engines.vllm.versions import Installation
from specflow.flow.metrics import Result
from specflow.flow.stage import Context, Metrics, Stage
from specflow.flow.stage_process import run_workers
from specflow.flow.store import shared_folder
from specflow.generation import disk
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation
from specflow.generation.identity import extractor_identity, replies_identity, writer_identity
from specflow.generation.placement import generating_copies, should_colocate
from specflow.generation.preview import preview
from specflow.generation.server import ServerWriter
from specflow.generation.workload import measure_workload, sample_prepared
from specflow.grammars.source import check_grammar
from specflow.target.checks import check_machine, transformers_warnings
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.generation.shards import Shard

DESCRIPTION = "states.json"  # says which target, layers and mode the hidden states are for
_COPY_VARIABLE = "SPECFLOW_COPY"  # for a copy of the target: its number on this node
_PREVIEW_SAMPLES = 20
_MIN_REPLY_SHARE = 0.25  # replies are assumed to have at least this share of their expected length


@dataclass(kw_only=True)
class GenerateResult(Result):
    """`other` counts the rows that lost something, by their `Notice`."""

    rows: int
    skipped_rows: int
    samples: int
    tokens: int
    reply_tokens: int  # in the training split
    bytes: int
    resumed_shards: int

    def summary(self) -> str:
        return f"{self.samples} samples, {self.reply_tokens} reply tokens, {human_size(self.bytes)}"


class Generate(Stage):
    """Works through the prepared chats in shards, which copies of the target claim one by one.

    A finished shard survives an interruption.
    """

    inputs = ("prepare",)
    resumable = True
    distributed = True

    target: Target
    draft: Method
    data: Data
    generate: Generation

    unkeyed = {"draft", "data"}  # only the draft's layers count; the data is in prepare's key

    def identity(self) -> dict[str, Any]:
        writer = writer_identity(self.target, self.generate)
        extractor = extractor_identity(self.target, self.generate)
        return super().identity() | {"layers": self._layers(), **writer, **extractor}

    def check(self, store: Path) -> None:
        settings = self.generate
        check_grammar(settings.grammar, "generate.grammar")
        check_machine(self.target)
        check_backend(self.target, settings)
        generating_copies(self.target, settings)  # raises if the GPUs cannot be divided up
        if settings.server.url:
            ServerWriter(settings.server, self.target).model(retries=0)  # is it there?

    def check_cached(self, folder: Path, metrics: Metrics) -> None:
        check_stored_skipped(folder, metrics, self.data.max_skipped)

    def cautions(self) -> list[str]:
        if self.generate.backend == "vllm":
            return Installation.find().cautions()
        return transformers_warnings(self.target)

    def bytes_per_token(self) -> int:
        """The size of one token's stored hidden states."""
        return disk.bytes_per_token(self.target, self.generate, len(self._layers()))

    def verifies_extractor(self) -> bool:
        """Whether the extractor is tried first, as it would load only after hours of replies.

        A Transformers that writes the replies is the extractor too, and ranks that run the target
        themselves never use one. A server's writer loads one anyway, to check the server.
        """
        settings, target = self.generate, self.target
        if settings.writer() != "vllm":
            return False
        return settings.mode == "stored" or not should_colocate(target, settings, target.on_gpu())

    def _layers(self) -> list[int]:
        return self.draft.trained().layers(self.target)

    def _shards(self, context: Context) -> list["Shard"]:
        from specflow.generation.shards import list_shards

        return list(list_shards(context.inputs["prepare"], self.generate.shard_rows))

    def run(self, context: Context) -> Metrics | None:
        prepared = context.metrics_of("prepare")
        shards = self._shards(context)
        if self.generate.replies == "data" and not prepared["rows_with_replies"]:
            raise UserError("The data has no replies to train on. Use generate.replies=target.")
        finished = sum(shard.is_finished(context.folder) for shard in shards)
        if finished:
            context.note(f"Resuming: {finished} of {len(shards)} shards are done.")
        rows = sum(shard.rows for shard in shards)
        self._check_disk(context, rows, share_left=1 - finished / len(shards))

        copies = generating_copies(self.target, self.generate)  # the environment of each
        if len(copies) == 1:
            with environment(copies[0] if self.target.on_gpu() else {}):
                self.work(context)
        else:
            numbered = [env | {_COPY_VARIABLE: str(number)} for number, env in enumerate(copies)]
            run_workers(context, numbered)  # each calls `work`
        if context.node.rank > 0:
            return None

        metrics = self._count_and_check(context, shards)
        self._write_preview(context, shards[0])
        self._write_description(context.folder)
        trained_prompts(context.inputs["prepare"]).write(context.folder)
        return metrics | {"resumed_shards": finished}

    def work(self, context: Context) -> None:
        """Be one copy of the target, and process shards until none is left.

        All replies come before any states, so that only one backend holds the target at a time.
        """
        from specflow.generation.shards import ShardMaker
        from specflow.generation.skip_limit import SkipLimit

        settings, layers = self.generate, self._layers()
        shards = self._shards(context)
        max_length = self.data.max_length + settings.held_out_length()
        replies_key = replies_identity(
            context.inputs["prepare"].name, self.target, settings, self.version, context.stamp
        )
        with (
            shared_folder(context.store, "replies", replies_key) as replies_folder,
            Backends(self.target, settings, max_length) as backends,
        ):
            template = ChatTemplate(self.target)
            maker = ShardMaker(
                context.folder, replies_folder, settings, self.data, template, context.check_inputs
            )
            unfinished = [shard for shard in shards if not maker.is_finished(shard)]
            is_first = context.node.rank == 0 and os.environ.get(_COPY_VARIABLE, "0") == "0"
            lacks_replies = not all(map(maker.has_replies, unfinished))
            if is_first and lacks_replies and self.verifies_extractor():
                backends.verify_extractor(layers)

            # Transformers has the states at hand as it writes, so one copy of it does both jobs.
            writer_gives_states = settings.writer() == "transformers" and settings.mode == "stored"
            writer = backends.writer(layers if writer_gives_states else None)
            progress = _ShardProgress(context, "replies", shards)
            skip_limit = SkipLimit(maker, shards, context.note)
            skip_limit.check()
            for shard in maker.claim(unfinished, maker.has_replies):
                progress.start(shard)
                maker.write_replies(shard, writer, progress.add_row)
                skip_limit.check()
                if writer_gives_states and settings.replies == "target":
                    maker.finish(shard, writer)  # type: ignore[arg-type]
            if not writer_gives_states:
                backends.close()

            extractor: Any = writer if writer_gives_states else backends.extractor(layers)
            progress = _ShardProgress(context, "states", shards)
            for shard in maker.claim(unfinished, maker.is_finished):
                progress.start(shard)
                maker.finish(shard, extractor)

    def _check_disk(self, context: Context, rows: int, share_left: float) -> None:
        """Repeat the plan's estimate of the disk that is needed, with the true number of rows."""
        settings = self.generate
        sample = sample_prepared(context.inputs["prepare"], rows)
        workload = measure_workload(sample, self.target, self.data, settings)
        max_bytes = workload.most.tokens * self.bytes_per_token()
        free = free_bytes(context.store)
        context.note(
            f"Hidden states ({settings.mode}): up to about "
            f"{human_size(disk.on_disk(share_left * max_bytes, settings))} on disk, where "
            f"{human_size(free)} is free."
        )
        # The replies' length is only a guess, so stop only if even short ones would not fit.
        min_bytes = _MIN_REPLY_SHARE * workload.likely_tokens * self.bytes_per_token()
        if disk.on_disk(share_left * min_bytes, settings) > free:
            fix = disk.override_to_fit(settings, max_bytes / rows, free)
            alternative = f", or use {fix}" if fix else ""
            raise UserError(
                f"The hidden states do not fit in {context.store}. Set store=DIR on a larger "
                f"disk{alternative}."
            )

    def _count_and_check(self, context: Context, shards: Sequence["Shard"]) -> Metrics:
        """Add up the shards' records, and refuse a result that has too little to train on."""
        totals: Counter[str] = Counter()
        notices: Counter[str] = Counter()
        skipped: list[BadRow] = []
        for shard in shards:
            record = read_json(context.folder / shard.record_file)
            skipped += [BadRow(*row) for row in record["skipped"]]
            notices.update(record.get("notices"))
            totals.update({name: record[name] for name in ("rows", "samples", "tokens")})
            totals["bytes"] += sum(record["files"][name] for name, _ in record["states"])
            totals["reply_tokens"] += record["reply_tokens"] if shard.split == "train" else 0

        report = context.folder / "skipped.jsonl"
        write_jsonl(report, map(vars, skipped))
        if not totals["reply_tokens"]:
            raise UserError(f"No training row has a supervised token. {report} has the reasons.")
        check_skipped(totals["rows"], len(skipped), self.data.max_skipped, skipped, report)
        if skipped:
            context.note(f"Skipped {len(skipped)} rows: see {context.destination / report.name}")
        return {**totals, "skipped_rows": len(skipped), **warning_metrics(notices)}

    def _write_preview(self, context: Context, shard: "Shard") -> None:
        from specflow.states.files import load_samples

        samples = load_samples(context.folder / shard.tokens_file)[:_PREVIEW_SAMPLES]
        text = preview(samples, ChatTemplate(self.target))
        (context.folder / "preview.txt").write_text(text, encoding="utf-8")
        context.note(f"The loss masks, to check by eye: {context.destination / 'preview.txt'}")

    def _write_description(self, folder: Path) -> None:
        from specflow.states.files import FORMAT

        description = {
            "format": FORMAT,
            "target": self.target.identity()["model"],
            "layers": self._layers(),
            "mode": self.generate.mode,
            "held_out_tokens": self.generate.measured_tokens(),
        }
        write_json(folder / DESCRIPTION, description)


class _ShardProgress:
    """A progress bar over the rows of all shards.

    Shards are claimed in order, so those before the current one count as done, by any process.
    """

    def __init__(self, context: Context, label: str, shards: Sequence["Shard"]) -> None:
        self._context = context
        self._label = label
        self._first_rows: dict[Shard, int] = {}
        self._total = 0
        for shard in shards:
            self._first_rows[shard] = self._total
            self._total += shard.rows
        self._done = self._shard_end = 0

    def start(self, shard: "Shard") -> None:
        self._done = self._first_rows[shard]
        self._shard_end = self._done + shard.rows
        self._context.progress(self._label, self._done, self._total)

    def add_row(self) -> None:
        self._done = min(self._done + 1, self._shard_end)  # a row may have several replies
        self._context.progress(self._label, self._done, self._total)
