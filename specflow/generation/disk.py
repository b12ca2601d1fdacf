"""How much disk hidden states will take. Imports no torch."""

from specflow.generation.config import Generation
from specflow.target.config import Target


def bytes_per_token(target: Target, settings: Generation, layers: int) -> int:
    size = target.shape().hidden_size
    if settings.storage == "fp8":
        return (layers + 1) * (size + 4)  # with its scale
    by_storage = {"auto": target.bytes_per_value(), "float32": 4, "bfloat16": 2}
    return (layers + 1) * size * by_storage[settings.storage]


def on_disk(size: float, settings: Generation) -> float:
    """How much of `size` bytes of states this mode keeps."""
    return min(
        size, {"stored": size, "hybrid": settings.cache_gb * 1e9, "online": 0}[settings.mode]
    )


def way_to_fit(settings: Generation, bytes_per_row: float, room: float) -> str | None:
    """An override with which the states take less than `room` bytes, if there is one."""
    usable = 0.9 * room
    if settings.mode == "hybrid" and usable > 0:
        return f"generate.cache_gb={usable / 1e9:.3g}"
    if settings.mode == "stored" and usable > 3 * bytes_per_row:
        return f"data.max_samples={int(usable / bytes_per_row)}"
    return None
