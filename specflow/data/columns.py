"""Finds a cell in a row by its column's name, or by a dotted path such as `request.messages`."""

import re
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import lru_cache
from typing import Any

from specflow.base.quotes import quote_key
from specflow.data.values import RowError, is_blank, parse_if_text

_OBJECT_START = re.compile(r"""\s*(\[\s*)*\{\s*["'}]""")
# Columns, or keys of a message, that hold media beside the text.
_MEDIA_KEYS = {
    f"{kind}{suffix}"
    for kind in ("image", "img", "audio", "video")
    for suffix in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_1")
}


def is_media_key(name: object) -> bool:
    return str(name).strip().lower() in _MEDIA_KEYS


def is_image_key(name: object) -> bool:
    """`image_1` is one of several columns, to which the text refers in a way of its own."""
    key = str(name).strip().lower()
    return key in _MEDIA_KEYS and key.startswith(("image", "img")) and not key.endswith("_1")


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Normalise a column's name, so that letter case and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


@lru_cache(maxsize=4096)
def bare_key(name: str) -> str:
    """Normalise a key further, so that `requestBody` is `request_body`."""
    return column_key(name).replace("_", "")


@lru_cache
def bare_keys(names: str) -> frozenset[str]:
    """Return the `bare_key` of each of these words."""
    return frozenset(map(bare_key, names.split()))


def key_name(key: str) -> str:
    """Write a key for a bad row's reason, so that a plain name is not hidden as a value is."""
    return quote_key(key).strip("'")


def check_keys(fields: dict[str, Any], known: Set[str], label: str) -> None:
    """Refuse an unknown key that could hold text. `known` has `bare_key`s."""
    for key, value in fields.items():
        if bare_key(key) in known or isinstance(value, int | float):
            continue
        if not is_blank(value) and value != {}:
            raise RowError(f"{label} has the unknown key {key_name(key)}")


def path_parts(path: str) -> list[str]:
    """Split `choices[0].message` or `choices.0.message` into normalised keys."""
    return re.sub(r"\[(\d+)\]", r".\1", column_key(path)).split(".")


def starts_like_object(value: Any) -> bool:
    """Tell whether this is text that opens an object, or a list of objects."""
    return isinstance(value, str) and bool(_OBJECT_START.match(value))


def unpacked(value: Any) -> Any:
    """Parse objects that are kept as text. Any other value is returned as it is."""
    if starts_like_object(value):
        with suppress(RowError):
            return parse_if_text(value, "a cell")
    return value


def filled_cells(row: Any) -> dict[str, Any]:
    """Return an object's cells that are not blank, by normalised key. Other values have none."""
    if not isinstance(row, dict):
        return {}
    return {column_key(str(name)): cell for name, cell in row.items() if not is_blank(cell)}


def nested(row: dict[str, Any]) -> dict[str, Any]:
    """Nest again what a table has flattened into columns such as `request.messages`."""
    flattened = [name for name in row if "." in str(name)]
    cells = dict(row) if flattened else row
    for name in flattened:
        outer, _, inner = name.partition(".")
        parent = {} if is_blank(cells.get(outer)) else cells[outer]
        if isinstance(parent, dict):
            cell = cells.pop(name)
            cells[outer] = parent if is_blank(cell) else parent | {inner: cell}
    return cells


def bare_cells(row: Any) -> dict[str, Any]:
    """Return an object's `nested` cells by `bare_key`, without those that stand for nothing."""
    if not isinstance(row, dict):
        return {}
    return {
        bare_key(str(name)): cell
        for name, cell in nested(row).items()
        if not is_blank(cell) and cell not in ({}, "null", "{}", "[]")
    }


def cell_at(row: Any, path: str) -> Any:
    """Return the value at a path, or None. A column whose own name has dots comes first."""
    parts = path_parts(path)
    value = row
    while parts and value is not None:
        value = unpacked(value)
        if isinstance(value, list):
            cells = {str(index): item for index, item in enumerate(value)}
        else:
            cells = {".".join(path_parts(key)): cell for key, cell in filled_cells(value).items()}
        length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in cells), 1)
        value, parts = cells.get(".".join(parts[:length])), parts[length:]
    return value


def has_path(columns: Iterable[str], path: str) -> bool:
    """Tell whether a row has a path. Of columns without cells, only the start can be checked."""
    keys = {column_key(column) for column in columns}
    if column_key(path) in keys:
        return True
    if isinstance(columns, dict):
        return cell_at(columns, path) is not None
    return any(column_key(path).startswith((f"{key}.", f"{key}[")) for key in keys)


def column_paths(row: dict[str, Any], depth: int = 3) -> dict[str, Any]:
    """Return a row's cells, and those of the objects in it, by their dotted paths."""
    paths = {}
    for name, cell in row.items():
        paths[name] = cell
        if depth > 1 and isinstance(inner := unpacked(cell), dict):
            for path, value in column_paths(inner, depth - 1).items():
                paths[f"{name}.{path}"] = value
    return paths
