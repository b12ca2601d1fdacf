"""Resolve a branch or tag of the Hugging Face hub to a commit, and keep a store on that commit.

Cache keys name commits, so a mere edit of a model's README would make every stage run again. A
store therefore stays with the commit that it first resolved, for as long as newer ones change none
of the files that specflow reads.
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
    r"(.*/)?(README|LICEN[CS]E|NOTICE)([-_.][\w.-]+)?|\..*|.*\.(md|pdf|png|jpe?g|gif|svg|webp)",
    re.I,
)


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch(r"[0-9a-f]{40}", revision))


def is_documentation(path: str) -> bool:
    """Return whether a repository's file is only for people, like a README, or is hidden."""
    return bool(_DOCUMENTATION.fullmatch(path))


@cache
def hub_error(name: str, revision: str | None, repo_type: str) -> Exception | None:
    """Return why the hub does not answer for a repository, or None if it does.

    Ask this before any other call to the hub, since those have no time limit.
    """
    from huggingface_hub import repo_info

    try:
        repo_info(name, revision=revision, repo_type=repo_type, timeout=TIMEOUT)
    except Exception as error:  # the HTTP client's errors have no stable base class
        return error
    return None


@cache
def newest_commit(name: str, revision: str | None, repo_type: str) -> str | None:
    """Return a revision's latest commit, or without the hub the last one seen here, if any."""
    from huggingface_hub import errors, resolve_revision

    hub_is_down = hub_error(name, revision, repo_type) is not None
    with suppress(errors.RevisionResolutionError, errors.HFValidationError):
        return resolve_revision(
            name, repo_type=repo_type, revision=revision, local_files_only=hub_is_down
        ).resolved
    return None


@dataclass
class Pins:
    """A store's records of the commits that it uses, as one job sees them."""

    folder: Path  # has a JSON record for each repository and revision
    remember: bool  # whether to write records, which a dry run does not
    warnings: list[str] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)  # in this job, by the record's name


_pins: ContextVar[Pins | None] = ContextVar("pins", default=None)


@contextmanager
def pinned_revisions(store: Path, remember: bool) -> Iterator[Pins]:
    """Until the block ends, make `pinned_commit` follow this store's records."""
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
    """Return the commit that the store used before if `can_keep` accepts it, or else `newest`."""
    if (pins := _pins.get()) is None:
        return newest
    record = pins.folder / f"{digest([repo_type, name, revision])[:20]}.json"
    if record.name in pins.chosen:
        return pins.chosen[record.name]
    earlier = None
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged record counts as none
        recorded = read_json(record)["commit"]
        earlier = recorded if is_commit(recorded) else None
    keeps_earlier = earlier and (earlier == newest or can_keep(earlier))
    commit = earlier if keeps_earlier else newest
    if commit is None:
        return None
    if earlier and commit != earlier:
        pins.warnings.append(
            f"{name} is now at commit {commit}, with other files than when this store last used "
            f"it, so its stages run again. To go on as before, set its revision to {earlier}."
        )
    # An existing record is replaced only on the hub's word, not on that of a local cache.
    hub_answered = hub_error(name, revision, repo_type) is None
    if pins.remember and commit != earlier and (hub_answered or not earlier):
        with suppress(OSError):  # a store that is read-only can still be read
            write_json(record, {"name": name, "revision": revision, "commit": commit})
    pins.chosen[record.name] = commit
    return commit
