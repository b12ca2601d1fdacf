"""Work through the shards of a `generate` artifact, and add up what they hold.

Processes on any number of devices and nodes share the work by taking a lock on each shard.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specflow.base.checksums import is_intact, with_checksum
from specflow.base.errors import UserError
from specflow.base.files import read_json, write_json, write_jsonl
from specflow.chat.messages import BadRow
from specflow.chat.row_warnings import warning_metrics
from specflow.data.screening import check_skipped, is_over_limit
from specflow.flow.stage import Context
from specflow.generation.authorship import Authorship, judge, rank_rows
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.generation.shards import Shard, ShardMaker, list_shards
from specflow.states.files import read_metadata

_SKIPPED = "skipped.jsonl"
_AUTHORSHIP = "authorship.json"
_OPTIONAL_COUNTS = ("image_samples", "kept_rows")


class ShardScheduler:
    """One copy of the target, which claims shards one by one until none is left."""

    def __init__(self, maker: ShardMaker, context: Context) -> None:
        self.maker = maker
        self.context = context
        self.shards = list_shards(context.inputs["prepare"], maker.settings.shard_rows)
        self.total_rows = sum(shard.rows for shard in self.shards)
        self._skipped: dict[Shard, list[BadRow]] = {}  # of the shards that have their replies

    def run(self, backends: Backends, layers: Sequence[int], verify_extractor: bool) -> None:
        """All replies come before any states, so that only one backend holds the target at once."""
        maker, settings = self.maker, self.maker.settings
        unfinished = [shard for shard in self.shards if not shard.is_finished(maker.folder)]
        if not all(map(maker.has_replies, unfinished)):
            if settings.replies == "auto":
                maker.authorship = self._find_authorship(backends, layers)
            has_read_rows = maker.authorship.passed or maker.authorship.failed
            if verify_extractor and not has_read_rows:
                backends.verify_extractor(layers)

        # Transformers has the states at hand as it writes, so one copy of it does both jobs.
        writer_gives_states = settings.writer() == "transformers" and settings.mode == "stored"
        writer: Any = backends.writer(layers if writer_gives_states else None)
        self._check_skipped()
        for shard in self._claim(unfinished, maker.has_replies, "replies"):
            maker.write_replies(shard, writer, partial(self._count_reply, shard, count(1)))
            self._check_skipped()
            if writer_gives_states and settings.replies != "data":
                maker.finish(shard, writer)
        if not writer_gives_states:
            backends.close()

        extractor = writer if writer_gives_states else backends.extractor(layers)
        is_finished = partial(Shard.is_finished, folder=maker.folder)
        for shard in self._claim(unfinished, is_finished, "states"):
            maker.finish(shard, extractor)

    def _find_authorship(self, backends: Backends, layers: Sequence[int]) -> Authorship:
        """The first process to come has the target read the data's replies, for all the others."""
        maker = self.maker
        path = maker.replies_folder / _AUTHORSHIP
        with FileLock(maker.replies_folder / "locks" / _AUTHORSHIP):
            if not is_intact(path):
                with backends.unrounded() as readers:
                    train_file = self.context.inputs["prepare"] / "train.jsonl"
                    ranks = rank_rows(train_file, maker.as_written, maker.template, readers, layers)
                    found = judge(ranks)
                maker.check_inputs()
                with with_checksum(path):
                    write_json(path, vars(found))
        return Authorship(**read_json(path))

    def _claim(
        self, shards: Sequence[Shard], is_done: Callable[[Shard], bool], label: str
    ) -> Iterator[Shard]:
        """Yield shards to work on, each while holding its lock, until all of them are done.

        The first round skips the shards that other processes hold. The second waits for those, and
        so takes over any whose process has died.
        """
        for wait_for_lock in (False, True):
            for shard in shards:
                if is_done(shard):
                    continue
                lock = FileLock(self.maker.replies_folder / "locks" / shard.name)
                try:
                    lock.acquire(blocking=wait_for_lock)
                except Timeout:
                    continue
                try:
                    if not is_done(shard):
                        # Shards are claimed in order, so the earlier ones count as done.
                        self.context.progress(label, shard.earlier_rows, self.total_rows)
                        yield shard
                finally:
                    lock.release()

    def _count_reply(self, shard: Shard, replies: Iterator[int]) -> None:
        rows = min(next(replies), shard.rows)  # a row may have several replies
        self.context.progress("replies", shard.earlier_rows + rows, self.total_rows)

    def _check_skipped(self) -> None:
        """Apply `data.max_skipped` to the replies so far, whichever process wrote them.

        It stops the run as soon as the other rows cannot bring the share back under the limit.
        """
        for shard in self.shards:
            if shard not in self._skipped and self.maker.has_replies(shard):
                metadata = read_metadata(self.maker.replies_folder / shard.tokens_file) or {}
                self._skipped[shard] = [BadRow(*row) for row in metadata["skipped"]]
        rows = [row for skipped in self._skipped.values() for row in skipped]
        _stop_if_too_many(rows, self.total_rows, self.maker.data.max_skipped, self.maker.folder)


def check_sampling(
    shards: Sequence[Shard], settings: Generation, context: Context, max_skipped: float
) -> None:
    """Stop before the target is loaded, if too many rows ask for sampling that specflow lacks."""
    skipped: list[BadRow] = []
    for shard in shards:
        if shard.split != "train" or settings.replies != "data":
            errors = [(chat.origin, settings.sampling_error(chat)) for chat in shard.chats()]
            skipped += [BadRow(origin, error) for origin, error in errors if error]
    _stop_if_too_many(skipped, sum(shard.rows for shard in shards), max_skipped, context.folder)


def _stop_if_too_many(skipped: list[BadRow], total: int, max_skipped: float, folder: Path) -> None:
    usable = total - len(skipped)
    if is_over_limit(usable, len(skipped), max_skipped):
        write_jsonl(folder / _SKIPPED, map(vars, skipped))
        check_skipped(usable, len(skipped), max_skipped, skipped, folder / _SKIPPED)


def count_shards(shards: Sequence[Shard], context: Context, max_skipped: float) -> dict[str, Any]:
    """Add up the shards' records, and refuse a result that has too little to train on."""
    totals: Counter[str] = Counter()
    warnings: Counter[str] = Counter()
    skipped: list[BadRow] = []
    for shard in shards:
        record = read_json(context.folder / shard.record_file)
        skipped += [BadRow(*row) for row in record["skipped"]]
        warnings.update(record.get("notices"))
        totals.update({name: record[name] for name in ("rows", "samples", "tokens")})
        totals.update({name: record[name] for name in _OPTIONAL_COUNTS if record.get(name)})
        totals["bytes"] += sum(record["files"][name] for name, _ in record["states"])
        totals["reply_tokens"] += record["reply_tokens"] if shard.split == "train" else 0

    report = context.folder / _SKIPPED
    write_jsonl(report, map(vars, skipped))
    if not totals["reply_tokens"]:
        raise UserError(f"No training row has a supervised token. {report} has the reasons.")
    check_skipped(totals["rows"], len(skipped), max_skipped, skipped, report)
    if skipped:
        context.note(f"Skipped {len(skipped)} rows: see {context.destination / report.name}")
    return {**totals, "skipped_rows": len(skipped), **warning_metrics(warnings)}
