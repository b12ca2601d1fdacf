"""Give chats their replies: the data's own, or the target's, turn by turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from specflow.base.files import digest
from specflow.base.requests import Reply, Request
from specflow.data.chat import Chat, Message
from specflow.data.template import ChatTemplate, Rejected, Transcript, reply_points

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class AnsweredChat:
    chat: Chat
    transcript: Transcript = field(default_factory=Transcript)
    states: dict[int, "Tensor"] = field(default_factory=dict)  # by sample, if they came for free
    fault: str | None = None  # why there is no sample


def data_replies(
    chats: Sequence[Chat], template: ChatTemplate, max_length: int
) -> list[AnsweredChat]:
    rows = [AnsweredChat(chat) for chat in chats]
    for row in rows:
        try:
            row.transcript = Transcript(template.samples(row.chat, max_length))
            row.fault = None if row.transcript.samples else "it has no reply that fits"
        except Rejected as error:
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
    """Replace each reply, so that later turns build on what the target said before.

    `pattern` has the sampling settings. Chats that share a turn number are decoded together.
    """
    rows = [AnsweredChat(replace(chat, messages=[])) for chat in chats]
    points = [reply_points(chat.messages)[:max_turns] for chat in chats]
    for turn in range(max(map(len, points), default=0)):
        asked, requests = [], []
        for row, chat, own in zip(rows, chats, points, strict=True):
            if turn >= len(own):
                continue
            context = _context(row.chat.messages, chat.messages, own, turn)
            try:
                prompt = template.prompt(context, chat.tools)
                if len(prompt) >= max_length:
                    raise Rejected("its prompt leaves no room for a reply")
            except Rejected as error:
                row.fault = None if turn else str(error)
                del own[turn:]
                continue
            row.chat.messages = context
            room = min(pattern.max_new_tokens, max_length - len(prompt))
            seed = int(digest([pattern.seed, chat.origin, prompt])[:7], 16)
            grammar = chat.grammar or pattern.grammar
            requests.append(
                replace(pattern, prompt=prompt, max_new_tokens=room, seed=seed, grammar=grammar)
            )
            asked.append((row, own))
        for (row, own), request, reply in zip(asked, requests, write(requests), strict=True):
            if reply.refusal:
                row.fault, row.transcript = f"the server refused it ({reply.refusal})", Transcript()
                own.clear()
                continue
            row.transcript.add(request.prompt, reply.tokens, request.grammar)
            row.chat.messages.append(template.message(reply.tokens))
            if reply.states is not None:
                row.states[len(row.transcript.samples) - 1] = reply.states
    return rows


def _context(
    so_far: list[Message], original: list[Message], points: list[int], turn: int
) -> list[Message]:
    if turn == 0:
        return original[: points[0]]
    between = original[points[turn - 1] : points[turn]]
    # A tool's result answers the data's own call, which the target may not have made.
    if any(message["role"] == "tool" for message in between):
        return [*so_far[:-1], *between]
    return [*so_far, *(message for message in between if message["role"] != "assistant")]
