"""Finds the rows that repeat or extend one another, by the keys of `same_prompt.py`."""

import sqlite3
from collections.abc import Iterator
from typing import Any

from specflow.base.files import digest
from specflow.chat.messages import Chat
from specflow.data.same_prompt import dialogue_keys, first_question, request_keys

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (
        offset INTEGER PRIMARY KEY, key, settings, dialogue, question_rank, own_rank
    );
    -- What came earlier in the rows that end in `key`: request keys, and dialogue keys.
    CREATE TABLE earlier (hash, settings, key);
"""
# Every look-up has an index, or it would take quadratic time. They are made here, since one sort at
# the end beats inserting at random places.
_GROUP = """
    CREATE INDEX by_hash ON earlier (hash, settings);
    -- The rows that no other with the same settings extends. One with other settings may.
    CREATE TABLE kept (
        offset INTEGER PRIMARY KEY, key, settings, question_rank, own_rank, extended
    );
    INSERT INTO kept SELECT offset, key, settings, question_rank, own_rank,
        EXISTS (SELECT 1 FROM earlier WHERE hash IN (rows.key, rows.dialogue))
        FROM rows WHERE NOT EXISTS (
            SELECT 1 FROM earlier
            WHERE hash IN (rows.key, rows.dialogue) AND settings = rows.settings
        );
    -- For each last request and each of its settings, the first row.
    CREATE TABLE variants (key, settings, offset, PRIMARY KEY (key, settings)) WITHOUT ROWID;
    INSERT INTO variants SELECT key, settings, min(offset) FROM kept GROUP BY key, settings;
    CREATE TABLE conversations (key PRIMARY KEY, question_rank, own_rank, extended) WITHOUT ROWID;
    INSERT INTO conversations SELECT key, question_rank, own_rank, max(extended) FROM kept
        GROUP BY key;
    CREATE INDEX by_question ON conversations (question_rank);
    -- Every request of every conversation, once.
    CREATE TABLE requests (hash, key, PRIMARY KEY (hash, key)) WITHOUT ROWID;
    INSERT INTO requests SELECT hash, key FROM earlier WHERE key IN (SELECT key FROM conversations)
        UNION SELECT key, key FROM conversations;
"""
_RANKED = """
    SELECT key FROM conversations JOIN (
        SELECT question_rank, count(*) AS askers FROM conversations GROUP BY question_rank
    ) USING (question_rank)
    WHERE NOT extended
    ORDER BY CASE askers WHEN 1 THEN question_rank ELSE own_rank END
"""
_VARIANTS = "SELECT offset FROM variants WHERE key = ? ORDER BY settings"
_FIRST_OFFSETS = """
    SELECT variants.offset FROM rows LEFT JOIN kept USING (offset)
    LEFT JOIN variants ON variants.key = kept.key AND variants.settings = kept.settings
    ORDER BY rows.offset
"""
_IS_SHARED = "SELECT 1 FROM requests WHERE hash = ? AND key != ? LIMIT 1"


class ConversationIndex:
    """Groups rows into conversations. A row is known by its offset in the caller's file.

    A conversation has a variant for each set of sampling settings and template options that its
    last request was made with.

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
        has_settings = chat.sampling or chat.template_options
        settings = digest([chat.sampling, chat.template_options])[:24] if has_settings else ""
        ranks = (self._rank(first_question(chat)), self._rank(key.hex()))
        row = (offset, key, settings, dialogue, *ranks)
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", row)
        self._database.executemany(
            "INSERT INTO earlier VALUES (?, ?, ?)",
            ((earlier, settings, key) for earlier in earlier_requests + earlier_dialogues),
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

    def ranked(self) -> Iterator[list[int]]:
        """Yield the first rows of each conversation's variants, unless a longer one extends it.

        The order is random, and the rows' does not affect it. The rank is a seeded hash of the
        first question or, if others ask that too, of the whole conversation.
        """
        for (key,) in self._database.execute(_RANKED):
            yield [offset for (offset,) in self._database.execute(_VARIANTS, (key,))]

    def first_rows(self) -> Iterator[int | None]:
        """Yield for each row the first of its variant, or None if another row extends it."""
        return (offset for (offset,) in self._database.execute(_FIRST_OFFSETS))

    def shared_turns(self, chat: Chat) -> int:
        """Count the chat's requests that another conversation has too. The last is never one."""
        *earlier_requests, key = (request.whole for request in request_keys(chat).values())
        return sum(
            bool(self._database.execute(_IS_SHARED, (request, key)).fetchone())
            for request in earlier_requests
        )
