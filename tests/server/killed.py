"""`python -m tests.server.killed MODULE:NAME OVERRIDES...` is killed once NAME has returned."""

import os
import signal
import sys
from pkgutil import resolve_name

from specflow.cli import main

if __name__ == "__main__":
    place, _, name = sys.argv.pop(1).replace(":", ".").rpartition(".")
    owner = resolve_name(place)
    step = getattr(owner, name)

    def step_and_die(*arguments, **options):
        step(*arguments, **options)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, step_and_die)
    main()
