"""What a checkpoint format has to provide. Imports no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from specflow.drafts.checkpoints import DraftHeader
from specflow.drafts.config import Algorithm
from specflow.drafts.weights import Weights
from specflow.formats.config import Conversion
from specflow.target.config import Target


@dataclass
class Export:
    """All that a format's writer is given."""

    algorithm: Algorithm
    header: DraftHeader
    weights: Weights
    target: Target
    settings: Conversion = field(default_factory=Conversion)
    store: Path = Path()


class Format(ABC):
    """Writes drafts in one layout. A format that can be read is also a `CheckpointReader`."""

    name: ClassVar[str]  # of its folder in the `convert` artifact

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        """The features of this draft that the format cannot hold. Runs before any stage does."""
        return []

    @abstractmethod
    def write(self, folder: Path, export: Export) -> None:
        """Make `folder`, and write the draft into it."""
