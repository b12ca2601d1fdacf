"""The `generate` settings that say where hidden states are kept, and in what form. No torch."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from specflow.base.settings import Settings
from specflow.target.config import Target

DESCRIPTION = "states.json"  # says which target, layers and mode the hidden states are for


class StateSettings(Settings):
    """`mode` says where training gets its hidden states.

    stored: the `generate` stage writes them all to disk.
    online: the target computes them during training, in every epoch.
    hybrid: like online, but the first `cache_gb` of them are kept on disk for later epochs.
    """

    mode: Literal["stored", "online", "hybrid"] = "stored"
    cache_gb: NonNegativeFloat = 100.0  # the disk budget of hybrid mode
    storage: Literal["auto", "float32", "bfloat16", "fp8"] = "auto"
    timeout: PositiveFloat = 1800.0  # seconds for vLLM or a state server to start, and to answer

    def bytes_per_token(self, target: Target, layers: int) -> int:
        """Return the stored size of one token's states: those of `layers` layers, and the last."""
        hidden_size = target.shape().hidden_size
        if self.storage == "fp8":
            return (layers + 1) * (hidden_size + 4)  # each state has a float32 scale
        bytes_per_value = {"auto": target.bytes_per_value(), "float32": 4, "bfloat16": 2}
        return (layers + 1) * hidden_size * bytes_per_value[self.storage]

    def on_disk(self, size: float) -> float:
        """Return how many of `size` bytes of states this mode keeps on disk."""
        return {"stored": size, "online": 0, "hybrid": min(size, self.cache_gb * 1e9)}[self.mode]

    def description(self, target: Target, layers: list[int]) -> dict[str, Any]:
        """Return the part of states.json that has to be the same for `generate` and `train`."""
        return {"target": target.identity()["model"], "layers": layers, "mode": self.mode}
