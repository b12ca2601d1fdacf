"""Finds how a target sets its reasoning apart from its answer, by rendering its chat template."""

import re
from dataclasses import dataclass

from specflow.chat.rendering import (
    ANSWER,
    ASKED,
    FUNCTION,
    QUESTION,
    TAG,
    THOUGHT,
    Renderer,
    between,
    reply_message,
    shared_start,
    tool_call,
)


@dataclass(frozen=True)
class ThoughtMarkers:
    """The text before and after a reply's reasoning, each with its white space."""

    opener: str
    closer: str

    def is_open_after(self, prompt: str) -> bool:
        """Tell whether the prompt starts the thought, so that the reply begins inside it."""
        return prompt.rstrip().endswith(self.opener.strip())

    def is_closed_after(self, prompt: str) -> bool:
        """Tell whether the prompt ends in an empty thought, which turns thinking off."""
        before, closer, after = prompt.rpartition(self.closer.strip())
        if not closer or after.strip():
            return False
        # A closer of several tags is the start of a new turn, as every prompt has one.
        return self.is_open_after(before) or bool(TAG.fullmatch(closer))

    def after(self, prompt: str, thought: str) -> str:
        """Put the opener before a thought, unless the prompt has it."""
        return thought if self.is_open_after(prompt) else self.opener + thought

    def split(self, text: str) -> tuple[str | None, str]:
        """Return the thought that the text starts with, if it has a whole one, and the rest."""
        thought, closer, rest = text.partition(self.closer.strip())
        before, opener, inside = thought.partition(self.opener.strip())
        if not closer or (opener and before.strip()):
            return None, text
        return inside if opener else thought, rest


def find_thought_markers(renderer: Renderer) -> ThoughtMarkers | None:
    """Return the markers that the template writes, strips from old turns, or prefills."""
    prompt = renderer.probe([ASKED], prompt=True).partition(QUESTION)[2]
    for find in (_written, _stripped, _prefilled, _among_special_tokens):
        markers = find(renderer, prompt)
        if markers:
            return markers
    return None


def _written(renderer: Renderer, prompt: str) -> ThoughtMarkers | None:
    """Render a reply with reasoning. Some templates show that only before a tool call."""
    for content, calls in ((ANSWER, []), ("", [tool_call(FUNCTION, {})])):
        text, plain = (
            renderer.probe([ASKED, reply_message(content, reasoning, calls)]).partition(QUESTION)[2]
            for reasoning in (THOUGHT, "")
        )
        end = content or FUNCTION
        if end not in text.partition(THOUGHT)[2]:
            continue
        before, closer = text.partition(THOUGHT)[0], between(text, THOUGHT, end)
        opener = before[shared_start(prompt, before) :]
        if not opener.strip() and (tags := list(TAG.finditer(before))):  # the prompt has it
            opener = before[tags[-1].start() :]
        # What leads to the answer without a thought, too, is no part of the closer.
        lead = plain[shared_start(prompt, plain) :].partition(end)[0]
        lead = lead.rpartition(opener.strip())[2] if opener.strip() else lead
        if closer.removesuffix(lead.lstrip()).strip():
            closer = closer.removesuffix(lead.lstrip())
        elif first_tag := re.match(rf"\s*(?:{TAG.pattern})\s*", closer):
            closer = first_tag.group()
        if opener.strip() and closer.strip():
            return ThoughtMarkers(opener, closer)
    return None


def _stripped(renderer: Renderer, prompt: str) -> ThoughtMarkers | None:
    """Look for two tags whose inside the template drops from an earlier reply."""
    tags = list(dict.fromkeys(TAG.findall(str(renderer.tokenizer.chat_template))))

    def is_dropped(content: str) -> bool:
        text = renderer.probe([ASKED, reply_message(content + ANSWER), ASKED], prompt=True)
        return ANSWER in text and THOUGHT not in text

    all_tags = "".join(tags)
    for closer in tags:
        if not is_dropped(all_tags.replace(closer, "") + THOUGHT + closer):
            continue
        # The opener is the closer's twin, even where the template never names it.
        letters = re.sub(r"\W", "", closer)
        twins = [tag for tag in tags if tag != closer and re.sub(r"\W", "", tag) == letters]
        for opener in [*twins, closer.replace("/", "", 1), *tags]:
            if opener != closer and is_dropped(opener + THOUGHT + closer):
                return _spaced_as_in(prompt, opener, closer)
    return None


def _prefilled(renderer: Renderer, prompt: str) -> ThoughtMarkers | None:
    """Look for a tag such as <think> that prompts have and answered turns lack."""
    answered = renderer.probe([ASKED, reply_message(ANSWER), ASKED], prompt=True)
    prefill = prompt[shared_start(prompt, between(answered, QUESTION, ANSWER)) :]
    tag = re.fullmatch(r"\s*<(\w+)>\s*(</\1>\s*)?", prefill)
    if tag:
        return _spaced_as_in(prompt, f"<{tag[1]}>", f"</{tag[1]}>")
    # With thinking off, a prompt may close a thought that it never opened.
    tag, source = re.search(r"</(\w+)>\s*\Z", prompt), str(renderer.tokenizer.chat_template)
    if tag and f"<{tag[1]}>" in source and f"<{tag[1]}>" not in answered:
        return ThoughtMarkers(f"<{tag[1]}>", f"</{tag[1]}>")
    return None


def _among_special_tokens(renderer: Renderer, prompt: str) -> ThoughtMarkers | None:
    """Without a sign from the template, trust a pair of special tokens named for thinking.

    Left in a reply's text, they would vanish and the thought would stay.
    """
    for closer in renderer.special_tokens:
        opener = closer.replace("/", "", 1)
        is_pair = opener != closer and opener in renderer.special_tokens
        if is_pair and re.search("think|thought|reason", closer, re.IGNORECASE):
            return _spaced_as_in(prompt, opener, closer)
    return None


def _spaced_as_in(prompt: str, opener: str, closer: str) -> ThoughtMarkers:
    """Put the tags on lines of their own if the prompt does so with the opener."""
    if f"{opener}\n" in prompt:
        return ThoughtMarkers(f"{opener}\n", f"\n{closer}\n\n")
    return ThoughtMarkers(opener, closer)
