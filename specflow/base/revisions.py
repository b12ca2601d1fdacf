"""Resolve a branch or tag of the Hugging Face hub to a commit, and list that commit's files.

Both are kept in `huggingface_hub`'s own cache, which stands in for the hub while that is down.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from specflow.base.caches import cached_for_run
from specflow.base.errors import DEMO_HINT, UserError, first_line

TIMEOUT = 10  # seconds, after which the hub counts as down
_DOCUMENTATION = re.compile(
    r"(.*/)?\.[^/]*|(README|LICEN[CS]E|NOTICE)([-_][\w-]+)?(\.txt)?|[^/]*\.(md|pdf|png|jpe?g|svg)"
)


@cached_for_run
def _outages() -> dict[str, str]:
    """A warning for each repository that the hub did not answer for."""
    return {}


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch(r"[0-9a-f]{40}", revision))


def is_documentation(path: str) -> bool:
    """Return whether a repository's file is only for people, like a README, or is hidden."""
    return bool(_DOCUMENTATION.fullmatch(path))


@cached_for_run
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


@cached_for_run
def resolve_commit(
    name: str, revision: str | None, repo_type: str, content_of: Callable[[str, str], str]
) -> str | None:
    """Return the commit to use for a revision, or None if neither the hub nor its cache knows it.

    The cached commit stays in use while the newest has the same `content_of(name, commit)`, so an
    edited README leaves what has been downloaded usable offline.
    """
    from huggingface_hub import errors, is_offline_mode, resolve_revision

    if is_commit(revision):
        return revision
    newest, cached = _ask_hub(name, revision, repo_type), None
    with suppress(errors.RevisionResolutionError):
        cached = resolve_revision(
            name, repo_type=repo_type, revision=revision, local_files_only=True
        ).resolved
    if isinstance(newest, Exception):
        if is_refusal(newest):
            raise download_error(name, newest, "commit") from newest
        if cached and not is_offline_mode():
            _outages()[name] = (
                f"The hub is down ({first_line(newest)}), so {name} is used as it was last seen "
                f"here, at commit {cached}."
            )
        return cached
    is_still_there = cached == newest or not hub_error(name, cached, repo_type)
    if (
        newest
        and cached
        and is_still_there
        and content_of(name, cached) == content_of(name, newest)
    ):
        return cached
    return resolve_revision(name, repo_type=repo_type, revision=revision).resolved


def outage_warnings() -> list[str]:
    return list(_outages().values())


@cached_for_run
def list_files(name: str, commit: str, repo_type: str) -> dict[str, str] | None:
    """Return each file's blob id, or None if the hub is down and the list is not cached."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        tree = get_cached_repo_tree(name, repo_type=repo_type, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        if hub_error(name, commit, repo_type):
            return None
        try:
            with disable_progress_bars():  # this caches the list, and fetches only tiny files
                small_files = [".gitattributes", "README.md", "config.json"]
                snapshot_download(
                    name, repo_type=repo_type, revision=commit, allow_patterns=small_files
                )
            tree = get_cached_repo_tree(name, repo_type=repo_type, revision=commit)
        except Exception as error:  # the HTTP client's errors have no stable base class
            raise download_error(name, error, "list of files") from error
    return {file.path: file.blob_id for file in tree}


def download_error(name: str, error: BaseException, file: str) -> UserError:
    if is_refusal(error):
        return UserError(
            f"'{name}' is not a folder, and the hub refuses it (HTTP {_status(error)}): it is "
            "gated, private or misspelt, lacks that revision, or your token has expired. Run `hf "
            f"auth login` and, if it is gated, ask for access on its page.\n{DEMO_HINT}"
        )
    return UserError(
        f"'{name}' is not a folder, and its {file} could not be fetched from the hub "
        f"({first_line(error)}). Check the network, or give a local folder.\n{DEMO_HINT}"
    )
