"""Files that are whole or absent, and digests of their content."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError

TEMPORARY = ".tmp"
_REMEMBER_ABOVE = 32 << 20  # bytes; smaller files are quicker to hash than to look up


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
    """A hard link, which takes no space and outlives its source. Across file systems, a copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        copy_file(source, destination)


def file_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def digest(value: Any) -> str:
    """A digest of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """A digest of a file's content. A large file is read again only after it changes."""
    stat = path.stat()
    if stat.st_size <= _REMEMBER_ABOVE:
        return _read_digest(path)
    name = digest([path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    memo = user_cache() / "digests" / name
    with suppress(OSError, ValueError):
        return str(read_json(memo))
    result = _read_digest(path)
    with suppress(OSError):
        write_json(memo, result)
    return result


def content_digest(path: Path) -> str:
    """A digest of a file, or of the visible files under a folder."""
    if path.is_file():
        return file_digest(path)
    if not path.is_dir():
        raise UserError(f"'{path}' does not exist. Check the path, which starts at {Path.cwd()}.")
    names = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    return digest({str(name): file_digest(path / name) for name in visible})


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specflow"


def free_bytes(path: Path) -> int:
    """Free space on the disk that holds, or would hold, `path`."""
    path = path.absolute()
    return shutil.disk_usage(next(part for part in (path, *path.parents) if part.exists())).free


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
