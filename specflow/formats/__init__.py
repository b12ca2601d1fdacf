"""Checkpoint formats: a class for each, with its reader beside its writer."""

from specflow.formats.builtin import FORMATS, find_format
from specflow.formats.format import Export, Format

__all__ = ["FORMATS", "Export", "Format", "find_format"]
