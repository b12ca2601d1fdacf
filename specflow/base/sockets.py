"""Say where the processes of one machine listen for each other, so that no other reaches them."""

import os
import sys
import tempfile

LOOPBACK = "127.0.0.1"
_MAX_FOLDER_BYTES = 60  # a Unix socket's path has about 100, and its name may be a UUID


def loopback_env() -> dict[str, str]:
    """Return the variables that keep Gloo, NCCL and vLLM on loopback, unless the user has set them.

    Left to themselves, all three listen on the address that other machines reach.
    """
    interface = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "VLLM_HOST_IP": LOOPBACK,
    }
    return {name: os.environ.get(name) or value for name, value in defaults.items()}


def socket_folder() -> str:
    """Return the temporary folder, or /tmp if `TMPDIR` is too long to have a socket in it."""
    return tempfile.gettempdir() if len(tempfile.gettempdirb()) <= _MAX_FOLDER_BYTES else "/tmp"
