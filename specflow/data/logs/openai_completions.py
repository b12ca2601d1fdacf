"""Reads OpenAI's Completions API, and takes apart a prompt that a chat template has formatted."""

import re
from typing import Any

from specflow.data.logs.form import Request, ServedRequest
from specflow.data.values import RowError

# How each family of templates starts a turn, with the role, and how it ends one.
_TURN_MARKERS = [
    (re.compile(start), re.compile(rf"(?:{end})\s*\Z"))
    for start, end in (
        (r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)", r"<\|im_end\|>"),  # ChatML, Phi-4
        (r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n", r"<\|eo[tm]_id\|>"),  # Llama 3
        (r"<\|header_start\|>(\w+)<\|header_end\|>\n\n", r"<\|eo[tm]\|>"),  # Llama 4
        (r"<start_of_turn>(\w+)\n", "<end_of_turn>"),  # Gemma
        (r"<\|start_of_role\|>(\w+)<\|end_of_role\|>", r"<\|end_of_text\|>"),  # Granite
        (r"<\|(system|user|assistant)\|>\n?", r"<\|end\|>|</s>"),  # Phi-3, Zephyr
    )
]
_ANY_MARKER = re.compile(r"<[|\uff5c][^<>\s]{1,40}>|\[/?INST\]|<(start|end)_of_\w+>")
_TEXT_START = re.compile(r"\s*(<\|begin_of_text\|>|<\|startoftext\|>|<bos>|<s>)*\s*")
_OPENED_THOUGHT = re.compile(r"\s*(<think>\s*(</think>)?)?\s*")
# Llama's template writes these lines itself, and would write them a second time.
_LLAMA_DATES = re.compile(r"\ACutting Knowledge Date: .*\nToday Date: .*\n*")


class CompletionRequest(ServedRequest):
    # `max_gen_len` is of Llama on Bedrock, whose requests are otherwise the same.
    harmless = "add_special_tokens max_gen_len"

    prompt: Any
    suffix: None = None
    prompt_embeds: None = None

    def request(self, is_chat: bool = False) -> Request:
        """Text without a template's markers is the user's, unless it is known to be a chat."""
        is_one_of_a_list = isinstance(self.prompt, list) and len(self.prompt) == 1
        prompt = self.prompt[0] if is_one_of_a_list else self.prompt
        if not isinstance(prompt, str):
            raise RowError(f"a request's prompt must be one text, not {prompt!r:.40}")
        request = self.served("OpenAI Completions", [{"role": "user", "content": prompt}])
        for start, end in _TURN_MARKERS:
            before, *pieces = start.split(prompt)
            if pieces and _TEXT_START.fullmatch(before):
                request.messages = _turns(list(zip(pieces[::2], pieces[1::2], strict=True)), end)
                if "</think>" in pieces[-1]:  # an empty thought is how templates turn thinking off
                    request.template_options["enable_thinking"] = False
                return request
        if is_chat or _ANY_MARKER.search(prompt):
            raise RowError(
                "its prompt is formatted by an unknown chat template. Log the JSON bodies"
            )
        return request


def _turns(turns: list[tuple[str, str]], end: re.Pattern[str]) -> list[Any]:
    last_role, last_text = turns.pop()
    if last_role not in ("assistant", "model") or not _OPENED_THOUGHT.fullmatch(last_text):
        raise RowError("its prompt does not end where a reply starts; --max-log-len may cut it off")
    messages = []
    for role, text in turns:
        content, is_ended = end.subn("", text)
        if not is_ended or _ANY_MARKER.search(content):
            raise RowError("its prompt has special tokens inside a turn, such as those of images")
        messages.append({"role": role, "content": _LLAMA_DATES.sub("", content)})
    return messages
