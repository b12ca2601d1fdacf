"""Which column holds what, and the conversation that a row stands for."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

from specflow.base.errors import UserError, suggest
from specflow.data.chat import Chat, Message
from specflow.data.readers.grammars import read_row_grammar
from specflow.data.readers.messages import (
    REASONING_KEYS,
    assistant,
    flatten,
    is_message,
    read_messages,
)
from specflow.data.readers.tools import pair_results, read_tools
from specflow.data.readers.values import RowError, as_text, is_blank, items, plain

Format = Literal["auto", "messages", "sharegpt", "alpaca", "prompt", "turns", "text"]

# Each field, and the columns that it is looked for in; the first filled one wins.
_FIELDS = {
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
_LEADS = {
    "auto": ("messages", "turns", "prompt", "input"),
    "messages": ("messages",),
    "sharegpt": ("messages",),
    "alpaca": ("prompt", "input"),
    "prompt": ("prompt", "input"),
    "turns": ("turns",),
    "text": ("prompt",),
}
# Columns that are trusted only where a row has no better one.
_VAGUE = {"text": "prompt", "chosen": "messages"}


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


class Layout:
    """Reads rows by the usual column names, or by those that the user has mapped."""

    def __init__(self, format: Format, columns: dict[str, str]) -> None:
        for field in columns:
            if field not in _FIELDS:
                raise UserError(f"data.columns has no field '{field}'. {suggest(field, _FIELDS)}")
        self.format = format
        self.mapped = columns
        taken = {column_key(column) for column in columns.values()}
        leads = _LEADS[format]
        if chosen := [field for field in leads if field in columns and field != "input"]:
            leads = (*chosen, "input") if "prompt" in chosen else tuple(chosen)
        self._names = {
            field: [column_key(columns[field])]
            if field in columns
            else [name for name in names if name not in taken]
            for field, names in _FIELDS.items()
            if field in leads or field not in _LEADS["auto"]
        }
        if format == "sharegpt" and "messages" not in columns:
            self._names["messages"].sort(key="messages".__eq__)
        self._leads = {name for field in chosen or leads for name in self._names[field]}
        self._leads -= {"context"} - taken
        self._vague = {
            name: field
            for name, field in _VAGUE.items()
            if field in leads and not chosen and name not in taken
        }
        self._used = {name for names in self._names.values() for name in names} | set(self._vague)

    def uses(self, column: str) -> bool:
        return column_key(column) in self._used

    def places(self, columns: Iterable[str]) -> bool:
        """Whether these columns are enough to find the user's words."""
        keys = {column_key(column) for column in columns}
        return bool(keys & self._leads or (keys & self._vague.keys() and "role" not in keys))

    def unplaced(self, name: str, columns: Iterable[str]) -> UserError:
        columns = list(columns)
        listed = ", ".join(repr(column[:40]) for column in columns[:30]) or "none"
        if missing := self.missing(columns):
            field = missing[0]
            return UserError(
                f"{name} has no column '{self.mapped[field]}', which data.columns.{field} names. "
                f"Its columns are: {listed}."
            )
        wanted = "" if self.format == "auto" else f" as data.format={self.format}"
        return UserError(
            f"No column of {name} is recognised{wanted}. Its columns are: {listed}.\n"
            "Name the one that holds the prompt or the messages, as in "
            "+data.columns.prompt=question or +data.columns.messages=dialog. "
            "For a prompt per line and no header, use data.format=text."
        )

    def missing(self, columns: Iterable[str]) -> list[str]:
        """The mapped fields whose column is not among these."""
        keys = {column_key(column) for column in columns}
        return [field for field, column in self.mapped.items() if column_key(column) not in keys]

    def as_columns(self, row: Any) -> dict[str, Any]:
        """A bare string is a prompt, and a bare list a conversation."""
        if isinstance(row, dict):
            return row
        if isinstance(row, str):
            return {self.mapped.get("prompt", "prompt"): row}
        if isinstance(row, list) and row and is_message(row[0]):
            return {self.mapped.get("messages", "messages"): row}
        raise RowError(f"a row must be an object or a string, not {type(row).__name__}")

    def chat(self, row: dict[str, Any], origin: str) -> Chat:
        fields = plain(self._fields(row))
        messages = _conversation(fields)
        system = flatten(fields.get("system"))
        if not is_blank(system) and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
        prompts = [message["content"] for message in messages if message["role"] == "user"]
        if not prompts:
            raise RowError("there is no user message")
        if any(map(is_blank, prompts)):
            raise RowError("a user message is empty")
        pair_results(messages)
        category = as_text(fields.get("category")).strip() or None
        tools, grammar = read_tools(fields.get("tools")), read_row_grammar(fields.get("grammar"))
        return Chat(messages, tools, category, origin, grammar)

    def _fields(self, row: dict[str, Any]) -> dict[str, Any]:
        cells = {column_key(name): cell for name, cell in row.items() if not is_blank(cell)}
        fields = {}
        for field, names in self._names.items():
            for name in names:
                if name in cells:
                    fields[field] = cells[name]
                    break
        if self._leads.isdisjoint(map(column_key, row)):
            if not self.places(row):
                raise RowError("no column holds a prompt or messages")
            fields |= {field: cells[name] for name, field in self._vague.items() if name in cells}
        return fields


def _conversation(fields: dict[str, Any]) -> list[Message]:
    if "messages" in fields and (messages := read_messages(fields["messages"])):
        return messages
    # Some data sets use `turns` for a count.
    if isinstance(turns := fields.get("turns"), list | str):
        is_list = isinstance(turns, list) or turns.lstrip().startswith("[")
        if is_list or "prompt" not in fields:
            return _turns(items(turns, "turns") if is_list else [turns])
    messages = _history(fields.get("history")) + _request(fields)
    response = fields.get("response")
    if _are_messages(response):
        replies = read_messages(response)
        # Preference data often repeats the prompt at the start of `chosen`.
        return replies if any(m["role"] == "user" for m in replies) else messages + replies
    if response is not None or "reasoning" in fields:
        messages.append(assistant(response, fields.get("reasoning")))
    return messages


def _request(fields: dict[str, Any]) -> list[Message]:
    prompt, extra = fields.get("prompt"), fields.get("input")
    if prompt is None:
        prompt, extra = extra, None
    if _are_messages(prompt):
        return read_messages(prompt)
    if isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt):
        return _turns(prompt)
    details = as_text(extra) if isinstance(extra, dict) else flatten(extra)
    return [{"role": "user", "content": "\n\n".join(filter(None, [flatten(prompt), details]))}]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _turns(turns: list[Any]) -> list[Message]:
    if _are_messages(turns):
        return read_messages(turns)
    messages = []
    for turn in turns:
        messages += [{"role": "user", "content": flatten(turn)}, assistant(None)]
    return messages[:-1]


def _history(value: Any) -> list[Message]:
    pairs = items(value, "history")
    if _are_messages(pairs):
        return read_messages(pairs)
    messages = []
    for pair in pairs:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise RowError("history must be a list of [prompt, response] pairs")
        messages += [{"role": "user", "content": flatten(pair[0])}, assistant(pair[1])]
    return messages
