"""`published.json`, which lists a published draft's files with their SHA-256.

It is what tells specflow's files from the user's, in a folder and on the hub alike.
"""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from specflow.base.files import file_digest

FILE_LIST = "published.json"
_FORMAT_VERSION = 1

Digests = dict[str, str]  # each file's SHA-256, by its path within the folder


def file_list(digests: Digests) -> bytes:
    return f"{json.dumps({'format': _FORMAT_VERSION, 'sha256': digests}, indent=2)}\n".encode()


def write_file_list(folder: Path) -> None:
    digests = {name: file_digest(folder / name) for name in names_in(folder)}
    (folder / FILE_LIST).write_bytes(file_list(digests))


def read_file_list(path: Path | None) -> Digests:
    """The result is empty if there is no such file, or if it is not as `file_list` writes it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(path.read_bytes()) if path else {}
        digests = dict(content["sha256"])
        if content == json.loads(file_list(digests)):
            return digests
    return {}


def names_in(folder: Path) -> list[str]:
    """All that is under a folder, but for the subfolders that only hold other entries."""
    paths = set(folder.rglob("*"))
    return sorted(str(path.relative_to(folder)) for path in paths - {p.parent for p in paths})


def first_edit(
    names: Collection[str], listed: Digests, digest_of: Callable[[str], str | None]
) -> str | None:
    """Say how the files `names` differ from those that were published, or None if they do not."""
    for name in sorted(names):
        if name not in listed and not (name == FILE_LIST and listed):
            return f"holds {name}, which specflow did not publish"
    for name, digest in listed.items():
        if name not in names:
            return f"was edited after it was published: {name} is gone"
        if digest_of(name) != digest:
            return f"was edited after it was published: {name} has changed"
    return None
