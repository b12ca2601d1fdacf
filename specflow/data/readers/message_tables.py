"""Groups a table that has one message per row into conversations, in any order of its rows."""

from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

from specflow.base.errors import UserError
from specflow.base.quotes import quote
from specflow.data.columns import cell_at, filled_cells, is_media_key, unpacked
from specflow.data.readers.messages import REASONING_KEYS, is_part, role_of
from specflow.data.readers.scratch import ScratchTable
from specflow.data.values import (
    Assembled,
    KnownFormError,
    RawRows,
    RowError,
    as_number,
    date_readings,
    first_filled,
)

_MESSAGE_KEYS = ("tool_calls", "function_call", "tool_call_id", "name", *REASONING_KEYS)
_CHAT_KEYS = ("system", "system_prompt", "tools", "category")
_MAX_MESSAGES = 10_000  # in one conversation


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
    order = _Order(columns.get("order"), columns["role"])
    with closing(ScratchTable()) as table:
        for origin, row in raw_rows:
            if isinstance(row, RowError):
                yield origin, row
            elif (conversation_id := cell_at(row, columns["conversation_id"])) is None:
                yield origin, KnownFormError(f"the message has no {columns['conversation_id']}")
            else:
                table.add(str(conversation_id).strip(), (origin, row, order.positions(row, origin)))
        for key in table.distinct_keys():
            origins, rows, positions = zip(*table.get(key, _MAX_MESSAGES + 1), strict=True)
            try:
                if len(rows) > _MAX_MESSAGES:
                    raise KnownFormError(f"the conversation has over {_MAX_MESSAGES:,} messages")
                sorted_rows = order.sorted(rows, positions, origins[0])
                yield origins[0], Assembled(_conversation(sorted_rows, columns), form)
            except KnownFormError as error:
                yield origins[0], error


class _Order:
    """Sorts messages by a column of numbers or dates, all of which have to be read in one way."""

    def __init__(self, column: str | None, role_column: str) -> None:
        self._column, self._role_column = column, role_column
        self._readings = {"number", "month", "day"}  # those that fit every row so far

    def positions(self, row: dict[str, Any], origin: str) -> dict[str, float]:
        """Return a row's position in each reading. A row that does not say has none."""
        cell = cell_at(row, self._column) if self._column else None
        if cell is None:
            return {}
        text = str(cell).strip()
        number = as_number(text)
        positions = date_readings(text) if number is None else {"number": number}
        self._readings &= positions.keys()
        if not self._readings:
            problem = "not written like those above" if positions else "no number and no date"
            raise self._error(origin, text, problem)
        return positions

    def sorted(
        self, rows: Sequence[dict[str, Any]], positions: Sequence[dict[str, float]], origin: str
    ) -> list[dict[str, Any]]:
        if not any(positions):
            return list(rows)
        if not all(positions):
            raise KnownFormError(f"a message of the conversation has no {self._column}")
        orders = {
            self._indices(rows, [position[reading] for position in positions])
            for reading in self._readings
        }
        if len(orders) > 1:
            text = str(cell_at(rows[0], self._column or ""))
            raise self._error(origin, text, "ambiguous: the day or the month may come first")
        return [rows[index] for index in orders.pop()]

    def _indices(self, rows: Sequence[dict[str, Any]], values: list[float]) -> tuple[int, ...]:
        """Sort. In a table that has the newest first, so do messages of the same minute."""
        forwards = tuple(sorted(range(len(rows)), key=values.__getitem__))
        backwards = tuple(sorted(range(len(rows)), key=lambda index: (values[index], -index)))
        if forwards == backwards or (values == sorted(values) and values[0] < values[-1]):
            return forwards
        for indices in (forwards, backwards):
            roles = [role_of(str(cell_at(rows[index], self._role_column))) for index in indices]
            turns = [role for role in roles if role != "system"]
            takes_turns = all(first != second for first, second in pairwise(turns))
            if turns[:1] == ["user"] and takes_turns and "system" not in roles[1:]:
                return indices
        if len(set(values)) == 1:
            return forwards
        raise KnownFormError(f"two messages of the conversation have the same {self._column}")

    def _error(self, origin: str, text: str, problem: str) -> UserError:
        return UserError(
            f"{origin}: the {self._column} {quote(repr(text), 40)} is {problem}. Write dates as "
            "2026-01-31 10:00, name another column with +data.columns.order=NAME, or keep the "
            "file's order with +data.columns.order=''."
        )


def _conversation(rows: list[dict[str, Any]], columns: dict[str, str]) -> dict[str, Any]:
    conversation: dict[str, Any] = {"messages": []}
    for row in _last_branch(rows):
        cells = filled_cells(row)
        content = cell_at(row, columns["content"])
        if isinstance(parts := unpacked(content), list) and any(map(is_part, parts)):
            content = parts
        message = {key: cells[key] for key in cells if key in _MESSAGE_KEYS or is_media_key(key)}
        if cells.get("channel") in ("analysis", "commentary"):  # Harmony's, and not "email"
            message |= {key: cells[key] for key in ("channel", "recipient") if key in cells}
        conversation["messages"].append(
            message | {"role": cell_at(row, columns["role"]), "content": content}
        )
        conversation = {key: cells[key] for key in _CHAT_KEYS if key in cells} | conversation
    return {"system": conversation.pop("system_prompt", None)} | conversation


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
