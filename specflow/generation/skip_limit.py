"""Apply `data.max_skipped` while replies are being written, and not only at the end."""

from collections.abc import Callable, Sequence

from specflow.base.files import write_jsonl
from specflow.chat.messages import BadRow
from specflow.data.screening import check_skipped, is_over_limit
from specflow.generation.shards import Shard, ShardMaker
from specflow.states.files import read_metadata


class SkipLimit:
    """Warns once the rows so far are over the limit, and stops once the rest cannot mend that."""

    def __init__(
        self, maker: ShardMaker, shards: Sequence[Shard], note: Callable[[str], None]
    ) -> None:
        self._maker = maker
        self._note = note
        self._unread = list(shards)
        self._total_rows = sum(shard.rows for shard in shards)
        self._skipped: list[BadRow] = []
        self._has_warned = False

    def check(self) -> None:
        """Count the shards that have their replies, whichever process wrote them."""
        for shard in list(filter(self._maker.has_replies, self._unread)):
            metadata = read_metadata(self._maker.replies_folder / shard.tokens_file) or {}
            self._skipped += [BadRow(*row) for row in metadata["skipped"]]
            self._unread.remove(shard)

        skipped, limit = len(self._skipped), self._maker.data.max_skipped
        if is_over_limit(self._total_rows - skipped, skipped, limit):
            report = self._maker.folder / "skipped.jsonl"
            write_jsonl(report, map(vars, self._skipped))
            check_skipped(self._total_rows - skipped, skipped, limit, self._skipped, report)

        rows_so_far = self._total_rows - sum(shard.rows for shard in self._unread)
        is_heading_over = skipped and is_over_limit(rows_so_far - skipped, skipped, limit)
        if is_heading_over and not self._has_warned:
            self._has_warned = True
            self._note(
                f"{skipped} of the first {rows_so_far} rows were skipped, such as "
                f"{self._skipped[0]}. At this rate the run will stop. "
                f"Raising data.max_skipped ({limit:g}) keeps the finished work."
            )
