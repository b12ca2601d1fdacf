"""Groups a table that has one message per row into conversations, in any order of its rows."""

from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime
from itertools import chain
from typing import Any

from specflow.base.errors import UserError
from specflow.data.readers.columns import cell_at, column_key, filled_cells, unpacked
from specflow.data.readers.messages import REASONING_KEYS, is_part, is_role
from specflow.data.readers.scratch import ScratchTable
from specflow.data.readers.values import Assembled, KnownFormError, RawRows, RowError, first_filled

_CONVERSATIONS = ("conversation", "conv", "chat", "thread", "session", "dialog", "dialogue")
# Each field, and the columns that it is looked for in. The first one that the table has wins.
TABLE_COLUMNS = {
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
_MESSAGE_KEYS = ("tool_calls", "function_call", "tool_call_id", "name", *REASONING_KEYS)
_CHAT_KEYS = ("system", "system_prompt", "tools", "category")
TABLE_KEYS = frozenset(
    chain(*TABLE_COLUMNS.values(), _MESSAGE_KEYS, _CHAT_KEYS, ("id", "message_id", "parent_id"))
)
_MAX_MESSAGES = 10_000  # in one conversation


def table_columns(columns: Iterable[str], mapped: dict[str, str]) -> dict[str, str]:
    """Return the column of each field, or none if these are not the columns of messages."""
    names = {column_key(column): column for column in columns}
    found = {}
    for field, usual_keys in TABLE_COLUMNS.items():
        if column := mapped.get(field) or first_filled(names, *usual_keys):
            found[field] = column
    if "role" not in found or "content" not in found:
        return {}
    if "role" in mapped or "role" in names:
        return found
    # Posts and mails have an author or a sender too, who is not "user" or "assistant".
    has_role = not isinstance(columns, dict) or is_role(str(columns[found["role"]]).strip())
    return found if has_role and "conversation_id" in found else {}


def grouped(raw_rows: RawRows, name: str, columns: dict[str, str]) -> RawRows:
    """Yield a row per conversation, in the order of their first messages."""
    if "conversation_id" not in columns:
        raise UserError(
            f"{name} has one message per row (columns '{columns['role']}' and "
            f"'{columns['content']}'), but no column that tells its conversations apart. Name it, "
            "as in +data.columns.conversation_id=thread. If each row is a prompt by itself, use "
            f"+data.columns.prompt={columns['content']}."
        )
    form = f"one message per row ({', '.join(columns.values())})"
    with closing(ScratchTable()) as table:
        for origin, row in raw_rows:
            if isinstance(row, RowError):
                yield origin, row
            elif (conversation_id := cell_at(row, columns["conversation_id"])) is None:
                yield origin, KnownFormError(f"the message has no {columns['conversation_id']}")
            else:
                table.add(str(conversation_id).strip(), (origin, row))
        for key in table.distinct_keys():
            origins, rows = zip(*table.get(key, _MAX_MESSAGES + 1), strict=True)
            if len(rows) > _MAX_MESSAGES:
                yield (
                    origins[0],
                    KnownFormError(f"the conversation has over {_MAX_MESSAGES:,} messages"),
                )
            else:
                yield origins[0], Assembled(_conversation(list(rows), columns), form)


def _conversation(rows: list[dict[str, Any]], columns: dict[str, str]) -> dict[str, Any]:
    if "order" in columns:
        with suppress(ValueError, OverflowError):  # then the table's order stands
            rows = sorted(rows, key=lambda row: _position(cell_at(row, columns["order"])))
    conversation: dict[str, Any] = {"messages": []}
    for row in _last_branch(rows):
        cells = filled_cells(row)
        content = cell_at(row, columns["content"])
        if isinstance(parts := unpacked(content), list) and any(map(is_part, parts)):
            content = parts
        message = {key: cells[key] for key in _MESSAGE_KEYS if key in cells}
        conversation["messages"].append(
            message | {"role": cell_at(row, columns["role"]), "content": content}
        )
        conversation = {key: cells[key] for key in _CHAT_KEYS if key in cells} | conversation
    return conversation


def _position(value: Any) -> float:
    """Read a number or an ISO time. Other dates are ambiguous, and raise a `ValueError`."""
    text = str(value).strip()
    with suppress(ValueError):
        return float(text)
    return datetime.fromisoformat(text).timestamp()


def _last_branch(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where messages name their parents, return the way to the last one that has no child."""
    ids = [str(first_filled(filled_cells(row), "message_id", "id")) for row in rows]
    index_by_id = {id_: index for index, id_ in enumerate(ids) if id_ != "None"}
    parents = [index_by_id.get(str(filled_cells(row).get("parent_id"))) for row in rows]
    leaves = set(range(len(rows))).difference(parents)
    if not leaves or parents.count(None) != 1:
        return rows
    branch: list[dict[str, Any]] = []
    index: int | None = max(leaves)
    while index is not None and len(branch) < len(rows):
        branch.append(rows[index])
        index = parents[index]
    return branch[::-1]
