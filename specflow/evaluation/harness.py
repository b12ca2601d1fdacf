"""Holds what every measurement of a draft starts from. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.messages import Chat, image_urls
from specflow.drafts.config import Method
from specflow.engines.engine import Command, Engine, EngineLoad, Speculation
from specflow.evaluation.config import Evaluation
from specflow.flow.stage import Context
from specflow.formats import find_format
from specflow.generation.config import Generation
from specflow.target.config import Target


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
