"""Turns chats into training samples, with the data's replies or with new ones from the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from specflow.base.files import digest
from specflow.base.requests import Reply, Request
from specflow.chat.messages import (
    Answerer,
    Chat,
    ChatRejected,
    Message,
    fill_replies,
    measured_points,
    reply_points,
)
from specflow.chat.row_warnings import RowWarning
from specflow.chat.template import ChatTemplate
from specflow.chat.transcript import Transcript

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class AnsweredChat:
    """A chat with its replies, and the training samples that it gives."""

    chat: Chat
    transcript: Transcript = field(default_factory=Transcript)
    # Hidden states by the sample's index, if the backend returned them with the reply.
    states: dict[int, "Tensor"] = field(default_factory=dict)
    fault: str | None = None  # why there is no sample


def data_replies(
    chats: Sequence[Chat], template: ChatTemplate, max_length: int
) -> list[AnsweredChat]:
    """Tokenize chats with the replies that they already have."""
    rows = [AnsweredChat(chat) for chat in chats]
    for row in rows:
        try:
            row.transcript = template.transcript(row.chat, max_length)
            if not row.transcript.samples:
                row.fault = "it has no reply that fits"
        except ChatRejected as error:
            row.fault = str(error)
    return rows


def target_replies(
    chats: Sequence[Chat],
    template: ChatTemplate,
    write: Callable[[list[Request]], list[Reply]],
    pattern: Request,
    max_length: int,
    max_turns: int | None,
) -> list[AnsweredChat]:
    """Replace each reply with the target's, so that later turns build on what it said before.

    `write` runs the target on a batch of requests: first on the first turn of every chat, then on
    the second, and so on. Each request takes its sampling settings from `pattern`.
    """
    points = [reply_points(chat.messages)[:max_turns] for chat in chats]
    return _write_replies(chats, points, template, write, pattern, max_length)


def measured_replies(
    chats: Sequence[Chat],
    template: ChatTemplate,
    write: Callable[[list[Request]], list[Reply]],
    pattern: Request,
    history_tokens: int,
) -> list[AnsweredChat]:
    """Have the target answer the one request of each chat that `evaluate` measures by default.

    Its earlier replies stay the data's. Those that the data lacks get up to `history_tokens`.
    """
    points = [measured_points(chat) for chat in chats]
    answer = answerer(template, write, replace(pattern, max_new_tokens=history_tokens))
    chats = fill_replies(chats, [point for (point,) in points], answer)
    return _write_replies(chats, points, template, write, pattern, template.context)


def answerer(
    template: ChatTemplate, write: Callable[[list[Request]], list[Reply]], pattern: Request
) -> Answerer:
    """Return a function that has the target reply to whole requests."""

    def answer(requests: list[Chat]) -> list[Message | None]:
        ends = [[len(request.messages)] for request in requests]
        rows = _write_replies(requests, ends, template, write, pattern, template.context)
        return [None if row.fault else row.chat.messages[-1] for row in rows]

    return answer


def _write_replies(
    chats: Sequence[Chat],
    points: list[list[int]],
    template: ChatTemplate,
    write: Callable[[list[Request]], list[Reply]],
    pattern: Request,
    max_length: int,
) -> list[AnsweredChat]:
    """Write a reply at each of a chat's `points`, which are consecutive `reply_points`."""
    rows = [AnsweredChat(replace(chat, messages=[])) for chat in chats]
    turn_counts = [len(chat_points) for chat_points in points]  # lowered when a chat has to stop

    for turn in range(max(turn_counts, default=0)):
        requests: dict[int, Request] = {}  # by the chat's index
        for index, (chat, row) in enumerate(zip(chats, rows, strict=True)):
            if turn >= turn_counts[index]:
                continue
            context, kept_data_call = _context(
                row.chat.messages, chat.messages, points[index], turn
            )
            try:
                for message in row.chat.messages[-1:]:  # its text may spell out any token
                    template.check_tokens(str(message))
                prompt = template.prompt(context, chat.tools, max_length)
                requests[index] = _request(pattern, chat, prompt, max_length)
            except ChatRejected as error:
                if turn == 0:  # later on, the turns before this one are still good
                    row.fault = str(error)
                row.transcript.warnings.add(RowWarning.CUT_SHORT)
                turn_counts[index] = turn
                continue
            if kept_data_call:
                row.transcript.warnings.add(RowWarning.DATA_CALL_KEPT)
            row.chat.messages = context

        replies = write(list(requests.values()))
        for (index, request), reply in zip(requests.items(), replies, strict=True):
            row = rows[index]
            if reply.refusal:
                row.fault = reply.refusal
                row.transcript = Transcript()
                row.states.clear()
                turn_counts[index] = 0
                continue
            row.transcript.add(request.prompt, reply.tokens, request.grammar)
            data_reply = chats[index].messages[points[index][turn] :][:1]
            call_ids = [call["id"] for call in _calls_in(data_reply)]
            message, is_exact = template.read_reply(
                reply.tokens, row.chat.messages, row.chat.tools, call_ids
            )
            row.chat.messages.append(message)
            if not is_exact:
                row.transcript.warnings.add(RowWarning.INEXACT_REPLY)
            if reply.states is not None:
                row.states[len(row.transcript.samples) - 1] = reply.states
    return rows


def _request(pattern: Request, chat: Chat, prompt: list[int], max_length: int) -> Request:
    if len(prompt) >= max_length:
        raise ChatRejected("its prompt leaves no room for a reply")
    return replace(
        pattern,
        prompt=prompt,
        max_new_tokens=min(pattern.max_new_tokens, max_length - len(prompt)),
        # From the row's content, so that its batch, its shard and its file's name do not matter.
        seed=int(digest([pattern.seed, chat.messages, prompt])[:7], 16),
        grammar=chat.grammar or pattern.grammar,
    )


def _context(
    rewritten: list[Message], original: list[Message], points: list[int], turn: int
) -> tuple[list[Message], bool]:
    """Return the messages that the target answers in this turn, and whether the data's call stays.

    `rewritten` is the chat so far, which ends in the target's last reply. `original` is the data's
    chat, and `points` are where its replies are written.
    """
    if turn == 0:
        return original[: points[0]], False
    since_last_request = original[points[turn - 1] : points[turn]]  # starts with the data's reply
    new_messages = [message for message in since_last_request if message["role"] != "assistant"]
    if not any(message["role"] == "tool" for message in new_messages):
        return rewritten + new_messages, False

    # A tool's result answers the data's call, which the target may not have made.
    data_calls, target_calls = _calls_in(since_last_request), _calls_in(rewritten[-1:])
    functions = [call["function"] for call in target_calls]
    if not functions or functions != [call["function"] for call in data_calls]:
        return rewritten[:-1] + since_last_request, True
    new_ids = {old["id"]: new["id"] for old, new in zip(data_calls, target_calls, strict=True)}
    return rewritten + [
        message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        if message.get("tool_call_id") in new_ids
        else message
        for message in new_messages
    ], False


def _calls_in(messages: list[Message]) -> list[dict[str, Any]]:
    return [call for message in messages for call in message.get("tool_calls", [])]
