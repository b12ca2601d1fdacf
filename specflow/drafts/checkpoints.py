"""Reads a draft's checkpoint, whatever its format. Imports no torch.

The formats themselves are in `specflow.formats`, which fills `READERS` when specflow is imported.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.hub import Repository
from specflow.drafts.weights import Weights, load_weights
from specflow.target.integrity import check_tensors
from specflow.target.shape import TargetShape

_MAX_CONFIG_BYTES = 16 << 20


class NotADraft(UserError):
    """Raised for a model that no reader recognises as a draft, such as a plain LLM."""


@dataclass
class DraftHeader:
    """Everything that a checkpoint says about its draft, except for the weights.

    Attributes:
        algorithm: The algorithm's name, such as "eagle3".
        architecture: Its sizes and options, as `Algorithm.build` takes them.
        about: Its target, and how it was trained.
        reads_final_state: Set for an imported EAGLE-3 draft that has no `fc`, and reads the
            target's output after the final norm. `Algorithm.header` turns that into an ordinary
            architecture.
        norm_output_is_ambiguous: Set for an imported draft with a `norm_output` that may be
            SpecForge's key, which the engines read with another meaning.
        layer_readings: Set if the meaning of its layer ids depends on the target. It returns each
            list of ids that may be meant, and `Algorithm.header` settles on one.
        folded: The config's options that the reader folds into the weights, if it has any.
        embedding_change: How far the target's embedding is from the one that the draft was saved
            with. It is known only once `Algorithm.read` has read the weights.
    """

    algorithm: str
    architecture: dict[str, Any]
    about: dict[str, Any] = field(default_factory=dict)
    reads_final_state: bool = False
    norm_output_is_ambiguous: bool = False
    layer_readings: Callable[[TargetShape], list[list[int]]] | None = None
    folded: dict[str, Any] = field(default_factory=dict)
    embedding_change: float = 0.0

    def embedding_cautions(self) -> list[str]:
        if not self.embedding_change:
            return []
        return [
            f"The target's embedding differs by {100 * self.embedding_change:.2g}% from the one "
            "that the draft was saved with, as after a fine-tune. The draft now uses the "
            "target's, and pipeline=refresh adapts the rest of it."
        ]


def unknown_keys_error(name: str, keys: list[str]) -> UserError:
    listed = ", ".join(keys[:8]) + (f" and {len(keys) - 8} more keys" if len(keys) > 8 else "")
    return UserError(
        f"{name}/config.json has {listed}, which specflow does not implement. Use another draft "
        "or, if you know that this changes nothing that the draft computes, remove it from a copy."
    )


class CheckpointReader(ABC):
    """Translates one layout of checkpoints into specflow's own names and layer ids."""

    @abstractmethod
    def recognises(self, config: dict[str, Any]) -> bool:
        """Whether a `config.json` is of this layout."""

    @abstractmethod
    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        """Translate the config. Just index into it: a missing key is reported to the user.

        Refuse the keys and files that you do not know, as `specflow/formats/declared.py` does.
        """

    def read_weights(self, repository: Repository) -> Weights:
        """Load the tensors under specflow's names. Override this if the layout has others."""
        return load_weights(repository)


READERS: list[CheckpointReader] = []  # the first that recognises a config reads it


def _find_reader(repository: Repository) -> tuple[CheckpointReader, dict[str, Any]]:
    """Return the reader for this checkpoint, and its `config.json`."""
    try:
        file = repository.file("config.json") or Path()
        if file.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 16 MiB")
        config = dict(read_json(file))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {repository.name}/config.json: {first_line(error)}") from None
    for reader in READERS:
        if reader.recognises(config):
            return reader, config
    raise NotADraft(
        f"draft.path: {repository.name} is not a draft in the speculators, EAGLE, SpecForge or "
        "z-lab layout. Point it at such a folder or, for a smaller LLM, use draft=model."
    )


def read_header(repository: Repository) -> DraftHeader:
    """Return the header as it was saved. `Algorithm.header` validates it."""
    reader, config = _find_reader(repository)
    try:
        return reader.read_header(config, repository)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise UserError(f"{repository.name}/config.json {fault}. Export it again.") from None


def read_weights(repository: Repository) -> Weights:
    """Return the saved tensors under specflow's names, including any copies of the target's."""
    reader, _ = _find_reader(repository)
    weights = reader.read_weights(repository)
    check_tensors(repository.name, weights)
    return weights
