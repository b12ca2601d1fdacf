"""Compute a stage again without touching its earlier result.

The new result goes under the next key of a chain: KEY, its successor, the successor of that, and
so on. Every run takes the last one, and later stages get new keys from it. A successor's file
KEY.forced lists the jobs that asked for it, so that an interrupted one goes on where it stopped.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from specflow.base.files import digest, write_json
from specflow.flow.store import KEY_LENGTH, Artifact


class _Record(BaseModel):
    invocation: str = ""  # the latest that asked for this key
    has_ended: dict[str, bool] = {}  # for each of that invocation's jobs


def successor(artifact: Artifact) -> Artifact:
    return replace(artifact, key=digest([artifact.key, "again"])[:KEY_LENGTH], is_successor=True)


def latest(artifact: Artifact) -> Artifact:
    """Return the last of the chain that begins with this artifact."""
    later = successor(artifact)
    traces = [record_file(later), later.path, later.partial]
    return latest(later) if any(trace.exists() for trace in traces) else artifact


def record_file(artifact: Artifact) -> Path:
    return artifact.path.with_suffix(".forced")


@dataclass(frozen=True)
class Forcer:
    """A job, as the records of forced keys know it."""

    invocation: str = ""  # names the command line, so a sweep's jobs force a stage only once
    job: str = ""

    def has_asked_for(self, artifact: Artifact) -> bool:
        return record_file(artifact).exists() and _read(artifact).invocation == self.invocation

    def should_continue(self, artifact: Artifact) -> bool:
        """Return whether an earlier command forced this key, and left work for this job."""
        has_ended = _read(artifact).has_ended
        # The stage's own attempt is resumed by any job, since a resumed run may have other devices.
        return not all(has_ended.values()) and (self.job in has_ended or artifact.partial.exists())

    def begin(self, artifact: Artifact) -> None:
        with _lock(artifact):
            others = _read(artifact).has_ended if self.has_asked_for(artifact) else {}
            record = _Record(invocation=self.invocation, has_ended=others | {self.job: False})
            write_json(record_file(artifact), record.model_dump())

    def end(self, artifact: Artifact) -> None:
        """Note that the job has nothing left to resume, so that its next `force=` starts afresh."""
        if self.job not in _read(artifact).has_ended:
            return
        with suppress(OSError), _lock(artifact):
            record = _read(artifact)
            record.has_ended[self.job] = True
            write_json(record_file(artifact), record.model_dump())


def _read(artifact: Artifact) -> _Record:
    try:
        return _Record.model_validate_json(record_file(artifact).read_bytes())
    except (FileNotFoundError, ValueError):
        return _Record()


def _lock(artifact: Artifact) -> FileLock:
    # Not the key's own lock, which is held for as long as the stage runs.
    return FileLock(artifact.store / ".forced.lock")
