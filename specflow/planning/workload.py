"""Estimate how many tokens a run will handle, from a sample of its data. Imports no torch."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice, takewhile
from statistics import fmean
from typing import NamedTuple

from specflow.base.files import json_line
from specflow.base.images import open_image
from specflow.chat.messages import Chat, Message, image_urls, is_reply, reply_points
from specflow.data.config import Data
from specflow.data.own_images import image_prompts
from specflow.data.own_prompts import MAX_DOCUMENT_TOKENS, MAX_PROMPT_TOKENS
from specflow.data.sample import SAMPLE_SIZE, DataSample
from specflow.data.split import chat_to_row, rows_set_aside
from specflow.evaluation.roofline import Traffic
from specflow.generation.config import Generation
from specflow.target.config import Target
from specflow.target.images import ImageProcessor
from specflow.target.shape import read_tower
from specflow.target.tokenizer import saved_template

# These two stand for a prompt that the target writes itself. They are longer than most, so that
# the disk is not underestimated.
_OWN_PROMPT_BYTES = 400
_LONG_OWN_PROMPT = (
    "I am planning a trip through the mountains with two of my friends next summer. Could you "
    "suggest a route for five days, and tell me what we should pack for the cold nights?"
)
_OWN_DOCUMENT_BYTES = 6 * MAX_DOCUMENT_TOKENS
_CHARACTERS_PER_TOKEN = 4  # for a target whose tokenizer.json is not at hand
_MAX_COUNTED_CHARACTERS = 200_000  # the rest of a longer text is taken to be like its start
# What a chat template adds to the names of the roles. These are on the high side.
_MARKERS_PER_TURN = 8
_DEFAULT_SYSTEM_TOKENS = 28
_MAX_PROCESSED_SIZES = 32  # of images, each of which can take the processor a fifth of a second
_DRAWN_IMAGES = 7  # that stand for all those of `data.own_images`


class ImageCost(NamedTuple):
    tokens: int
    tower_flops: float
    stored_bytes: int  # as a data URL


class TokenCounter:
    """Counts the tokens of messages, and estimates how many the chat template puts around them.

    It does not render the template, which takes Transformers and so seconds to import.
    """

    def __init__(self, target: Target) -> None:
        from tokenizers import Tokenizer

        self._target = target
        self._by_size: dict[tuple[int, int], tuple[int, float]] = {}  # an image's tokens and FLOPs
        path = target.repository().file("tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(str(path)) if path else None
        except Exception:  # it raises nothing narrower; the first stage says what is wrong
            self.tokenizer = None
        template = str(saved_template(target.repository()))
        self.turn_tokens = _MARKERS_PER_TURN + self.count("user\nassistant\n")  # between replies
        self.system_tokens = _DEFAULT_SYSTEM_TOKENS if "system" in template else 0
        # Templates that know of reasoning drop it from earlier replies. Each reply then becomes a
        # sample of its own.
        self.rewrites_turns = bool(re.search("think|thought|reasoning_content", template))

    def count(self, text: str) -> int:
        if self.tokenizer is None:
            return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
        start = text[:_MAX_COUNTED_CHARACTERS]
        tokens = len(self.tokenizer.encode(start, add_special_tokens=False).ids)
        return tokens * len(text) // max(len(start), 1)

    def count_message(self, message: Message) -> int:
        """Count a message's content, reasoning and tool calls, without the template's tokens."""
        calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
        return self.count(message["content"] + (message.get("reasoning_content") or "") + calls)

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._target)  # which takes Transformers, so only images load it

    def count_image(self, url: str) -> ImageCost:
        """Ask the target's processor. After many sizes, the one of the nearest area stands in."""
        image = open_image(url)
        size, tower = image.size, read_tower(self._target)
        if len(self._by_size) == _MAX_PROCESSED_SIZES:
            area = math.prod(size)
            size = min(self._by_size, key=lambda known: abs(math.prod(known) - area))
        elif size not in self._by_size:
            inputs = self._processor.inputs(image)
            flops = tower.flops(inputs["pixel_values"].numel()) if tower else 0
            self._by_size[size] = inputs["input_ids"].numel(), flops
        return ImageCost(*self._by_size[size], stored_bytes=len(url))


class _Turn(NamedTuple):
    """One turn of a chat, as numbers of tokens."""

    prompt: int  # what the turn adds before its reply
    reply: int
    images: Sequence[ImageCost] = ()  # whose tokens are among those of `prompt`


@dataclass
class TokenTotals:
    """Token counts, summed over a set of samples. They are estimates, and so need not be whole."""

    samples: float = 0
    tokens: float = 0
    reply_tokens: float = 0
    attended: float = 0  # query-key pairs under causal attention
    longest: int = 0  # the length of the longest sample
    tower_flops: float = 0  # to encode the samples' images
    image_bytes: float = 0

    def add(
        self, length: int, reply_tokens: int, times: float, images: Sequence[ImageCost] = ()
    ) -> None:
        """Add a sample of `length` tokens, which stands for `times` samples of the whole set."""
        self.samples += times
        self.tokens += times * length
        self.reply_tokens += times * reply_tokens
        self.attended += times * length * (length + 1) / 2
        self.longest = max(self.longest, length)
        self.tower_flops += times * sum(image.tower_flops for image in images)
        self.image_bytes += times * sum(image.stored_bytes for image in images)

    @property
    def mean_length(self) -> float:
        return self.tokens / max(self.samples, 1)


@dataclass
class Workload:
    """The size of a run's data, from which its time, memory and disk are estimated."""

    rows: int
    data_bytes: float  # of the rows as `prepare` writes them
    # Each split, with replies of the usual length. `train` is one epoch.
    train: TokenTotals = field(default_factory=TokenTotals)
    held_out: TokenTotals = field(default_factory=TokenTotals)
    validation: TokenTotals = field(default_factory=TokenTotals)
    # All the splits together, if every reply were as long as it may be.
    most: TokenTotals = field(default_factory=TokenTotals)
    has_replies: bool = False  # some of the rows bring their own
    counted: bool = True  # if not, `rows` is a guess
    guessed_tokens: float = 0  # those of `likely_tokens` that are in replies of a guessed length
    prompt_tokens: float | None = None  # the mean, unless the target writes its own prompts
    assumptions: list[str] = field(default_factory=list)  # sentences for the user

    @property
    def likely_tokens(self) -> float:
        return self.train.tokens + self.held_out.tokens + self.validation.tokens

    @property
    def has_images(self) -> bool:
        return self.most.image_bytes > 0

    @property
    def prompt_tower_flops(self) -> float:
        """The mean FLOPs of the images in a first prompt."""
        return self.held_out.tower_flops / max(self.held_out.samples, 1)


def measure_workload(
    sample: DataSample,
    target: Target,
    data: Data,
    settings: Generation,
    reply_tokens: int | None = None,
) -> Workload:
    """Count the tokens of the sampled chats, and scale them up to the whole data set.

    The target's replies are not written yet, so their length is `reply_tokens`, or else a guess.
    """
    counter = TokenCounter(target)
    chats = _chats_as_turns(sample, counter, data)
    held_out_rows, validation_rows = rows_set_aside(sample.rows, data.held_out, data.validation)
    train_rows = sample.rows - held_out_rows - validation_rows
    row_bytes = [len(json_line(chat_to_row(chat)).encode()) for chat in sample.chats]
    own_row_bytes = _OWN_PROMPT_BYTES + (data.own_documents or 0) * _OWN_DOCUMENT_BYTES
    workload = Workload(
        rows=sample.rows,
        data_bytes=sample.rows * fmean(row_bytes or [own_row_bytes]),
        has_replies=any(turns and turns[0].reply for turns in chats),
        counted=sample.counted,
    )

    max_reply, usual_length = settings.max_new_tokens, int(Traffic.reply_tokens)
    usual_reply = min(reply_tokens or max(usual_length, max_reply // 4), max_reply)
    max_held_out_reply = settings.held_out_length()
    usual_held_out_reply = min(max_held_out_reply, reply_tokens or usual_length)
    # A reply that is tokenised differently when it is read back also starts a new sample.
    may_split = counter.rewrites_turns or settings.replies != "data"
    set_aside = [(workload.held_out, held_out_rows), (workload.validation, validation_rows)]

    for turns in chats:
        if settings.replies == "data":
            likely_turns = longest_turns = list(takewhile(lambda turn: turn.reply, turns))
        else:
            answered = turns[: settings.max_turns]
            likely_turns = [turn._replace(reply=usual_reply) for turn in answered]
            longest_turns = [turn._replace(reply=max_reply) for turn in answered]
        likely_sizes = _sample_sizes(likely_turns, data.max_length, counter.rewrites_turns)
        for length, replies, images in likely_sizes:
            workload.train.add(length, replies, train_rows / len(chats), images)
        for length, replies, images in _sample_sizes(longest_turns, data.max_length, may_split):
            workload.most.add(length, replies, train_rows / len(chats), images)
        if not turns:
            continue
        prompt, _, images = turns[0]  # rows that are set aside get only their first reply
        for split, rows in set_aside:
            times = rows / len(chats)
            split.add(prompt + usual_held_out_reply, usual_held_out_reply, times, images)
            workload.most.add(prompt + max_held_out_reply, max_held_out_reply, times, images)

    if not reply_tokens:
        written = [workload.held_out, workload.validation]
        if settings.replies != "data":
            written.append(workload.train)
        workload.guessed_tokens = sum(split.reply_tokens for split in written)
    if not sample.chats:
        workload.data_bytes += workload.most.image_bytes
    if (sample.chats or data.own_images) and chats[0]:
        workload.prompt_tokens = fmean(turns[0].prompt for turns in chats)
    assumptions = workload.assumptions = [
        f"{sample.rows:,} rows give {workload.train.samples:,.0f} training samples of about "
        f"{workload.train.mean_length:,.0f} tokens."
    ]
    first_images = [turns[0].images for turns in chats if turns and turns[0].images]
    if first_images:
        image_tokens = fmean(sum(image.tokens for image in images) for images in first_images)
        assumptions.append(
            f"{len(first_images) / len(chats):.0%} of the prompts have images, and such a prompt "
            f"has about {image_tokens:,.0f} image tokens (target.image_options)."
        )
    if not sample.counted:
        assumptions.append("That number of rows is a guess. Set data.max_samples or plan.rows.")
    if settings.replies == "auto" and workload.has_replies:
        assumptions.append(
            "Every reply is written anew. Keeping the target's own from the data takes less time."
        )
    if settings.replies != "data":
        assumptions.append(
            f"A reply has {usual_reply} tokens (plan.reply_tokens). Disk is for replies that all "
            f"reach the limit of {settings.max_new_tokens}."
        )
    if counter.tokenizer is None:
        assumptions.append(
            f"With no tokenizer.json, a token is {_CHARACTERS_PER_TOKEN} characters."
        )
    return workload


def _chats_as_turns(sample: DataSample, counter: TokenCounter, data: Data) -> list[list[_Turn]]:
    """Return the turns of each sampled chat whose prompt fits. The list is never empty."""
    chats = [list(_turns(chat, counter)) for chat in sample.chats]
    if not chats:  # the target writes its own prompts
        question = min(counter.count(_LONG_OWN_PROMPT), MAX_PROMPT_TOKENS)
        question += counter.system_tokens + counter.turn_tokens
        documents = round(SAMPLE_SIZE * (data.own_documents or 0))
        chats = [[_Turn(question + MAX_DOCUMENT_TOKENS, reply=0)]] * documents
        if data.own_images:
            drawn = [
                list(_turns(chat, counter)) for chat in image_prompts(_DRAWN_IMAGES, data.seed)
            ]
            chats += islice(cycle(drawn), round(SAMPLE_SIZE * data.own_images))
        chats += [[_Turn(question, reply=0)]] * (SAMPLE_SIZE - len(chats))
    return [turns for turns in chats if turns and turns[0].prompt < data.max_length] or [[]]


def _turns(chat: Chat, counter: TokenCounter) -> Iterator[_Turn]:
    """Count each turn with the data's own reply, which is 0 tokens where the data has none."""
    start = 0
    for reply_index in reply_points(chat.messages):
        prompt_messages = chat.messages[start:reply_index]
        prompt = counter.turn_tokens + sum(map(counter.count_message, prompt_messages))
        images = [counter.count_image(url) for url in image_urls(prompt_messages)]
        prompt += sum(image.tokens for image in images)
        if not start:
            # Each further message, such as a system prompt, costs about half of a turn.
            prompt += counter.system_tokens + counter.turn_tokens * (len(prompt_messages) - 1) // 2
            prompt += counter.count(json.dumps(chat.tools)) if chat.tools else 0
        reply = 0
        if reply_index < len(chat.messages) and is_reply(chat.messages[reply_index]):
            reply = counter.count_message(chat.messages[reply_index]) + 1  # with its stop token
        yield _Turn(prompt, reply, images)
        start = reply_index + 1


def _sample_sizes(
    turns: list[_Turn], max_length: int, sample_per_turn: bool
) -> list[tuple[int, int, Sequence[ImageCost]]]:
    """Return the length, the reply tokens and the images of each sample that a chat gives."""
    sizes: list[tuple[int, int, Sequence[ImageCost]]] = []
    length, images = 0, list[ImageCost]()
    for turn in turns:
        if length + turn.prompt >= max_length:
            break
        reply = min(turn.reply, max_length - length - turn.prompt)
        length += turn.prompt + reply
        images = [*images, *turn.images]
        sizes.append((length, reply, images))
    if sample_per_turn or not sizes:
        return sizes
    return [(length, sum(reply for _, reply, _ in sizes), images)]
