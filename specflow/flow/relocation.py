"""Point a stored serve command at the store's present place, which may not be where it was made."""

import ast
import json
import re
import shlex
from collections.abc import Callable
from contextlib import suppress

_STRING_LITERAL = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")


def replace_paths(command: str, replace: Callable[[str], str]) -> str:
    """Pass whatever may be a path through `replace`, which returns any other text as it is.

    A path may be a word of the command, or a string inside a word of JSON or Python.
    """

    def replace_literal(match: re.Match[str]) -> str:
        is_json = match[0].startswith('"')
        with suppress(ValueError, SyntaxError):
            text = json.loads(match[0]) if is_json else ast.literal_eval(match[0])
            if (path := replace(text)) != text:
                return json.dumps(path) if is_json else repr(path)
        return match[0]

    try:
        words = shlex.split(command)
    except ValueError:  # a plug-in's command need not be one for a shell
        return command
    replaced = [
        replace(word) if word.startswith("/") else _STRING_LITERAL.sub(replace_literal, word)
        for word in words
    ]
    return command if replaced == words else shlex.join(replaced)
