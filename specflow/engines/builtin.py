"""`engine=torch` runs the built-in decoder of `specflow.decoding`, in the stage's own process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

from specflow.base.decode_requests import Images, Reply, Request
from specflow.base.errors import UserError
from specflow.drafts.config import Method
from specflow.engines.engine import Engine, EngineLoad, Session, Speculation
from specflow.engines.options import DecodingOptions
from specflow.engines.vllm.serve import check_request_defaults, serve_command
from specflow.engines.vllm.versions import Installation
from specflow.target.checks import check_rollback, check_transformers
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.decoding.loop import Decoder


class Torch(Engine):
    """The reference engine, which runs every draft and every drafting option."""

    name = "torch"
    drafting_options = {"tree_width", "tree_tokens", "min_lead", "lookup"}
    samples_drafts = True
    untimed_concurrency = 8

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        super().check(target, method, settings)
        if self.args:
            raise UserError("The torch engine takes no engine.args. Remove them.")
        check_request_defaults(target, settings.sampling())  # for its serve command
        for model in filter(None, [target, method.language_model(target)]):
            check_rollback(model, "engine=vllm")
            check_transformers(model, "engine=vllm")

    def check_images(self, target: Target, method: Method) -> None:
        method.check_images()

    def grammar_caveat(self, settings: DecodingOptions) -> str | None:
        # Training's prediction is for a draft that does not see the grammar.
        return "eval.mask_draft" if settings.mask_draft else None

    def schedule_obstacle(self, target: Target) -> str | None:
        """Its serve command is vLLM's."""
        return Installation.find().schedule_obstacle(target.vllm_args)

    def version(self) -> str:
        return metadata.version("torch")

    @contextmanager
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[Session]:
        decoder = make_decoder(target, speculation, load.concurrency)
        try:
            yield _DecoderSession(decoder)
        finally:
            decoder.runner.close()

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> list[str] | None:
        """The built-in decoder is no server, so this is vLLM's command, if vLLM runs the draft."""
        return serve_command(target, speculation, load.grammars, load.sampling)


def make_decoder(target: Target, speculation: Speculation | None, batch_size: int) -> "Decoder":
    """Load the target and any draft, and return a decoder whose runner the caller has to close."""
    from specflow.decoding.loop import Decoder
    from specflow.runtime.runner import TargetRunner

    runner = TargetRunner(target)
    if speculation is None:
        return Decoder(runner, batch_size)
    proposer = speculation.method.proposer(speculation.folder, runner)
    return Decoder(runner, batch_size, speculation.drafting, proposer)


@dataclass
class _DecoderSession(Session):
    decoder: "Decoder"

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        from specflow.runtime.images import forget_images

        forget_images()
        decoder = replace(self.decoder, batch_size=concurrency or self.decoder.batch_size)
        return decoder.decode(requests, on_reply)

    def next_logits(
        self, tokens: list[int], candidates: list[int], images: Images = ()
    ) -> dict[int, float]:
        runner = self.decoder.runner
        _, output = runner.prefill(runner.new_cache(1, len(tokens)), [0], [tokens], [images])
        logits = runner.logits(output)[0]
        return {token: float(logits[token]) for token in candidates or logits.topk(2)[1].tolist()}
