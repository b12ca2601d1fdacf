"""Hidden states from a copy of the target on the trainer's own device. They never leave it."""

from collections.abc import Sequence

from torch import Tensor

from specflow.runtime.runner import TargetRunner
from specflow.states.corpus import States
from specflow.states.files import StoredTensors, decode_states, encode_states
from specflow.states.packing import Pack


class ColocatedStates(States):
    def __init__(self, runner: TargetRunner, storage: str) -> None:
        self.runner, self.storage = runner, storage

    def read(self, indices: Sequence[int]) -> StoredTensors:
        return {}

    def on_device(self, pack: Pack, stored: StoredTensors) -> Tensor:
        """They pass through their stored form, so that every mode trains on the same numbers."""
        states = self.runner.packed_states(pack.tokens, pack.lengths)
        return decode_states(encode_states(states, self.storage))
