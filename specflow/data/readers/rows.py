"""Converts one raw row to a `Chat`: as a logged request if it is one, and else by its columns."""

from contextlib import suppress
from typing import Any

from specflow.chat.messages import BadRow, Chat
from specflow.data.readers.columns import cell_at, column_key, nested_cells, unpacked
from specflow.data.readers.conversations import chat_from_fields
from specflow.data.readers.envelopes import Found, check_succeeded, find_response
from specflow.data.readers.id_columns import SPEAKER_COLUMNS, Guess, is_id, may_be_id
from specflow.data.readers.layout import Layout
from specflow.data.readers.logged_requests import LoggedRequests
from specflow.data.readers.media import has_media_field
from specflow.data.readers.responses import is_api_response, reply_messages
from specflow.data.readers.tools import drop_padded_arguments
from specflow.data.readers.values import Assembled, RowError, to_json_data

_PLAIN_LAYOUT = Layout("auto", {})


class RowReader:
    """Reads the rows of one source, in order."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._requests = LoggedRequests()
        self._is_in_log = False

    def start_file(self) -> None:
        self._is_in_log = False

    def close(self) -> None:
        self._requests.close()

    def read(self, raw_row: Any, origin: str) -> Chat | BadRow:
        """Return the chat, or the reason why there is none."""
        try:
            if isinstance(raw_row, RowError):
                raise raw_row
            if isinstance(raw_row, Assembled):
                chat = self._chat(raw_row.cells, origin, _PLAIN_LAYOUT)
                chat.form = raw_row.form
                return chat
            return self._chat(self.layout.as_columns(raw_row), origin, self.layout)
        except RowError as error:
            return BadRow(origin, str(error))

    def guess(self, row: dict[str, Any]) -> Guess | None:
        """Return a row's prompt if only the name of its column speaks for it."""
        with suppress(RowError):
            if not self.layout.find_request(nested_cells(row)):
                return _guess(row, self.layout.fields(row)[1], self.layout)
        return None

    def _chat(self, row: dict[str, Any], origin: str, layout: Layout) -> Chat:
        cells = nested_cells(row)
        if request := layout.find_request(cells):
            self._is_in_log = True
            chat = self._logged_chat(cells, request, origin, layout)
        else:
            chat = self._plain_chat(row, origin, layout)
        unused_cells = {name: cell for name, cell in row.items() if not layout.uses(name)}
        chat.had_media |= has_media_field(unused_cells)
        return chat

    def _logged_chat(
        self, cells: dict[str, Any], request: Found, origin: str, layout: Layout
    ) -> Chat:
        mapped = {
            field: cell_at(cells, column)
            for field, column in layout.mapped_columns.items()
            if field in ("system", "tools", "category", "grammar")
        }
        if column := layout.mapped_columns.get("response"):
            value = cell_at(cells, column)
            value = unpacked(value) if is_api_response(unpacked(value)) else value
            response = None if value is None else Found(column, value, [])
        else:
            response = find_response(cells)
        return self._requests.chat(cells, request, response, mapped, origin)

    def _plain_chat(self, row: dict[str, Any], origin: str, layout: Layout) -> Chat:
        if self._is_in_log:
            check_succeeded(nested_cells(row))
        fields, columns = layout.fields(row)
        if guess := _guess(row, columns, layout):
            self._check_guess(guess)
        drop_padded_arguments(fields)
        fields = to_json_data(fields)
        response = unpacked(fields.get("response"))
        is_logged = is_api_response(response)
        # A path into a log names its parts, but the row as a whole says whether it failed.
        is_in_envelope = any("." in column for column in layout.mapped_columns.values())
        if is_logged or is_in_envelope:
            check_succeeded(nested_cells(row))
        if is_logged:
            fields["response"] = reply_messages(response)
        chat = chat_from_fields(fields, origin, is_logged)
        kind = next((field for field in ("messages", "turns") if field in fields), "prompt")
        chat.form = f"{'prompts' if kind == 'prompt' else kind} ({', '.join(columns.values())})"
        return chat

    def _check_guess(self, guess: Guess) -> None:
        column, cell = guess.column, guess.cell
        if self._is_in_log and column_key(column) in (*SPEAKER_COLUMNS, "text"):
            raise RowError("this row of the log has no request")
        # Where the real prompt is missing, `user` must not step in with somebody's name.
        steps_in = column_key(column) in SPEAKER_COLUMNS and any(
            map(self.layout.is_prompt_column, guess.other_cells)
        )
        if is_id(column, cell) or (steps_in and may_be_id(column, cell)):
            raise RowError(f"its column '{column}' holds an id or a name, and not a prompt")


def _guess(row: dict[str, Any], columns: dict[str, str], layout: Layout) -> Guess | None:
    """`columns` has the column of each field that the row fills."""
    field = "prompt" if "prompt" in columns else "input"
    if field not in columns or field in layout.mapped_columns or layout.format == "text":
        return None
    used = {columns[field], *(column for name, column in columns.items() if name != "input")}
    other_cells = {column: cell for column, cell in row.items() if column not in used}
    return Guess(columns[field], row[columns[field]], other_cells)
