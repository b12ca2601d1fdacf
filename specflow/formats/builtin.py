"""The formats that ship with specflow. To add one, write its class and list it here."""

import inspect
import re

from specflow.base.errors import UserError, suggest
from specflow.base.settings import locate
from specflow.drafts.checkpoints import READERS
from specflow.formats.format import Format
from specflow.formats.gguf import GgufFormat
from specflow.formats.native import NativeFormat
from specflow.formats.openvino import OpenVinoFormat
from specflow.formats.sglang import SglangFormat
from specflow.formats.speculators import SpeculatorsFormat
from specflow.formats.stitched import StitchedFormat
from specflow.formats.variants import DFlashVariants
from specflow.formats.zlab import ZlabReader

# The formats that specflow can write, by the names that `convert.formats` takes.
FORMATS: dict[str, Format] = {
    format.name: format
    for format in [
        SpeculatorsFormat(),
        NativeFormat(),
        SglangFormat(),
        StitchedFormat(),
        GgufFormat(),
        OpenVinoFormat(),
    ]
}
# The layouts that it can read. The first to recognise a config reads it, so they go from the most
# specific to the least: SGLang's takes any config with one layer.
READERS.extend(
    [
        NativeFormat(),
        DFlashVariants(),
        SpeculatorsFormat(),
        ZlabReader(),
        StitchedFormat(),
        SglangFormat(),
    ]
)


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
