"""Reads tool calls out of a reply, in the syntax that the target's chat template writes them in.

The syntax is learnt by rendering calls made of placeholders. The text around them becomes a regular
expression, with a group for each placeholder.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specflow.chat.messages import Tools
from specflow.chat.rendering import (
    CALL_ID,
    FUNCTION,
    KEY,
    TAG,
    VALUE,
    between,
    placeholder,
    shared_end,
    shared_start,
    tool_call,
    units,
)

Calls = list[dict[str, Any]]
_ARGUMENTS = placeholder("arguments")
_NUMBER = 7194036  # a placeholder that is not a string
_NAME = r"[\w.\-]+"
_GROUPS = {
    FUNCTION: ("name", _NAME),
    CALL_ID: ("id", r"[\w.:\-]+"),
    _ARGUMENTS: ("arguments", ".*?"),
}
_CALL_PLACEHOLDER = re.compile(f"({'|'.join(_GROUPS)})")
_NOT_A_VALUE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass
class _ArgumentList:
    """Arguments that are written one by one, as in <parameter=KEY>VALUE</parameter>."""

    string_item: str  # the text of an argument whose value is a string
    other_item: str  # the same for a number, a list and so on
    joiner: str

    def read(self, text: str, schemas: dict[str, Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        while text.strip():
            key, arguments[key], text = self._read_first(text, schemas)
        return arguments

    def _read_first(self, text: str, schemas: dict[str, Any]) -> tuple[str, Any, str]:
        """Return the first argument's key and value, and the text after it."""
        items = [(self.string_item, True), (self.other_item, False)]
        starts = "|".join(_item_start(item, _NAME) for item, _ in items)
        for item, is_string in items:
            start = re.match(_item_start(item, f"({_NAME})"), text)
            if not start:
                continue
            key, rest = start[1], text[start.end() :]
            after_value = _exact(item.partition(VALUE)[2].rstrip())
            ends = rf"{after_value}(?:\s*{_loose(self.joiner)}(?={starts})|\s*\Z)"
            for end in re.finditer(ends, rest):  # a nested value can hold what looks like its end
                with suppress(*_NOT_A_VALUE):
                    value = self._value(rest[: end.start()], is_string, schemas.get(key))
                    return key, value, rest[end.end() :]
        raise ValueError("not an argument")

    def _value(self, text: str, is_string: bool, schema: Any) -> Any:
        if not is_string:
            return self._literal(text)
        if self.string_item != self.other_item:
            if self._quote in ("'", '"'):  # such a string has escapes
                with suppress(*_NOT_A_VALUE):
                    return self._literal(self._quote + text + self._quote)
            return text
        declared = schema.get("type") if isinstance(schema, dict) else None
        if "string" not in str(declared):  # the text alone cannot tell 7 from "7"
            with suppress(*_NOT_A_VALUE):
                return self._literal(text)
        return text

    @property
    def _quote(self) -> str:
        return self.string_item.partition(VALUE)[2].removesuffix(
            self.other_item.partition(VALUE)[2]
        )

    def _literal(self, text: str) -> Any:
        """Read JSON, Python, or JSON with bare keys and the template's own quotes."""
        with suppress(*_NOT_A_VALUE):
            return json.loads(text)
        with suppress(*_NOT_A_VALUE):
            return json.loads(json.dumps(ast.literal_eval(text)))
        pieces = text.split(self._quote) if self._quote else [text]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = [re.sub(rf"([{{,])({_NAME}):", r'\1"\2":', piece) for piece in pieces[::2]]
        return json.loads("".join(pieces))


@dataclass
class CallSyntax:
    """How a target writes the tool calls of a reply."""

    head: str  # the text before the first call's name, id or arguments
    call: re.Pattern[str]  # one call from there on, up to the next call or the calls' end
    argument_list: _ArgumentList | None  # None for a JSON object
    has_tags: bool  # without any, a call is bare JSON

    def split(self, text: str, tools: Tools) -> tuple[str, Calls]:
        """Return a reply's text and its calls. A call's id is empty unless the target wrote it."""
        if not tools and not self.has_tags:  # then such JSON is an answer
            return text, []
        for head in re.finditer(_loose(self.head) or r"\A", text):
            with suppress(*_NOT_A_VALUE):
                calls, text_after = self._read_calls(text[head.end() :], tools)
                return text[: head.start()].rstrip() + text_after, calls
        return _split_by_name(text, tools)

    def _read_calls(self, text: str, tools: Tools) -> tuple[Calls, str]:
        """Return the calls that the text starts with, and what follows them."""
        calls: Calls = []
        while found := self.call.match(text):
            name, written = found["name"], found["arguments"]
            if self.argument_list:
                arguments = self.argument_list.read(written, _schemas(tools, name))
            elif not isinstance(arguments := json.loads(written), dict):
                break
            calls.append(tool_call(name, arguments, found.groupdict().get("id", "")))
            text = text[found.end() :]
            if found["end"] is not None:
                return calls, text.strip()
        raise ValueError("not a call")


def learn_call_syntax(write: Callable[[Calls], str]) -> CallSyntax | None:
    """`write` returns the reply that makes the given calls, or "" if the template has none."""

    def one_call(arguments: dict[str, Any]) -> str:
        return write([tool_call(FUNCTION, arguments)])

    text = one_call({KEY: VALUE})
    if not all(word in text for word in (FUNCTION, KEY, VALUE)):
        return None
    argument_list = None
    as_json = re.search(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}', text)
    if as_json:
        written = as_json.group()
    else:
        empty = one_call({})
        start = min(shared_start(empty, text), text.index(KEY))
        end = shared_end(empty[start:], text.partition(VALUE)[2])
        written = text[start : len(text) - end]
        with_number = one_call({KEY: _NUMBER}).replace(str(_NUMBER), VALUE)
        other_item = with_number[start : len(with_number) - end] or written
        two_items = one_call({KEY: VALUE, f"{KEY}2": VALUE}).replace(f"{KEY}2", KEY)
        argument_list = _ArgumentList(written, other_item, between(two_items, written, written))

    head, *middle, tail = _CALL_PLACEHOLDER.split(text.replace(written, _ARGUMENTS))
    if FUNCTION not in middle:
        return None
    second_id = CALL_ID.upper()
    two_calls = write([tool_call(FUNCTION, {KEY: VALUE}, id_) for id_ in (CALL_ID, second_id)])
    pieces = _CALL_PLACEHOLDER.split(
        two_calls.replace(written, _ARGUMENTS).replace(second_id, CALL_ID)
    )
    tails, separators = [tail], []
    if len(pieces) == 2 * len(middle) + 3:
        tails, separators = [pieces[-1], tail], [_loose(pieces[len(middle) + 1])]
    # Text may follow the calls only if a tag shows where they end.
    ends = "|".join(_loose(text) + ("" if TAG.search(text) else r"\s*\Z") for text in tails)
    endings = [*separators, f"(?P<end>{ends})"]
    if separators and re.match(separators[0], tail.lstrip()):  # the longer one has to come first
        endings.reverse()
    pattern = rf"\s*{_call_pattern(middle)}\s*(?:{'|'.join(endings)})"
    return CallSyntax(head, re.compile(pattern, re.DOTALL), argument_list, bool(TAG.search(text)))


def _call_pattern(pieces: list[str]) -> str:
    """Join placeholders and the texts between them. A repeated one must have the same value."""
    patterns = []
    for index, piece in enumerate(pieces):
        if piece not in _GROUPS:
            patterns.append(_loose(piece))
            continue
        group, pattern = _GROUPS[piece]
        patterns.append(f"(?P={group})" if piece in pieces[:index] else f"(?P<{group}>{pattern})")
    return r"\s*".join(filter(None, patterns))


def _split_by_name(text: str, tools: Tools) -> tuple[str, Calls]:
    """Read a call whose header is not the template's: tags around a tool's name, then JSON.

    gpt-oss, for one, orders its header otherwise than its template does.
    """
    names = "|".join(re.escape(tool["function"]["name"]) for tool in tools or [])
    header = rf"(?:{TAG.pattern})[^\n]*?\b({names})\b[^\n{{]*(?:{TAG.pattern})\s*"
    if names and (found := re.search(header + r"(\{.*\})\s*\Z", text, re.DOTALL)):
        with suppress(*_NOT_A_VALUE):
            return text[: found.start()].rstrip(), [tool_call(found[1], json.loads(found[2]), "")]
    return text, []


def _schemas(tools: Tools, name: str) -> dict[str, Any]:
    """Return the JSON schema of each of a tool's arguments."""
    for tool in tools or []:
        parameters = tool["function"].get("parameters")
        if tool["function"]["name"] == name and isinstance(parameters, dict):
            properties = parameters.get("properties")
            return properties if isinstance(properties, dict) else {}
    return {}


def _loose(text: str) -> str:
    """Return a pattern for markup, whatever its white space and the numbers that count calls."""
    words = [unit for unit in units(text) if not unit.isspace()]
    return r"\s*".join(r"\d+" if word.isdigit() else re.escape(word) for word in words)


def _exact(text: str) -> str:
    """Return a pattern for markup beside a value, whose own white space must not be taken."""
    return "".join(re.escape(char) + "?" * char.isspace() for char in text)


def _item_start(item: str, key_pattern: str) -> str:
    before_key = item.partition(KEY)[0]
    return rf"\s*{_loose(before_key)}{key_pattern}{_exact(between(item, KEY, VALUE))}"
