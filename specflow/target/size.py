"""How many bytes a target takes, on disk and in memory. Imports no torch."""

from specflow.base.hub import WEIGHTS_INDEX
from specflow.target.config import Target
from specflow.target.quantisation import Quantisation, read_quantisation
from specflow.target.shape import read_tower

_SCALE_BITS = 0.25  # for each quantised weight: its share of its group's scale and zero point


def served_quantisation(target: Target) -> Quantisation | None:
    """How vLLM quantises the target: as its files say, or else as its arguments do."""
    method = target.vllm_args.get("quantization")
    return read_quantisation(target.repository()) or (Quantisation(method, {}) if method else None)


def bytes_per_weight(quantisation: Quantisation | None, value_bytes: int) -> float:
    """The size of one weight in the layers. The embedding and the head are never quantised."""
    return (quantisation.bits() + _SCALE_BITS) / 8 if quantisation else value_bytes


def loaded_bytes(target: Target, in_vllm: bool) -> float:
    """The size of the loaded weights. Only vLLM keeps quantised ones quantised."""
    quantisation = served_quantisation(target) if in_vllm else None
    return _weight_bytes(target, quantisation, target.bytes_per_value())


def tower_bytes(target: Target, value_bytes: int | None = None) -> float:
    """The size of the vision tower, if any. `loaded_bytes` leaves it out, as text needs none."""
    tower = read_tower(target)
    return tower.parameters * (value_bytes or target.bytes_per_value()) if tower else 0


def saved_bytes(target: Target) -> float:
    """The size of the weights' files."""
    value_bytes = 4 if target.saved_dtype() == "float32" else 2
    estimate = _weight_bytes(target, read_quantisation(target.repository()), value_bytes)
    estimate += tower_bytes(target, value_bytes)
    return float(target.read_file(WEIGHTS_INDEX).get("metadata", {}).get("total_size", estimate))


def _weight_bytes(target: Target, quantisation: Quantisation | None, value_bytes: int) -> float:
    shape = target.shape()
    in_layers = shape.dense_parameters + shape.routed_parameters
    in_tables = shape.parameters - in_layers
    return in_layers * bytes_per_weight(quantisation, value_bytes) + in_tables * value_bytes
