"""Really quantised copies of a tiny checkpoint, in the layouts that are published.

The weights are rounded and packed here, from each layout's definition, without the library that
specflow reads them with. `quantise` also gives the plain model that the result stands for.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

LINEAR = re.compile(r".*\.layers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight")
FP8 = torch.float8_e4m3fn
GROUP = 32
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _fp8(weight, block):
    """The FP8 values, a scale for each block, and what they stand for."""
    block = (block[0] or weight.shape[0], block[1] or weight.shape[1])
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scale = peaks / torch.finfo(FP8).max
    spread = torch.kron(scale, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(FP8)
    return values, scale, values.float() * spread


def _integers(weight, bits, symmetric, group=GROUP, shuffled=False):
    """Unsigned values [out, in], scales and zero points [out, groups], and each column's group."""
    columns = weight.shape[1]
    order = torch.randperm(columns) if shuffled else torch.arange(columns)
    groups = order // (group or columns)
    members = weight[:, groups.argsort()].unflatten(1, (-1, group or columns))
    high, low = members.amax(2), members.amin(2)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scale = ((high - low) / (2**bits - 1)).half().float()
    zero = (-low / scale).round().clamp(1, 2**bits - 1)
    if symmetric:
        zero.fill_(2 ** (bits - 1))
    values = ((weight / scale[:, groups]).round() + zero[:, groups]).clamp(0, 2**bits - 1)
    return values, scale, zero, groups.int(), (values - zero[:, groups]) * scale[:, groups]


def _pack(values, bits, order=None):
    """Pack each row into int32, with its first value in the lowest bits."""
    fields = values.long().unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _fp8_blocks(weight, block, scale_name):
    values, scale, plain = _fp8(weight, block)
    return {"weight": values, scale_name: scale}, plain


def _fp8_static(weight):
    values, scale, plain = _fp8(weight, (None, None))
    scales = {"weight_scale": scale.reshape(()), "input_scale": torch.tensor(0.05)}
    return {"weight": values, **scales}, plain


def _awq(weight):
    values, scale, zero, _, plain = _integers(weight, 4, symmetric=False)
    pack = partial(_pack, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(values.T), "qzeros": pack(zero.T), "scales": scale.T.half()}, plain


def _gptq(weight, bits=4, symmetric=True, shuffled=False, stored_less=1):
    values, scale, zero, groups, plain = _integers(weight, bits, symmetric, shuffled=shuffled)
    packed = {"qweight": _pack(values, bits).T, "qzeros": _pack(zero.T - stored_less, bits)}
    return packed | {"scales": scale.T.half(), "g_idx": groups}, plain


def _packed(weight, symmetric=True, shuffled=False):
    values, scale, zero, groups, plain = _integers(weight, 4, symmetric, shuffled=shuffled)
    parts = {"weight_packed": _pack(values, 4), "weight_scale": scale}
    parts["weight_shape"] = torch.tensor(weight.shape)
    if not symmetric:
        parts["weight_zero_point"] = _pack(zero.T, 4).T
    if shuffled:
        parts["weight_g_idx"] = groups
    return parts, plain


def _int8(weight):
    values, scale, _, _, plain = _integers(weight, 8, symmetric=True, group=None)
    return {"weight": (values - 128).to(torch.int8), "weight_scale": scale}, plain


def _nvfp4(weight):
    groups = weight.unflatten(1, (-1, 16))
    overall = torch.tensor([2.0**12])
    scale = (groups.abs().amax(2) / 6 * overall).clamp(max=448).to(FP8)
    step = (scale.float() / overall)[..., None]
    codes = ((groups / step).abs()[..., None] - FP4_VALUES).abs().argmin(-1)
    plain = (FP4_VALUES[codes] * groups.sign() * step).flatten(1)
    codes = (codes + 8 * (groups < 0)).flatten(1)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    return {"weight_packed": packed, "weight_scale": scale, "weight_global_scale": overall}, plain


def _compressed(layout, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    if activations:
        group["input_activations"] = activations | {"strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*\\.gate$"],
        "quantization_status": "compressed",
    }


_FP8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}
_BLOCK = [48, 48]  # which divides only some of the matrices
# Each layout's function from a matrix to its tensors, and its `quantization_config`.
LAYOUTS = {
    "fp8": (_fp8_static, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8-blocks": (
        partial(_fp8_blocks, block=_BLOCK, scale_name="weight_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": _BLOCK},
    ),
    "awq": (
        _awq,
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
        | {"version": "gemm"},
    ),
    "gptq": (_gptq, _GPTQ),
    "gptq-reordered": (
        partial(_gptq, symmetric=False, shuffled=True),
        _GPTQ | {"desc_act": True, "sym": False},
    ),
    "gptq-v2-8-bit": (
        partial(_gptq, bits=8, symmetric=False, stored_less=0),
        _GPTQ | {"bits": 8, "sym": False, "checkpoint_format": "gptq_v2"},
    ),
    "compressed-fp8": (
        partial(_fp8_blocks, block=(1, None), scale_name="weight_scale"),
        _compressed("float-quantized", _FP8, **_FP8, strategy="channel"),
    ),
    "compressed-fp8-blocks": (
        partial(_fp8_blocks, block=_BLOCK, scale_name="weight_scale"),
        _compressed("float-quantized", **_FP8, strategy="block", block_structure=_BLOCK),
    ),
    "compressed-w8a8": (_int8, _compressed("int-quantized", _INT8, **_INT8, strategy="channel")),
    "compressed-w4a16": (_packed, _compressed("pack-quantized", **_INT4)),
    "compressed-w4a16-reordered": (
        partial(_packed, symmetric=False, shuffled=True),
        _compressed("pack-quantized", **_INT4, symmetric=False, actorder="group"),
    ),
    "compressed-nvfp4": (
        _nvfp4,
        _compressed(
            "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
        ),
    ),
    "modelopt": (_fp8_static, None),  # which has hf_quant_config.json instead
}
MODELOPT = {
    "producer": {"name": "modelopt", "version": "0.23.0"},
    "quantization": {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head"],
    },
}


def quantise(source, destination, layout):
    """Return two folders in `destination`: `source` quantised, and its exact plain equivalent."""
    encode, settings = LAYOUTS[layout]
    torch.manual_seed(0)
    quantised, plain = {}, {}
    for name, weight in load_file(f"{source}/model.safetensors").items():
        parts, plain[name] = encode(weight) if LINEAR.fullmatch(name) else ({}, weight)
        renamed = {name.removesuffix("weight") + part: value for part, value in parts.items()}
        quantised |= renamed or {name: weight}

    folders = destination / layout, destination / f"{layout}-plain"
    for folder, weights in zip(folders, (quantised, plain), strict=True):
        shutil.copytree(source, folder)
        weights = {name: tensor.contiguous() for name, tensor in weights.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if settings:
        edit_config(folders[0], quantization_config=settings)
    else:
        (folders[0] / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    return folders


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
