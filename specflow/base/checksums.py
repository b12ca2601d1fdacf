"""Notice that a stored file has changed since it was written, even if its size has not."""

from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from specflow.base.files import atomic, file_size

# Reading terabytes of hidden states on every run would take hours. In a folder that is larger than
# this, each file therefore has a second checksum, of its header, for a quick check.
MAX_FOLDER_BYTES = 8_000_000_000
HEADER_BYTES = 64 << 10
_BLOCK_BYTES = 4 << 20
_READERS = 8  # threads, since one alone does not keep a fast disk busy


def checksum(path: Path, length: int) -> str:
    """Return the checksum of a file's first `length` bytes, as "LENGTH:HASH"."""
    hasher = xxh3_64()
    with path.open("rb") as file:
        for start in range(0, length, _BLOCK_BYTES):
            hasher.update(file.read(min(_BLOCK_BYTES, length - start)))
    return f"{length}:{hasher.hexdigest()}"


def describe_files(folder: Path, leave_out: Collection[str] = ()) -> dict[str, Any]:
    """Return the sizes ("files") and the checksums of the files under a folder, by name."""
    names = (str(file.relative_to(folder)) for file in sorted(folder.rglob("*")) if file.is_file())
    sizes = {name: (folder / name).stat().st_size for name in names if name not in leave_out}
    bytes_by_folder: Counter[Path] = Counter()
    for name, size in sizes.items():
        bytes_by_folder[Path(name).parent] += size
    with ThreadPoolExecutor(_READERS) as pool:
        checksums = list(pool.map(checksum, [folder / name for name in sizes], sizes.values()))
    headers = {
        name: checksum(folder / name, min(size, HEADER_BYTES))
        for name, size in sizes.items()
        if bytes_by_folder[Path(name).parent] > MAX_FOLDER_BYTES
    }
    description = {"files": sizes, "checksums": dict(zip(sizes, checksums, strict=True))}
    return description | {"header_checksums": headers} if headers else description


def changed_files(
    folder: Path, description: dict[str, Any], skip: Collection[str] = (), quick: bool = False
) -> list[str]:
    """Return the files that differ from what `describe_files` gave, or are gone.

    `skip` names entries of the folder that are not looked at. With `quick`, only the headers of a
    huge folder's files are read. A file may have only its size.
    """
    sizes, checksums = description.get("files", {}), description.get("checksums", {})
    if quick:
        checksums = checksums | description.get("header_checksums", {})

    def is_whole(name: str) -> bool:
        if file_size(folder / name) != sizes[name]:
            return False
        recorded = checksums.get(name)
        return not recorded or recorded == checksum(folder / name, int(recorded.partition(":")[0]))

    names = [name for name in sizes if name.partition("/")[0] not in skip]
    with ThreadPoolExecutor(_READERS) as pool:
        are_whole = list(pool.map(is_whole, names))
    return [name for name, whole in zip(names, are_whole, strict=True) if not whole]


def checksum_file(path: Path) -> Path:
    """Return the hidden file that holds the checksum of a file which no manifest lists."""
    return path.with_name(f".{path.name}.checksum")


@contextmanager
def with_checksum(path: Path) -> Iterator[Path]:
    """Record the checksum of the file that the block writes, for `is_intact`."""
    checksum_file(path).unlink(missing_ok=True)  # a kill must not leave it beside a newer file
    yield path
    with atomic(checksum_file(path)) as temporary:
        temporary.write_text(checksum(path, path.stat().st_size))


def is_intact(path: Path) -> bool:
    """Return whether a file exists and matches its checksum, if one was recorded."""
    try:
        recorded = checksum_file(path).read_bytes()
    except FileNotFoundError:
        return path.is_file()
    return path.is_file() and recorded == checksum(path, path.stat().st_size).encode()
