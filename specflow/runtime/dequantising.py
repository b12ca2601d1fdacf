"""Read a quantised checkpoint as plain weights, with the compressed-tensors library.

Each method's tensors are dequantised a module at a time, under the checkpoint's own names, so that
Transformers loads a plain model of any family. Its own FP8 and compressed-tensors loaders would
misplace blocks that do not divide a matrix, and drop the zero points of experts.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.utils.match import match_name
from safetensors import safe_open
from torch import Tensor

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.target.quantisation import Quantisation, read_quantisation
from specflow.target.tensors import weight_files

Parts = dict[str, Tensor]  # one module's tensors, by the last part of their names
Schemes = dict[str, QuantizationScheme]  # by the name, class or pattern that each applies to

# A quantised module has one of these. They and `_OTHER_PARTS` are replaced by its plain weight.
_SCALES = {"weight_scale", "weight_scale_inv", "scales"}
_OTHER_PARTS = re.compile(
    r"weight(_packed|_shape|_zero_point|_g_idx|_global_scale)?|qweight|qzeros|g_idx"
    r"|(input|output|activation)_(scale|zero_point|global_scale)"  # activations stay unquantised
)
_8_BIT = ("F8", "I8", "U8")  # how safetensors' names of such dtypes begin


@dataclass(frozen=True)
class _LazyWeight:
    """Stands in for a slice of a safetensors file, which Transformers reads with `[...]`.

    So the plain weights go to their devices one by one, and are never all in host memory.
    """

    module: str
    read_part: dict[str, Callable[[], Tensor]]
    to_plain: Callable[[str, Parts], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        parts = {name: read() for name, read in self.read_part.items()}
        try:
            return self.to_plain(self.module, parts).contiguous()[index]
        except (AssertionError, IndexError, KeyError, RuntimeError) as error:
            raise ValueError(f"{self.module} does not fit its quantisation: {error!r}") from error


def plain_weights(repository: Repository) -> dict[str, Any]:
    """Return a `state_dict` for `from_pretrained`, whose values are read when it asks for them."""
    quantisation = read_quantisation(repository)
    assert quantisation
    if quantisation.method == "compressed-tensors":
        to_plain = partial(_compressed_tensors, _schemes(quantisation))
    else:
        methods = {"fp8": _fp8, "awq": _awq, "gptq": _gptq}
        to_plain = partial(methods[quantisation.method], quantisation)
    weights: dict[str, Any] = {}
    readers: dict[str, dict[str, Callable[[], Tensor]]] = defaultdict(dict)  # by module
    for path in weight_files(repository, re.compile(".*")):
        file = safe_open(path, "pt")  # it stays open for as long as its readers are kept
        for name in file.keys():  # noqa: SIM118 (it is not a mapping)
            weights[name] = file.get_slice(name)
            module, _, part = name.rpartition(".")
            if part in _SCALES or _OTHER_PARTS.fullmatch(part):
                readers[module][part] = partial(file.get_tensor, name)

    for module, read_part in readers.items():
        if _SCALES & read_part.keys():
            for part in read_part:
                del weights[f"{module}.{part}"]
            weights[f"{module}.weight"] = _LazyWeight(module, read_part, to_plain)
        elif "weight" in read_part and weights[f"{module}.weight"].get_dtype().startswith(_8_BIT):
            raise UserError(
                f"{repository.name}: {module}.weight is quantised, and has no scale that "
                "specflow knows. Download it again, or use generate.backend=vllm."
            )
    return weights


def _fp8(quantisation: Quantisation, module: str, parts: Parts) -> Tensor:
    """A scale for each block, as DeepSeek and Qwen publish it, or for each row or matrix."""
    scale = parts.get("weight_scale_inv", parts.get("weight_scale"))
    if scale is None or not (scale.is_floating_point() and parts["weight"].is_floating_point()):
        raise ValueError(f"{module} is not in FP8, with floating-point scales")
    if scale.numel() == 1:
        return parts["weight"].float() * scale.float().reshape(())
    block = quantisation.settings.get("weight_block_size") or [1, parts["weight"].shape[1]]
    return _scale_blocks(parts["weight"], scale, block)


def _scale_blocks(weight: Tensor, scale: Tensor, block: list[int]) -> Tensor:
    """Older releases of the library infer the block's size, wrongly if the last is partial."""
    rows = torch.arange(weight.shape[0]) // block[0]  # each row's block
    columns = torch.arange(weight.shape[1]) // block[1]
    if scale.shape != (rows[-1] + 1, columns[-1] + 1):
        raise RuntimeError(f"{list(scale.shape)} scales for blocks of {block}")
    return weight.float() * scale.float()[rows][:, columns]


def _schemes(quantisation: Quantisation) -> Schemes:
    groups = deepcopy(quantisation.settings.get("config_groups") or {})
    for group in groups.values():
        if isinstance(group, dict) and group.get("weights"):
            group["weights"].pop("actorder", None)  # `_decompress` goes by the tensors
    schemes = QuantizationConfig(config_groups=groups).config_groups.values()
    by_target = {name: scheme for scheme in schemes if scheme.weights for name in scheme.targets}
    return dict(sorted(by_target.items(), key=lambda item: (item[0].startswith("re:"), item[0])))


def _compressed_tensors(schemes: Schemes, module: str, parts: Parts) -> Tensor:
    """A module's own name goes before a pattern, and that before the name of a class."""
    class_name = "Embedding" if module.endswith("embed_tokens") else "Linear"
    target = next((name for name in schemes if match_name(module, name)), class_name)
    return _decompress(parts, schemes[target])


def _decompress(parts: Parts, scheme: QuantizationScheme) -> Tensor:
    """One module's weight, from tensors that are laid out as compressed-tensors does."""
    if scheme.weights.strategy == "block":
        return _scale_blocks(parts["weight"], parts["weight_scale"], scheme.weights.block_structure)
    if parts["weight_scale"].element_size() > 1:  # the library computes in the scale's dtype
        parts["weight_scale"] = parts["weight_scale"].float()
    # With activation ordering a group's columns are scattered. Newer releases of the library
    # ignore that, so every column gets its group's scale and zero point.
    groups = parts.pop("weight_g_idx", None)
    if groups is not None and groups.min() >= 0:
        for name in {"weight_scale", "weight_zero_point"} & parts.keys():
            parts[name] = parts[name][:, groups.long()]
    if "weight_shape" in parts and scheme.weights.strategy == "group":
        group_size, rest = divmod(int(parts["weight_shape"][1]), parts["weight_scale"].shape[1])
        if rest:
            raise RuntimeError("its groups do not divide its columns")
        weights = scheme.weights.model_copy(update={"group_size": group_size})
        scheme = scheme.model_copy(update={"weights": weights})
    layout = scheme.format or infer_module_format(torch.nn.Linear, scheme)
    return BaseCompressor.get_value_from_registry(layout).decompress(parts, scheme)["weight"]


def _packed_integers(bits: int) -> QuantizationScheme:
    """`_decompress` takes the real size of a group from the shape of the scales."""
    weights = QuantizationArgs(num_bits=bits, symmetric=False, strategy="group", group_size=1)
    return QuantizationScheme(targets=["Linear"], weights=weights, format="pack-quantized")


def _awq(quantisation: Quantisation, module: str, parts: Parts) -> Tensor:
    tensors = {f"{module}.{name}": part for name, part in parts.items()}
    converted = AutoAWQConverter(ignore=()).process(tensors)
    parts = {name.removeprefix(f"{module}."): part for name, part in converted.items()}
    return _decompress(parts, _packed_integers(4))


def _gptq(quantisation: Quantisation, module: str, parts: Parts) -> Tensor:
    """GPTQ's tensors are the transposes of compressed-tensors' packed ones."""
    bits = quantisation.settings["bits"]
    # Its first layout stores each zero point less one.
    packed_ones = sum(1 << shift for shift in range(0, 32, bits))
    zero_offset = packed_ones if quantisation.gptq_layout() == "gptq" else 0
    packed = parts["qweight"].T.contiguous()  # [out, in * bits / 32]
    renamed = {
        "weight_packed": packed,
        "weight_shape": torch.tensor([len(packed), packed.shape[1] * 32 // bits]),
        "weight_scale": parts["scales"].T,
        "weight_zero_point": (parts["qzeros"] + zero_offset).T.contiguous(),
    }
    if "g_idx" in parts:
        renamed["weight_g_idx"] = parts["g_idx"]
    return _decompress(renamed, _packed_integers(bits))
