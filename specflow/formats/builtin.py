"""The formats that ship with specflow. To add one, write its class and list it here."""

import inspect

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
# From the most particular to the least: SGLang's takes any config with one layer.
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
    """A built-in format by its name, or the user's own by `module.Class`."""
    if name in FORMATS:
        return FORMATS[name]
    if "." not in name:
        raise UserError(f"convert.formats: there is no '{name}'. {suggest(name, FORMATS)}")
    found = locate(name)
    is_format = isinstance(found, type) and issubclass(found, Format)
    if not is_format or inspect.isabstract(found) or not hasattr(found, "name"):
        raise UserError(
            f"convert.formats: '{name}' must be a subclass of specflow.Format, with a `name` and "
            "a `write` method."
        )
    if found.name in FORMATS:
        raise UserError(f"convert.formats: '{name}' has a built-in format's name. Rename it.")
    format: Format = found()
    return format
