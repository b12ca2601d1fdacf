"""Takes a snapshot of a server's logs, which go on growing: the new requests, and earlier ones."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import quantiles

from specflow.base.errors import UserError
from specflow.base.files import atomic, json_line, read_jsonl, write_jsonl
from specflow.chat.messages import BadRow, Chat
from specflow.data.config import Data
from specflow.data.same_prompt import Prompts, request_keys
from specflow.data.screening import is_over_limit
from specflow.data.split import chat_to_row

NEW, EARLIER = "new.jsonl", "earlier.jsonl"
OLDER_PROMPTS = "older_prompts.bin"  # of `NEW`: those that are only trained on
_MAX_LATEST = 1000  # of the new requests, which held-out ones are drawn from
_MAX_NEW = 100_000  # requests in a refresh, unless data.max_samples says
_LEAST_REPLY_TOKENS = 4  # a shorter reply teaches a draft next to nothing
# Of the latest earlier requests: those that the draft has learned, and as many that it has not.
_MAX_EARLIER = 2000
_LEAST_UNLEARNED = 10  # with fewer, what the draft forgets cannot be measured


@dataclass
class Snapshot:
    """What the logs held."""

    new_prompts: int
    all_prompts: Prompts


def take_snapshot(
    data: Data, earlier_data: Data | None, seen: Prompts, learned: Prompts, folder: Path
) -> Snapshot:
    """Write `NEW`, and `EARLIER` if there is enough. A prompt counts once, however often it came.

    `seen` has the prompts of the last refresh's logs, and `learned` the draft's own record.
    """
    earlier: dict[bool, deque[Chat]] = {kind: deque(maxlen=_MAX_EARLIER) for kind in (True, False)}
    keys: set[bytes] = set()
    hashes: list[int] = []
    new_prompts, rows, bad_rows, bad_example = 0, 0, 0, None
    folder.mkdir(parents=True, mode=0o700)
    with (folder / NEW).open("w", encoding="utf-8") as new_file:
        for source in filter(None, [earlier_data, data]):
            for row in source.request_filter().read(source.sources(), source.seed):
                if isinstance(row, BadRow):
                    bad_rows, bad_example = bad_rows + 1, row
                    continue
                rows += 1
                *_, key = request_keys(row).values()
                is_short = row.recorded and len(row.recorded["tokens"]) < _LEAST_REPLY_TOKENS
                if is_short or key.whole in keys:
                    continue
                keys.add(key.whole)
                hashes += key.own_hashes()
                chat, is_learned = replace(row, model=None), learned.has_same(key)
                if source is earlier_data or is_learned or seen.has_same(key):
                    earlier[is_learned].append(chat)
                else:
                    new_prompts += 1
                    new_file.write(json_line(chat_to_row(chat)))
    if bad_rows and is_over_limit(rows, bad_rows, data.max_skipped):
        raise UserError(
            f"{bad_rows} of {rows + bad_rows} logged requests cannot be used, such as "
            f"{bad_example}. Raise data.max_skipped ({data.max_skipped:g}) to go on without them."
        )
    taken = min(new_prompts, data.max_samples or _MAX_NEW)
    _drop_first_lines(folder / NEW, new_prompts - taken)
    # The traffic may have moved among them, and a draft is judged for where it is now.
    older = islice(read_jsonl(folder / NEW), taken - min(taken // 2, _MAX_LATEST))
    older_prompts = Prompts.of(Chat(**row) for row in older) | learned
    (folder / OLDER_PROMPTS).write_bytes(older_prompts.hashes.tobytes())
    if len(earlier[False]) >= _LEAST_UNLEARNED:
        write_jsonl(folder / EARLIER, map(chat_to_row, [*earlier[True], *earlier[False]]))
    return Snapshot(new_prompts, Prompts(hashes))


def _drop_first_lines(file: Path, count: int) -> None:
    if count > 0:
        with atomic(file) as temporary, file.open("rb") as old, temporary.open("wb") as new:
            new.writelines(islice(old, count, None))


def long_reply_tokens(folder: Path) -> int | None:
    """The length that nine in ten of the new requests' recorded replies stay within."""
    lengths = [
        len(row["recorded"]["tokens"]) for row in read_jsonl(folder / NEW) if "recorded" in row
    ]
    return round(quantiles(lengths, n=10)[-1]) if len(lengths) > 1 else None


def has_rows(data: Data) -> bool:
    """A recorder's folder is empty until the first request, which is no mistake here."""
    paths = [Path(source.path).expanduser() for source in data.sources()]
    return not all(
        path.is_dir() and not any(file.stat().st_size for file in path.iterdir()) for path in paths
    )
