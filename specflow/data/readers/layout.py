"""Decides which of a row's columns holds the prompt, the messages, the response and so on.

A "column" is a name in the user's data. A "field" is what specflow takes that column for.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

from specflow.base.errors import UserError, suggest
from specflow.data.chat import Chat
from specflow.data.readers.conversations import chat_from_fields, is_message_list
from specflow.data.readers.messages import REASONING_KEYS
from specflow.data.readers.values import RowError, is_blank, to_json_data

RowFormat = Literal["auto", "messages", "sharegpt", "alpaca", "prompt", "turns", "text"]

# Each field, and the columns that it is looked for in. The first filled one wins.
_USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "turns": ("turns",),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "prompts"),
    "input": ("input", "inputs", "context"),
    "response": (
        *("response", "output", "completion", "answer", "assistant", "reply", "solution"),
        *("chosen", "target", "targets"),
    ),
    "reasoning": REASONING_KEYS,
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "category": ("category",),
    "grammar": ("grammar", "json_schema", "response_format"),
}
# The fields that can carry the user's words, in each format.
_PROMPT_FIELDS = {
    "auto": ("messages", "turns", "prompt", "input"),
    "messages": ("messages",),
    "sharegpt": ("messages",),
    "alpaca": ("prompt", "input"),
    "prompt": ("prompt", "input"),
    "turns": ("turns",),
    "text": ("prompt",),
}
# Columns that stand for a field only in a row that has no other column with the user's words.
_FALLBACK_COLUMNS = {"text": "prompt", "chosen": "messages"}


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Normalise a column's name, so that letter case and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


class Layout:
    """Reads rows by the usual column names, or by those that the user has mapped.

    `format` and `columns` are the settings `data.format` and `data.columns`.
    """

    def __init__(self, format: RowFormat, columns: dict[str, str]) -> None:
        for field in columns:
            if field not in _USUAL_COLUMNS:
                hint = suggest(field, _USUAL_COLUMNS)
                raise UserError(f"data.columns has no field '{field}'. {hint}")
        self.format = format
        self.mapped_columns = columns
        mapped_keys = {column_key(column) for column in columns.values()}

        # Once the user has said where the prompt is, it is not looked for anywhere else.
        prompt_fields = list(_PROMPT_FIELDS[format])
        mapped_prompt_fields = [
            field for field in prompt_fields if field in columns and field != "input"
        ]
        if "prompt" in mapped_prompt_fields:
            prompt_fields = [*mapped_prompt_fields, "input"]
        elif mapped_prompt_fields:
            prompt_fields = mapped_prompt_fields

        self._columns_by_field: dict[str, list[str]] = {}
        for field, usual_keys in _USUAL_COLUMNS.items():
            if field in _PROMPT_FIELDS["auto"] and field not in prompt_fields:
                continue
            if field in columns:
                keys = [column_key(columns[field])]
            else:
                keys = [key for key in usual_keys if key not in mapped_keys]
            self._columns_by_field[field] = keys
        if format == "sharegpt" and "messages" not in columns:
            # Some data sets have both forms. Try `conversations` before `messages`.
            self._columns_by_field["messages"].sort(key=lambda key: key == "messages")

        self._prompt_columns = {
            key
            for field in mapped_prompt_fields or prompt_fields
            for key in self._columns_by_field[field]
        }
        if "context" not in mapped_keys:  # it adds to a prompt, and is not one by itself
            self._prompt_columns.discard("context")
        self._fallback_columns = {
            key: field
            for key, field in _FALLBACK_COLUMNS.items()
            if field in prompt_fields and not mapped_prompt_fields and key not in mapped_keys
        }
        self._used_columns = set(self._fallback_columns).union(*self._columns_by_field.values())

    def uses(self, column: str) -> bool:
        return column_key(column) in self._used_columns

    def finds_prompt(self, columns: Iterable[str]) -> bool:
        """Tell whether one of these columns holds the user's words."""
        keys = {column_key(column) for column in columns}
        if keys & self._prompt_columns:
            return True
        # With a role beside it, `text` is a single message, and not a prompt.
        return "role" not in keys and not keys.isdisjoint(self._fallback_columns)

    def missing_fields(self, columns: Iterable[str]) -> list[str]:
        """List the fields that the user has mapped to a column that is not among these."""
        keys = {column_key(column) for column in columns}
        return [
            field for field, column in self.mapped_columns.items() if column_key(column) not in keys
        ]

    def columns_error(self, name: str, columns: Iterable[str]) -> UserError:
        """Build the error for a file or data set whose columns do not fit this layout."""
        columns = list(columns)
        column_list = ", ".join(repr(column[:40]) for column in columns[:30]) or "none"
        if missing := self.missing_fields(columns):
            field = missing[0]
            return UserError(
                f"{name} has no column '{self.mapped_columns[field]}', which "
                f"data.columns.{field} names. Its columns are: {column_list}."
            )
        as_format = "" if self.format == "auto" else f" as data.format={self.format}"
        return UserError(
            f"No column of {name} is recognised{as_format}. Its columns are: {column_list}.\n"
            "Name the one that holds the prompt or the messages, as in "
            "+data.columns.prompt=question or +data.columns.messages=dialog. "
            "For a prompt per line and no header, use data.format=text."
        )

    def as_columns(self, row: Any) -> dict[str, Any]:
        """Give a raw row columns: a bare string is a prompt, and a bare list a conversation."""
        if isinstance(row, dict):
            return row
        if isinstance(row, str):
            return {self.mapped_columns.get("prompt", "prompt"): row}
        if is_message_list(row):
            return {self.mapped_columns.get("messages", "messages"): row}
        raise RowError(f"a row must be an object or a string, not {type(row).__name__}")

    def chat(self, row: dict[str, Any], origin: str) -> Chat:
        """Build the chat that a row stands for, or raise a `RowError`."""
        return chat_from_fields(to_json_data(self._fields(row)), origin)

    def _fields(self, row: dict[str, Any]) -> dict[str, Any]:
        cells = {column_key(column): cell for column, cell in row.items() if not is_blank(cell)}
        fields = {}
        for field, keys in self._columns_by_field.items():
            for key in keys:
                if key in cells:
                    fields[field] = cells[key]
                    break
        if self._prompt_columns.isdisjoint(map(column_key, row)):
            if not self.finds_prompt(row):
                raise RowError("no column holds a prompt or messages")
            for key, field in self._fallback_columns.items():
                if key in cells:
                    fields[field] = cells[key]
        return fields
