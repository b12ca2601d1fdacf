"""Tell whether two tokenizers give tokens the same ids, from a fingerprint of one of them.

A draft reads and guesses ids, so it fits only a target with the ids that it was trained on. A
fine-tune may add tokens, and rename special or reserved ones. It may not move any.
"""

import re
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import digest
from specflow.target.config import Target
from specflow.target.tokenizer import TEKKEN, load_tokenizer

TOKENIZER_FILE = "tokenizer.json"
# A numbered placeholder, such as <unused12>, [control_8] or <|reserved_special_token_5|>.
_RESERVED = re.compile(r"[<\[]\D{3,}\d+\W*[>\]]")


class Vocabulary:
    """A tokenizer's tokens by id. `ordinary` has the ids of those that text is split into."""

    def __init__(self, ids: dict[str, int], added_ids: set[int]) -> None:
        self.tokens = {id_: token for token, id_ in ids.items() if not _RESERVED.fullmatch(token)}
        self.ordinary = self.tokens.keys() - added_ids

    def fingerprint(self) -> dict[str, Any]:
        """Return what a draft records. Tokens are only hashed, as added ones may be private."""
        ids = sorted(self.ordinary)
        starts = [id_ for id_ in ids if id_ - 1 not in self.ordinary]
        ends = [id_ + 1 for id_ in ids if id_ + 1 not in self.ordinary]
        ranges = [list(pair) for pair in zip(starts, ends, strict=True)]
        return {"ranges": ranges, "sha256": self._digest(ranges), "special": self._special()}

    def keeps(self, fingerprint: dict[str, Any]) -> bool:
        """Whether each ordinary token has its recorded id, and each special one that is left."""
        ranges = fingerprint["ranges"]
        if any(end > max(self.tokens) + 1 for _, end in ranges):
            return False
        special = self._special()
        return self._digest(ranges) == fingerprint["sha256"] and all(
            special.get(name, id_) == id_ for name, id_ in fingerprint["special"].items()
        )

    def _digest(self, ranges: list[list[int]]) -> str:
        return digest([self.tokens.get(id_) for start, end in ranges for id_ in range(start, end)])

    def _special(self) -> dict[str, int]:
        ids = sorted(self.tokens.keys() - self.ordinary)
        return {digest(self.tokens[id_])[:12]: id_ for id_ in ids}


def read_vocabulary(path: Path) -> Vocabulary:
    """Read a `tokenizer.json`, which needs no slow import of Transformers."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no other class
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy it again.") from None
    return Vocabulary(tokenizer.get_vocab(), set(tokenizer.get_added_tokens_decoder()))


def target_vocabulary(target: Target) -> Vocabulary | None:
    """Return None for a target without a tokenizer, for which a draft can only be converted."""
    repository = target.repository()
    path = repository.file(TOKENIZER_FILE)
    if path:
        return read_vocabulary(path)
    if not (repository.has("tokenizer_config.json") or repository.has(TEKKEN)):
        return None
    tokenizer = load_tokenizer(target)
    return Vocabulary(tokenizer.get_vocab(), set(tokenizer.added_tokens_decoder))
