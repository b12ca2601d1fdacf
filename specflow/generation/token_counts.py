"""Count a chat's tokens without Transformers, which takes seconds to import."""

import json
from datetime import datetime
from typing import Any

from specflow.data.chat import Message
from specflow.target.config import Target

CHARACTERS_PER_TOKEN = 4  # for a target whose tokenizer.json is not at hand
_USUAL_OPENING, _USUAL_TURN = 40, 12  # tokens, for a template that cannot be tried here
_REPLY = "<think>\nA thought.\n</think>\n\nAn answer."


class TokenCounter:
    """The target's tokenizer, and what its chat template adds to the messages."""

    def __init__(self, target: Target) -> None:
        from tokenizers import Tokenizer

        path = target.repository().file("tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(str(path)) if path else None
        except Exception:  # it raises nothing narrower; the first stage says what is wrong
            self.tokenizer = None
        self.opening, self.turn = _USUAL_OPENING, _USUAL_TURN
        self.rewrites_turns = False  # if so, every reply becomes a sample of its own
        self._try_template(target)

    def count(self, text: str) -> int:
        if self.tokenizer is None:
            return -(-len(text) // CHARACTERS_PER_TOKEN)
        return len(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def count_message(self, message: Message) -> int:
        """Without the template's own tokens."""
        calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
        return self.count(message["content"] + (message.get("reasoning_content") or "") + calls)

    def _try_template(self, target: Target) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        config = target.read_file("tokenizer_config.json")
        file = target.repository().file("chat_template.jinja")
        special = {name: value for name, value in config.items() if name.endswith("_token")}
        variables: dict[str, Any] = {
            **{k: v["content"] if isinstance(v, dict) else v for k, v in special.items()},
            **target.template_options,
            "add_generation_prompt": True,
            "strftime_now": datetime.now().strftime,
        }
        question, reply = {"role": "user", "content": ""}, {"role": "assistant", "content": _REPLY}
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            template = jinja.from_string(file.read_text() if file else config["chat_template"])
            first = template.render(messages=[question], **variables)
            second = template.render(messages=[question, reply, question], **variables)
        except Exception:  # a template can raise anything, and the usual figures will do
            return
        self.rewrites_turns = not second.startswith(first + _REPLY)
        self.opening = self.count(first)
        if not self.rewrites_turns:
            self.turn = self.count(second.removeprefix(first + _REPLY))
