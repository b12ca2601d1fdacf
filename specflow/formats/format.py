"""A draft apart from any format, and the table of formats. Imports no torch."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.hub import Repository
from specflow.drafts.weights import Weights, load_weights
from specflow.formats.config import Conversion
from specflow.formats.variants import refuse_variants
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.drafts.config import Algorithm

# Each module has obstacles(header, target), the features that it cannot hold, and
# write(folder, export). Those that can be read have recognises(config),
# read_header(config, repository), and may have read_weights(repository).
FORMATS = {
    "speculators": "specflow.formats.speculators",
    "specflow": "specflow.formats.native",
    "sglang": "specflow.formats.sglang",
    "stitched": "specflow.formats.stitched",
    "gguf": "specflow.formats.gguf",
    "openvino": "specflow.formats.openvino",
}
_READERS = [
    f"specflow.formats.{name}" for name in ("speculators", "native", "zlab", "stitched", "sglang")
]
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


@dataclass
class Export:
    """All that a format's writer is given."""

    algorithm: "Algorithm"
    header: DraftHeader
    weights: Weights
    target: Target
    settings: Conversion = field(default_factory=Conversion)
    store: Path = Path()


def format_module(name: str) -> ModuleType:
    return import_module(FORMATS[name])


def _detect(repository: Repository) -> tuple[ModuleType, dict[str, Any]]:
    try:
        file = repository.file("config.json") or Path()
        if file.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 16 MiB")
        config = dict(read_json(file))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {repository.name}/config.json: {first_line(error)}") from None
    if "specflow_format" not in config:
        refuse_variants(config, repository.name)
    for module in map(import_module, _READERS):
        if module.recognises(config):
            return module, config
    raise NotADraft(
        f"draft.path: {repository.name} is not a draft in the speculators, EAGLE, SpecForge or "
        "z-lab layout. Point it at such a folder or, for a smaller LLM, use draft=model."
    )


def read_header(repository: Repository) -> DraftHeader:
    """As the format has it. `Algorithm.header` checks it and drops what is not the algorithm's."""
    module, config = _detect(repository)
    try:
        header: DraftHeader = module.read_header(config, repository)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise UserError(f"{repository.name}/config.json {fault}. Export it again.") from None
    return header


def read_weights(repository: Repository) -> Weights:
    """Under our names, with any copies of the target's tensors."""
    return dict(getattr(_detect(repository)[0], "read_weights", load_weights)(repository))
