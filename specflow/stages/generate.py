"""Give the chats replies, and store the target's hidden states for them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.base.files import free_bytes, human_size, read_json, write_json, write_jsonl
from specflow.base.processes import environment
from specflow.data.chat import BadRow
from specflow.data.config import Data
from specflow.data.screening import check_skipped
from specflow.data.template import ChatTemplate
from specflow.drafts.config import Method
from specflow.engines.vllm.versions import Installation
from specflow.flow.stage import Context, Metrics, Stage
from specflow.flow.stage_process import run_workers
from specflow.flow.store import shared_folder
from specflow.generation import disk
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation
from specflow.generation.placement import generating_copies
from specflow.generation.preview import preview
from specflow.generation.server import ServerWriter
from specflow.generation.workload import measure_workload, sample_prepared
from specflow.grammars.source import check_grammar
from specflow.target.config import Target, refuse

if TYPE_CHECKING:
    from specflow.generation.shards import Shard

DESCRIPTION = "states.json"
_PREVIEWED = 20  # samples
_LEAST_SHARE = 0.25  # of the usual length, that replies have at least


class Generate(Stage):
    inputs = ("prepare",)
    resumable = True
    distributed = True

    target: Target
    draft: Method
    data: Data
    generate: Generation

    unkeyed = {"draft", "data"}  # only the draft's layers count; the data is in prepare's key

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"layers": self.draft.trained().layers(self.target)}

    def check(self, store: Path) -> None:
        settings = self.generate
        check_grammar(settings.grammar, "generate.grammar")
        refuse(self.target.problems())
        check_backend(self.target, settings)
        generating_copies(self.target, settings)
        if settings.server.url:
            ServerWriter(settings.server, self.target).model(retries=0)

    def cautions(self) -> list[str]:
        return Installation.find().cautions() if self.generate.backend == "vllm" else []

    def bytes_per_token(self) -> int:
        return disk.bytes_per_token(
            self.target, self.generate, len(self.draft.trained().layers(self.target))
        )

    def _shards(self, context: Context) -> list["Shard"]:
        from specflow.generation.shards import list_shards

        return list(list_shards(context.inputs["prepare"], self.generate.shard_rows))

    def run(self, context: Context) -> Metrics | None:
        counts, shards = context.metrics_of("prepare"), self._shards(context)
        if self.generate.replies == "data" and not counts["rows_with_replies"]:
            raise UserError("The data has no replies to train on. Use generate.replies=target.")
        finished = sum(shard.is_finished(context.folder) for shard in shards)
        if finished:
            context.note(f"Resuming: {finished} of {len(shards)} shards are done.")
        self._check_disk(context, counts, 1 - finished / len(shards))
        copies = generating_copies(self.target, self.generate)
        if len(copies) == 1:
            with environment(copies[0] if self.target.on_gpu() else {}):
                self.work(context)
        else:
            run_workers(context, copies)
        if context.node.rank > 0:
            return None
        return self._describe(context, shards) | {"resumed_shards": finished}

    def work(self, context: Context) -> None:
        """Replies first and states after, so that the target is only ever loaded once at a time."""
        from specflow.generation.shards import ShardMaker

        settings, layers = self.generate, self.draft.trained().layers(self.target)
        key = [context.inputs["prepare"].name, self.target.identity(), settings.reply_identity()]
        shards = self._shards(context)
        length = self.data.max_length + settings.held_out_length()
        with (
            shared_folder(context.store, "replies", [key, self.version, context.stamp]) as replies,
            Backends(self.target, settings, length) as backends,
        ):
            template = ChatTemplate(self.target)
            maker = ShardMaker(context.folder, replies, settings, self.data, template)
            left = [shard for shard in shards if not maker.is_finished(shard)]
            # Transformers has the states at hand as it writes, and one copy of it does both.
            together = settings.writer() == "transformers" and settings.mode == "stored"
            writer = backends.writer(layers if together else None)
            for shard, tick in _shown(
                context, "replies", shards, maker.claim(left, maker.has_replies)
            ):
                maker.write_replies(shard, writer, tick)
                if together:
                    maker.finish(shard, writer)  # type: ignore[arg-type]
            backends.close()
            extractor = backends.extractor(layers)
            for shard, _ in _shown(context, "states", shards, maker.claim(left, maker.is_finished)):
                maker.finish(shard, extractor)

    def _check_disk(self, context: Context, counts: Metrics, share: float) -> None:
        """The plan's estimate again, now that the rows have been counted."""
        settings = self.generate
        sample = sample_prepared(context.inputs["prepare"], counts["rows"])
        workload = measure_workload(sample, self.target, self.data, settings)
        most, free = workload.most.tokens * self.bytes_per_token(), free_bytes(context.store)
        context.note(
            f"Hidden states ({settings.mode}): up to about "
            f"{human_size(disk.on_disk(share * most, settings))} on disk, where "
            f"{human_size(free)} is free."
        )
        # The plan's own guess at the replies is the user's to change, so only a clear case stops.
        least = _LEAST_SHARE * workload.likely_tokens * self.bytes_per_token()
        if disk.on_disk(share * least, settings) > free:
            fix = disk.way_to_fit(settings, most / counts["rows"], free)
            raise UserError(
                f"The hidden states do not fit in {context.store}. Set store=DIR on a larger "
                f"disk{f', or use {fix}' if fix else ''}."
            )

    def _describe(self, context: Context, shards: Sequence["Shard"]) -> Metrics:
        from specflow.states.files import FORMAT, load_samples

        folder = context.folder
        totals: Counter[str] = Counter()
        skipped: list[BadRow] = []
        for shard in shards:
            record = read_json(folder / shard.record_file)
            skipped += [BadRow(*row) for row in record["skipped"]]
            totals.update({name: record[name] for name in ("rows", "samples", "tokens")})
            totals["bytes"] += sum(record["files"][name] for name, _ in record["states"])
            totals["reply_tokens"] += record["reply_tokens"] * (shard.split == "train")
        report = folder / "skipped.jsonl"
        write_jsonl(report, map(vars, skipped))
        if not totals["reply_tokens"]:
            raise UserError(f"No training row has a supervised token. {report} has the reasons.")
        check_skipped(totals["rows"], len(skipped), self.data.max_skipped, skipped, report)
        if skipped:
            context.note(f"Skipped {len(skipped)} rows: see {context.destination / report.name}")
        samples = load_samples(folder / shards[0].tokens_file)[:_PREVIEWED]
        text = preview(samples, ChatTemplate(self.target))
        (folder / "preview.txt").write_text(text, encoding="utf-8")
        context.note(f"The loss masks, to check by eye: {context.destination / 'preview.txt'}")
        description = {
            "format": FORMAT,
            "target": self.target.identity()["model"],
            "layers": self.draft.trained().layers(self.target),
            "mode": self.generate.mode,
            "held_out_tokens": self.generate.measured_tokens(),
        }
        write_json(folder / DESCRIPTION, description)
        return {**totals, "skipped_rows": len(skipped)}


def _shown(
    context: Context, label: str, shards: Sequence["Shard"], claimed: Iterator["Shard"]
) -> Iterator[tuple["Shard", Callable[[], None]]]:
    """Each claimed shard, with what to call for each of its rows. Shards are taken in order."""
    starts, total = {}, 0
    for shard in shards:
        starts[shard], total = total, total + shard.rows
    for shard in claimed:
        rows, end = count(starts[shard] + 1), starts[shard] + shard.rows
        context.progress(label, starts[shard], total)
        yield shard, lambda rows=rows, end=end: context.progress(label, min(next(rows), end), total)  # type: ignore[misc]
