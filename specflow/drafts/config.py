"""What every way of drafting provides, and what a trained one adds. Imports no torch."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pydantic import PositiveInt

from specflow.base.errors import UserError
from specflow.base.hub import Repository, find_repository
from specflow.base.settings import Plugin, parse
from specflow.drafts.architecture import Architecture, state_size
from specflow.drafts.checkpoints import DraftHeader, read_header, read_weights
from specflow.drafts.weights import Weights, draft_weights, final_state_weights
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.decoding.proposer import MakeProposer
    from specflow.drafts.draft import Draft
    from specflow.runtime.runner import TargetRunner

_SOUND: set[object] = set()  # checkpoints that one stage's check has already read


def _customary_layers(count: int) -> list[int]:
    """What engines give a checkpoint that does not name its layers."""
    if 2 < count // 2 < count - 3:
        return [2, count // 2, count - 3]
    return sorted({min(1, count - 1), count // 2, count - 1})


class Method(Plugin):
    """The `draft` settings, which carry the behaviour of the draft that they describe."""

    name: ClassVar[str]  # as checkpoints and engines call it
    is_trained: ClassVar[bool] = False  # it goes through generate, train and convert
    in_target: ClassVar[bool] = False  # it is served as part of the target, and shares its head

    path: str | None = None  # an existing checkpoint: a folder or a hub name
    revision: str | None = None
    # For trained drafts. The others take them too, so that any draft fits on any experiment.
    layer_ids: list[int] | None = None  # the target layers whose inputs the draft reads
    vocab_size: PositiveInt | None = 32000  # null, or more than the target has: all of it

    unkeyed = {"path", "revision"}

    def check(self, target: Target) -> None:
        """Raise `UserError` if it does not fit the target."""

    def language_model(self, target: Target) -> Target | None:
        """The smaller LLM that an engine has to load for it, if there is one."""
        return None

    def layers(self, target: Target) -> list[int]:
        """The target's layers whose inputs it reads."""
        return []

    def lookup(self) -> tuple[int, int] | None:
        """The sizes of the n-grams that it looks up."""
        return None

    @abstractmethod
    def proposer(self, folder: Path | None, runner: "TargetRunner") -> "MakeProposer | None":
        """For the built-in decoder. `folder` has the converted draft, if there is one."""

    def vllm_config(self, folder: Path | None) -> dict[str, Any] | None:
        """vLLM's `speculative_config`, but for the number of tokens. None if vLLM cannot run it."""
        return None

    def checkpoint(self) -> Repository | None:
        return find_repository(self.path, self.revision, "draft.path") if self.path else None

    def resolve(self) -> Self:
        found = self.checkpoint()
        pinned = {"path": found.name, "revision": found.commit} if found else {}
        return self.model_copy(update=pinned)

    def identity(self) -> dict[str, Any]:
        found = self.checkpoint()
        return super().identity() | ({"checkpoint": found.identity()} if found else {})

    def trained(self) -> "Algorithm":
        """Itself, for the stages that only a trained draft has."""
        if not isinstance(self, Algorithm):
            raise UserError(
                f"draft={self.name} has nothing to train or convert. Leave out until= and "
                "pipeline=convert, or use draft=eagle3."
            )
        return self


class DraftWork(NamedTuple):
    """What a plan has to know of a draft. The defaults stand for one that does not say."""

    layers: int = 1  # decoder layers
    intermediate_size: int | None = None  # None: the target's
    attention_inputs: int = 1  # the width that the first layer attends over, in hidden sizes
    rows: float = 1.0  # that go through the layers in training, for each reply token
    guesses: float = 1.0  # that go through the head, likewise


class Algorithm(Method):
    """A draft that is trained on the target's hidden states."""

    is_trained = True
    shape: ClassVar[type[Architecture]] = Architecture  # what its checkpoints record
    served_format: ClassVar[str] = "specflow"  # in which vLLM and the built-in decoder read it

    def options(self, target_config: Any) -> dict[str, Any]:
        """For a new draft, the fields that its `shape` adds to those of `Architecture`."""
        return {}

    @abstractmethod
    def build(self, architecture: dict[str, Any]) -> "Draft":
        """A draft without weights."""

    def work(self) -> DraftWork:
        """For the plan's estimate of time and memory."""
        return DraftWork()

    def speculators_config(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Its own keys in the speculators format, if that is its `served_format`."""
        return {}

    def format_for(self, name: str) -> str:
        return self.served_format if name == "speculators" else name

    def architecture(self, target_config: Any, layer_ids: list[int], vocab_size: int) -> dict:
        """The sizes and options of a new draft, as plain data."""
        sizes = {name: getattr(target_config, name) for name in ("hidden_size", "vocab_size")}
        own = {"layer_ids": layer_ids, "draft_vocab_size": vocab_size}
        return parse(self.shape, sizes | own | self.options(target_config)).model_dump()

    def source(self, target: Target) -> Repository | None:
        """The checkpoint to start from, if the draft is not a new one."""
        return self.checkpoint()

    def header(self, target: Target, source: Repository | None = None) -> DraftHeader:
        """Of the draft in `source`; by default, of the one that these settings describe."""
        if not (source := source or self.source(target)):
            size = target.shape().vocab_size
            own = (self.layers(target), min(self.vocab_size or size, size))
            return DraftHeader(self.name, self.architecture(target.text_config(), *own))
        header = read_header(source)
        if header.algorithm != self.name:
            raise UserError(
                f"{source.name} is a {header.algorithm} draft, and draft={self.name}. "
                f"Use draft={header.algorithm}."
            )
        saved = {k: v for k, v in header.architecture.items() if k in self.shape.model_fields}
        if header.reads_final_state:
            last = [target.shape().layers]
            saved |= {"layer_ids": last, "norm_before_fc": True, "fc_norm": False}
        if saved.get("layer_ids") is None:
            saved["layer_ids"] = self.layer_ids or _customary_layers(target.shape().layers)
        header.architecture = parse(self.shape, saved, f"{source.name}'s config: ").model_dump()
        sizes = {"hidden_size": state_size(saved), "vocab_size": saved["vocab_size"]}
        for name, has in sizes.items():
            needs = getattr(target.shape(), name)
            if has != needs:
                raise UserError(
                    f"{source.name} was made for another target: its {name} is {has}, and "
                    f"{target.path}'s is {needs}. Set target.path to "
                    f"{header.about.get('target', 'the one that it was trained for')}."
                )
        return header

    def read(self, target: Target, source: Repository | None = None) -> tuple[DraftHeader, Weights]:
        """A saved draft, with every tensor accounted for."""
        import torch

        source = source or self.source(target)
        assert source
        header = self.header(target, source)
        weights = draft_weights(read_weights(source), header.architecture, target, source.name)
        if header.reads_final_state:  # engines ignore any `fc` that it has
            weights |= final_state_weights(target)
        with torch.device("meta"):
            self.build(header.architecture).check_weights(weights, source.name)
        return header, weights

    def check(self, target: Target) -> None:
        self.layers(target)
        source = self.source(target)
        if source and (key := (source.identity(), target.path, type(self))) not in _SOUND:
            self.read(target)
            _SOUND.add(key)

    def cautions(self, target: Target) -> list[str]:
        """What the user should know of how the checkpoint at `path` is read."""
        return []

    def proposer(self, folder: Path | None, runner: "TargetRunner") -> "MakeProposer":
        from specflow.runtime.cpu.packed import pack_linears

        header, weights = self.read(runner.target, Repository(str(folder)) if folder else None)
        draft = self.build(header.architecture)
        draft.restore(weights)
        draft.to(runner.device, runner.embedding.dtype).requires_grad_(False).eval()
        draft.share_embedding(runner.embedding)
        pack_linears(draft)
        runner.tap(header.architecture["layer_ids"])
        return draft.proposer

    def default_layers(self, count: int) -> list[int]:
        return sorted({min(1, count - 1), 2 * count // 3, count - 1})

    def layers(self, target: Target) -> list[int]:
        """The checked layer ids: those of `path`, else those set, else the default."""
        count = target.shape().layers
        ids = self.layer_ids
        if self.source(target):
            saved = self.header(target).architecture["layer_ids"]
            if ids is not None and ids != saved:
                raise UserError(
                    f"draft.layer_ids={ids}, but {self.path} reads layers {saved}. "
                    "Use draft.layer_ids=null with draft.path."
                )
            if saved and max(saved) > count:
                raise UserError(
                    f"{self.path} was made for another target: it reads layers {saved}, and "
                    f"{target.path} has {count}. Check target.path."
                )
            ids = saved
        if ids is None:
            return self.default_layers(count)
        if not ids or ids != sorted(set(ids)) or ids[0] < 0 or ids[-1] > count:
            raise UserError(
                f"draft.layer_ids={ids} does not fit the target's {count} layers. Give distinct "
                f"ids from 0 to {count} in rising order, such as {self.default_layers(count)}."
            )
        return list(ids)
