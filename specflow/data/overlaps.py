"""Finds the rows that repeat or extend one another, by the keys of `same_prompt.py`."""

import sqlite3
from collections.abc import Iterator
from typing import Any

from specflow.base.files import digest
from specflow.chat.messages import Chat
from specflow.data.same_prompt import dialogue_keys, first_question, request_keys

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (offset INTEGER PRIMARY KEY, key, dialogue, question_rank, own_rank);
    -- What came earlier in the rows that end in `key`: request keys, and dialogue keys.
    CREATE TABLE earlier (hash, key);
"""
_GROUP = """
    CREATE INDEX by_hash ON earlier (hash);  -- one sort at the end beats inserting at random places
    CREATE TABLE kept (offset INTEGER PRIMARY KEY, key, question_rank, own_rank);
    INSERT INTO kept SELECT offset, key, question_rank, own_rank FROM rows
        WHERE NOT EXISTS (SELECT 1 FROM earlier WHERE hash = rows.key)
        AND NOT EXISTS (SELECT 1 FROM earlier WHERE hash = rows.dialogue);
    CREATE TABLE conversations (key PRIMARY KEY, offset, question_rank, own_rank) WITHOUT ROWID;
    INSERT INTO conversations SELECT key, min(offset), question_rank, own_rank FROM kept
        GROUP BY key;
    CREATE INDEX by_question ON conversations (question_rank);  -- or ranking takes quadratic time
"""
_RANKED = """
    SELECT offset FROM conversations JOIN (
        SELECT question_rank, count(*) AS askers FROM conversations GROUP BY question_rank
    ) USING (question_rank)
    ORDER BY CASE askers WHEN 1 THEN question_rank ELSE own_rank END
"""
_FIRST_OFFSETS = """
    SELECT conversations.offset FROM rows
    LEFT JOIN kept USING (offset) LEFT JOIN conversations ON conversations.key = kept.key
    ORDER BY rows.offset
"""
_IS_SHARED = "SELECT 1 FROM earlier JOIN conversations USING (key) WHERE hash = ? AND key != ?"


class ConversationIndex:
    """Groups rows into conversations. A row is known by its offset in the caller's file.

    Call `add` for every row, then `group` once, then anything else. The index is a temporary SQLite
    file of hashes, so memory does not grow with the rows.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add(self, offset: int, chat: Chat) -> None:
        *earlier_requests, key = (request.whole for request in request_keys(chat).values())
        dialogue, earlier_dialogues = dialogue_keys(chat)
        row = (offset, key, dialogue, self._rank(first_question(chat)), self._rank(key.hex()))
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", row)
        self._database.executemany(
            "INSERT INTO earlier VALUES (?, ?)",
            ((earlier, key) for earlier in earlier_requests + earlier_dialogues),
        )

    def _rank(self, value: Any) -> str:
        return digest([self._seed, value])[:24]

    def group(self) -> int:
        """Find the conversations, and return how many there are."""
        self._database.executescript(_GROUP)
        return self._count("SELECT count(*) FROM conversations")

    def distinct_rows(self) -> int:
        return self._count("SELECT count(DISTINCT key) FROM rows")

    def _count(self, query: str) -> int:
        return int(self._database.execute(query).fetchone()[0])

    def ranked(self) -> Iterator[int]:
        """Yield each conversation's first row, in a random order that the rows' does not affect.

        The rank is a seeded hash of the first question or, if others ask that too, of all of it.
        """
        return (offset for (offset,) in self._database.execute(_RANKED))

    def first_rows(self) -> Iterator[int | None]:
        """Yield for each row the first that ends in the same request, or None if one extends it."""
        return (offset for (offset,) in self._database.execute(_FIRST_OFFSETS))

    def shared_turns(self, chat: Chat) -> int:
        """Count the chat's requests that another conversation has too. The last is never one."""
        *earlier_requests, key = (request.whole for request in request_keys(chat).values())
        return sum(
            bool(self._database.execute(_IS_SHARED, (request, key)).fetchone())
            for request in earlier_requests
        )
