"""Shows how the rows were read, and warns if they do not look like prompts."""

import json
from dataclasses import dataclass, field

from specflow.chat.messages import Chat, content_parts, image_urls

_MAX_FORMS = 8
_MAX_SHOWN_MESSAGES = 8
_MAX_SHOWN_CHARACTERS = 100  # of one message
_TINY_BYTES = 12  # a row whose questions together have fewer is tiny
_NEARLY_ALL = 0.8
_MIN_ROWS = 5  # fewer prove nothing


@dataclass
class Overview:
    """What `prepare` has seen of the usable rows."""

    forms: list[str] = field(default_factory=list)  # the first few that they were read as
    rows: int = 0
    tiny_rows: int = 0
    distinct_rows: int = 0

    def add(self, chat: Chat) -> bool:
        """Count a row, and return whether it is the first of its form."""
        self.rows += 1
        questions = (message["content"] for message in chat.messages if message["role"] == "user")
        is_short = sum(len(text.strip().encode()) for text in questions) < _TINY_BYTES
        self.tiny_rows += is_short and not image_urls(chat.messages)
        if not chat.form or chat.form in self.forms or len(self.forms) == _MAX_FORMS:
            return False
        self.forms.append(chat.form)
        return True

    def set_distinct_rows(self, count: int) -> None:
        self.distinct_rows = count

    def warnings(self) -> list[str]:
        if self.rows < _MIN_ROWS or not self.forms:  # the target's own prompts have no form
            return []
        findings = []
        if self.tiny_rows >= _NEARLY_ALL * self.rows:
            findings.append(f"tiny: {self.tiny_rows} of {self.rows} are under {_TINY_BYTES} bytes")
        if self.rows - self.distinct_rows >= _NEARLY_ALL * self.rows:
            findings.append(f"alike: {self.rows} rows have {self.distinct_rows} distinct ones")
        return [
            f"Nearly all prompts are {finding}. If the wrong column was read, set data.columns."
            for finding in findings
        ]


def show_chat(chat: Chat) -> str:
    """Return a line for each of a chat's first and last messages, and one for its tools."""
    lines = []
    for message in chat.messages:
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [f"{call['name']}({json.dumps(call['arguments'])})" for call in functions]
        parts = [part.get("text", "[image]") for part in content_parts(message)]
        text = _shorten(" ".join([*parts, *calls]))
        lines.append(f"{message['role']}: {text or '(no text)'}")
    hidden = len(lines) - _MAX_SHOWN_MESSAGES
    if hidden > 0:
        half = _MAX_SHOWN_MESSAGES // 2
        lines[half:-half] = [f"({hidden} more)"]
    if chat.tools:
        names = [str(tool.get("function", tool).get("name")) for tool in chat.tools]
        lines.append(f"tools: {_shorten(', '.join(names))}")
    return "\n".join(f"  {line}" for line in lines)


def _shorten(text: str) -> str:
    text = " ".join(text[: 4 * _MAX_SHOWN_CHARACTERS].split())
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}…"
