"""Swaps two folders in one step, for which Python has no function."""

import ctypes
import errno
import os
import sys
from pathlib import Path

_SWAP = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS
_AT_FDCWD = -100


def exchange(first: Path, second: Path) -> None:
    """Raises `OSError`, and changes nothing, on a file system that cannot, such as NFS."""
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform == "darwin":
        result = libc.renamex_np(bytes(first), bytes(second), _SWAP)
    elif hasattr(libc, "renameat2"):
        result = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP)
    else:
        raise OSError(errno.ENOSYS, "this system has no renameat2")
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(second))
