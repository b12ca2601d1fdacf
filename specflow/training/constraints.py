"""Work out which tokens a grammar allowed at each position of a reply that was written under it.

The teacher's distribution is limited to those tokens, as the target's was when it wrote the reply.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import torch

from specflow.grammars.state import Grammars
from specflow.states.corpus import Corpus
from specflow.states.packing import Pack


@dataclass
class Constraints:
    """Adds grammar masks to packs as they are read. On disk they would rival the hidden states."""

    grammars: Grammars
    vocabulary: np.ndarray  # the target's id for each token of the draft's vocabulary
    _compiling: threading.Lock = field(default_factory=threading.Lock)  # packs are read in threads

    def add(self, pack: Pack, corpus: Corpus) -> Pack:
        """Return the pack with `allowed`, `rule` and `grammars`, if a document has a grammar."""
        grammars = [corpus.grammar(index) for index in pack.indices]
        if not any(grammars):
            return pack
        # Many tokens share a mask, so each distinct mask is kept once. Row 0 allows everything.
        row_of_mask = {np.ones(len(self.vocabulary), bool).tobytes(): 0}
        rule = np.zeros(len(pack.mask), np.int64)
        for position, mask in self._masks(pack, grammars):
            rule[position] = row_of_mask.setdefault(mask.tobytes(), len(row_of_mask))
        allowed = np.stack([np.frombuffer(mask, bool) for mask in row_of_mask])
        return replace(
            pack, allowed=torch.from_numpy(allowed), rule=torch.from_numpy(rule), grammars=grammars
        )

    def _masks(self, pack: Pack, grammars: list[str | None]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each constrained token's position in the pack, and its mask [draft vocabulary]."""
        tokens, is_supervised = pack.tokens.tolist(), pack.mask.tolist()
        documents = zip(grammars, accumulate(pack.lengths), pack.lengths, strict=True)
        for grammar, end, length in documents:
            if grammar is None:
                continue
            with self._compiling:
                state = self.grammars.start(grammar)
            reply_start = end - length  # the grammar starts afresh with each reply
            for position in range(end - length, end):
                if is_supervised[position]:
                    yield position, state.allowed(tokens[reply_start:position])[self.vocabulary]
                else:
                    reply_start = position + 1
