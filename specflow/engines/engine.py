"""The interface between specflow and an engine that decodes with a draft. Imports no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PositiveFloat, model_validator

from specflow.base.decode_requests import Drafting, Images, Reply, Request
from specflow.base.errors import UserError
from specflow.base.settings import Plugin
from specflow.chat.sampling import GREEDY, Sampling
from specflow.drafts.config import Method
from specflow.engines.options import DecodingOptions
from specflow.target.config import Target

# A program and its arguments, which are quoted only to be printed. A string is printed as it is.
Command = list[str] | str


@dataclass(frozen=True)
class Speculation:
    """The draft that an engine is to decode with, and how it is to use it."""

    method: Method  # the `draft` settings; `method.name` is the algorithm, such as "eagle3"
    folder: Path | None  # the draft in the engine's `format`, if it is a trained one
    drafting: Drafting
    # How the draft length follows the load, unless the engine names a `schedule_obstacle`. An entry
    # is (fewest requests at once, most requests, draft tokens). The last also holds above that.
    schedule: Sequence[tuple[int, int, int]] = ()


@dataclass(frozen=True)
class EngineLoad:
    """The workload that an engine has to be ready for."""

    concurrency: int  # the most requests that it will decode at once
    max_length: int  # the most tokens in a prompt and its reply together
    grammars: bool = False  # whether any request has one
    store: Path = Path()  # where the engine may keep a converted target between runs
    sampling: Sampling = GREEDY  # of requests that name none, with no penalties
    images: bool = False  # whether any request has some


class Session(ABC):
    """An engine with its models loaded, as `Engine.open` yields it."""

    @abstractmethod
    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        """Decode the requests, and return their replies in the same order. This call is timed.

        `Reply.accepted` lists how many draft tokens each verification step accepted. A reply's
        first token belongs to no step, and each step adds its accepted tokens and one of the
        target's. So `accepted=[2, 0]` describes five tokens: 1 + (2 + 1) + (0 + 1).

        Args:
            requests: Prompts as token ids, with the chat template already applied.
            on_reply: Call this once for each finished reply, to move the progress bar.
            concurrency: How many requests to decode at once. It is never more than the engine
                was opened with, which is also what None stands for.
        """

    def complete_replies(self, requests: Sequence[Request], replies: list[Reply]) -> list[Reply]:
        """Fill in what `generate` could not learn without slowing down. This call is not timed."""
        return replies

    def next_logits(
        self, tokens: list[int], candidates: list[int], images: Images = ()
    ) -> dict[int, float]:
        """Return the target's logits after `tokens` by token id, or nothing if they are unknown.

        The `candidates` have to be among them, or the two highest if there are none. They are the
        tokens that the replies with and without the draft took where they first differ. A gap near
        zero points to rounding, and a large one to a bug. Log-probabilities will do as well.
        `images` are passed only if the prompt has any.
        """
        return {}

    def logit_margin(self, tokens: list[int]) -> float:
        """Return the target's highest logit after `tokens`, minus its second highest, or NaN.

        An engine may define this instead of `next_logits`. A wrong token then goes unnoticed
        wherever the two best ones nearly tie, and under a grammar.
        """
        logits = sorted(self.next_logits(tokens, []).values())
        return logits[-1] - logits[-2] if logits else math.nan


class Engine(Plugin):
    """The `engine` settings, which know how to start an inference engine.

    A subclass sets `name`, and defines `version` and `open`. Its annotated fields become settings,
    and a YAML file in `conf/engine/` names it as `_target_`. The settings and the subclass's source
    file are part of the measurement's cache key. Planning imports that file, so import torch and
    the engine itself inside the methods. `examples/own_engine` is a complete one.

    Methods that take `target` get the `target` settings, with `path` and `revision` resolved.
    """

    name: ClassVar[str]  # for results and messages
    # In which it reads trained drafts: a built-in name, or `module.Class`. `convert` writes it.
    format: ClassVar[str] = "speculators"
    # Which of the `eval` settings "tree_width", "tree_tokens", "min_lead" and "lookup" it has.
    drafting_options: ClassVar[set[str]] = set()
    samples_drafts: ClassVar[bool] = False  # whether it has `drafting.sample_method` probabilistic
    # Whether a reply's last step also counts accepted tokens that `max_new_tokens` cuts off. The
    # predicted acceptance length is counted the same way.
    counts_past_limit: ClassVar[bool] = True
    untimed_concurrency: ClassVar[int] = 1  # requests at once, where only acceptance is measured

    args: dict[str, Any] = {}  # the setting `engine.args`, for the engine's own arguments

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if not hasattr(self, "name"):
            raise ValueError(f"The engine {type(self).__name__} has no `name`. Give its class one.")
        return self

    @abstractmethod
    def version(self) -> str:
        """Return the installed engine's version. When it changes, drafts are measured again."""

    @abstractmethod
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> AbstractContextManager[Session]:
        """Return a context manager that loads the models, yields a `Session`, and frees them.

        `speculation` is None for the baseline, which decodes without a draft. One process opens
        the engine several times, one after the other.
        """

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        """Raise `UserError` for whatever this engine cannot run. Runs before any stage does.

        `method` is the `draft` settings, and `settings` the `eval` settings, such as
        `temperature`, `concurrency` and `grammar`. An override should call `super().check`.
        If rows bring a higher temperature, it runs again with that before the engine is opened.
        Rows may bring grammars of their own, which only `load.grammars` in `open` shows.
        """
        if unsupported := sorted(settings.drafting_options() - self.drafting_options):
            raise UserError(
                f"engine={self.name} has no eval.{unsupported[0]}. Remove that, or use "
                "engine=torch."
            )
        if settings.draft_sample_method == "probabilistic":
            if not self.samples_drafts:
                raise UserError(
                    f"engine={self.name} has no eval.draft_sample_method=probabilistic. Remove "
                    "that, or use engine=torch or engine=vllm."
                )
            if method.lookup():
                raise UserError(
                    f"draft={method.name} has no probabilities to draw its guesses from. Remove "
                    "eval.draft_sample_method."
                )

    def check_images(self, target: Target, method: Method) -> None:
        """Raise `UserError` unless it shows `Request.images` to the target, with this draft."""
        raise UserError(
            f"engine={self.name} takes no images. Use engine=vllm or engine=torch, or leave out "
            "the rows that have them by data.images=skip."
        )

    def served_target(self, target: Target) -> Target:
        """Return the target with whatever `args` adds to its `vllm_args`, for the estimates."""
        return target

    def is_installed(self) -> bool:
        """Whether it can run here. Only `engine=auto` and `pipeline=compare` ask, to choose one."""
        return True

    def cautions(self) -> list[str]:
        """Return warnings about this installation, which are shown before the run starts."""
        return []

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> Command | None:
        """Return the command that serves what was measured. With None, the run prints none.

        The server's defaults should be `target.template_options` and `load.sampling`, whatever the
        model's own files say. `about` is the draft's metadata.
        """
        return None

    def schedule_obstacle(self, target: Target) -> str | None:
        """Say why its serve command cannot follow a `Speculation.schedule`, or None if it can."""
        return f"engine={self.name} has one draft length for all loads."

    def grammar_caveat(self, settings: DecodingOptions) -> str | None:
        """Name what keeps its acceptance under a grammar from matching training's prediction.

        The words go into the metric `not_comparable_because`. Return None if the engine masks the
        target's tokens as llguidance does, and leaves the draft's unmasked.
        """
        return "another grammar library"

    def precision(self, target: Target) -> str:
        """Name the coarsest numbers that it computes with: a float dtype, or else "quantised".

        This decides how large a logit margin counts as rounding, where a draft changes a reply.
        """
        if target.quantisation():
            return "quantised"
        dtype = target.compute_dtype()
        return target.saved_dtype() if dtype == "auto" else dtype

    def input_digests(self, target: Target) -> Any:
        """Return JSON data on whatever else decides its results, such as hashes of model files.

        It becomes part of the measurement's cache key.
        """
        return None


class ExternalEngine(Engine):
    """An engine that runs in another process."""

    timeout: PositiveFloat = 1800.0  # seconds that it may take to start, and between replies
    python: str | None = None  # the interpreter of the engine's environment, if that is another one

    unkeyed = {"timeout", "python"}
