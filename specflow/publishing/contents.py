"""What a published folder holds: copies from the store, the target's licence, and a list of both.

The list, `published.json`, has each file's SHA-256. It is what tells specflow's files from the
user's, in a folder and on the hub alike.
"""

import json
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from specflow.base.checksums import checksum
from specflow.base.errors import UserError
from specflow.base.files import file_digest
from specflow.base.hub import FILE_LIST
from specflow.flow.manifest import read_manifest
from specflow.target.config import Target
from specflow.target.model_files import companion_names, weight_names

_FORMAT_VERSION = 1
UNKNOWN_LICENSE = "unknown"  # the hub's own word
LICENSE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md")

Digests = dict[str, str]  # each file's SHA-256, by its path within the folder


def copy_export(exported: Path, destination: Path) -> None:
    """Copy the files that `convert` wrote into one of its subfolders, and no later ones."""
    names = {
        name.removeprefix(f"{exported.name}/"): recorded
        for name, recorded in _recorded(exported).items()
        if name.startswith(f"{exported.name}/")
    }
    _copy_checked(exported, destination, names)


def copy_merged(merged: Path, destination: Path) -> None:
    recorded, names = _recorded(merged), [*weight_names(merged), *companion_names(merged)]
    _copy_checked(merged, destination, {name: recorded.get(name) for name in names})


def _recorded(subfolder: Path) -> dict[str, str | None]:
    return dict((read_manifest(subfolder.parent) or {}).get("checksums", {}))


def _copy_checked(source: Path, destination: Path, checksums: dict[str, str | None]) -> None:
    """It is the copies that are checked, so an error in writing them is found too."""
    for name, recorded in checksums.items():
        copy = destination / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, copy)
        if checksum(copy, copy.stat().st_size) != recorded:
            raise UserError(
                f"{source / name} does not match a checksum of the whole file in the store. Unpin "
                f"and prune {source.parent.name} with `specflow store`, and run this again."
            )


def target_license(target: Target) -> dict[str, str]:
    """The licence fields of the target's model card."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    card = target.repository().file("README.md")
    try:
        fields = (card and metadata_load(card)) or {}
    except (ValueError, YAMLError):
        fields = {}
    found = {name: fields[name] for name in ("license", "license_name") if fields.get(name)}
    link = str(fields.get("license_link"))
    if link in license_files(target) or re.fullmatch(r"https?://[^\s@?]+", link):
        found["license_link"] = link
    return {"license": UNKNOWN_LICENSE} | found


def license_files(target: Target) -> dict[str, Path]:
    """The target's terms, which go with a draft because that holds some of the target's weights."""
    files = {name: target.repository().file(name) for name in LICENSE_FILES}
    return {name: file for name, file in files.items() if file}


def file_list(digests: Digests) -> bytes:
    return f"{json.dumps({'format': _FORMAT_VERSION, 'sha256': digests}, indent=2)}\n".encode()


def write_file_list(folder: Path) -> Digests:
    digests = {name: file_digest(folder / name) for name in names_in(folder)}
    (folder / FILE_LIST).write_bytes(file_list(digests))
    return digests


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
