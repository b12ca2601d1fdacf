"""`engine=torch`: the built-in decoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from typing import TYPE_CHECKING

from specflow.base.errors import UserError
from specflow.base.requests import Reply, Request
from specflow.drafts.config import Method
from specflow.engines.engine import Engine, EngineLoad, Session, Speculation
from specflow.engines.options import DecodingOptions
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.decoding.loop import Decoder


class Torch(Engine):
    name = "torch"
    drafting_options = {"tree_width", "tree_tokens", "min_lead", "lookup"}

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        if self.args:
            raise UserError("The torch engine takes no engine.args. Remove them.")
        for model in filter(None, [target, method.language_model(target)]):
            model.check_rollback("engine=vllm")
            model.check_transformers("engine=vllm")

    def grammar_caveat(self, settings: DecodingOptions) -> str | None:
        return "eval.mask_draft" if settings.mask_draft else None

    def version(self) -> str:
        return metadata.version("torch")

    @contextmanager
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[Session]:
        decoder = make_decoder(target, speculation, load.concurrency)
        try:
            yield _Session(decoder)
        finally:
            decoder.runner.close()


def make_decoder(target: Target, speculation: Speculation | None, batch_size: int) -> "Decoder":
    from specflow.decoding.loop import Decoder
    from specflow.runtime.runner import TargetRunner

    runner = TargetRunner(target)
    if speculation is None:
        return Decoder(runner, batch_size)
    proposer = speculation.method.proposer(speculation.folder, runner)
    return Decoder(runner, batch_size, speculation.drafting, proposer)


@dataclass
class _Session(Session):
    decoder: "Decoder"

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        decoder = replace(self.decoder, batch_size=concurrency or self.decoder.batch_size)
        return decoder.decode(requests, on_reply)

    def margin(self, tokens: list[int]) -> float:
        runner = self.decoder.runner
        _, output = runner.prefill(runner.new_cache(1, len(tokens)), [0], [tokens])
        first, second = runner.logits(output)[0].topk(2).values.tolist()
        return float(first - second)
