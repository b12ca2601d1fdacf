"""How a target is quantised, and whether it can be dequantised for Transformers. No torch."""

from dataclasses import dataclass
from typing import Any

from specflow.base.hub import Repository
from specflow.target.config_json import text_section

# Before a key in config.json became the rule, quantisers wrote a file of their own.
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_COMPRESSED_FORMATS = {
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
}


@dataclass(frozen=True)
class Quantisation:
    method: str  # such as fp8, awq or compressed-tensors
    settings: dict[str, Any]  # as the quantiser wrote them

    def unsupported(self) -> str | None:
        """Name the method, with the variant if that is the reason, unless it can be dequantised."""
        settings = self.settings
        bits = settings.get("bits", settings.get("w_bit"))
        if self.method in ("fp8", "mxfp4"):
            variants = {}
        elif self.method == "awq":
            layout = str(settings.get("version") or "gemm").lower()
            variants = {f"{bits} bits": bits != 4, f"the {layout} layout": layout != "gemm"}
        elif self.method == "gptq":
            layout = self.gptq_layout()
            variants = {
                f"{bits} bits": bits not in (4, 8),
                f"the {layout} layout": layout not in ("gptq", "gptq_v2"),
                "settings for each layer": bool(settings.get("dynamic")),
                "narrow packing": settings.get("pack_dtype", "int32") != "int32",
            }
        elif self.method == "compressed-tensors":
            groups = list((settings.get("config_groups") or {}).values())
            layouts = {group.get("format") for group in groups if isinstance(group, dict)}
            if groups:  # without any, only the KV cache is quantised
                layouts.add(settings.get("format", "dense"))
            sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
            variants = {
                **{f"the {name} format": True for name in layouts - _COMPRESSED_FORMATS - {None}},
                f"the {sparsity} format": sparsity != "dense",
                "transforms": bool(settings.get("transform_config")),
            }
        else:
            return self.method
        found = sorted(variant for variant, is_used in variants.items() if is_used)
        return f"{self.method} with {' and '.join(found)}" if found else None

    def rounds_activations(self) -> bool:
        """Whether an engine quantises the inputs of its layers too, as specflow does not."""
        groups = (self.settings.get("config_groups") or {}).values()
        inputs = [group.get("input_activations") for group in groups if isinstance(group, dict)]
        return self.method == "fp8" or any(inputs)

    def bits(self) -> int:
        """The fewest bits that it keeps of a weight. A method that does not say has 4."""
        groups = (self.settings.get("config_groups") or {}).values()
        weights = [group.get("weights") or {} for group in groups if isinstance(group, dict)]
        stated = [self.settings.get("bits"), *(each.get("num_bits") for each in weights)]
        name = f"{self.method} {self.settings.get('quant_algo')}".lower()
        return min(filter(None, stated), default=8 if "fp8" in name else 4)

    def gptq_layout(self) -> str:
        if self.settings.get("is_marlin_format"):
            return "marlin"
        return str(self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq")


def read_quantisation(repository: Repository) -> Quantisation | None:
    """The result is None for a model that is not quantised."""
    config = repository.read("config.json")
    settings = (
        config.get("quantization_config")
        or text_section(config).get("quantization_config")
        or config.get("compression_config")
    )
    if settings:
        method = settings.get("quant_method") or (settings.get("producer") or {}).get("name")
        return Quantisation(str(method or "an unnamed method").lower(), settings)
    for name, method in _OWN_FILES.items():
        settings = repository.read(name)
        if settings:
            return Quantisation(method, settings)
    return None
