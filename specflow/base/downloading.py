"""Download a model's weights in another process, while an earlier stage runs."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from specflow.base.hub import Repository
from specflow.base.processes import spawn
from specflow.base.standalone.specflow_parent import die_with_parent


@contextmanager
def downloading(model: Repository) -> Iterator[None]:
    """The stage that needs the files waits on the hub cache's locks, and reports any error."""
    if model.commit is None:
        yield
        return
    command = [sys.executable, "-m", __name__, model.name, model.commit]
    with spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


if __name__ == "__main__":
    die_with_parent()
    Repository(*sys.argv[1:]).folder()
