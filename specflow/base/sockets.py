"""Find a place for Unix sockets, whose paths may have only about 100 bytes."""

import tempfile

_MAX_FOLDER_BYTES = 60  # which leaves room for a name as long as a UUID


def socket_folder() -> str:
    """Return the temporary folder, or /tmp if `TMPDIR` is too long to have a socket in it."""
    return tempfile.gettempdir() if len(tempfile.gettempdirb()) <= _MAX_FOLDER_BYTES else "/tmp"
