"""The interface that every checkpoint format implements. Imports no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from specflow.base.settings import Settings
from specflow.formats.checkpoint import DraftHeader, Weights
from specflow.target.config import Target

if TYPE_CHECKING:
    from torch import Tensor

    from specflow.drafts.config import Algorithm

OpenVinoWeights = Literal["fp16", "int8"]


class Conversion(Settings):
    """The `convert` settings, which say what to write a trained draft as."""

    formats: list[str] = ["speculators"]  # built-in names, or `module.Class` for the user's own
    openvino_weights: OpenVinoWeights = "fp16"


@dataclass
class Export:
    """A trained draft, as `Format.write` receives it.

    Attributes:
        algorithm: The `draft` settings. `algorithm.build(header.architecture)` makes the network.
        header: `header.algorithm` is the algorithm's name, `header.architecture` its sizes and
            options, and `header.about` its target and how it was trained. All are JSON data.
            In `architecture["layer_ids"]`, id `i` is the input of the target's layer `i`.
        weights: The draft's tensors by name, on the CPU. `d2t` holds offsets: draft token `i` is
            the target's token `i + d2t[i]`. Other formats get the same tensors, so do not change
            them in place. For the embedding, call `embedding()`.
        target: The `target` settings, with `path` and `revision` resolved.
        settings: The `convert` settings.
        store: The artifact store, where a format may keep a converted target between runs.
    """

    algorithm: "Algorithm"
    header: DraftHeader
    weights: Weights
    target: Target
    settings: Conversion = field(default_factory=Conversion)
    store: Path = Path()

    def embedding(self) -> "Tensor":
        """Return the token embedding that the draft uses, as [target's vocabulary, hidden size].

        Most drafts share the target's, which is not in `weights` and is read from its files.
        """
        from specflow.target.head import load_embedding

        if "embedding" in self.weights:
            return self.weights["embedding"]
        return load_embedding(self.target)


class Format(ABC):
    """Writes trained drafts in the layout that one engine or tool reads.

    A subclass sets `name`, defines `write`, and takes no constructor arguments. Choose it with
    `convert.formats=[module.Class]`. Its source file is part of `convert`'s cache key. Planning
    imports that file, so import torch inside `write`. `examples/own_format` is a complete one.

    Attributes:
        name: The name of its subfolder in `convert`'s output.
    """

    name: ClassVar[str]

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        """Name the features of this draft that the format cannot hold, such as "draft=dflash".

        Runs before any stage does, so `header.about` may be empty. If it names any, the run stops
        with "The NAME format cannot hold a draft with ...". For a missing package or any other
        problem, raise `UserError`.
        """
        return []

    @abstractmethod
    def write(self, folder: Path, export: Export) -> None:
        """Create `folder`, and write the draft into it.

        The folder is moved when the stage ends, so its files must not record its path.
        """
