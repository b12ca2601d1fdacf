"""A grammar as text: a JSON schema if it starts with a brace, and otherwise GBNF."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.data.readers.encoding import as_text_stream, open_bytes

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 64  # of brackets
GrammarSetting = str | dict[str, Any]  # a file, or a JSON schema written in place
_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_TOO_LARGE = f"it is past the limits of {MAX_CHARACTERS} characters and {MAX_DEPTH} levels"


class BadGrammar(Exception):
    """Why a grammar cannot be used."""


def is_schema(text: str) -> bool:
    return text.startswith("{")


def read_grammar(value: GrammarSetting | None, setting: str) -> str | None:
    """The text that a setting stands for. Not yet compiled."""
    if not isinstance(value, str):
        return None if value is None else json.dumps(value, ensure_ascii=False)
    path = Path(value).expanduser()
    if not path.is_file():
        raise UserError(f"{setting}: '{value}' is not a file. Give a .gbnf or JSON-schema file.")
    with open_bytes(path) as stream:
        head = stream.read(4096)
        stream.seek(0)
        text = as_text_stream(stream, head, value).read(MAX_CHARACTERS + 1)
    return text if len(text) > MAX_CHARACTERS else text.strip()


def check_grammar(value: GrammarSetting | None, setting: str) -> str | None:
    """`read_grammar`, for one that compiles."""
    text = read_grammar(value, setting)
    if text is not None and (reason := fault(text)):
        name = f"'{value}'" if isinstance(value, str) else "the schema"
        raise UserError(f"{setting}: {name} cannot be used: {reason}. See docs/grammars.md.")
    return text


@lru_cache(maxsize=256)
def fault(text: str) -> str | None:
    from llguidance import LLMatcher

    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(compiled(text))
    except BadGrammar as error:
        return str(error)
    if not failed:
        return None
    reason = shorten(messages[0])
    if is_schema(text) and (ignored := _ignored_if_lenient(text)):
        reason += (
            '. Add "x-guidance": {"lenient": true} to the schema to use it all the same, with '
            f"this unenforced: {'; '.join(ignored)}"
        )
    return reason


def _ignored_if_lenient(schema: str) -> list[str]:
    """What llguidance's lenient mode leaves unenforced. Empty if that refuses the schema too."""
    from llguidance import LLMatcher

    values = json.loads(schema)
    options = values.get("x-guidance")
    values["x-guidance"] = (options if isinstance(options, dict) else {}) | {"lenient": True}
    with suppress(BadGrammar):
        failed, warnings = LLMatcher.validate_grammar_with_warnings(compiled(json.dumps(values)))
        if not failed:
            return list(dict.fromkeys(map(shorten, warnings)))
    return []


def compiled(text: str) -> str:
    """In the form that llguidance's matcher takes."""
    from llguidance import grammar_from

    if len(text) > MAX_CHARACTERS or _depth(text) > MAX_DEPTH:
        raise BadGrammar(_TOO_LARGE)
    if not is_schema(text) and "::=" not in text:
        raise BadGrammar("it is neither a JSON schema (an object) nor GBNF (root ::= ...)")
    try:
        if is_schema(text):
            json.loads(text)  # for an error with a line number
        return grammar_from("json_schema" if is_schema(text) else "gbnf", text)
    except ValueError as error:
        raise BadGrammar(shorten(str(error))) from None


def shorten(message: str) -> str:
    return " ".join(" ".join(message.strip().splitlines()[:2]).split())[:300].rstrip(".")


def _depth(text: str) -> int:
    opening, closing = ("{[", "}]") if is_schema(text) else ("(", ")")
    depth = deepest = 0
    for character in _QUOTED.sub("", text):
        depth += (character in opening) - (character in closing)
        deepest = max(deepest, depth)
    return deepest
