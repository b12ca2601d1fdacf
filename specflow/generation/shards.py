"""Make the shards of a `generate` artifact: first their replies, then their hidden states.

Each file is written atomically, so an interrupted run goes on from the files that exist.
`states/files.py` describes the files, and `scheduling.py` shares the shards out.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path

from torch import Tensor

from specflow.base.checksums import is_intact, with_checksum
from specflow.base.decode_requests import Request, TargetInput
from specflow.base.files import copy_file, digest, file_size, read_json, write_json, write_jsonl
from specflow.chat.messages import Chat
from specflow.chat.replies import (
    AnsweredChat,
    Replier,
    as_written,
    data_replies,
    recorded_reply,
)
from specflow.chat.row_warnings import RowWarning
from specflow.chat.template import ChatTemplate
from specflow.chat.transcript import Sample
from specflow.data.config import Data
from specflow.data.split import SPLITS, chat_to_row
from specflow.generation.authorship import Authorship
from specflow.generation.backends import HiddenStateExtractor, ReplyWriter, VllmBackend
from specflow.generation.config import Generation
from specflow.grammars.source import read_grammar
from specflow.states.files import (
    check_length,
    encode_states,
    join_states,
    load_samples,
    read_metadata,
    samples_per_file,
    save_samples,
    save_tensors,
)


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of a prepared split, which one process works on at a time."""

    split: str
    number: int
    source: Path  # the split's JSON Lines file
    offset: int  # of the shard's first row in that file, in bytes
    rows: int
    earlier_rows: int  # in all the shards before it, of any split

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
        """Read the shard's rows as the `prepare` stage wrote them."""
        with self.source.open("rb") as file:
            file.seek(self.offset)
            return [Chat(**json.loads(line)) for line in islice(file, self.rows)]

    def is_finished(self, folder: Path) -> bool:
        """Return whether `folder` has the shard's record, and each file at its recorded size."""
        try:
            sizes = read_json(folder / self.record_file)["files"]
        except (FileNotFoundError, ValueError):
            return False
        return all(file_size(folder / name) == size for name, size in sizes.items())


def list_shards(prepared: Path, rows: int) -> list[Shard]:
    """Cut each split of a `prepare` artifact into shards of at most `rows` rows."""
    shards, earlier_rows = [], 0
    for split in SPLITS:
        source = prepared / f"{split}.jsonl"
        with source.open("rb") as file:
            for number in count():
                offset = file.tell()
                shard_rows = sum(1 for _ in islice(file, rows))
                if not shard_rows:
                    break
                shards.append(Shard(split, number, source, offset, shard_rows, earlier_rows))
                earlier_rows += shard_rows
    return shards


@dataclass
class ShardMaker:
    """Writes shards in two phases, `write_replies` and then `finish`.

    Replies go into a folder of their own, and `finish` copies them into the artifact. A run that
    asks for other layers or another storage dtype then finds them already written.
    """

    folder: Path  # the artifact's
    replies_folder: Path  # shared by all artifacts that differ only in their states
    settings: Generation
    data: Data
    template: ChatTemplate
    check_inputs: Callable[[], None]  # raises if the target's files have changed
    authorship: Authorship = field(default_factory=Authorship)

    @property
    def _max_length(self) -> int:
        return min(self.data.max_length, self.template.context)

    def as_written(self, chat: Chat) -> AnsweredChat | None:
        """Return the chat with its own replies, or None if their author cannot be tested."""
        settings = self.settings
        if chat.recorded or chat.grammar or settings.grammar or settings.sampling_error(chat):
            return None
        limits = self._max_length, settings.max_turns, settings.max_new_tokens
        return as_written(chat, self.template, *limits)

    def has_replies(self, shard: Shard) -> bool:
        """Return whether the shard's tokens and chats are both in the replies folder, and whole."""
        tokens_path = self.replies_folder / shard.tokens_file
        chats_path = self.replies_folder / shard.chats_file
        metadata = is_intact(tokens_path) and is_intact(chats_path) and read_metadata(tokens_path)
        return bool(metadata and metadata["chat_bytes"] == file_size(chats_path))

    def write_replies(
        self, shard: Shard, writer: ReplyWriter, on_reply: Callable[[], None]
    ) -> None:
        """Give the shard's chats their replies, and save both the chats and their tokens."""
        kept, written = self._answer(shard, writer, on_reply)
        rows = written + kept
        self.check_inputs()
        samples: list[Sample] = []
        known_states: dict[int, Tensor] = {}  # any that came with the replies, by sample number
        for row in rows:
            known_states |= {len(samples) + index: states for index, states in row.states.items()}
            row.states.clear()  # so that each can be freed as soon as it is written
            for sample in row.transcript.samples:
                sample.images = self.template.images(sample.tokens, row.chat.messages)
                samples.append(sample)
        if known_states:
            # States first: those that came with the replies differ in their last bits from those
            # of a later pass, and a resumed run has to end as an unbroken one does. A writer that
            # returns states is an extractor too.
            self._write_states(shard, samples, known_states, writer)  # type: ignore[arg-type]
        chats_path = self.replies_folder / shard.chats_file
        tokens_path = self.replies_folder / shard.tokens_file
        tokens_path.unlink(missing_ok=True)  # it marks the shard as done, so it must come last
        with with_checksum(chats_path):
            write_jsonl(chats_path, (chat_to_row(row.chat) for row in rows if not row.error))
        skipped = [[row.chat.origin, row.error] for row in rows if row.error]
        warnings = Counter(
            name for row in rows if not row.error for name in row.transcript.warnings
        )
        metadata = {"chat_bytes": file_size(chats_path), "skipped": skipped, "notices": warnings}
        if kept:
            metadata["kept_rows"] = len(kept)
        with with_checksum(tokens_path):
            save_samples(tokens_path, samples, metadata)

    def finish(self, shard: Shard, extractor: HiddenStateExtractor) -> None:
        """Put a shard that has its replies into the artifact, with its states in stored mode."""
        tokens_path = self.replies_folder / shard.tokens_file
        samples = load_samples(tokens_path)
        metadata = read_metadata(tokens_path) or {}
        skipped = metadata["skipped"]
        state_files = []
        if self.settings.mode == "stored":
            state_files = self._write_states(shard, samples, known_states={}, extractor=extractor)
        reply_files = [shard.chats_file, shard.tokens_file]
        for name in reply_files:
            copy_file(self.replies_folder / name, self.folder / name)
        all_files = [*reply_files, *(name for name, _ in state_files)]
        record = {
            "rows": shard.rows - len(skipped),
            "skipped": skipped,
            "notices": metadata.get("notices"),
            "kept_rows": metadata.get("kept_rows", 0),
            "samples": len(samples),
            "image_samples": sum(bool(sample.images) for sample in samples),
            "tokens": sum(len(sample.tokens) for sample in samples),
            "reply_tokens": sum(sum(sample.mask) for sample in samples),
            "states": state_files,
            "files": {name: file_size(self.folder / name) for name in all_files},
        }
        write_json(self.folder / shard.record_file, record)

    def _answer(
        self, shard: Shard, writer: ReplyWriter, on_reply: Callable[[], None]
    ) -> tuple[list[AnsweredChat], list[AnsweredChat]]:
        """Return the rows that keep replies of the target's, and the others with their replies.

        A row that is measured keeps none, as it needs a reply that no client has cut short.
        """
        chats = shard.chats()
        if shard.split != "train":
            return [], self._answer_chats(chats, shard.split, writer, on_reply)
        kept = [self._kept(number, chat) for number, chat in enumerate(chats, shard.earlier_rows)]
        others = [chat for chat, row in zip(chats, kept, strict=True) if not row]
        rows = self._answer_chats(others, shard.split, writer, on_reply)
        for row in rows:
            if row.chat.recorded and self.settings.keeps_recorded_replies():
                row.transcript.warnings.add(RowWarning.RECORD_UNUSED)
        return [row for row in kept if row], rows

    def _kept(self, number: int, chat: Chat) -> AnsweredChat | None:
        if chat.recorded and self.settings.keeps_recorded_replies():
            return recorded_reply(chat, self.template, self._max_length)
        return self.as_written(chat) if self.authorship.target_wrote(number) else None

    def _answer_chats(
        self, chats: list[Chat], split: str, writer: ReplyWriter, on_reply: Callable[[], None]
    ) -> list[AnsweredChat]:
        settings, template, max_length = self.settings, self.template, self._max_length
        if split == "train" and settings.replies == "data":
            return data_replies(chats, template, max_length)

        rows = [AnsweredChat(chat, error=settings.sampling_error(chat)) for chat in chats]
        chats = [row.chat for row in rows if not row.error]
        skipped = [row for row in rows if row.error]
        grammar = read_grammar(settings.grammar, "generate.grammar")
        write = partial(writer.write, on_reply=on_reply)
        if split != "train":
            # One reply, sampled as the row says, since that is how it is measured and served.
            pattern = Request([], settings.held_out_length(), template.stop_ids, grammar=grammar)
            replier = Replier(template, write, pattern)
            return replier.answer_measured(chats, settings.measured_tokens()) + skipped
        pattern = Request(
            [], settings.max_new_tokens, template.stop_ids, seed=self.data.seed, grammar=grammar
        )
        replier = Replier(template, write, pattern, settings)
        if isinstance(writer, VllmBackend):
            replier.converse = partial(writer.converse, on_reply=on_reply)
        return replier.rewrite(chats, max_length, settings.max_turns) + skipped

    def _write_states(
        self,
        shard: Shard,
        samples: list[Sample],
        known_states: dict[int, Tensor],
        extractor: HiddenStateExtractor,
    ) -> list[tuple[str, int]]:
        """Write the files of states that the shard lacks. `known_states` is by sample number.

        Returns the name of each of the shard's files, with the number of its first sample.
        """
        files = []
        lengths = [len(sample.tokens) for sample in samples]
        for number, indices in enumerate(samples_per_file(lengths)):
            name = f"states/{shard.name}-{number:04d}.safetensors"
            files.append((name, indices.start))
            images = [image for index in indices for image in samples[index].images]
            tokens_digest = digest([*(samples[index].tokens for index in indices), *images])
            existing = read_metadata(self.folder / name) or {}
            if existing.get("tokens") == tokens_digest:
                continue

            sequences = {
                index: TargetInput(samples[index].tokens[:-1], samples[index].images)
                for index in indices
            }
            states = {
                index: encode_states(known_states.pop(index), self.settings.storage)
                for index in indices
                if index in known_states
            }
            missing = [index for index in indices if index not in states]
            if missing:
                extracted = extractor.states([sequences[index] for index in missing])
                states |= zip(missing, extracted, strict=True)
            for index in indices:
                check_length(sequences[index].tokens, states[index])
            joined = join_states([states[index] for index in indices])
            self.check_inputs()
            save_tensors(self.folder / name, joined, {"tokens": tokens_digest})
        return files


def preview(samples: Sequence[Sample], template: ChatTemplate) -> str:
    """Show samples as text with their supervised tokens marked, so that masks can be checked."""
    parts = ["The draft is trained to predict what stands between ⟦ and ⟧."]
    for number, sample in enumerate(samples, 1):
        parts.append(f"\n\n----- sample {number}: {len(sample.tokens)} tokens -----\n")
        pairs = zip(sample.tokens, sample.mask, strict=True)
        for is_supervised, span in groupby(pairs, key=lambda pair: pair[1]):
            text = template.decode([token for token, _ in span])
            parts.append(f"⟦{text}⟧" if is_supervised else text)
    return "".join(parts) + "\n"
