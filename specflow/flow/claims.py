"""Keep a job that forces a stage from replacing an artifact under another job that is using it.

Every job holds a shared lock on KEY.claim, which has the stamp that all its holders work with. A
job takes all its claims at once or none, so two jobs can never wait for each other.
"""

import errno
import fcntl
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.files import nearest_existing
from specflow.flow.store import Artifact, in_use

_SECONDS_BETWEEN_TRIES = 0.5


def check_locks(store: Path) -> None:
    """Refuse a file system without `flock`, on which jobs would overwrite each other's work."""
    try:
        # The store is not made yet, since a run that is refused should leave none behind.
        with tempfile.TemporaryFile(dir=nearest_existing(store)) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX)
    except OSError as error:
        # A store that is read-only or full can still be read.
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(
                f"The file system of {store} has no file locks ({error.strerror}). Mount it with "
                "them (Lustre: -o flock; NFS: a running lock daemon), or set store=DIR elsewhere."
            ) from None


def claim(artifacts: Sequence[Artifact], stack: ExitStack) -> Artifact | None:
    """Claim artifacts until `stack` closes, which also keeps them from being pruned.

    If another job uses one of them with another stamp, claim nothing and return that one.
    """
    if not artifacts:
        return None
    with ExitStack() as claims:
        for artifact in artifacts:
            claims.enter_context(in_use(artifact.path))
        # A store that is read-only or full can still be read.
        with suppress(OSError), (artifacts[0].store / ".claims.lock").open("a+b") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for artifact in artifacts:
                if not _join_users(artifact, claims):
                    claims.close()  # before the next job gets its turn
                    return artifact
        stack.enter_context(claims.pop_all())
    return None


def wait_until_claimable(artifacts: Sequence[Artifact]) -> None:
    with ExitStack() as stack:
        while claim(artifacts, stack):
            time.sleep(_SECONDS_BETWEEN_TRIES)


def _join_users(artifact: Artifact, claims: ExitStack) -> bool:
    """Take the shared lock, unless its holders have another stamp. The caller has the turn."""
    file = claims.enter_context(artifact.path.with_suffix(".claim").open("a+b", buffering=0))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(file, fcntl.LOCK_SH)
        file.seek(0)
        return file.read() == artifact.stamp.encode()
    try:
        file.truncate(0)
        file.write(artifact.stamp.encode())
    finally:
        fcntl.flock(file, fcntl.LOCK_SH)
    return True
