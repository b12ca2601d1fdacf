"""Reads the rows of a local file, as the kind that its suffix names."""

import re
from pathlib import Path
from typing import TextIO

from specflow.base.errors import UserError
from specflow.base.text import open_text, printable_name
from specflow.data.readers.csv_files import csv_rows
from specflow.data.readers.json_files import json_rows
from specflow.data.readers.layout import Layout
from specflow.data.readers.paths import file_kind
from specflow.data.values import LogLine, RawRows, RowError, numbered_lines

# Tables, JSON and logs are often saved as .txt too, and their lines must not become prompts.
_JSON_START = re.compile(r'[\[{]$|\[?\s*\{\s*"[^"]*"\s*:|\[\s*".*"\s*[,\]]')
_LOG_LINE = re.compile(
    r"[^'\"]{0,80}(DEBUG|INFO|WARNING|ERROR) \d\d-\d\d \d\d:\d\d:\d\d"  # vLLM's
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S* .{0,60}\b(DEBUG|INFO|WARN|WARNING|ERROR)\b"
)


def file_rows(file: Path, layout: Layout, encoding: str | None = None) -> RawRows:
    name, kind = printable_name(file), file_kind(file, layout.format)
    if kind == "parquet":
        from specflow.data.readers.arrow import parquet_rows

        yield from parquet_rows(file, layout)
        return
    with open_text(file, encoding) as text:
        if kind in ("json", "jsonl"):
            yield from json_rows(text, name, kind, layout)
        elif kind in ("csv", "tsv"):
            yield from csv_rows(text, name, layout)
        else:
            yield from _line_rows(text, name, kind, layout)


def _line_rows(text: TextIO, name: str, kind: str, layout: Layout) -> RawRows:
    """Yield the lines of a log, or of a file with a prompt per line."""
    is_first = True
    for number, line in numbered_lines(text):
        origin = f"{name}:{number}"
        if isinstance(line, RowError):
            yield origin, line
        elif line := line.strip():
            if kind == "text" and layout.format != "text":
                _check_is_prompt(line, origin, is_first, layout)
            is_first = False
            yield origin, LogLine(line) if kind == "log" else line


def _check_is_prompt(line: str, origin: str, is_first: bool, layout: Layout) -> None:
    if _LOG_LINE.match(line):
        problem = "a line of a log. For vLLM's log, set data.format=vllm"
    elif is_first and _JSON_START.match(line):
        problem = "JSON. Name the file .jsonl or .json"
    elif is_first and layout.finds_prompt(re.split(r"[,;|](?! )|\t", line.replace('"', ""))):
        problem = "a table's header. Name the file .csv"
    else:
        return
    raise UserError(f"{origin} is {problem}. If each line is a prompt, set data.format=text.")
