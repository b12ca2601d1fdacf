"""Probes a llama-server program for its version, and for what it can run."""

import logging
import re
import socket
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from specflow.base.errors import UserError, first_line


def local_address() -> list[str]:
    """The arguments that put llama-server on a free port of 127.0.0.1. The port comes last."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return ["--host", "127.0.0.1", "--port", str(probe.getsockname()[1])]


def _output(server: str, *arguments: str) -> str:
    try:
        process = subprocess.run(
            [server, *arguments], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(f"engine.server: {server} does not run: {first_line(error)}") from None
    return (process.stdout + process.stderr).decode(errors="replace")


@cache
def version(server: str) -> str:
    output = _output(server, "--version")
    if not (match := re.search(r"^version: (.+)", output, re.MULTILINE)):
        raise UserError(f"engine.server: {server} is not a working llama-server: {output[-200:]}")
    return match.group(1).strip()


@cache
def has_architecture(server: str, architecture: str) -> bool:
    """Whether this build implements a kind of draft, such as "eagle3".

    Some take its option but have only a stub. Those do not know the architecture, which shows when
    they are given an empty model of it.
    """
    from gguf import GGUFWriter

    logging.getLogger("gguf").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        writer = GGUFWriter(Path(folder, "probe.gguf"), architecture)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        output = _output(server, "--model", f"{folder}/probe.gguf", *local_address())
    return "unknown model architecture" not in output
