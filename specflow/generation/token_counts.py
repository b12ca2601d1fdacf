"""Count a chat's tokens without Transformers, which takes seconds to import."""

import json
import math
from datetime import datetime
from typing import Any

from specflow.chat.messages import Message
from specflow.target.config import Target
from specflow.target.tokenizer import saved_template

CHARACTERS_PER_TOKEN = 4  # for a target whose tokenizer.json is not at hand
_MAX_COUNTED_CHARACTERS = 200_000  # the rest of a longer text is taken to be like its start
# Typical figures, for a chat template that cannot be rendered here.
_USUAL_OPENING_TOKENS = 40
_USUAL_TURN_TOKENS = 12
_TRIAL_REPLY = "<think>\nA thought.\n</think>\n\nAn answer."


class TokenCounter:
    """Counts the tokens of messages, and knows how many the chat template puts around them."""

    def __init__(self, target: Target) -> None:
        from tokenizers import Tokenizer

        path = target.repository().file("tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(str(path)) if path else None
        except Exception:  # it raises nothing narrower; the first stage says what is wrong
            self.tokenizer = None
        self.opening_tokens = _USUAL_OPENING_TOKENS  # that the template adds before the first reply
        self.turn_tokens = _USUAL_TURN_TOKENS  # that it adds between one reply and the next
        # Some templates change earlier replies, for example to drop their reasoning. Each reply
        # then becomes a sample of its own.
        self.rewrites_turns = False
        self._measure_template(target)

    def count(self, text: str) -> int:
        if self.tokenizer is None:
            return math.ceil(len(text) / CHARACTERS_PER_TOKEN)
        start = text[:_MAX_COUNTED_CHARACTERS]
        tokens = len(self.tokenizer.encode(start, add_special_tokens=False).ids)
        return tokens * len(text) // max(len(start), 1)

    def count_message(self, message: Message) -> int:
        """Count a message's content, reasoning and tool calls, without the template's tokens."""
        calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
        return self.count(message["content"] + (message.get("reasoning_content") or "") + calls)

    def _measure_template(self, target: Target) -> None:
        """Render two tiny chats to see what the template adds. On failure, the defaults stay."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        config = target.read_file("tokenizer_config.json")
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token")
        }
        variables: dict[str, Any] = {
            **special_tokens,
            **target.template_options,
            "add_generation_prompt": True,
            "strftime_now": datetime.now().strftime,
        }
        question = {"role": "user", "content": ""}
        reply = {"role": "assistant", "content": _TRIAL_REPLY}
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            template = jinja.from_string(saved_template(target.repository()))
            first_prompt = template.render(messages=[question], **variables)
            second_prompt = template.render(messages=[question, reply, question], **variables)
        except Exception:  # a template can raise anything, and the usual figures will do
            return
        first_turn = first_prompt + _TRIAL_REPLY
        self.rewrites_turns = not second_prompt.startswith(first_turn)
        self.opening_tokens = self.count(first_prompt)
        if not self.rewrites_turns:
            self.turn_tokens = self.count(second_prompt.removeprefix(first_turn))
