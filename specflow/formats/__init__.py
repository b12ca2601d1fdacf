"""Checkpoint formats, which translate between specflow's names and those of other tools.

Each has a file, with its `read_header` beside its `Format`, which writes it. To add one, list the
class in `FORMATS` and the function in `_choose_reader`. Planning imports this package, so it
imports torch only inside functions.
"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line, suggest
from specflow.base.files import read_json
from specflow.base.hub import Repository
from specflow.base.settings import locate
from specflow.formats import gguf, native, openvino, sglang, speculators, stitched, zlab
from specflow.formats.checkpoint import DraftHeader
from specflow.formats.format import Export as Export
from specflow.formats.format import Format as Format
from specflow.target.families import family_of

_MAX_CONFIG_BYTES = 16 << 20
# The formats that specflow can write, by the names that `convert.formats` takes.
FORMATS: dict[str, Format] = {
    "speculators": speculators.SpeculatorsFormat(),
    "specflow": native.NativeFormat(),
    "sglang": sglang.SglangFormat(),
    "stitched": stitched.StitchedFormat(),
    "gguf": gguf.GgufFormat(),
    "openvino": openvino.OpenVinoFormat(),
}


class NotADraft(UserError):
    """Raised for a model that no reader recognises as a draft, such as a plain LLM."""


def find_format(name: str) -> Format:
    """Return a built-in format by its name, or the user's own by `module.Class`."""
    if name in FORMATS:
        return FORMATS[name]
    if "." not in name:
        raise UserError(f"convert.formats: there is no '{name}'. {suggest(name, FORMATS)}")
    format_class = locate(name)
    is_format = isinstance(format_class, type) and issubclass(format_class, Format)
    if not is_format or inspect.isabstract(format_class) or not hasattr(format_class, "name"):
        raise UserError(
            f"convert.formats: '{name}' must be a subclass of specflow.Format, with a `name` and "
            "a `write` method."
        )
    if not (isinstance(format_class.name, str) and re.fullmatch(r"[\w-]+", format_class.name)):
        raise UserError(
            f"convert.formats: '{name}' has the name {format_class.name!r}, which is to be that of "
            "its folder. Use only letters, digits, _ and -."
        )
    if format_class.name in FORMATS:
        raise UserError(f"convert.formats: '{name}' has a built-in format's name. Rename it.")
    format: Format = format_class()
    return format


def _choose_reader(config: dict[str, Any], name: str) -> Callable[..., DraftHeader]:
    """Return the `read_header` of a config's layout, trying the most specific layouts first."""
    if "specflow_format" in config:
        return native.read_header
    variant = zlab.variant_of(config, name)
    if "speculators_model_type" in config:
        return speculators.read_header
    is_plain_dflash = config.get("architectures") == ["DFlashDraftModel"]
    if "dflash_config" in config or is_plain_dflash or variant:
        return zlab.read_header
    if family_of(config.get("model_type")).mtp:
        return stitched.read_header
    # One layer without EAGLE-3's keys is an older EAGLE, which that reader refuses by name.
    if sglang.is_eagle3(config) or config.get("num_hidden_layers") == 1:
        return sglang.read_header
    raise NotADraft(
        f"draft.path: {name} is not a draft in the speculators, EAGLE, SpecForge or z-lab layout. "
        "Point it at such a folder or, for a smaller LLM, use draft=model."
    )


def read_header(repository: Repository) -> DraftHeader:
    """Return a draft's header as it was saved. `Algorithm.header` validates it.

    A reader just indexes into the config, since a missing key is reported here.
    """
    try:
        file = repository.file("config.json") or Path()
        if file.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 16 MiB")
        config = dict(read_json(file))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {repository.name}/config.json: {first_line(error)}") from None
    try:
        return _choose_reader(config, repository.name)(config, repository)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        reason = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise UserError(f"{repository.name}/config.json {reason}. Export it again.") from None
