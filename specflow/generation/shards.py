"""Make shards. Each file is whole or absent, so an attempt goes on from those that exist.

Processes on any number of devices and nodes share the work by taking a lock on each shard.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from specflow.base.files import copy_file, digest, file_size, read_json, write_json, write_jsonl
from specflow.base.requests import Request
from specflow.data.chat import Chat
from specflow.data.config import Data
from specflow.data.replies import AnsweredChat, data_replies, target_replies
from specflow.data.split import SPLITS, chat_from_row, chat_to_row
from specflow.data.template import ChatTemplate, Sample
from specflow.generation.backends import HiddenStateExtractor, ReplyWriter
from specflow.generation.config import Generation
from specflow.grammars.source import read_grammar
from specflow.states import files as shards


@dataclass(frozen=True)
class Shard:
    split: str
    number: int
    source: Path
    offset: int  # in bytes
    rows: int

    @property
    def name(self) -> str:
        return f"{self.split}-{self.number:06d}"

    @property
    def chats_file(self) -> str:
        return f"chats/{self.name}.jsonl"

    @property
    def tokens_file(self) -> str:
        return f"tokens/{self.name}.safetensors"

    @property
    def record_file(self) -> str:
        return f"shards/{self.name}.json"

    def chats(self) -> list[Chat]:
        with self.source.open("rb") as file:
            file.seek(self.offset)
            return [chat_from_row(json.loads(line)) for line in islice(file, self.rows)]

    def is_finished(self, folder: Path) -> bool:
        try:
            sizes = read_json(folder / self.record_file)["files"]
        except (FileNotFoundError, ValueError):
            return False
        return all(file_size(folder / name) == size for name, size in sizes.items())


def list_shards(prepared: Path, rows: int) -> Iterator[Shard]:
    for split in SPLITS:
        source = prepared / f"{split}.jsonl"
        with source.open("rb") as file:
            offset = 0
            for number in count():
                sizes = [len(line) for line in islice(file, rows)]
                if not sizes:
                    break
                yield Shard(split, number, source, offset, len(sizes))
                offset += sum(sizes)


@dataclass
class ShardMaker:
    folder: Path
    replies: Path  # shared by all artifacts that differ only in their states
    settings: Generation
    data: Data
    template: ChatTemplate

    def claim(self, wanted: Sequence[Shard], done: Callable[[Shard], bool]) -> Iterator[Shard]:
        """Yield shards to work on, each under its lock, until all are done, by whomever."""
        for wait in (False, True):
            for shard in wanted:
                if done(shard):
                    continue
                lock = FileLock(self.replies / "locks" / shard.name)
                try:
                    lock.acquire(blocking=wait)
                except Timeout:
                    continue
                try:
                    if not done(shard):
                        yield shard
                finally:
                    lock.release()

    def is_finished(self, shard: Shard) -> bool:
        return shard.is_finished(self.folder)

    def has_replies(self, shard: Shard) -> bool:
        about = shards.read_metadata(self.replies / shard.tokens_file) or {"chat_bytes": -1}
        return bool(file_size(self.replies / shard.chats_file) == about["chat_bytes"])

    def write_replies(
        self, shard: Shard, writer: ReplyWriter, on_reply: Callable[[], None]
    ) -> None:
        rows = self._answer(shard, writer, on_reply)
        samples, known = _flatten(rows)
        if known:
            # States first: those that came with the replies differ in their last bits from those
            # of a later pass, and a resumed run has to end as an unbroken one does.
            self._write_states(shard, samples, known, writer)  # type: ignore[arg-type]
        chats = self.replies / shard.chats_file
        write_jsonl(chats, (chat_to_row(row.chat) for row in rows if not row.fault))
        skipped = [[row.chat.origin, row.fault] for row in rows if row.fault]
        about = {"chat_bytes": file_size(chats), "skipped": skipped}
        shards.save_samples(self.replies / shard.tokens_file, samples, about)

    def finish(self, shard: Shard, extractor: HiddenStateExtractor) -> None:
        """Add the states to a shard that has its replies, if they are to be stored."""
        samples = shards.load_samples(self.replies / shard.tokens_file)
        skipped = (shards.read_metadata(self.replies / shard.tokens_file) or {})["skipped"]
        stored = self.settings.mode == "stored"
        files = self._write_states(shard, samples, {}, extractor) if stored else []
        copied = [shard.chats_file, shard.tokens_file]
        for name in copied:
            copy_file(self.replies / name, self.folder / name)
        names = [*copied, *(name for name, _ in files)]
        record = {
            "rows": shard.rows - len(skipped),
            "skipped": skipped,
            "samples": len(samples),
            "tokens": sum(len(sample.tokens) for sample in samples),
            "reply_tokens": sum(sum(sample.mask) for sample in samples),
            "states": files,
            "files": {name: file_size(self.folder / name) for name in names},
        }
        write_json(self.folder / shard.record_file, record)

    def _answer(
        self, shard: Shard, writer: ReplyWriter, on_reply: Callable[[], None]
    ) -> list[AnsweredChat]:
        settings, template = self.settings, self.template
        length = min(self.data.max_length, template.context)
        turns = settings.max_turns
        if shard.split != "train":  # what an engine will write when it is measured
            pattern = Request([], settings.held_out_length(), template.stop_ids)
            length, turns = template.context, 1
        elif settings.replies == "data":
            return data_replies(shard.chats(), template, length)
        else:
            sampling = (settings.temperature, settings.top_k, settings.top_p, self.data.seed)
            pattern = Request([], settings.max_new_tokens, template.stop_ids, *sampling)
        return target_replies(
            shard.chats(),
            template,
            lambda requests: writer.write(requests, on_reply),
            replace(pattern, grammar=read_grammar(settings.grammar, "generate.grammar")),
            length,
            turns,
        )

    def _write_states(
        self,
        shard: Shard,
        samples: list[Sample],
        known: dict[int, Tensor],
        extractor: HiddenStateExtractor,
    ) -> list[tuple[str, int]]:
        """Returns each file with the number of its first sample."""
        files = []
        for number, run in enumerate(shards.samples_per_file([len(s.tokens) for s in samples])):
            name = f"states/{shard.name}-{number:04d}.safetensors"
            files.append((name, run.start))
            about = {"tokens": digest([samples[index].tokens for index in run])}
            if about.items() <= (shards.read_metadata(self.folder / name) or {}).items():
                continue
            sequences = {index: samples[index].tokens[:-1] for index in run}
            states = {
                index: shards.encode_states(known.pop(index), self.settings.storage)
                for index in run
                if index in known
            }
            if missing := [index for index in run if index not in states]:
                made = extractor.states([sequences[index] for index in missing])
                states |= zip(missing, made, strict=True)
            for index in run:
                shards.check_length(sequences[index], states[index])
            stored = shards.join_states([states[index] for index in run])
            shards.save_tensors(self.folder / name, stored, about)
        return files


def _flatten(rows: list[AnsweredChat]) -> tuple[list[Sample], dict[int, Tensor]]:
    samples: list[Sample] = []
    known: dict[int, Tensor] = {}
    for row in rows:
        known |= {len(samples) + index: states for index, states in row.states.items()}
        row.states.clear()
        samples += row.transcript.samples
    return samples, known
