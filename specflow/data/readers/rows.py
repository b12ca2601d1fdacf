"""Turns one source, or a weighted mix of sources, into one stream of chats."""

import random
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.messages import BadRow, Chat, image_urls
from specflow.data.columns import (
    bare_cells,
    bare_key,
    cell_at,
    column_paths,
    is_media_key,
    key_name,
    starts_like_object,
    unpacked,
)
from specflow.data.logs import vllm
from specflow.data.logs.apis import read_request, read_response, response_id
from specflow.data.logs.form import USE_A_FUNCTION, Request
from specflow.data.logs.gateway import ENVELOPE_COLUMNS, SHARED_COLUMNS, check_succeeded
from specflow.data.logs.rows import logged_request, request_around
from specflow.data.readers.batches import Batches
from specflow.data.readers.conversations import as_messages, chat_from_fields, chat_from_request
from specflow.data.readers.images import locate_images
from specflow.data.readers.layout import SPEAKER_COLUMNS, Layout
from specflow.data.readers.local import LogLine, file_rows
from specflow.data.readers.message_tables import grouped
from specflow.data.readers.messages import Conversation, is_message_list
from specflow.data.readers.scratch import ScratchTable
from specflow.data.readers.source import Source, hub_rows
from specflow.data.readers.tools import drop_padded_arguments
from specflow.data.values import (
    Assembled,
    KnownFormError,
    RawRows,
    RowError,
    UnknownFormError,
    as_text,
    to_json_data,
)

_MAX_UNRECOGNISED_ROWS = 1000  # a file that shows no known form in so many rows is refused
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,[\w+/=-]*")
_LOG_ONLY_COLUMNS = ENVELOPE_COLUMNS - SHARED_COLUMNS


def read_chats(
    sources: list[Source],
    seed: int,
    is_wanted: Callable[[Chat], bool] = lambda chat: True,
    uses_images: bool = False,
) -> Iterator[Chat | BadRow]:
    """Yield every row once. Each next row comes from a source drawn by weight, in its order.

    A chat that is not wanted does not use up its source's draw, so the weights hold for the others.
    With `uses_images`, a chat names its images, and `load_images` has still to read them.
    """
    rng = random.Random(seed)
    with closing(Batches(sources)) as batches:
        streams = [_SourceReader(source, uses_images).chats(batches) for source in sources]
        weights = [source.weight for source in sources]
        while len(streams) > 1:
            (index,) = rng.choices(range(len(streams)), weights)
            for row in streams[index]:
                yield row
                if isinstance(row, BadRow) or is_wanted(row):
                    break
            else:
                del streams[index], weights[index]
        for stream in streams:
            yield from stream


def stored_chat(row: dict[str, Any]) -> Chat:
    """As `data.format`, this reads rows that specflow has read before, and wrote as `Chat`s."""
    return Chat(**row)


class _SourceReader:
    """Reads the rows of one source in order, since a request may continue an earlier response."""

    def __init__(self, source: Source, uses_images: bool) -> None:
        self.source = source
        self.layout = Layout(source.format, source.columns, uses_images)
        self._items_by_response_id = ScratchTable()
        self._vllm_log: str | None = None  # the name of the latest one
        self._has_vllm_requests = False

    def chats(self, batches: Batches) -> Iterator[Chat | BadRow]:
        source, layout, is_empty = self.source, self.layout, True
        files: list[Path | None] = [None] if source.is_hub else [*source.files()]  # None: the hub
        with closing(self._items_by_response_id):
            for file in files:
                name = str(file or source.path)
                if file:
                    rows = file_rows(file, layout, source.encoding)
                else:
                    rows = hub_rows(source, layout)
                if file and not layout.function:
                    rows = batches.joined(rows, file, source.encoding)
                if not layout.function:
                    rows = self._whole_requests(rows, name)
                folder = source.folder_of_images(file) if layout.uses_images else None
                for row in self._file_chats(rows, name):
                    if layout.uses_images and isinstance(row, Chat):
                        locate_images(row.messages, folder)
                    is_empty = False
                    self._has_vllm_requests |= self._vllm_log == name
                    yield row
        if self._vllm_log and not self._has_vllm_requests:
            raise vllm.no_prompts_error(self._vllm_log)
        if is_empty and not batches.has_joined_results:
            raise UserError(f"{source.path} has no rows. Give data with at least one.")

    def _whole_requests(self, raw_rows: RawRows, name: str) -> RawRows:
        """Put requests together, if the first row is a line of vLLM's log or a single message."""
        for origin, row in raw_rows:
            if isinstance(row, RowError):
                yield origin, row
                continue
            all_rows = chain([(origin, row)], raw_rows)
            if self.layout.format == "vllm" or isinstance(row, LogLine) or vllm.is_json_record(row):
                self._vllm_log = name
                yield from vllm.logged_requests(all_rows, name)
            elif isinstance(row, dict) and (columns := self.layout.table_columns(row)):
                if self.layout.missing_fields(row):
                    raise self.layout.columns_error(name, column_paths(row))
                yield from grouped(all_rows, name, columns)
            else:
                not_json = RowError("this line of the log is not JSON")
                for origin, row in all_rows:
                    yield origin, not_json if isinstance(row, LogLine) else row

    def _file_chats(self, raw_rows: RawRows, name: str) -> Iterator[Chat | BadRow]:
        """Convert the rows of one file or hub data set.

        The first rows are held back until one has a known form. A file of an unknown form thus
        gives one error that lists its columns, instead of a bad row for each of its rows.
        """
        layout = self.layout
        held_back: list[Chat | BadRow] = []
        seen_columns: dict[str, None] = {}  # an ordered set
        missing_fields = set(layout.mapped_columns)
        has_form = False
        for origin, raw_row in islice(raw_rows, _MAX_UNRECOGNISED_ROWS):
            row, has_known_form = self._read(raw_row, origin)
            held_back.append(row)
            has_form |= has_known_form
            if isinstance(raw_row, Assembled | Request | KnownFormError):
                missing_fields.clear()
            elif missing_fields or not has_form:
                with suppress(RowError):
                    cells = layout.as_columns(raw_row)
                    seen_columns |= dict.fromkeys(column_paths(cells))
                    missing_fields.intersection_update(layout.missing_fields(cells))
            if has_form and not missing_fields:
                break
        if seen_columns and (missing_fields or not has_form):
            raise layout.columns_error(name, seen_columns)
        if held_back and not has_form:
            raise UserError(
                f"No row of {name} can be read. {held_back[0]}.\n"
                "Write one JSON object per line, or use data.format=text for a prompt per line."
            )
        yield from held_back
        for origin, raw_row in raw_rows:
            yield self._read(raw_row, origin)[0]

    def _read(self, raw_row: Any, origin: str) -> tuple[Chat | BadRow, bool]:
        """Return a row's chat or why it has none, and whether the row has a known form."""
        if isinstance(raw_row, RowError):
            error, has_form = raw_row, isinstance(raw_row, KnownFormError)
        else:
            try:
                return self._chat(raw_row, origin), True
            except RowError as raised:
                error, has_form = raised, not isinstance(raised, UnknownFormError)
        return BadRow(origin, _DATA_URL.sub("[image]", str(error))), has_form

    def _chat(self, raw_row: Any, origin: str) -> Chat:
        """Read a row as a logged request if it is one, and else by its columns."""
        layout = self.layout
        if isinstance(raw_row, Request):
            return self._logged_chat(raw_row, {}, origin)
        if isinstance(raw_row, Assembled):
            return self._plain_chat(raw_row.fields, {}, origin, raw_row.form)
        if layout.function is stored_chat:
            chat = stored_chat(raw_row)
            chat.had_media |= not layout.uses_images and bool(image_urls(chat.messages))
            return chat
        if layout.function:
            return self._logged_chat(self._users_request(raw_row), {}, origin)
        row = layout.as_columns(raw_row)
        request = None
        if layout.reads_logs:
            request = logged_request(row, layout.has_own_prompt(row))
        elif "messages" in layout.mapped_columns:
            request = request_around(row, layout.mapped_columns["messages"])
        if request:
            return self._logged_chat(request, row, origin)
        try:
            fields, columns = layout.fields(row)
        except UnknownFormError as error:
            _check_is_no_log(row, None)
            raise UnknownFormError(f"{error}. {_advice(row)}") from None
        kind = next((field for field in ("messages", "turns") if field in fields), "prompts")
        if layout.reads_logs and kind == "prompts":
            _check_is_no_log(row, columns.get("prompt", columns.get("input")))
        return self._plain_chat(fields, row, origin, f"{kind} ({', '.join(columns.values())})")

    def _plain_chat(
        self, fields: dict[str, Any], row: dict[str, Any], origin: str, form: str
    ) -> Chat:
        fields = to_json_data(fields)
        drop_padded_arguments(fields)
        return replace(chat_from_fields(fields, origin, self._conversation(row)), form=form)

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
        chat = chat_from_request(request, reply, origin, self._conversation(row, is_logged=True))
        if later_requests_key := response_id(request.response):
            self._items_by_response_id.add(later_requests_key, request.messages + reply)
        category = to_json_data(cell_at(row, mapped.get("category", "category")))
        chat.category = as_text(category).strip() or None
        return chat

    def _conversation(self, row: dict[str, Any], is_logged: bool = False) -> Conversation:
        media = {key: row[key] for key in row if is_media_key(key) and not self.layout.uses(key)}
        uses_images = self.layout.uses_images
        return Conversation(uses_images, to_json_data(media) if uses_images else media, is_logged)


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
