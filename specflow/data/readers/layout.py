"""Decides which of a row's columns holds the prompt, the messages, the response and so on.

A "column" is a name in the user's data. A "field" is what specflow takes that column for.
"""

from collections.abc import Iterable
from typing import Any

from specflow.base.errors import UserError, suggest
from specflow.base.quotes import quote_key
from specflow.base.settings import locate
from specflow.data.columns import (
    cell_at,
    column_key,
    has_path,
    path_parts,
    starts_like_object,
    unpacked,
)
from specflow.data.logs.rows import has_log_columns, logged_request
from specflow.data.readers.messages import REASONING_KEYS, is_message_list, role_of
from specflow.data.values import RowError, UnknownFormError, first_filled, is_blank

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
    "tools": ("tools", "functions", "function"),
    "category": ("category",),
    "grammar": ("grammar", "json_schema", "response_format"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_CONVERSATIONS = ("conversation", "conv", "chat", "thread", "session", "dialog", "dialogue")
# The same for a table with one message per row. The first column that it has wins.
_TABLE_COLUMNS = {
    "role": ("role", "from", "speaker", "sender", "author_role", "author", "sender_type"),
    "content": ("content", "text", "message", "value", "utterance", "body", "message_text"),
    "conversation_id": (
        *(f"{word}{ending}" for ending in ("_id", "id", "_uuid", "") for word in _CONVERSATIONS),
        *("message_tree_id", "ticket_id", "trace_id"),
    ),
    "order": (
        *("message_index", "position", "sequence", "seq", "order", "turn_index", "turn_number"),
        *("turn_id", "turn", "index", "idx", "timestamp", "created_at", "ts", "time"),
    ),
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
    "vllm": (),
}
# Columns that stand for a field only in a row that has no other column with the user's words.
_FALLBACK_COLUMNS = {"text": "prompt", "chosen": "messages"}
# Beside a list of messages, only these are its reply. An `answer` there is one to grade by.
_REPLY_COLUMNS = ("response", "completion", "reply", "output")
# Columns that may say who wrote a row, or in which chat, and then do not hold the user's words.
SPEAKER_COLUMNS = ("user", "human")
_LABEL_COLUMNS = {*SPEAKER_COLUMNS, "conversation", "chat", "dialog", "dialogue"}
# Beside one of these, and without `assistant`, a column `user` is as likely a name as the prompt.
_TEXT_COLUMNS = {"text", "message", "content", "body", "input", "inputs"}


class Layout:
    """Reads rows by the usual column names, or by those that the user has mapped.

    `format` and `columns` are the settings `data.format` and `data.columns`.
    """

    def __init__(self, format: str, columns: dict[str, str], uses_images: bool = False) -> None:
        if format not in _PROMPT_FIELDS and "." not in format:
            hint = f"{suggest(format, _PROMPT_FIELDS)} Or name your own MODULE.FUNCTION."
            raise UserError(f"data.format={format} is unknown. {hint}")
        for field in columns:
            if field not in _USUAL_COLUMNS and field not in _TABLE_COLUMNS:
                hint = suggest(field, [*_USUAL_COLUMNS, *_TABLE_COLUMNS])
                raise UserError(f"data.columns has no field '{field}'. {hint}")
        self.format = format
        self.mapped_columns = columns
        self.uses_images = uses_images
        self.function: Any = locate(format) if "." in format else None  # from a row to a request
        if self.function is not None and not callable(self.function):
            raise UserError(
                f"data.format={format} is not a function. Name one, as MODULE.FUNCTION."
            )
        if columns and (self.function or format == "vllm"):
            raise UserError(f"data.format={format} takes no data.columns. Remove one of the two.")
        mapped_keys = {column_key(column) for column in columns.values()}

        # Once the user has said where the prompt is, it is not looked for anywhere else.
        prompt_fields = list(_PROMPT_FIELDS.get(format, ()))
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
        in_logs_too = {"messages", "prompt", "input", "inputs"}
        self._own_columns = self._prompt_columns - _LABEL_COLUMNS - in_logs_too
        self._fallback_columns = {
            key: field
            for key, field in _FALLBACK_COLUMNS.items()
            if field in prompt_fields and not mapped_prompt_fields and key not in mapped_keys
        }
        self._used_columns = set(self._fallback_columns).union(*self._columns_by_field.values())
        self._used_columns |= mapped_keys | {path_parts(key)[0] for key in mapped_keys}
        self._prompt_paths = [columns[field] for field in mapped_prompt_fields]
        self.reads_logs = format in ("auto", "messages") and not mapped_prompt_fields

    def has_prompt_column(self, columns: Iterable[str]) -> bool:
        return not self._prompt_columns.isdisjoint(map(column_key, columns))

    def has_own_prompt(self, row: dict[str, Any]) -> bool:
        """Tell whether a row fills a column, such as `question`, in which no log has a request."""
        return any(
            column_key(name) in self._own_columns and not is_blank(row[name]) for name in row
        )

    def uses(self, column: str) -> bool:
        return column_key(column) in self._used_columns

    def finds_prompt(self, columns: Iterable[str]) -> bool:
        """Tell whether one of these columns holds the user's words. A whole row tells for sure."""
        keys = {column_key(column) for column in columns}
        if self._names_prompt(keys) or self.table_columns(columns):
            return True
        if any(has_path(columns, path) for path in self._prompt_paths):
            return True
        if not (self.reads_logs and has_log_columns(columns)):
            return False
        try:
            return not isinstance(columns, dict) or logged_request(columns, False) is not None
        except RowError:  # it has a request, which cannot be used
            return True

    def _names_prompt(self, keys: set[str]) -> bool:
        if keys & self._prompt_columns:
            return True
        # With a role beside it, `text` is a single message, and not a prompt.
        return "role" not in keys and not keys.isdisjoint(self._fallback_columns)

    def table_columns(self, columns: Iterable[str]) -> dict[str, str]:
        """Return the column of each field if each row is a single message, and else none."""
        names, mapped = {column_key(column): column for column in columns}, self.mapped_columns
        has_prompt = bool(names.keys() & self._prompt_columns - _LABEL_COLUMNS)
        if isinstance(columns, dict):
            has_prompt |= any(is_message_list(unpacked(cell_at(columns, key))) for key in names)
        if not self.reads_logs or (has_prompt and "role" not in mapped):
            return {}
        found = {}
        for field, usual_keys in _TABLE_COLUMNS.items():
            if column := mapped.get(field, first_filled(names, *usual_keys)):
                found[field] = column
        if "role" not in found or "content" not in found:
            return {}
        if "role" in mapped or "role" in names:
            return found
        # Posts and mails have an author or a sender too, who is not "user" or "assistant".
        has_role = not isinstance(columns, dict) or role_of(str(columns.get(found["role"])))
        return found if has_role and "conversation_id" in found else {}

    def missing_fields(self, columns: Iterable[str]) -> list[str]:
        """List the fields that the user has mapped to a column that is not among these."""
        mapped = self.mapped_columns.items()
        return [field for field, path in mapped if path and not has_path(columns, path)]

    def columns_error(self, name: str, columns: Iterable[str]) -> UserError:
        """Build the error for a file or data set whose columns do not fit this layout."""
        columns = list(columns)
        column_list = ", ".join(map(quote_key, columns[:30])) or "none"
        if missing := self.missing_fields(dict.fromkeys(columns)):
            field = missing[0]
            return UserError(
                f"{name} has no column '{self.mapped_columns[field]}', which "
                f"data.columns.{field} names. Its columns are: {column_list}."
            )
        as_format = "" if self.format == "auto" else f" as data.format={self.format}"
        return UserError(
            f"No column of {name} is recognised{as_format}. Its columns are: {column_list}.\n"
            "Name the one that holds the prompt or the messages, as in "
            "+data.columns.prompt=question or +data.columns.messages=call.messages. "
            "For a log of another form, write a function that makes a chat request of a row, and "
            "set data.format=MODULE.FUNCTION. For a prompt per line, use data.format=text."
        )

    def as_columns(self, row: Any) -> dict[str, Any]:
        """Give a raw row columns: a bare string is a prompt, and a bare list a conversation."""
        if isinstance(row, dict):
            return _exchanges_as_messages(row)
        if isinstance(row, str):
            return {self.mapped_columns.get("prompt", "prompt"): row}
        if is_message_list(row):
            return {self.mapped_columns.get("messages", "messages"): row}
        raise UnknownFormError(f"a row must be an object or a string, not {type(row).__name__}")

    def fields(self, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the value of each field that a row fills, and the column that it is in."""
        names = {column_key(column): column for column, cell in row.items() if not is_blank(cell)}
        # `function` is as often a column of source code.
        function = row[names["function"]] if "function" in names else []
        if not (isinstance(function, list | dict) or starts_like_object(function)):
            del names["function"]
        fields, columns = {}, {}
        for field, keys in self._columns_by_field.items():
            if path := self.mapped_columns.get(field):
                if not is_blank(cell := cell_at(row, path)):
                    fields[field], columns[field] = cell, path
            elif not names.keys().isdisjoint(keys):
                column = next(names[key] for key in keys if key in names)
                fields[field], columns[field] = row[column], column

        row_keys = set(map(column_key, row))
        has_mapped_prompt = any(has_path(row, path) for path in self._prompt_paths)
        if self._prompt_columns.isdisjoint(row_keys) and not has_mapped_prompt:
            if not self._names_prompt(row_keys):
                raise UnknownFormError("no column holds a prompt or messages")
            for key, field in self._fallback_columns.items():
                if key in names:
                    fields[field], columns[field] = row[names[key]], names[key]
        is_guessed = "prompt" not in self.mapped_columns and "messages" not in fields
        if is_guessed and column_key(columns.get("prompt", "")) in SPEAKER_COLUMNS:
            rivals = _TEXT_COLUMNS.union(self._columns_by_field["prompt"]) - {*SPEAKER_COLUMNS}
            if row_keys & rivals and "assistant" not in row_keys:
                raise UnknownFormError(
                    f"its column {columns['prompt']} may be a name or the prompt"
                )
        if fields.get("messages") not in (None, "[]"):
            is_reply = column_key(columns.get("response", "")) in _REPLY_COLUMNS
            ignored = {"turns", "prompt", "input", "history"}
            if not is_reply and "response" not in self.mapped_columns:
                ignored |= {"response", "reasoning"}
            fields = {field: cell for field, cell in fields.items() if field not in ignored}
        elif isinstance(fields.get("turns"), list):
            fields.pop("prompt", None)
        return fields, {field: columns[field] for field in fields}


def _exchanges_as_messages(row: dict[str, Any]) -> dict[str, Any]:
    """The Cauldron's rows have `images`, and `texts` that are each a question with its reply."""
    texts = unpacked(row.get("texts")) if "images" in row else None
    if not (isinstance(texts, list) and all(isinstance(x, dict) and "user" in x for x in texts)):
        return row
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text.get(role)} for text in texts for role in roles]
    return {"messages": messages} | row
