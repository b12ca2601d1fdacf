"""Work out how much disk hidden states will take. Imports no torch."""

from specflow.generation.config import Generation
from specflow.target.config import Target

_USABLE_SHARE = 0.9  # of the free space, that advice may fill


def bytes_per_token(target: Target, settings: Generation, layers: int) -> int:
    """Return the stored size of one token's states: those of `layers` layers, and the last."""
    hidden_size = target.shape().hidden_size
    if settings.storage == "fp8":
        return (layers + 1) * (hidden_size + 4)  # each state has a float32 scale
    bytes_per_value = {"auto": target.bytes_per_value(), "float32": 4, "bfloat16": 2}
    return (layers + 1) * hidden_size * bytes_per_value[settings.storage]


def on_disk(size: float, settings: Generation) -> float:
    """Return how many of `size` bytes of states `generate.mode` keeps on disk."""
    if settings.mode == "online":
        return 0
    if settings.mode == "hybrid":
        return min(size, settings.cache_gb * 1e9)
    return size


def override_to_fit(settings: Generation, bytes_per_row: float, room: float) -> str | None:
    """Return an override with which the states take less than `room` bytes, if there is one."""
    usable_bytes = _USABLE_SHARE * room
    if settings.mode == "hybrid" and usable_bytes > 0:
        return f"generate.cache_gb={usable_bytes / 1e9:.3g}"
    if settings.mode == "stored" and usable_bytes > 3 * bytes_per_row:
        return f"data.max_samples={int(usable_bytes / bytes_per_row)}"
    return None
