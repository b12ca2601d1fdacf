"""Reads a grammar from a setting, and checks that llguidance can compile it.

A grammar is passed around as text: a JSON schema if it starts with a brace, and otherwise GBNF.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.text import open_text

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 64  # levels of nested brackets
GrammarSetting = str | dict[str, Any]  # a file, or a JSON schema written in place
_STRING_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_TOO_LARGE = f"it is past the limits of {MAX_CHARACTERS} characters and {MAX_DEPTH} levels"


def is_schema(text: str) -> bool:
    return text.startswith("{")


def structured_outputs(text: str) -> dict[str, str]:
    """Return a grammar as the `structured_outputs` field of a request to a vLLM server."""
    return {"json" if is_schema(text) else "grammar": text}


def read_grammar(value: GrammarSetting | None, setting: str) -> str | None:
    """Return the text of a grammar file or of an inline schema, without compiling it.

    `setting` is the config key that `value` came from, for error messages.
    """
    if value is None:
        return None
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    path = Path(value).expanduser()
    if not path.is_file():
        raise UserError(f"{setting}: '{value}' is not a file. Give a .gbnf or JSON-schema file.")
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    # Stripping a text that was cut off could bring it under the limit, and hide the cut.
    return text if len(text) > MAX_CHARACTERS else text.strip()


def check_grammar(value: GrammarSetting | None, setting: str) -> str | None:
    """Read a grammar as `read_grammar` does, and raise a `UserError` if it does not compile."""
    text = read_grammar(value, setting)
    reason = None if text is None else grammar_error(text)
    if reason:
        name = f"'{value}'" if isinstance(value, str) else "the schema"
        raise UserError(f"{setting}: {name} cannot be used: {reason}. See docs/grammars.md.")
    return text


@lru_cache(maxsize=256)
def grammar_error(text: str) -> str | None:
    """Return the reason why a grammar cannot be used, or None if it can."""
    try:
        failed, messages = _validate(text)
    except ValueError as error:
        return shorten_error(str(error))
    if not failed:
        return None
    reason = messages[0]
    ignored = _ignored_if_lenient(text) if is_schema(text) else []
    if ignored:
        reason += (
            '. Add "x-guidance": {"lenient": true} to the schema to use it all the same, with '
            f"this unenforced: {'; '.join(ignored)}"
        )
    return reason


def _ignored_if_lenient(text: str) -> list[str]:
    """List what llguidance's lenient mode leaves unenforced, or nothing if it fails as well."""
    schema = json.loads(text)
    options = schema.get("x-guidance")
    schema["x-guidance"] = (options if isinstance(options, dict) else {}) | {"lenient": True}
    with suppress(ValueError):
        failed, warnings = _validate(json.dumps(schema))
        if not failed:
            return list(dict.fromkeys(warnings))
    return []


def _validate(text: str) -> tuple[bool, list[str]]:
    """Return whether llguidance refuses a grammar, and its error or its warnings."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(compile_grammar(text))
    return failed, list(map(shorten_error, messages))


def compile_grammar(text: str) -> str:
    """Convert a JSON schema or GBNF to the form that llguidance takes, or raise `ValueError`."""
    from llguidance import grammar_from

    if len(text) > MAX_CHARACTERS or _nesting_depth(text) > MAX_DEPTH:
        raise ValueError(_TOO_LARGE)
    if is_schema(text):
        json.loads(text)  # for an error with a line number
        return grammar_from("json_schema", text)
    if "::=" not in text:
        raise ValueError("it is neither a JSON schema (an object) nor GBNF (root ::= ...)")
    if not re.search(r"\broot\s*::=", text):
        raise ValueError("it has no rule named root, where GBNF starts")
    return grammar_from("gbnf", text)


def shorten_error(message: str) -> str:
    """Cut one of llguidance's messages, which can quote the whole grammar, down to one line."""
    first_lines = " ".join(message.strip().splitlines()[:2])
    return " ".join(first_lines.split())[:300].rstrip(".")


def _nesting_depth(text: str) -> int:
    opening, closing = ("{[", "}]") if is_schema(text) else ("(", ")")
    depth = max_depth = 0
    for character in _STRING_LITERAL.sub("", text):
        if character in opening:
            depth += 1
            max_depth = max(max_depth, depth)
        elif character in closing:
            depth -= 1
    return max_depth
