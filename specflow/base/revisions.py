"""The commit that a branch or tag of the Hugging Face hub stands for, in a store.

Keys name commits. So a store stays with the commit that it first resolved, for as long as newer
ones change none of the files that specflow reads.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from specflow.base.files import digest, read_json, write_json

TIMEOUT = 10  # seconds, after which the hub counts as down
_DOCUMENTATION = re.compile(
    r"(.*/)?(README|LICEN[CS]E|NOTICE)(\.\w+)?|\..*|.*\.(md|pdf|png|jpe?g|gif|svg|webp)", re.I
)


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch(r"[0-9a-f]{40}", revision))


def is_documentation(path: str) -> bool:
    return bool(_DOCUMENTATION.fullmatch(path))


@cache
def hub_error(name: str, revision: str | None, repo_type: str) -> Exception | None:
    """Why the hub does not answer for a repository. Its other calls have no time limit."""
    from huggingface_hub import repo_info

    try:
        repo_info(name, revision=revision, repo_type=repo_type, timeout=TIMEOUT)
    except Exception as error:  # the HTTP client's errors have no stable base class
        return error
    return None


@cache
def newest_commit(name: str, revision: str | None, repo_type: str) -> str | None:
    """Without the hub, the one that this machine last saw, if any."""
    from huggingface_hub import errors, resolve_revision

    down = hub_error(name, revision, repo_type) is not None
    with suppress(errors.RevisionResolutionError, errors.HFValidationError):
        return resolve_revision(
            name, repo_type=repo_type, revision=revision, local_files_only=down
        ).resolved
    return None


@dataclass
class Pins:
    folder: Path
    remember: bool
    warnings: list[str] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)  # in this job, by the record's name


_pins: ContextVar[Pins | None] = ContextVar("pins", default=None)


@contextmanager
def pinned_revisions(store: Path, remember: bool) -> Iterator[Pins]:
    """Inside, `pinned_commit` follows this store's records and, if `remember`, adds to them."""
    pins = Pins(store / ".revisions", remember)
    token = _pins.set(pins)
    try:
        yield pins
    finally:
        _pins.reset(token)


def pinned_commit(
    name: str,
    revision: str | None,
    repo_type: str,
    newest: str | None,
    can_keep: Callable[[str], bool],
) -> str | None:
    """The store's commit if `can_keep` says that it still serves, and otherwise `newest`."""
    if (pins := _pins.get()) is None:
        return newest
    record = pins.folder / f"{digest([repo_type, name, revision])[:20]}.json"
    if record.name in pins.chosen:
        return pins.chosen[record.name]
    earlier = None
    with suppress(OSError, ValueError, KeyError):
        earlier = read_json(record)["commit"]
    commit = earlier if earlier and (earlier == newest or can_keep(earlier)) else newest
    if commit is None:
        return None
    if earlier and commit != earlier:
        pins.warnings.append(
            f"{name} is now at commit {commit}, with other files than when this store last used "
            f"it, so its stages run again. To go on as before, set its revision to {earlier}."
        )
    hub_answered = hub_error(name, revision, repo_type) is None
    if pins.remember and commit != earlier and (hub_answered or not earlier):
        with suppress(OSError):  # a store that is read-only can still be read
            write_json(record, {"name": name, "revision": revision, "commit": commit})
    pins.chosen[record.name] = commit
    return commit
