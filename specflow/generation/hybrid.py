"""Hidden states from a cache that training fills up to a budget; the rest are made each time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load

from specflow.base.errors import is_full_disk
from specflow.generation.online import OnlineStates
from specflow.states.corpus import Corpus, States
from specflow.states.files import StoredTensors, join_states, save_tensors

_HEADER_BYTES = 256  # of a file, at most


def admitted(corpora: dict[str, Corpus], bytes_per_token: int, budget: float) -> dict[str, int]:
    """How many of each split's first samples fit the budget.

    Every rank, node and job works this out alike, so none has to count what the others wrote.
    """
    counts = {}
    for split, corpus in corpora.items():
        ends = np.cumsum((corpus.lengths - 1) * bytes_per_token + _HEADER_BYTES)
        counts[split] = int(np.searchsorted(ends, budget, side="right"))
        budget -= ends[counts[split] - 1] if counts[split] else 0
    return counts


class HybridStates(States):
    """Any file of the cache may be deleted at any time."""

    def __init__(self, corpus: Corpus, folder: Path, admitted: int) -> None:
        self._online = OnlineStates(corpus)
        self._folder, self._admitted = folder / corpus.split, admitted

    def _path(self, index: int) -> Path:
        return self._folder / str(index // 1000) / f"{index}.safetensors"

    def read(self, indices: Sequence[int]) -> StoredTensors:
        cached = {index: stored for index in indices if (stored := self._cached(index))}
        with self._online.fetch([index for index in indices if index not in cached]) as fetched:
            for index, stored in fetched.items():
                if index < self._admitted:
                    self._keep(index, stored)
            states = cached | fetched
            return join_states([states[index] for index in indices], gap=1)

    def _cached(self, index: int) -> StoredTensors | None:
        try:
            return load(self._path(index).read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None

    def _keep(self, index: int, stored: StoredTensors) -> None:
        try:
            # safetensors refuses tensors that are views of one buffer.
            copies = {name: tensor.clone() for name, tensor in stored.items()}
            save_tensors(self._path(index), copies, {})
        except (OSError, SafetensorError) as error:
            if not is_full_disk(error):
                raise
            self._admitted = 0  # training can go on without it
