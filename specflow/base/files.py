"""Write files so that they are either whole or absent, and hash data and files for cache keys."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError

TEMPORARY = ".tmp"  # the suffix of a file that is still being written
_MIN_BYTES_TO_CACHE = 32 << 20  # smaller files are quicker to hash than to look up


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` once it is written and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's content is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) + "\n"


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def read_jsonl(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def copy_file(source: Path, destination: Path) -> None:
    with atomic(destination) as temporary:
        shutil.copyfile(source, temporary)


def link_file(source: Path, destination: Path) -> None:
    """Make a hard link, which takes no space and outlives its source, or failing that a copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        copy_file(source, destination)


def file_size(path: Path) -> int | None:
    """Return a file's size in bytes, or None if it does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def digest(value: Any) -> str:
    """Hash plain data. The order of a mapping's keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Hash a file's content. A large file's hash is cached on disk until the file changes."""
    return file_digests([path.resolve()])[0]


def file_digests(paths: list[Path]) -> list[str]:
    """Hash many files, given without links. Their hashes are cached as one large file's is."""
    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) <= _MIN_BYTES_TO_CACHE:
        return list(map(_hash_file, paths))
    versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return list(remembered([paths, versions], lambda: list(map(_hash_file, paths))))


def remembered(key: Any, compute: Callable[[], Any]) -> Any:
    """Return JSON data from the user's cache, where it is computed once for each key."""
    cache_file = user_cache() / "digests" / digest(key)
    with suppress(OSError, ValueError):
        return read_json(cache_file)
    value = compute()
    with suppress(OSError):
        write_json(cache_file, value)
    return value


def content_digest(path: Path) -> str:
    """Hash a file, or all the files under a folder except hidden ones."""
    if path.is_file():
        return file_digest(path)
    if not path.is_dir():
        raise UserError(f"'{path}' does not exist. Check the path, which starts at {Path.cwd()}.")
    return digest({str(file.relative_to(path)): file_digest(file) for file in _files_under(path)})


def _files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the visible files, also through links to folders, unless those lead back up."""
    ancestors |= {folder.resolve()}
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in ancestors:
            yield from _files_under(entry, ancestors)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def user_cache() -> Path:
    """Return specflow's folder in the user's cache, which all stores share."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specflow"


def free_bytes(path: Path) -> int:
    """Return the free space on the disk that holds, or would hold, `path`."""
    return shutil.disk_usage(nearest_existing(path)).free


def check_disk(what: str, needed_bytes: float, path: Path, fix: str) -> None:
    """Raise `UserError` if `what` needs more space than is free at `path`."""
    if needed_bytes > free_bytes(path):
        raise UserError(disk_shortage(what, needed_bytes, path, free_bytes(path), fix))


def disk_shortage(what: str, needed_bytes: float, place: object, free: float, fix: str) -> str:
    return (
        f"{what} needs about {human_size(needed_bytes)} of disk, and {place} has "
        f"{human_size(free)} free. {fix}"
    )


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest parent that does."""
    path = path.absolute()
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def human_size(size: float) -> str:
    """Format a number of bytes with three digits, as in "1.25 GB". Units are decimal."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
