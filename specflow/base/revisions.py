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

from specflow.base.errors import DEMO_HINT, UserError, first_line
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
def _ask_hub(name: str, revision: str | None, repo_type: str) -> str | Exception | None:
    """Return the commit that the hub names for a revision, or the error that asking gave."""
    from huggingface_hub import repo_info

    try:
        return repo_info(name, revision=revision, repo_type=repo_type, timeout=TIMEOUT).sha
    except Exception as error:  # the HTTP client's errors have no stable base class
        return error


def hub_error(name: str, revision: str | None, repo_type: str) -> Exception | None:
    """Return why the hub does not answer for a repository, or None if it does.

    Ask this before any other call to the hub, since those have no time limit.
    """
    answer = _ask_hub(name, revision, repo_type)
    return answer if isinstance(answer, Exception) else None


def _status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    if response is None and error and error.__cause__:
        return _status(error.__cause__)
    return getattr(response, "status_code", None)


def is_refusal(error: BaseException | None) -> bool:
    """Whether the hub said no. It is down only if it is silent, busy or has failed."""
    status = _status(error)
    return not (status is None or status in (408, 429) or status >= 500)


def refusal(name: str, error: BaseException) -> UserError:
    return UserError(
        f"'{name}' is not a folder, and the hub refuses it (HTTP {_status(error)}): it is gated, "
        "private or misspelt, lacks that revision, or your token has expired. Run `hf auth login` "
        f"and, if it is gated, ask for access on its page.\n{DEMO_HINT}"
    )


@cache
def newest_commit(name: str, revision: str | None, repo_type: str) -> str | None:
    """Return a revision's latest commit, or while the hub is down the last one seen here."""
    from huggingface_hub import resolve_revision

    answer = _ask_hub(name, revision, repo_type)
    if isinstance(answer, Exception) and is_refusal(answer):
        raise refusal(name, answer) from answer
    confirmed, last_seen = answer if isinstance(answer, str) else None, None
    with suppress(Exception):  # with the hub, this only notes the commit in the hub's cache
        last_seen = resolve_revision(
            name, repo_type=repo_type, revision=revision, local_files_only=not confirmed
        ).resolved
    return confirmed or last_seen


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
    from huggingface_hub import is_offline_mode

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
    error = hub_error(name, revision, repo_type)
    if error and not is_offline_mode():
        pins.warnings.append(
            f"The hub is down ({first_line(error)}), so {name} is used as it was last seen here, "
            f"at commit {commit}."
        )
    # An existing record is replaced only on the hub's word, not on that of a local cache.
    if pins.remember and commit != earlier and not (error and earlier):
        with suppress(OSError):  # a store that is read-only can still be read
            write_json(record, {"name": name, "revision": revision, "commit": commit})
    pins.chosen[record.name] = commit
    return commit
