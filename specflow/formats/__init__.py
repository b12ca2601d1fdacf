"""Checkpoint formats, which translate between specflow's names and those of other tools.

Each format is one class, with its reader beside its writer. To add one, subclass `Format` (see
`format.py`) and list it in `builtin.py`.
"""

from specflow.formats.builtin import FORMATS, find_format
from specflow.formats.format import Export, Format

__all__ = ["FORMATS", "Export", "Format", "find_format"]
