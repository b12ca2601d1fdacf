"""Compute hidden states with a copy of the target that shares the training rank's device."""

from collections.abc import Sequence

from torch import Tensor

from specflow.runtime.runner import TargetRunner
from specflow.states.corpus import States
from specflow.states.files import StoredTensors, decode_states, encode_states
from specflow.states.packing import Pack


class ColocatedStates(States):
    """Runs the target on each pack just before its pass. The states never leave the device."""

    def __init__(self, runner: TargetRunner, storage: str) -> None:
        self.runner = runner
        self.storage = storage

    def read(self, indices: Sequence[int]) -> StoredTensors:
        return {}  # there is nothing to fetch ahead

    def on_device(self, pack: Pack, stored: StoredTensors) -> Tensor:
        states = self.runner.packed_states(pack.tokens, pack.lengths)
        # They pass through their stored form, so that every mode trains on the same numbers.
        return decode_states(encode_states(states, self.storage))
