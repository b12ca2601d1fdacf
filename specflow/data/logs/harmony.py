"""Reads Harmony's messages, in which gpt-oss thinks, calls tools and answers on three channels."""

from typing import Any

from specflow.data.logs.form import Form
from specflow.data.values import RowError

HARMONY_KEYS = frozenset(("channel", "recipient"))
_FUNCTIONS = "functions."  # the namespace of the user's own tools


class HarmonyMessage(Form):
    label = "a message"
    harmless = "content_type"
    wrappers = "author"

    role: str | None = None
    name: str | None = None
    channel: str = "final"
    recipient: str = "all"
    content: Any = None

    def item(self) -> dict[str, Any]:
        """Return the same as an item of the Responses API."""
        if self.channel not in ("analysis", "commentary", "final"):
            raise RowError(f"unknown channel {self.channel!r:.40}")
        if self.role != "assistant":
            name = self.name and self.name.removeprefix(_FUNCTIONS)
            return {"role": self.role, "name": name, "content": self.content}
        if self.recipient.startswith(_FUNCTIONS):
            name = self.recipient.removeprefix(_FUNCTIONS)
            return {"type": "harmony_call", "name": name, "content": self.content}
        if self.recipient not in ("all", "user"):
            raise RowError(f"it uses the built-in tool {self.recipient!r:.40}")
        if self.channel == "analysis":
            return {"type": "reasoning", "content": self.content}
        return {"role": self.role, "content": self.content}
