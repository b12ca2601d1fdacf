"""Let a command with `force=` that was interrupted go on, instead of starting over.

A force is named after the invocation that began it. KEY.forcing lists the jobs that work under that
name, and says which of them have come to their end.
"""

from collections.abc import Iterable
from contextlib import suppress

from filelock import FileLock
from pydantic import BaseModel

from specflow.base.files import digest, write_json
from specflow.flow.store import Artifact


class _Progress(BaseModel):
    force: str = ""
    invocation: str = ""  # the latest that worked under this force
    has_ended: dict[str, bool] = {}  # by `job_name`, for that invocation's jobs


def job_name(overrides: Iterable[str]) -> str:
    """Name a job by its overrides, so that it is the same job with `force=` and without."""
    return digest(sorted(word for word in overrides if not word.lstrip("+").startswith("force=")))


def force_to_continue(artifact: Artifact, invocation: str, job: str) -> str | None:
    """Return the name of an earlier force of this key, if the job should carry that on."""
    progress = _read(artifact)
    if not progress.force or progress.force != artifact.last_force():
        return None
    if progress.invocation == invocation:  # another job of this sweep has decided
        return progress.force
    is_unfinished = not all(progress.has_ended.values())
    # The stage's own attempt is resumed by any job, since a resumed run may have other devices.
    if is_unfinished and (job in progress.has_ended or artifact.partial.exists()):
        return progress.force
    return None


def begin_force(artifact: Artifact, force: str, invocation: str, job: str) -> None:
    with _lock(artifact):
        progress = _read(artifact)
        if (progress.force, progress.invocation) != (force, invocation):
            progress = _Progress(force=force, invocation=invocation)
        progress.has_ended[job] = False
        write_json(artifact.path.with_suffix(".forcing"), progress.model_dump())
        artifact.record_force(force)


def end_force(artifact: Artifact, job: str) -> None:
    """Note that a job has nothing left to resume, so that its next `force=` starts afresh."""
    if job not in _read(artifact).has_ended:
        return
    with suppress(OSError), _lock(artifact):
        progress = _read(artifact)
        progress.has_ended[job] = True
        write_json(artifact.path.with_suffix(".forcing"), progress.model_dump())


def _read(artifact: Artifact) -> _Progress:
    try:
        return _Progress.model_validate_json(artifact.path.with_suffix(".forcing").read_bytes())
    except (FileNotFoundError, ValueError):
        return _Progress()


def _lock(artifact: Artifact) -> FileLock:
    # Not the key's own lock, which is held for as long as the stage runs.
    return FileLock(artifact.path.with_suffix(".forcing-lock"))
