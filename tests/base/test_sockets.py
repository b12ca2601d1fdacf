import socket
import tempfile
import uuid
from pathlib import Path

import pytest

from specflow.base.processes import socket_folder


@pytest.mark.parametrize("name", ["a", "a" * 20, "é" * 20, "a" * 96])
def test_a_socket_fits_whatever_the_temporary_folder(name, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        folder = Path(parent, name)
        folder.mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        path = Path(socket_folder(), str(uuid.uuid4()))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
        path.unlink()
        assert (path.parent == folder) == (name != "a" * 96)
