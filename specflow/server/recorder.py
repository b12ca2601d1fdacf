"""Writes served chat requests to files, in a thread of its own. data/logs/record.py reads them."""

import json
import os
import random
import re
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import Any

from prometheus_client import Counter

from specflow.base.decode_requests import prompt_key
from specflow.base.errors import UserError
from specflow.chat.sampling import GREEDY, NO_PENALTIES
from specflow.server.settings import PluginSettings
from specflow.server.tap import Served

# The keys of a request that shape its prompt or its reply. Nothing else of it is written.
_KEPT_KEYS = (
    *("model", "messages", "tools", "tool_choice", "response_format", "structured_outputs"),
    *("reasoning_effort", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("documents", "chat_template", "truncate_prompt_tokens", "allowed_token_ids", "bad_words"),
    *("logit_bias", "mm_processor_kwargs"),
)
_FILE_NAME = re.compile(r"requests-\d{8}T\d{12}-\d+\.jsonl")
_FILES = 16  # that the limits on size and age are each divided among
_MAX_BODY_BYTES = 12 << 20  # which a photograph fits into, and a row of data.path may have
_MAX_WAITING_BYTES = 64 << 20
_IDLE_SECONDS = 60  # after which old files are looked for, without any request
_RECORDS = Counter(
    "specflow:records", "Chat requests to record, by what became of them", ["outcome"]
)


class Recorder:
    """A record that cannot be written at once is dropped and counted."""

    def __init__(self, settings: PluginSettings, template_defaults: dict[str, Any]) -> None:
        assert settings.record
        self.folder = settings.record.expanduser().absolute()
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"SPECFLOW_RECORD cannot be made ({error}). Name another.") from None
        self.counts = {"written": 0, "dropped": 0}
        self._share, self._template_defaults = settings.record_share, template_defaults
        self._max_bytes, self._max_seconds = settings.record_gb * 1e9, settings.record_days * 86400
        self._queue: SimpleQueue[Served] = SimpleQueue()
        self._waiting_bytes = 0
        self._lock = threading.Lock()  # for `counts` and `_waiting_bytes`
        self._start_file()
        threading.Thread(target=self._write_forever, name="specflow-recorder", daemon=True).start()

    def add(self, served: Served) -> None:
        """Queue a request. The event loop calls this, so it touches no file."""
        if not served.chat_body or random.random() >= self._share:
            return
        size = sum(map(len, served.chat_body))
        with self._lock:
            has_room = size <= _MAX_BODY_BYTES and self._waiting_bytes < _MAX_WAITING_BYTES
            self._waiting_bytes += has_room * _memory(served)
        if has_room:
            self._queue.put(served)
        else:
            self._count("dropped")

    def _count(self, outcome: str) -> None:
        with self._lock:
            self.counts[outcome] += 1
        _RECORDS.labels(outcome).inc()

    def _write_forever(self) -> None:
        self._delete_old_files()
        while True:
            try:
                served = self._queue.get(timeout=_IDLE_SECONDS)
            except Empty:
                self._delete_old_files()
                continue
            try:
                self._append(f"{json.dumps(self._record(served))}\n".encode())
                self._count("written")
            except Exception:  # a full disk, most likely; nothing may end this thread
                self._count("dropped")
            with self._lock:
                self._waiting_bytes -= _memory(served)

    def _record(self, served: Served) -> dict[str, Any]:
        body = json.loads(b"".join(served.chat_body))
        request = {key: body[key] for key in _KEPT_KEYS if key in body}
        request |= {name: getattr(served.sampling, name) for name in (*vars(GREEDY), *NO_PENALTIES)}
        # In vLLM, the request's `reasoning_effort` beats the server's default for that option.
        defaults = {name: x for name, x in self._template_defaults.items() if not body.get(name)}
        request["chat_template_kwargs"] = defaults | (body.get("chat_template_kwargs") or {})
        return {
            "specflow_record": 1,
            "timestamp": served.started,
            "request": request,
            "prompt_key": prompt_key(served.prompt),
            "reply_tokens": served.reply,
            "accepted": served.counts.accepted,
            "steps": served.counts.steps,
        }

    def _start_file(self) -> None:
        """Each API server has files of its own, whose names sort by time."""
        now = datetime.now(UTC)
        self._file = self.folder / f"requests-{now:%Y%m%dT%H%M%S%f}-{os.getpid()}.jsonl"
        self._file_started, self._file_bytes = now.timestamp(), 0

    def _append(self, line: bytes) -> None:
        is_full = self._file_bytes + len(line) > self._max_bytes / _FILES
        if is_full or time.time() - self._file_started > self._max_seconds / _FILES:
            self._start_file()
            self._delete_old_files()
        descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            size = os.fstat(descriptor).st_size
            if os.write(descriptor, line) < len(line):
                os.ftruncate(descriptor, size)  # half a line would spoil the next one too
                raise OSError("the disk is full")
        finally:
            os.close(descriptor)
        self._file_bytes += len(line)

    def _delete_old_files(self) -> None:
        """Keep the newest that leave room, in size and in age, for one more file."""
        room = 1 - 1 / _FILES
        with suppress(OSError):  # another API server is doing the same, or the disk is away
            files = [file for file in self.folder.iterdir() if _FILE_NAME.fullmatch(file.name)]
            stats = {file: file.stat() for file in files}
            kept_bytes = 0
            for file in sorted(files, key=lambda file: -stats[file].st_mtime):
                kept_bytes += stats[file].st_size
                age = time.time() - stats[file].st_mtime
                if kept_bytes > room * self._max_bytes or age > room * self._max_seconds:
                    file.unlink(missing_ok=True)


def _memory(served: Served) -> int:
    """About the bytes that a waiting request holds, with Python's 36 for each token."""
    return sum(map(len, served.chat_body)) + 36 * (len(served.prompt) + len(served.reply))
