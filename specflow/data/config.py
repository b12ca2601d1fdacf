"""Holds the `data` settings: which chats to train on, and how to split them. Imports no torch."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from specflow.base.settings import parse
from specflow.data.image_settings import ImageSettings
from specflow.data.readers import Source
from specflow.data.request_filter import Models, RequestFilter, parse_time

# One source, or a mix: a list of paths, or of mappings with a path and a weight.
Paths = str | list[str | dict[str, Any]]

# The settings of `data` that every source in `data.path` takes, unless it has its own.
_SOURCE_DEFAULTS = [name for name in Source.model_fields if name not in ("path", "weight")]


def sources_of(paths: Paths | None, setting: str, **shared: Any) -> list[Source]:
    """Parse a setting such as `data.path`. `shared` has defaults for the fields of each source."""
    entries = [paths] if isinstance(paths, str) else paths or []
    sources = []
    for entry in entries:
        fields = {"path": entry} if isinstance(entry, str) else entry
        sources.append(parse(Source, shared | fields, f"{setting}: "))
    return sources


def pin_revisions(sources: list[Source]) -> Paths:
    """Write sources back as a setting, with each hub data set fixed to its current commit."""
    return [
        dict(source) | {"revision": source.commit() if source.is_hub else None}
        for source in sources
    ]


class Data(ImageSettings):
    """The training data, and how much of it is set aside for measuring."""

    path: Paths | None = None  # null: the target writes its own prompts
    # These are defaults for every source in `path`. See `Source`.
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = True
    format: str = "auto"
    columns: dict[str, str] = {}
    encoding: str | None = None
    image_folder: str | None = None

    # Which logged requests to take. Times are ISO ones, in UTC unless they name a zone.
    model: Models | None = None
    since: str | None = None  # the first moment that counts
    until: str | None = None  # the first that no longer does

    max_samples: PositiveInt | None = None
    # How many prompts the target writes, unless max_samples is set.
    own_prompts: int = Field(default=1000, ge=2)
    # The words that they start with, each in turn. Left to itself, a target mostly asks for advice.
    own_openings: list[Annotated[str, Field(max_length=100)]] | None = None
    # The share of them that ask for work on a document, which the target also writes.
    own_documents: float | None = Field(default=None, gt=0, lt=1)
    # The share of them that ask about a chart or a page, which specflow draws.
    own_images: float | None = Field(default=None, gt=0, le=1)
    max_length: int = Field(default=4096, ge=8)  # tokens of a training sample
    held_out: PositiveInt = 128  # prompts that the reported figures are measured on
    validation: NonNegativeInt = 128  # prompts that pick the best checkpoint
    max_skipped: float = Field(default=0.2, ge=0, le=1)  # the share of bad rows that stops the run
    seed: NonNegativeInt = 0

    # `max_skipped` changes no row. The others enter the key through what they stand for.
    unkeyed = {"max_skipped", "images", "path", *_SOURCE_DEFAULTS}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        since, until = self._period()
        if (self.since or self.until) and not self.path:
            raise ValueError(
                "data.since and data.until choose among the rows of data.path, which is not set. "
                "They do not apply to eval.prompts."
            )
        if since >= until:
            raise ValueError(
                f"data.until={self.until} must be later than data.since={self.since}. For one "
                "day, give the next day as data.until."
            )
        if not self.path and (self.own_documents or 0) + (self.own_images or 0) > 1:
            raise ValueError("data.own_documents and data.own_images add up to over 1. Lower one.")
        return self

    def _period(self) -> tuple[float, float]:
        since = -math.inf if self.since is None else parse_time(self.since, "data.since")
        until = math.inf if self.until is None else parse_time(self.until, "data.until")
        return since, until

    def request_filter(self, setting: str = "data.path") -> RequestFilter:
        """Return a new filter for the rows of `sources`. Its errors call them `setting`."""
        since, until = self._period()
        return RequestFilter(setting, "data.model", self.model, since, until, self.images == "use")

    def sources(self) -> list[Source]:
        source_defaults = {name: getattr(self, name) for name in _SOURCE_DEFAULTS}
        return sources_of(self.path, "data.path", **source_defaults)

    def public_description(self) -> str:
        """Say what kind of data this is, without the path of any file."""
        names = [source.hub_name if source.is_hub else "private files" for source in self.sources()]
        return " and ".join(dict.fromkeys(names)) or "the target itself"

    def own_prompt_counts(self) -> tuple[int, int, int]:
        """Count all the own prompts, those with a document, and those with an image."""
        total = self.max_samples or self.own_prompts
        return total, int(total * (self.own_documents or 0)), round(total * (self.own_images or 0))

    def target_writes_prompts(self) -> bool:
        return not self.sources() and self.own_images != 1

    def has_images(self) -> bool:
        return super().has_images() if self.path else bool(self.own_images)

    def resolve(self) -> Self:
        """Pin hub data sets, which could get a new commit between planning and reading."""
        if not any(source.is_hub for source in self.sources()):
            return self
        return self.model_copy(update={"path": pin_revisions(self.sources())})

    def identity(self) -> dict[str, Any]:
        sources = [source.identity() for source in self.sources()]
        identity = super().identity() | {"sources": sources}
        if sources:
            identity |= self.image_identity()
            identity.pop("own_openings", None)
            identity.pop("own_documents", None)
            identity.pop("own_images", None)
        if sources or self.max_samples:
            del identity["own_prompts"]
        return identity
