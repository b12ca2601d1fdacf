"""Keeps rows on disk while they are joined or grouped, so that memory does not grow with a log."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any


class ScratchTable:
    """Lists of values by key, in a temporary SQLite file that is deleted when it is closed."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # no name: a temporary file
        self._database.execute("CREATE TABLE entries (key BLOB, value BLOB)")
        self._database.execute("CREATE INDEX by_key ON entries (key)")

    def add(self, key: str, value: Any) -> None:
        entry = (key.encode(errors="surrogatepass"), pickle.dumps(value))
        self._database.execute("INSERT INTO entries VALUES (?, ?)", entry)

    def get(self, key: str, limit: int) -> list[Any]:
        """Return a key's first values, in the order in which they were added."""
        query = "SELECT value FROM entries WHERE key = ? ORDER BY rowid LIMIT ?"
        found = self._database.execute(query, (key.encode(errors="surrogatepass"), limit))
        return [pickle.loads(value) for (value,) in found]

    def distinct_keys(self) -> Iterator[str]:
        """Yield the keys in the order of their first values."""
        query = "SELECT key FROM entries GROUP BY key ORDER BY MIN(rowid)"
        for (key,) in self._database.execute(query):
            yield key.decode(errors="surrogatepass")

    def close(self) -> None:
        self._database.close()
