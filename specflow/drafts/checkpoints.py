"""Read a draft's checkpoint, whatever its format. Imports no torch.

The formats themselves are in `specflow.formats`, which fills `READERS` when specflow is imported.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.hub import Repository
from specflow.drafts.weights import Weights, load_weights

_MAX_CONFIG_BYTES = 16 << 20


class NotADraft(UserError):
    """A model in none of the formats of drafts."""


@dataclass
class DraftHeader:
    algorithm: str
    architecture: dict[str, Any]
    about: dict[str, Any] = field(default_factory=dict)  # its target, and how it was trained
    # Of some checkpoints from elsewhere. `Algorithm.header` turns these into an architecture.
    reads_final_state: bool = False  # the target's output after its norm, with no `fc`
    norm_output_is_ambiguous: bool = False  # SpecForge and the engines read that key differently


class CheckpointReader(ABC):
    """Translates one layout of checkpoints into specflow's own names and layer ids."""

    @abstractmethod
    def recognises(self, config: dict[str, Any]) -> bool:
        """Whether a `config.json` is of this layout."""

    @abstractmethod
    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader: ...

    def read_weights(self, repository: Repository) -> Weights:
        return load_weights(repository)


READERS: list[CheckpointReader] = []  # the first that recognises a config reads it


def _detect(repository: Repository) -> tuple[CheckpointReader, dict[str, Any]]:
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
    """As the format has it. `Algorithm.header` checks it and drops what is not the algorithm's."""
    reader, config = _detect(repository)
    try:
        header = reader.read_header(config, repository)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise UserError(f"{repository.name}/config.json {fault}. Export it again.") from None
    return header


def read_weights(repository: Repository) -> Weights:
    """Under our names, with any copies of the target's tensors."""
    return _detect(repository)[0].read_weights(repository)
