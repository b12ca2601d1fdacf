"""Turns a chat with its replies into training samples, in time that is linear in its turns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from specflow.base.decode_requests import Images
from specflow.chat.messages import Chat, ChatRejected, is_reply, reply_points
from specflow.chat.omissions import check_omissions
from specflow.chat.rendering import Renderer
from specflow.chat.reply_format import ReplyFormat
from specflow.chat.row_warnings import RowWarning

_EXCERPT_TURNS = 6  # a chat with more turns to come is rendered in excerpts of this many


@dataclass
class Sample:
    """One training sequence: prompts and replies, and which of its tokens count for the loss."""

    tokens: list[int]
    mask: list[bool]  # true on the tokens of replies
    grammar: str | None = None  # the one that the target wrote the replies under
    images: Images = ()


@dataclass
class Transcript:
    """The samples of one chat.

    There is one, unless the template rewrites earlier turns, as those that drop old reasoning do.
    """

    samples: list[Sample] = field(default_factory=list)
    warnings: set[RowWarning] = field(default_factory=set)

    def add(self, prompt: list[int], reply: list[int], grammar: str | None = None) -> None:
        """Add a turn to the last sample if its prompt continues that, and else start a new one."""
        sample = self.samples[-1] if self.samples else None
        if sample is None or prompt[: len(sample.tokens)] != sample.tokens:
            sample = Sample(tokens=[], mask=[], grammar=grammar)
            self.samples.append(sample)
        new_prompt_length = len(prompt) - len(sample.tokens)
        sample.mask += [False] * new_prompt_length + [True] * len(reply)
        sample.tokens = prompt + reply


class _Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]  # empty if the prompt leaves no room for it
    lost_reasoning: bool = False


class Transcriber:
    """Tokenizes one chat with the data's replies, as far as it has them and they fit.

    A reply's prompt is all the chat before it, so rendering each prompt takes quadratic time. What
    the middle turns of a long chat add is therefore read from excerpts, which are the first request
    and a few consecutive turns. That is kept only if a later turn's whole prompt starts with it.
    """

    def __init__(
        self, renderer: Renderer, replies: ReplyFormat, chat: Chat, max_length: int
    ) -> None:
        self._renderer = renderer
        self._replies = replies
        self._chat = chat
        self._max_length = max_length
        self._first_reply = reply_points(chat.messages)[0]
        self._transcript = Transcript()
        self._trusts_excerpts = True

    def transcript(self) -> Transcript:
        """Return the chat's samples. Raises `ChatRejected` if the template cannot render them."""
        messages, transcript = self._chat.messages, self._transcript
        indices = []  # of the replies
        end = len(messages)  # of the messages that the samples cover
        for index in range(self._first_reply, len(messages)):
            if is_reply(messages[index]):
                indices.append(index)
            elif messages[index]["role"] == "assistant":
                end = index
                break

        done = 0
        while done < len(indices):
            turn = self._turn(self._first_reply, indices[done])
            tokens_left = self._max_length - len(turn.prompt)
            if tokens_left <= 0 or len(turn.reply) > tokens_left:
                transcript.warnings.add(RowWarning.CUT_SHORT)
            if tokens_left <= 0:
                end = indices[done]
                break
            if turn.lost_reasoning:
                transcript.warnings.add(RowWarning.REASONING_LEFT_OUT)
            transcript.add(turn.prompt, turn.reply[:tokens_left])
            if self._trusts_excerpts and len(indices) - done > _EXCERPT_TURNS:
                done += self._add_from_excerpts(indices[done:])
            done += 1
        check_omissions(self._renderer, messages[:end], self._chat.tools)
        return transcript

    def _turn(self, start: int, index: int) -> _Turn:
        """Tokenize the reply at `index`, after the first request and the messages from `start`."""
        messages, tools = self._chat.messages, self._chat.tools
        context = messages[: self._first_reply] + messages[start:index]
        prompt_text = self._renderer.render(context, tools, prompt=True)
        prompt = self._renderer.encode_start(prompt_text, self._max_length)
        if len(prompt) >= self._max_length:
            return _Turn(prompt, reply=[])
        reply, lost_reasoning = self._replies.write(messages[index], context, tools, prompt_text)
        return _Turn(prompt, self._renderer.encode_start(reply, self._max_length), lost_reasoning)

    def _add_from_excerpts(self, indices: Sequence[int]) -> int:
        """Extend the last sample, which ends in the reply at `indices[0]`. Returns by how many."""
        sample = self._transcript.samples[-1]
        additions: list[_Turn] = []
        length = len(sample.tokens)
        with suppress(ChatRejected):  # the whole chat shows whether the template really rejects it
            for addition in self._additions(indices):
                length += len(addition.prompt) + len(addition.reply)
                if length >= self._max_length:
                    break
                additions.append(addition)
        if len(additions) < 2:
            return 0

        # The last of these turns is only the check on the others.
        last = additions.pop()
        tokens, mask = list(sample.tokens), list(sample.mask)
        for prompt, reply, _ in additions:
            tokens += prompt + reply
            mask += [False] * len(prompt) + [True] * len(reply)
        whole = self._turn(self._first_reply, indices[len(additions) + 1])
        if whole != last._replace(prompt=tokens + last.prompt):
            self._trusts_excerpts = False  # as with a template that numbers the turns
            return 0
        sample.tokens, sample.mask = tokens, mask
        if any(addition.lost_reasoning for addition in additions):
            self._transcript.warnings.add(RowWarning.REASONING_LEFT_OUT)
        return len(additions)

    def _additions(self, indices: Sequence[int]) -> Iterator[_Turn]:
        """Yield what each turn after the first adds, until one changes what came before it."""
        for first in range(0, len(indices) - 1, _EXCERPT_TURNS):
            start = indices[first]
            previous = self._turn(start, start)
            for index in indices[first + 1 : first + 1 + _EXCERPT_TURNS]:
                turn, before = self._turn(start, index), previous.prompt + previous.reply
                if not turn.reply or turn.prompt[: len(before)] != before:
                    return
                yield turn._replace(prompt=turn.prompt[len(before) :])
                previous = turn
