"""The second stage: give the chats replies, and store the target's hidden states for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import human_size, write_json
from specflow.base.processes import environment
from specflow.chat.template import ChatTemplate
from specflow.data.config import Data
from specflow.data.screening import check_stored_skipped
from specflow.data.split import trained_prompts
from specflow.drafts.config import Method
from specflow.engines.vllm.versions import Installation
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.stage import Context, Metrics, Stage
from specflow.flow.stage_process import run_workers
from specflow.flow.store import shared_folder
from specflow.generation.backends import Backends, check_backend, check_backend_images
from specflow.generation.config import (
    Generation,
    extractor_identity,
    replies_identity,
    writer_identity,
)
from specflow.generation.placement import generating_copies, should_colocate
from specflow.generation.server import ServerWriter
from specflow.grammars.source import check_grammar
from specflow.states.config import DESCRIPTION
from specflow.target.checks import check_machine, transformers_warnings
from specflow.target.config import Target

_PREVIEW_SAMPLES = 20


@dataclass(kw_only=True)
class GenerateResult(Result):
    """`other` counts the rows that lost something, by their `Notice`."""

    rows: int
    skipped_rows: int
    kept_rows: int = ABSENT  # whose replies the target had written already
    samples: int
    image_samples: int = ABSENT
    tokens: int
    reply_tokens: int  # in the training split
    bytes: int
    resumed_shards: int

    def summary(self) -> str:
        text = f"{self.samples} samples, {self.reply_tokens} reply tokens, {human_size(self.bytes)}"
        return text + (f"; {self.kept_rows} rows keep their replies" if self.kept_rows else "")


class Generate(Stage):
    """Works through the prepared chats in shards, which copies of the target claim one by one.

    A finished shard survives an interruption.
    """

    inputs = ("prepare",)
    resumable = True
    distributed = True
    result_type = GenerateResult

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
        if self.data.has_images():
            self._check_images()
        if settings.server.url:
            ServerWriter(settings.server, self.target).model(retries=0)  # is it there?

    def _check_images(self) -> None:
        self.draft.check_images()
        check_backend_images(self.target, self.generate)

    def check_cached(self, folder: Path, metrics: Metrics) -> None:
        check_stored_skipped(folder, metrics, self.data.max_skipped)

    def cautions(self) -> list[str]:
        if self.generate.backend == "vllm":
            return Installation.find().cautions()
        return transformers_warnings(self.target)

    def bytes_per_token(self) -> int:
        """The size of one token's stored hidden states."""
        return self.generate.bytes_per_token(self.target, len(self._layers()))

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

    def run(self, context: Context) -> GenerateResult | None:
        from specflow.generation.scheduling import check_sampling, count_shards
        from specflow.generation.shards import list_shards, preview
        from specflow.states.files import FORMAT, load_samples

        prepared = context.metrics_of("prepare")
        shards = list_shards(context.inputs["prepare"], self.generate.shard_rows)
        if self.generate.replies == "data" and not prepared["rows_with_replies"]:
            raise UserError("The data has no replies to train on. Use generate.replies=target.")
        if prepared.get("image_rows"):
            self._check_images()
        check_sampling(shards, self.generate, context, self.data.max_skipped)
        finished = sum(shard.is_finished(context.folder) for shard in shards)
        if finished:
            context.note(f"Resuming: {finished} of {len(shards)} shards are done.")

        copies = generating_copies(self.target, self.generate)  # the environment of each
        if len(copies) == 1:
            with environment(copies[0] if self.target.on_gpu() else {}):
                self.work(context)
        else:
            run_workers(context, copies)
        if context.node.rank > 0:
            return None

        metrics = count_shards(shards, context, self.data.max_skipped)
        samples = load_samples(context.folder / shards[0].tokens_file)[:_PREVIEW_SAMPLES]
        text = preview(samples, ChatTemplate(self.target))
        (context.folder / "preview.txt").write_text(text, encoding="utf-8")
        context.note(f"The loss masks, to check by eye: {context.destination / 'preview.txt'}")
        description = self.generate.description(self.target, self._layers())
        description |= {"format": FORMAT, "held_out_tokens": self.generate.measured_tokens()}
        write_json(context.folder / DESCRIPTION, description)
        trained_prompts(context.inputs["prepare"]).write(context.folder)
        return GenerateResult.from_metrics(metrics | {"resumed_shards": finished})

    def work(self, context: Context, copy: int = 0) -> None:
        """Be the copy of the target that has this number on its node."""
        from specflow.generation.scheduling import ShardScheduler
        from specflow.generation.shards import ShardMaker

        settings, template = self.generate, ChatTemplate(self.target)
        max_length = self.data.max_length + settings.held_out_length()
        has_images = bool(context.metrics_of("prepare").get("image_rows"))
        verifies = context.node.rank == 0 and copy == 0 and self.verifies_extractor()
        replies_key = replies_identity(
            context.inputs["prepare"].name, self.target, settings, self.version, context.stamp
        )
        with (
            shared_folder(context.store, "replies", replies_key) as replies_folder,
            Backends(self.target, settings, max_length, has_images) as backends,
        ):
            maker = ShardMaker(
                context.folder, replies_folder, settings, self.data, template, context.check_inputs
            )
            ShardScheduler(maker, context).run(backends, self._layers(), verifies)
