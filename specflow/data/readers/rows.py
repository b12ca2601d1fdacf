"""Converts one raw row to a `Chat`: as a logged request if it is one, and else by its columns."""

from dataclasses import replace
from typing import Any

from specflow.chat.messages import Chat, image_urls
from specflow.data.columns import (
    bare_cells,
    bare_key,
    cell_at,
    is_media_key,
    key_name,
    starts_like_object,
    unpacked,
)
from specflow.data.logs.apis import read_request, read_response, response_id
from specflow.data.logs.form import USE_A_FUNCTION, Request
from specflow.data.logs.gateway import ENVELOPE_COLUMNS, SHARED_COLUMNS, check_succeeded
from specflow.data.logs.rows import logged_request, request_around
from specflow.data.readers.conversations import (
    as_messages,
    chat_from_fields,
    chat_from_request,
    is_message_list,
)
from specflow.data.readers.layout import SPEAKER_COLUMNS, Layout
from specflow.data.readers.scratch import ScratchTable
from specflow.data.readers.tools import drop_padded_arguments
from specflow.data.values import (
    Assembled,
    RowError,
    UnknownFormError,
    as_text,
    to_json_data,
)

_LOG_ONLY_COLUMNS = ENVELOPE_COLUMNS - SHARED_COLUMNS


def stored_chat(row: dict[str, Any]) -> Chat:
    """As `data.format`, this reads rows that specflow has read before, and wrote as `Chat`s."""
    return Chat(**row)


class RowReader:
    """Reads the rows of one source in order, since a request may continue an earlier response."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._plain_layout = Layout("messages", {}, layout.uses_images)
        self._items_by_response_id = ScratchTable()

    def close(self) -> None:
        self._items_by_response_id.close()

    def read(self, raw_row: Any, origin: str) -> Chat:
        """Return a row's chat, or raise a `RowError` that says why there is none."""
        if isinstance(raw_row, RowError):
            raise raw_row
        if isinstance(raw_row, Request):
            return self._logged_chat(raw_row, {}, origin)
        if isinstance(raw_row, Assembled):
            chat = _plain_chat(raw_row.cells, origin, self._plain_layout)
            return replace(chat, form=raw_row.form)
        if self.layout.function is stored_chat:
            chat = stored_chat(raw_row)
            chat.had_media |= not self.layout.uses_images and bool(image_urls(chat.messages))
            return chat
        if self.layout.function:
            return self._logged_chat(self._users_request(raw_row), {}, origin)
        row = self.layout.as_columns(raw_row)
        request = None
        if self.layout.reads_logs:
            request = logged_request(row, self.layout.has_own_prompt(row))
        elif "messages" in self.layout.mapped_columns:
            request = request_around(row, self.layout.mapped_columns["messages"])
        if request:
            return self._logged_chat(request, row, origin)
        return _plain_chat(row, origin, self.layout)

    def _users_request(self, raw_row: Any) -> Request:
        name, row = self.layout.format, to_json_data(raw_row)
        try:
            body = self.layout.function(row)
        except Exception as error:  # the user's code may raise anything
            raise RowError(f"{name} raised {type(error).__name__}: {str(error)!r:.200}") from None
        if not isinstance(body, dict):
            raise RowError(f"{name} must return a chat request as a dict, not {body!r:.40}")
        body = dict(body)
        response, time = body.pop("response", None), body.pop("timestamp", None)
        return replace(read_request(body), api=name, response=response, time=time)

    def _logged_chat(self, request: Request, row: dict[str, Any], origin: str) -> Chat:
        mapped = self.layout.mapped_columns
        fields = {"system", "tools", "grammar", "response"}
        if request.messages and bare_cells(request.messages[0]).get("role") == "system":
            fields.remove("system")
        for field in fields & mapped.keys():
            setattr(request, field, to_json_data(cell_at(row, mapped[field])))
        if request.previous_response_id:
            earlier = self._items_by_response_id.get(request.previous_response_id, 1)
            if not earlier:
                raise RowError("its previous_response_id is that of no earlier response in the log")
            request.messages = earlier[0] + request.messages
        reply = [] if request.response is None else read_response(request.response)
        media = _media_columns(row, self.layout)
        chat = chat_from_request(request, reply, origin, media, self.layout.uses_images)
        if later_requests_key := response_id(request.response):
            self._items_by_response_id.add(later_requests_key, request.messages + reply)
        category = to_json_data(cell_at(row, mapped.get("category", "category")))
        chat.category = as_text(category).strip() or None
        return chat


def _media_columns(row: dict[str, Any], layout: Layout) -> dict[str, Any]:
    media = {name: row[name] for name in row if is_media_key(name) and not layout.uses(name)}
    return to_json_data(media) if layout.uses_images else media


def _plain_chat(row: dict[str, Any], origin: str, layout: Layout) -> Chat:
    try:
        fields, columns = layout.fields(row)
    except UnknownFormError as error:
        _check_is_no_log(row, None)
        raise UnknownFormError(f"{error}. {_advice(row)}") from None
    if layout.reads_logs and "messages" not in columns and "turns" not in columns:
        _check_is_no_log(row, columns.get("prompt", columns.get("input")))
    fields = to_json_data(fields)
    drop_padded_arguments(fields)
    chat = chat_from_fields(fields, origin, _media_columns(row, layout), layout.uses_images)
    kind = next((field for field in ("messages", "turns") if field in fields), "prompts")
    chat.form = f"{kind} ({', '.join(columns.values())})"
    return chat


def _check_is_no_log(row: dict[str, Any], column: str | None) -> None:
    """Refuse a log's row that fits no form, whose JSON or whose user's name would be the prompt."""
    key = bare_key(column or "")
    is_log = not _LOG_ONLY_COLUMNS.isdisjoint(map(bare_key, row))
    if is_log and key in ("", "text", *SPEAKER_COLUMNS):
        check_succeeded(bare_cells(row))
        raise UnknownFormError(f"this row of the log has no request. {_advice(row)}")
    cell = row.get(column or "")
    parsed = unpacked(cell)
    # A prompt may start with JSON and go on in words. A log's `input` may be cut off.
    is_json = parsed is not cell or (key in ("input", "inputs") and starts_like_object(cell))
    is_turns = isinstance(parsed, list) and all(map(is_message_list, parsed))
    has_own_keys = isinstance(parsed, dict) and "messages" in parsed and len(parsed) > 1
    if is_json and (has_own_keys or not (is_turns or as_messages(cell))):
        raise RowError(
            f"its column {key_name(str(column))} has JSON of no known form. {_advice(row)}. If the "
            "JSON is the prompt, set data.format=prompt"
        )


def _advice(row: dict[str, Any]) -> str:
    return f"Its keys are {', '.join(map(key_name, list(row)[:30]))}. {USE_A_FUNCTION}"
