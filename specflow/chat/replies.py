"""Turns chats into training samples, with the data's replies or with new ones from the target."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from specflow.base.decode_requests import Reply, Request, prompt_key
from specflow.base.files import digest
from specflow.chat.messages import (
    Chat,
    ChatRejected,
    Message,
    fill_replies,
    is_reply,
    measured_points,
    reply_points,
)
from specflow.chat.row_warnings import RowWarning
from specflow.chat.sampling import SamplingSettings
from specflow.chat.template import ChatTemplate
from specflow.chat.transcript import Transcript

if TYPE_CHECKING:
    from torch import Tensor

Write = Callable[[list[Request]], list[Reply]]  # runs the target on a batch of requests
# Takes a chat's index and the reply to its latest request. Returns its next request, if any.
NextTurn = Callable[[int, Reply], Request | None]
# Runs the target on each chat's first request, by index, and on all that `NextTurn` then returns.
Converse = Callable[[dict[int, Request], NextTurn], None]


@dataclass
class AnsweredChat:
    """A chat with its replies, and the training samples that it gives."""

    chat: Chat
    transcript: Transcript = field(default_factory=Transcript)
    # Hidden states by the sample's index, if the backend returned them with the reply.
    states: dict[int, "Tensor"] = field(default_factory=dict)
    error: str | None = None  # why there is no sample


def data_replies(
    chats: Sequence[Chat], template: ChatTemplate, max_length: int
) -> list[AnsweredChat]:
    """Tokenize chats with the replies that they already have."""
    rows = [AnsweredChat(chat) for chat in chats]
    for row in rows:
        try:
            row.transcript = template.transcript(row.chat, max_length)
            if not row.transcript.samples:
                row.error = "it has no reply that fits"
        except ChatRejected as error:
            row.error = str(error)
    return rows


def as_written(
    chat: Chat, template: ChatTemplate, max_length: int, max_turns: int | None, max_tokens: int
) -> AnsweredChat | None:
    """Cut a chat's own replies to the limits for new ones. Return None if one is missing."""
    points = reply_points(chat.messages)[:max_turns]
    if not all(any(map(is_reply, chat.messages[point : point + 1])) for point in points):
        return None
    answered = replace(chat, messages=chat.messages[: points[-1] + 1])
    (row,) = data_replies([answered], template, max_length)
    samples = row.transcript.samples
    for number, sample in enumerate(samples):
        start = 0
        for is_supervised, span in groupby(sample.mask):
            length = len(list(span))
            if is_supervised and length > max_tokens:  # later turns would follow a cut reply
                end = start + max_tokens
                sample.tokens, sample.mask = sample.tokens[:end], sample.mask[:end]
                del samples[number + 1 :]
                return row
            start += length
    return None if row.error else row


def recorded_reply(chat: Chat, template: ChatTemplate, max_length: int) -> AnsweredChat | None:
    """Give a chat the very tokens that a server replied with, and its own earlier replies.

    Return None if it has no such record, or if the server read other tokens than the target would.
    """
    if not (chat.recorded and chat.recorded["tokens"]):
        return None
    (row,) = data_replies([chat], template, max_length)
    own_template = template.for_chat(chat)
    try:
        prompt = own_template.prompt(chat.messages, chat.tools, max_length)
    except ChatRejected:
        return None
    if len(prompt) >= max_length:
        return row  # with the turns that fit
    reply = chat.recorded["tokens"][: max_length - len(prompt)]
    is_same_prompt = prompt_key(prompt) == chat.recorded["prompt_key"]
    if not is_same_prompt or max(reply) >= len(template.tokenizer):
        return None
    row.transcript.add(prompt, reply, chat.grammar)
    message, _ = own_template.read_reply(reply, chat.messages, chat.tools)
    return AnsweredChat(replace(chat, messages=[*chat.messages, message]), row.transcript)


def in_rounds(write: Write, requests: dict[int, Request], next_turn: NextTurn) -> None:
    """Converse in batches: the first turn of every chat, then the second, and so on."""
    while requests:
        replies = zip(requests, write(list(requests.values())), strict=True)
        following = {index: next_turn(index, reply) for index, reply in replies}
        requests = {index: request for index, request in following.items() if request}


@dataclass
class Replier:
    """Has the target write the replies of chats."""

    template: ChatTemplate
    write: Write
    pattern: Request  # every request is a copy of this one, with its own prompt, seed and sampling
    settings: SamplingSettings = field(default_factory=SamplingSettings)
    converse: Converse | None = None  # if the writer has a quicker way than `in_rounds`

    def rewrite(
        self, chats: Sequence[Chat], max_length: int, max_turns: int | None
    ) -> list[AnsweredChat]:
        """Replace each reply, so that later turns build on what the target said before."""
        points = [reply_points(chat.messages)[:max_turns] for chat in chats]
        return self._reply_at(chats, points, max_length)

    def answer(self, requests: list[Chat]) -> list[Message | None]:
        """Return a reply to each whole request, or None where there is none.

        It is greedy, so that every stage that fills a chat's gaps comes to the same prompts.
        """
        ends = [[len(request.messages)] for request in requests]
        greedy = replace(self, settings=SamplingSettings(temperature=0, top_k=0, top_p=1))
        rows = greedy._reply_at(requests, ends, self.template.context)
        return [None if row.error else row.chat.messages[-1] for row in rows]

    def answer_measured(self, chats: Sequence[Chat], history_tokens: int) -> list[AnsweredChat]:
        """Answer the one request of each chat that `evaluate` measures by default.

        Its earlier replies stay the data's. Those that the data lacks get up to `history_tokens`.
        """
        points = [measured_points(chat) for chat in chats]
        history = replace(self, pattern=replace(self.pattern, max_new_tokens=history_tokens))
        chats = fill_replies(chats, [point for (point,) in points], history.answer)
        return self._reply_at(chats, points, self.template.context)

    def _reply_at(
        self, chats: Sequence[Chat], points: list[list[int]], max_length: int
    ) -> list[AnsweredChat]:
        """Write a reply at each of a chat's `points`, which are consecutive `reply_points`."""
        rows = [AnsweredChat(replace(chat, messages=[])) for chat in chats]
        asked: dict[int, tuple[int, Request]] = {}  # each chat's latest turn, with its request

        def ask(index: int, turn: int) -> Request | None:
            if turn >= len(points[index]):
                return None
            row = rows[index]
            try:
                request = self._ask(row, chats[index], points[index], turn, max_length)
            except ChatRejected as error:
                if turn == 0:  # later on, the turns before this one are still good
                    row.error = str(error)
                row.transcript.warnings.add(RowWarning.CUT_SHORT)
                return None
            asked[index] = turn, request
            return request

        def next_turn(index: int, reply: Reply) -> Request | None:
            turn, request = asked.pop(index)
            if reply.refusal:
                rows[index] = AnsweredChat(rows[index].chat, error=reply.refusal)
                return None
            data_reply = chats[index].messages[points[index][turn] :][:1]
            self._add_reply(rows[index], request, reply, data_reply)
            return ask(index, turn + 1)

        first_requests = {index: ask(index, turn=0) for index in range(len(chats))}
        converse = self.converse or partial(in_rounds, self.write)
        converse({index: first for index, first in first_requests.items() if first}, next_turn)
        return rows

    def _ask(
        self, row: AnsweredChat, chat: Chat, points: list[int], turn: int, max_length: int
    ) -> Request:
        """Extend `row` up to this turn of the data's `chat`, and return the request for it."""
        context, kept_data_call = _context(row.chat.messages, chat.messages, points, turn)
        if row.chat.messages:  # the last reply's text may spell out any token
            self.template.check_tokens(str(row.chat.messages[-1]))
        prompt = self.template.for_chat(chat).prompt(context, chat.tools, max_length)
        if len(prompt) >= max_length:
            raise ChatRejected("its prompt leaves no room for a reply")
        if kept_data_call:
            row.transcript.warnings.add(RowWarning.DATA_CALL_KEPT)
        row.chat.messages = context
        return replace(
            self.pattern,
            prompt=prompt,
            images=self.template.images(prompt, context),
            max_new_tokens=min(self.pattern.max_new_tokens, max_length - len(prompt)),
            # From the row's content, so that its batch, shard and file name do not matter.
            seed=int(digest([self.pattern.seed, chat.messages, prompt])[:7], 16),
            grammar=chat.grammar or self.pattern.grammar,
            **asdict(self.settings.sampling(chat)),
        )

    def _add_reply(
        self, row: AnsweredChat, request: Request, reply: Reply, data_reply: list[Message]
    ) -> None:
        row.transcript.add(request.prompt, reply.tokens, request.grammar)
        call_ids = [call["id"] for call in _calls_in(data_reply)]
        message, is_exact = self.template.for_chat(row.chat).read_reply(
            reply.tokens, row.chat.messages, row.chat.tools, call_ids
        )
        row.chat.messages.append(message)
        if not is_exact:
            row.transcript.warnings.add(RowWarning.INEXACT_REPLY)
        if reply.states is not None:
            row.states[len(row.transcript.samples) - 1] = reply.states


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
