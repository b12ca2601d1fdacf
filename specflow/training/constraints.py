"""What the grammar allowed at each token of a constrained reply, for the teacher."""

import threading
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import torch

from specflow.grammars.state import Grammars
from specflow.states.corpus import Corpus
from specflow.states.packing import Pack


@dataclass
class Constraints:
    """Masks are computed again as packs are read: stored, they would rival the hidden states."""

    grammars: Grammars
    vocabulary: np.ndarray  # the draft's
    _compiling: threading.Lock = field(default_factory=threading.Lock)  # packs are read in threads

    def add(self, pack: Pack, corpus: Corpus) -> Pack:
        texts = [corpus.grammar(index) for index in pack.indices]
        if not any(texts):
            return pack
        masks = {np.ones(len(self.vocabulary), bool).tobytes(): 0}
        rule = np.zeros(len(pack.mask), np.int64)
        tokens, supervised = pack.tokens.tolist(), pack.mask.tolist()
        for text, end, length in zip(texts, accumulate(pack.lengths), pack.lengths, strict=True):
            if text is None:
                continue
            with self._compiling:
                state = self.grammars.start(text)
            start = end - length
            for place in range(start, end):
                if not supervised[place]:
                    start = place + 1
                    continue
                mask = state.allowed(tokens[start:place])[self.vocabulary]
                rule[place] = masks.setdefault(mask.tobytes(), len(masks))
        table = np.stack([np.frombuffer(mask, bool) for mask in masks])
        allowed, rules = torch.from_numpy(table), torch.from_numpy(rule)
        return replace(pack, allowed=allowed, rule=rules, grammars=texts)
