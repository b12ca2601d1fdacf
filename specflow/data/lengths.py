"""Finds which of a chat's turns fit a limit on tokens, without tokenizing all of a long chat."""

from bisect import bisect_left
from dataclasses import replace

from specflow.chat.messages import (
    Chat,
    ChatRejected,
    is_reply,
    measured_points,
    missing_replies,
)
from specflow.chat.rendering import reply_message
from specflow.chat.template import ChatTemplate

# A text's tokens are estimated from a sample of its characters, in pieces that are evenly spread.
_SMALL_SAMPLE, _LARGE_SAMPLE = 384, 8192
_PIECES = 8


def prompt_length(template: ChatTemplate, chat: Chat, point: int, limit: int) -> int:
    """Count the tokens of the request at `point`, as far as the data has the replies before it.

    The count stops at `limit + 1`.
    """
    request = chat.messages[: min([point, *missing_replies(chat, point)])]
    return len(template.for_chat(chat).prompt(request, chat.tools, limit + 1))


def measurable_part(template: ChatTemplate, limit: int, chat: Chat) -> Chat | None:
    """Return the chat if the request that is measured has at most `limit` tokens, or else None.

    A logged request that has more is cut after the last of its own turns that fits.
    """

    def is_too_long(point: int) -> bool:
        try:
            return prompt_length(template, chat, point, limit) > limit
        except ChatRejected:
            return True

    if not is_too_long(measured_points(chat)[0]):
        return chat
    earlier_points = measured_points(chat, "all")[:-1] if chat.is_logged else []
    fitting = bisect_left(earlier_points, True, key=is_too_long)
    if not fitting:
        return None
    end = earlier_points[fitting - 1]
    while chat.messages[end]["role"] == "assistant":  # the turn keeps its reply
        end += 1
    return replace(chat, messages=chat.messages[:end])


def estimate_tokens(template: ChatTemplate, chat: Chat, limit: int) -> int:
    """Estimate the tokens of the whole chat, and more closely if they may exceed `limit`."""
    messages = [  # some templates reject an empty reply
        reply_message(".") if message["role"] == "assistant" and not is_reply(message) else message
        for message in chat.messages
    ]
    text = template.for_chat(chat).probe(messages, chat.tools)
    tokens = _tokens_by_sample(template, text, _SMALL_SAMPLE)
    return tokens if tokens < limit / 3 else _tokens_by_sample(template, text, _LARGE_SAMPLE)


def _tokens_by_sample(template: ChatTemplate, text: str, characters: int) -> int:
    if len(text) <= characters:
        return len(template.encode(text))
    piece, stride = characters // _PIECES, len(text) // _PIECES
    starts = (number * stride + (stride - piece) // 2 for number in range(_PIECES))
    sample = "".join(text[start : start + piece] for start in starts)
    return len(template.encode(sample)) * len(text) // characters


def tokens_left_out(chat: Chat, tokens: int, point: int, prompt_tokens: int, limit: int) -> int:
    """Estimate how many of a chat's `tokens` come after the last reply whose prompt fits `limit`.

    The request at `point` is known to fit, with its `prompt_tokens`. The other tokens are taken to
    be spread over the later messages by their sizes.
    """
    if tokens <= limit:
        return 0
    sizes = [len(str(message)) for message in chat.messages[point:]]
    tokens_per_character = (tokens - prompt_tokens) / max(sum(sizes), 1)
    kept = position = float(prompt_tokens)
    for message, size in zip(chat.messages[point:], sizes, strict=True):
        if position > limit:
            break
        position += size * tokens_per_character
        if message["role"] == "assistant":
            kept = min(position, limit + 1)  # a reply is cut to fit
    return max(tokens - round(kept), 0)
