"""The interface to an engine. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveFloat

from specflow.base.errors import UserError
from specflow.base.requests import Drafting, Reply, Request
from specflow.base.settings import Plugin
from specflow.drafts.config import Method
from specflow.engines.options import DecodingOptions
from specflow.target.config import Target


@dataclass(frozen=True)
class Speculation:
    method: Method
    folder: Path | None  # a trained draft, in the engine's format
    drafting: Drafting


@dataclass(frozen=True)
class EngineLoad:
    """What an engine has to be ready for."""

    concurrency: int
    max_length: int  # of a prompt with its reply
    grammars: bool = False
    store: Path = Path()  # where it may keep a converted target


class Session(ABC):
    """An engine with its models loaded."""

    @abstractmethod
    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        """`concurrency` lowers the one that the engine was opened with."""

    def complete(self, requests: Sequence[Request], replies: list[Reply]) -> list[Reply]:
        """Fill in what `generate` could not learn without slowing the engine."""
        return replies

    @abstractmethod
    def margin(self, tokens: list[int]) -> float:
        """By how much the logit of the likeliest next token leads the second."""


class Engine(Plugin):
    name: ClassVar[str]
    format: ClassVar[str] = "speculators"  # that it reads drafts in
    drafting_options: ClassVar[set[str]] = set()  # those of `eval` that it has
    counts_past_limit: ClassVar[bool] = True  # the draft tokens that a length limit cuts off

    args: dict[str, Any] = {}  # the engine's own arguments

    def is_installed(self) -> bool:
        return True

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        """Raise `UserError` for what this engine cannot run."""
        if lacking := sorted(settings.drafting_options() - self.drafting_options):
            raise UserError(
                f"engine={self.name} has no eval.{lacking[0]}. Remove that, or use engine=torch."
            )

    def cautions(self) -> list[str]:
        """What the user should know of this installation, though it stops nothing."""
        return []

    def grammar_caveat(self, settings: DecodingOptions) -> str | None:
        """Why, under a grammar, it does not measure what training predicts."""
        return "another grammar library"

    def inputs(self, target: Target) -> Any:
        """What else decides its results, such as the content of files that it reads."""
        return None

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> AbstractContextManager[Session]: ...

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> str | None:
        """`about` is what the draft says of itself."""
        from specflow.engines.vllm.serve import serve_command

        return serve_command(target, speculation, about, load.grammars)


class ExternalEngine(Engine):
    """An engine in another process."""

    timeout: PositiveFloat = 1800.0  # seconds that it may take to start, and between replies

    unkeyed = {"timeout", "python"}
