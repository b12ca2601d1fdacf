"""Reads hub data sets and local files, in the usual forms, as a stream of `Chat`s.

A row passes through four steps, which `rows.py` joins:

1. `paths.py` finds the files that a `Source` names.
2. `local.py`, or `source.py` for the hub, yields raw rows, whose columns are not yet understood.
3. `batches.py` joins requests with their results, and `message_tables.py` groups single messages.
4. `conversations.py` builds the `Chat`, by a form in `data/logs/` or by the columns of `layout.py`.

`images.py` then reads the images of those chats that are used.
"""

from specflow.data.readers.batches import is_batch_output
from specflow.data.readers.rows import read_chats
from specflow.data.readers.source import Source

__all__ = ["Source", "is_batch_output", "read_chats"]
