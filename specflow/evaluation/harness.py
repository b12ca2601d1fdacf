"""Holds what every measurement of a draft starts from. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.chat.messages import Chat, image_urls
from specflow.drafts.config import Method
from specflow.engines.engine import Command, Engine, EngineLoad, Speculation
from specflow.evaluation.config import Evaluation
from specflow.flow.stage import Context
from specflow.formats import find_format
from specflow.generation.config import Generation
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.evaluation.prediction import Predictions


@dataclass(frozen=True)
class Harness:
    """A draft with its target, the engine that runs them, and the `eval` settings."""

    target: Target
    draft: Method
    converted: Path | None  # the artifact of the draft's `convert` stage, if it is trained
    metadata: dict[str, Any]  # the draft's, such as the length and grammar of its held-out replies
    engine: Engine
    settings: Evaluation
    generation: Generation | None  # how to run the target for a prediction
    seed: int
    context: Context

    def draft_folder(self, format_name: str) -> Path | None:
        """Where the draft is in this format. None if it is not trained."""
        if self.converted is None:
            return None
        return self.converted / find_format(self.draft.trained().format_for(format_name)).name

    def speculation(self, tokens: int) -> Speculation | None:
        """What to open the engine with for this many draft tokens. With 0, it is the baseline."""
        if not tokens:
            return None
        drafting = replace(self.settings.drafting(self.draft), tokens=tokens)
        return Speculation(self.draft, self.draft_folder(self.engine.format), drafting)

    def load(self, requests: Sequence[Request], concurrency: int) -> EngineLoad:
        """What the engine has to be ready for, to decode these requests."""
        max_length = max(len(request.prompt) + request.max_new_tokens for request in requests)
        grammars = any(request.grammar for request in requests)
        images = any(request.images for request in requests)
        return EngineLoad(concurrency, max_length, grammars, self.context.store, images=images)

    def decode(
        self,
        requests: Sequence[Request],
        draft_tokens: int,
        concurrency: int,
        on_reply: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        """Start the engine for these requests alone. Nothing is timed."""
        load = self.load(requests, concurrency)
        with self.engine.open(self.target, self.speculation(draft_tokens), load) as session:
            replies = session.generate(requests, on_reply, concurrency)
            return session.complete_replies(requests, replies)

    def folder_for_prediction(self) -> Path:
        folder = self.draft_folder("speculators")
        if not (folder and folder.is_dir()):
            raise UserError("A prediction needs speculators among convert.formats. Add it.")
        return folder

    def predict(
        self, folder: Path, requests: Sequence[Request], replies: list[list[int]], cut: bool = False
    ) -> "Predictions":
        """Predict what the checkpoint in `folder` gets accepted. See `predict_acceptance`."""
        from specflow.evaluation.prediction import predict_acceptance

        draft, tokens = self.draft.trained(), self.settings.draft_tokens
        progress = partial(self.context.progress, "predicting", total=len(requests))
        return predict_acceptance(
            self.target, draft, folder, requests, replies, tokens, cut, self.generation, progress
        )

    def check_images(self, chats: Sequence[Chat]) -> None:
        if any(image_urls(chat.messages) for chat in chats):
            self.engine.check_images(self.target, self.draft)

    def check_engine(self, chats: Sequence[Chat]) -> None:
        """Check the engine again for what the rows ask, which was not known before the run."""
        self.check_images(chats)
        default = self.settings.sampling()
        temperature = max(self.settings.sampling(chat).temperature for chat in chats)
        if temperature > default.temperature:
            settings = self.settings.with_sampling(replace(default, temperature=temperature))
            try:
                self.engine.check(self.target, self.draft, settings)
            except UserError as error:
                raise UserError(f"Some of the measured rows are sampled. {error}") from None

    def serve_command(self, speculation: Speculation | None, load: EngineLoad) -> Command | None:
        """The command that serves this way of drafting, with the measured default sampling."""
        load = replace(load, sampling=self.settings.sampling())
        return self.engine.serve_command(self.target, speculation, load, self.metadata)
