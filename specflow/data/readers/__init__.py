"""Reads hub data sets and local files, in the usual forms, as a stream of `Chat`s.

A row passes through three steps, which `stream.py` joins:

1. `paths.py` finds the files that a `Source` names.
2. `local.py` or `hub.py` yields raw rows: parsed values, whose columns are not yet understood.
3. `layout.py` finds the prompt or the messages among a raw row's columns, and builds the `Chat`.
"""

from specflow.data.readers.source import Source
from specflow.data.readers.stream import read_chats

__all__ = ["Source", "read_chats"]
