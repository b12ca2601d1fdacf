"""Which architectures vLLM serves with a draft, according to its own model registry.

`make vllm-table` runs it, to put the vLLM that Python finds into specflow's table.
"""

import inspect
import json
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

from specflow.engines.vllm.support import unsupported
from specflow.engines.vllm.versions import NEWEST_TESTED, TABLE, installed_version, release_of


def served_with_a_draft():
    """The Transformers classes whose hidden states the newest tested vLLM hands to a draft."""
    return set(transformers_architectures()).difference(*unsupported(NEWEST_TESTED).values())


def transformers_architectures():
    """Transformers' classes that generate text, each with the base model that vLLM would build."""
    from transformers.models.auto import modeling_auto as auto

    bases = {}
    for model_type, architecture in [
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    ]:
        base = auto.MODEL_MAPPING_NAMES.get(model_type, architecture)
        bases[architecture] = base[0] if isinstance(base, tuple) else base
    return bases


class AbsentLibraries(Loader):
    """Lets vLLM's wrappers be imported without these libraries. Only their classes are read."""

    def __init__(self):
        self.absent = {name for name in ("torchvision", "torchaudio") if not find_spec(name)}
        self.absent |= {"vllm.vllm_flash_attn", "vllm.third_party.deep_gemm"}  # which need CUDA

    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.absent):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def gives_states(model):
    """Whether a vLLM class has the EAGLE-3 interface, and a decoder that honours it.

    MiMo's inherits the interface, and overrides `forward` with one that collects no states.
    """
    from vllm.model_executor.models.interfaces import EagleModelMixin, supports_eagle3

    forwards = [
        inspect.getsource(decoder.forward)
        for _, decoder in inspect.getmembers(inspect.getmodule(model), inspect.isclass)
        if decoder.__module__ == model.__module__
        and issubclass(decoder, EagleModelMixin)
        and "forward" in vars(decoder)
    ]
    return supports_eagle3(model) and all("aux" in code or "super()" in code for code in forwards)


def unsupported_by_registry():
    """The installed vLLM's part of the table. This imports all of its models."""
    import transformers
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import fa_utils

    # Some models import this, which vLLM has only beside a GPU.
    vars(fa_utils).setdefault("compile_flash_attn_varlen_func_from_specs", None)
    # An architecture that is not registered gets vLLM's Transformers backend, which gives states.
    # That needs a model which lets vLLM take over its attention.
    not_run = [
        architecture
        for architecture, base in transformers_architectures().items()
        if architecture not in registry.ModelRegistry.models
        and not getattr(getattr(transformers, base), "_supports_attention_backend", False)
    ]
    sys.meta_path.insert(0, AbsentLibraries())
    without_states = []
    for architecture in registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS:
        try:
            model = registry.ModelRegistry.models[architecture].load_model_cls()
        except (ImportError, NotImplementedError) as error:  # it needs a GPU, or another library
            assert architecture not in transformers_architectures(), error
            continue
        if not gives_states(model):
            without_states.append(architecture)
    return {"not_run": sorted(not_run), "without_states": sorted(without_states)}


if __name__ == "__main__":
    version = ".".join(map(str, release_of(installed_version())))
    tables = json.loads(TABLE.read_text()) | {version: unsupported_by_registry()}
    oldest, *_, newest = sorted(tables, key=release_of)
    tables = {version: tables[version] for version in (oldest, newest)}
    destination = Path(sys.argv[1]) if sys.argv[1:] else TABLE
    destination.write_text(json.dumps(tables, indent=1, sort_keys=True) + "\n")
