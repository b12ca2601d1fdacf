"""Which chats to train on, and how to split them. Imports no torch."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from specflow.base.settings import Settings, parse
from specflow.data.readers import Source

# One source, or a mix: a list of paths, or of mappings with a path and a weight.
Paths = str | list[str | dict[str, Any]]


def sources_of(paths: Paths | None, setting: str, **shared: Any) -> list[Source]:
    listed = [paths] if isinstance(paths, str) else paths or []
    entries = [{"path": entry} if isinstance(entry, str) else entry for entry in listed]
    return [parse(Source, shared | entry, f"{setting}: ") for entry in entries]


def pinned(sources: list[Source]) -> Paths:
    return [dict(s) | {"revision": s.identity()["revision"] if s.is_hub else None} for s in sources]


class Data(Settings):
    path: Paths | None = None  # null: the target writes its own prompts
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = True
    format: str = "auto"
    columns: dict[str, str] = {}
    max_samples: PositiveInt | None = None
    own_prompts: int = Field(
        default=1000, ge=2
    )  # how many the target writes, unless max_samples says
    max_length: int = Field(default=4096, ge=8)  # tokens of a training sample
    held_out: PositiveInt = 128  # prompts that the reported figures are measured on
    validation: NonNegativeInt = 128  # prompts that pick the best checkpoint
    max_skipped: float = Field(default=0.2, ge=0, le=1)  # the share of bad rows that stops the run
    seed: NonNegativeInt = 0

    unkeyed = {"path", "config", "split", "revision", "streaming", "format", "columns"}

    def sources(self) -> list[Source]:
        shared = {name: getattr(self, name) for name in self.unkeyed - {"path"}}
        return sources_of(self.path, "data.path", **shared)

    def resolve(self) -> Self:
        """A hub data set may get a new commit between planning and reading."""
        if not any(source.is_hub for source in self.sources()):
            return self
        return self.model_copy(update={"path": pinned(self.sources())})

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"sources": [source.identity() for source in self.sources()]}
