"""The base classes of the `draft` settings. Imports no torch.

`Method` is what every way of drafting provides. `Algorithm` adds what a trained draft needs: its
architecture and its network. `checkpoints.py` and `weights.py` read a saved one.
"""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.errors import UserError
from specflow.base.hub import Repository, find_repository
from specflow.base.settings import Plugin, Settings, parse
from specflow.drafts.checkpoints import saved_header
from specflow.formats.checkpoint import DraftHeader, Weights
from specflow.target.config import Target

if TYPE_CHECKING:
    from torch import Tensor

    from specflow.decoding.proposer import MakeProposer
    from specflow.drafts.draft import Draft
    from specflow.runtime.runner import TargetRunner

# Several stages check the same checkpoint, and reading its weights once is enough. Settings hold
# lists, so `functools.cache` cannot take them.
_CHECKED_CHECKPOINTS: dict[object, DraftHeader] = {}


class Method(Plugin):
    """A way of drafting. Its fields are the `draft` settings, and its methods act on them."""

    name: ClassVar[str]  # as checkpoints and engines call it
    is_trained: ClassVar[bool] = False  # it goes through generate, train and convert
    in_target: ClassVar[bool] = False  # it is served as part of the target, and shares its head

    path: str | None = None  # an existing checkpoint: a folder or a hub name
    revision: str | None = None
    # For trained drafts. The others take them too, so that any draft fits on any experiment.
    layer_ids: list[int] | None = None  # the target layers whose inputs the draft reads
    # null, or more than the target has: all of it. auto: `trained_vocab_size` in training, and
    # afterwards as many more tokens as are forecast to pay.
    vocab_size: PositiveInt | Literal["auto"] | None = "auto"
    trained_vocab_size: PositiveInt = 32000

    unkeyed = {"path", "revision"}

    def check(self, target: Target) -> None:
        """Raise `UserError` if the draft does not fit the target."""

    def check_images(self) -> None:
        """Raise `UserError` unless an engine gives it, for an image, what training does.

        That is the target's states, with the image's token ids and plain positions.
        """

    def language_model(self, target: Target) -> Target | None:
        """Return the smaller LLM that an engine has to load as the draft, if there is one."""
        return None

    def layers(self, target: Target) -> list[int]:
        """Return the ids of the target's layers whose inputs the draft reads."""
        return []

    def draft_tokens(self, target: Target) -> int:
        """Return the guesses in a step at which it is validated, and by default served."""
        return DRAFT_TOKENS

    def longest_draft(self, target: Target) -> int | None:
        """Return the most guesses that it is trained to make in a step, if it has such a limit."""
        return None

    def lookup(self) -> tuple[int, int] | None:
        """Return the smallest and largest n-gram size, if the method is n-gram lookup."""
        return None

    def proposer(self, folder: Path | None, runner: "TargetRunner") -> "MakeProposer | None":
        """Load the draft for the built-in decoder. Return None if it needs no model.

        `folder` has the converted draft, if there is one.
        """
        return None

    def checkpoint(self) -> Repository | None:
        """Return the folder or hub repository that `path` names, if it is set."""
        return find_repository(self.path, self.revision, "draft.path") if self.path else None

    def resolve(self) -> Self:
        checkpoint = self.checkpoint()
        pinned = {"path": checkpoint.name, "revision": checkpoint.commit} if checkpoint else {}
        return self.model_copy(update=pinned)

    def identity(self) -> dict[str, Any]:
        identity, checkpoint = super().identity(), self.checkpoint()
        if identity.get("vocab_size") != "auto":
            del identity["trained_vocab_size"]
        return identity | ({"checkpoint": checkpoint.identity()} if checkpoint else {})

    def derived(self, target: Target) -> dict[str, Any]:
        """Return, for cache keys, the rare options that follow from the target or a checkpoint."""
        return {}

    def trained(self) -> "Algorithm":
        """Return these settings as an `Algorithm`, or refuse a method that is not trained."""
        if not isinstance(self, Algorithm):
            raise UserError(
                f"draft={self.name} has nothing to train or convert. Leave out until= and "
                "pipeline=convert, or use draft=eagle3."
            )
        return self


class Architecture(Settings):
    """What every draft's checkpoint records. An algorithm's subclass adds its own fields."""

    hidden_size: PositiveInt
    vocab_size: PositiveInt  # the target's
    draft_vocab_size: PositiveInt
    layer_ids: list[int]  # the target layers whose inputs the draft reads
    # Only if the draft has an embedding of its own, as it must if this is not `hidden_size`.
    target_hidden_size: PositiveInt | None = Field(default=None, exclude_if=lambda size: not size)


class DraftWork(NamedTuple):
    """The sizes from which `dry_run` estimates the cost of training and serving a draft."""

    layers: int = 1  # decoder layers
    intermediate_size: int | None = None  # None: the target's
    attention_inputs: int = 1  # the width that the first layer attends over, in hidden sizes
    rows: float = 1.0  # rows through the layers in training, for each reply token
    guesses: float = 1.0  # rows through the head, for each reply token
    # The width of two extra tables: one has a row for each target token, one for each draft token.
    token_columns: int = 0
    bias_rank: int = 0  # of a trained bias on all the logits of each guess
    # The hidden-sized vectors that a layer saves for each row, on top of a plain decoder layer's.
    extra_activations: int = 0
    is_parallel: bool = False  # when it is served, one pass makes all of a step's guesses


class Algorithm(Method):
    """A method whose draft is trained on the target's hidden states.

    A subclass sets `name` and `shape`, and defines `options` and `build`. See examples/own_draft.
    """

    is_trained = True
    shape: ClassVar[type[Architecture]] = Architecture  # what its checkpoints record
    served_format: ClassVar[str] = "specflow"  # in which engines read it

    def options(self, target_config: Any) -> dict[str, Any]:
        """Return a new draft's values for the fields that `shape` adds to `Architecture`."""
        return {}

    def for_embedding(self, embedding: "Tensor") -> Self:
        """Return these settings with any default that depends on the target's embedding [V, H]."""
        return self

    @abstractmethod
    def build(self, architecture: dict[str, Any]) -> "Draft":
        """Build the network. Its weights are set later, by `initialise` or `restore`."""

    def work(self) -> DraftWork:
        """Describe the draft for the plan's estimate of time and memory."""
        return DraftWork()

    def format_for(self, name: str) -> str:
        """Return the format to write when `name` is asked for.

        `speculators` is the default, so it stands for the format that this draft is served in.
        """
        return self.served_format if name == "speculators" else name

    def draft_vocab_size(self, target_vocab_size: int) -> int:
        """Return how many tokens a new draft guesses among, while it is trained."""
        size = self.trained_vocab_size if self.vocab_size == "auto" else self.vocab_size
        return min(size or target_vocab_size, target_vocab_size)

    def architecture(self, target_config: Any, layer_ids: list[int], vocab_size: int) -> dict:
        """Return the sizes and options of a new draft, as plain data."""
        sizes = {
            "hidden_size": target_config.hidden_size,
            "vocab_size": target_config.vocab_size,
            "layer_ids": layer_ids,
            "draft_vocab_size": vocab_size,
        }
        return parse(self.shape, sizes | self.options(target_config)).model_dump()

    def source(self, target: Target) -> Repository | None:
        """Return the checkpoint to start from, if the draft is not a new one."""
        return self.checkpoint()

    def header(self, target: Target, source: Repository | None = None) -> DraftHeader:
        """Describe the draft in `source`, or else the one that these settings load or create."""
        source = source or self.source(target)
        if source:
            return saved_header(self, target, source)
        vocab_size = self.draft_vocab_size(target.shape().vocab_size)
        layer_ids = self.layers(target)
        architecture = self.architecture(target.text_config(), layer_ids, vocab_size)
        return DraftHeader(self.name, architecture)

    def read(self, target: Target, source: Repository | None = None) -> tuple[DraftHeader, Weights]:
        """Load a saved draft's header and weights, and refuse any missing or unknown tensor."""
        from specflow.drafts.weights import load_draft

        source = source or self.source(target)
        assert source
        return load_draft(self, target, source)

    def check(self, target: Target) -> None:
        self.layers(target)  # for its checks
        if self.source(target):
            self.checked_header(target)

    def checked_header(self, target: Target) -> DraftHeader:
        """Return `header`, with what only a checkpoint's weights show. They are read once."""
        source = self.source(target)
        if not source:
            return self.header(target)
        key = (source.identity(), target.path, repr(self))
        if key not in _CHECKED_CHECKPOINTS:
            _CHECKED_CHECKPOINTS[key], _ = self.read(target)
        return _CHECKED_CHECKPOINTS[key]

    def warnings(self, target: Target) -> list[str]:
        """Return warnings for the user about how the checkpoint at `path` is read."""
        return self.checked_header(target).warnings if self.source(target) else []

    def proposer(self, folder: Path | None, runner: "TargetRunner") -> "MakeProposer":
        from specflow.runtime.cpu.linear import pack_linears

        header, weights = self.read(runner.target, Repository(str(folder)) if folder else None)
        draft = self.build(header.architecture)
        draft.restore(weights)
        draft.to(runner.device, runner.embedding.dtype).requires_grad_(False).eval()
        draft.share_embedding(runner.embedding)
        pack_linears(draft)
        runner.capture_layers(header.architecture["layer_ids"])
        return draft.proposer

    def default_layers(self, count: int) -> list[int]:
        """Return the layer ids that a new draft reads, in a target of `count` layers."""
        return sorted({min(1, count - 1), 2 * count // 3, count - 1})

    def layers(self, target: Target) -> list[int]:
        """Return the checked layer ids: the checkpoint's, else those set, else the default."""
        count = target.shape().layers
        ids = self.layer_ids
        if self.source(target):
            saved_ids = self.header(target).architecture["layer_ids"]
            if ids is not None and ids != saved_ids:
                raise UserError(
                    f"draft.layer_ids={ids}, but {self.path} reads layers {saved_ids}. "
                    "Use draft.layer_ids=null with draft.path."
                )
            if saved_ids and max(saved_ids) > count:
                raise UserError(
                    f"{self.path} was made for another target: it reads layers {saved_ids}, and "
                    f"{target.path} has {count}. Check target.path."
                )
            ids = saved_ids
        if ids is None:
            return self.default_layers(count)
        if not ids or ids != sorted(set(ids)) or ids[0] < 0 or ids[-1] > count:
            raise UserError(
                f"draft.layer_ids={ids} does not fit the target's {count} layers. Give distinct "
                f"ids from 0 to {count} in rising order, such as {self.default_layers(count)}."
            )
        return list(ids)
