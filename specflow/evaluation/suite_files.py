"""Finds a suite's files in the user's copy or the hub's, and reads the prompts that it measures."""

import random
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from specflow.base.errors import UserError, first_line
from specflow.base.quotes import quote_values
from specflow.base.revisions import hub_error
from specflow.chat.messages import Chat
from specflow.data.readers import Source
from specflow.data.readers.conversations import chat_from_fields
from specflow.data.readers.hub import resolve_revision
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.paths import data_files
from specflow.data.readers.values import RowError
from specflow.evaluation.suites import Suite


def find_files(suite: Suite, sources: list[Source]) -> dict[str, Path]:
    """Return each of the suite's files by its name, without the suffix. Others are passed over."""
    if len(sources) != 1:
        raise UserError(f"eval.prompts has to name one copy of {suite.title}. {suite.download}.")
    (source,) = sources
    files = data_files(_download(suite, source) if source.is_hub else source.path)
    if suite.file and len(files) == 1:
        return {suite.file: files[0]}
    matches = {
        name: [file for file in files if file.name.partition(".")[0].lower() == name.lower()]
        for name in ([suite.file] if suite.file else suite.sizes)
    }
    if missing := [f"{name}.jsonl" for name, found in matches.items() if not found]:
        raise _incomplete_error(suite, source.path, missing)
    for first, *others in matches.values():
        if others:
            raise UserError(
                f"eval.prompts holds both {first} and {others[0]}. Name a folder with only one."
            )
    return {name: found[0] for name, found in matches.items()}


def _download(suite: Suite, source: Source) -> str:
    """Return a folder with the hub's files. `datasets` would join them, and lose their names."""
    from huggingface_hub import snapshot_download

    try:
        commit = resolve_revision(source.hub_name, source.revision)
        folder = snapshot_download(
            source.hub_name,
            repo_type="dataset",
            revision=commit,
            allow_patterns="*.jsonl",
            local_files_only=bool(hub_error(source.hub_name, commit, "dataset")),
        )
    except Exception as error:  # the HTTP client's errors have no stable base class
        raise UserError(
            f"Cannot get {suite.title}: {first_line(error)}\n{suite.download}."
        ) from error
    return str(folder)


def read_suite(suite: Suite, files: dict[str, Path]) -> list[Chat]:
    """Return the rows that the authors measure. The categories take turns.

    So the first few rows, or the share that one repeat times, have some of each category.
    """
    by_category: dict[str, list[Chat]] = {category: [] for category in suite.sizes}
    for name, file in files.items():
        for chat in _read_file(suite, name, file):
            by_category[str(chat.category)].append(chat)
    if missing := [category for category, chats in by_category.items() if not chats]:
        raise _incomplete_error(suite, "eval.prompts", missing)
    for category, chats in by_category.items():
        if suite.shuffle_seed is not None and len(chats) > suite.sizes[category]:
            random.Random(suite.shuffle_seed).shuffle(chats)
        del chats[suite.sizes[category] :]
    return [chat for turn in zip_longest(*by_category.values()) for chat in turn if chat]


def _read_file(suite: Suite, name: str, file: Path) -> Iterator[Chat]:
    """No row may be skipped, since a shuffle would then choose other rows than the authors'."""
    for origin, row in file_rows(file, Layout(suite.column, {})):
        try:
            if isinstance(row, RowError):
                raise row
            if not isinstance(row, dict) or suite.column not in row:
                raise RowError(f"it lacks the column {suite.column}")
            label = str(row.get("category")) if suite.file else name
            category = suite.merged.get(label, label)
            if category not in suite.sizes:
                raise RowError(f"its category is {row.get('category')!r:.40}")
            yield chat_from_fields({suite.column: row[suite.column], "category": category}, origin)
        except RowError as error:
            reason = quote_values(str(error))
            raise UserError(
                f"{origin} is not a row of {suite.title}: {reason}.\n{suite.download}."
            ) from None


def _incomplete_error(suite: Suite, where: str, missing: list[str]) -> UserError:
    return UserError(
        f"{where} is not the whole of {suite.title}: it lacks {', '.join(missing)}.\n"
        f"{suite.download}. To measure only what you have, remove eval.suite."
    )
