"""The target's settings, and what its config files say. Imports no torch."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, Self

from specflow.base.errors import DEMO_HINT, UserError, first_line
from specflow.base.files import free_bytes, human_size
from specflow.base.hardware import gpus, is_another_machine
from specflow.base.hub import Repository, find_repository
from specflow.base.settings import Settings
from specflow.flow.store import build_once
from specflow.target.adapters import ADAPTER_CONFIG, Adapter, is_adapter
from specflow.target.families import family_of
from specflow.target.finite import check_files
from specflow.target.quantisation import read_quantisation
from specflow.target.shape import TargetShape, read_shape
from specflow.target.support import rollback_error, why_it_needs_own_cache

TINY = "builtin:tiny"  # the `target.path` of the debug experiment's model
MAX_CPU_PARAMETERS = 3e9  # a larger target runs on a CPU only with `target.device=cpu`


class Target(Settings):
    """The `target` settings: which LLM to draft for, and how to load it."""

    path: str | None = None  # a hub name or a folder, of a model or of a LoRA adapter
    revision: str | None = None
    adapter: str | None = None  # a LoRA adapter to merge into `path`
    adapter_revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    device_map: str | dict[str, int | str] | None = None  # for Transformers, such as auto
    template_options: dict[str, Any] = {}  # for the chat template, such as enable_thinking
    vllm_args: dict[str, Any] = {}  # for every vLLM engine that loads this target
    trust_remote_code: bool = False
    openvino_path: str | None = None  # its IR, if it has been exported already

    unkeyed = {"path", "revision", "device", "device_map", "vllm_args", "trust_remote_code"}
    unkeyed |= {"openvino_path", "adapter", "adapter_revision"}

    def repository(self) -> Repository:
        """Where its files are: a folder, or a commit on the hub."""
        if self.path is None:
            raise UserError(f"Name a target with target.path=HUB_NAME_OR_FOLDER.\n{DEMO_HINT}")
        if self.path == TINY:
            from specflow.target.tiny import tiny_target

            return Repository(str(tiny_target()))
        configs = ("config.json", ADAPTER_CONFIG)
        return find_repository(self.path, self.revision, "target.path", configs)

    def find_adapter(self) -> Adapter | None:
        """The adapter that is still to be merged, if there is one."""
        if self.adapter is None:
            return None
        name, revision = self.adapter, self.adapter_revision
        return Adapter(find_repository(name, revision, "target.adapter", (ADAPTER_CONFIG,)))

    def resolve(self) -> Self:
        """An adapter in `path` moves to `adapter`, so that a plan is made with its base."""
        repository = self.repository()
        if is_adapter(repository):
            return self._on_base_of(Adapter(repository))
        pinned = {"path": repository.name, "revision": repository.commit}
        if adapter := self.find_adapter():
            adapter.check()
            if method := self.quantisation():
                raise UserError(
                    f"An adapter cannot be merged into {self.path}, which is quantised ({method}). "
                    f"Set target.path=UNQUANTISED_BASE target.adapter={self.adapter}."
                )
            source = adapter.repository
            pinned |= {"adapter": source.name, "adapter_revision": source.commit}
        return self.model_copy(update=pinned)

    def _on_base_of(self, adapter: Adapter) -> Self:
        adapter.check()
        if self.adapter:
            raise UserError(
                f"{self.path} is an adapter, and specflow merges only one. Give a model."
            )
        source, base_name = adapter.repository, adapter.base_name()
        changes = {"path": base_name, "revision": adapter.config.get("revision")}
        changes |= {"adapter": source.name, "adapter_revision": source.commit}
        target = self.model_copy(update=changes)
        try:
            if base_name is None:
                raise UserError(f"Its {ADAPTER_CONFIG} names none.")
            target.repository()
        except UserError as error:
            raise UserError(
                f"{self.path} is a LoRA adapter and must be merged into its base model, which "
                f"cannot be found. Name it with target.path=BASE target.adapter={self.path}.\n"
                + str(error).splitlines()[0].removeprefix("target.path: ")
            ) from None
        return target.resolve()

    def materialise(self, store: Path, claims: ExitStack, note: Callable[[str], None]) -> Self:
        """With an adapter, return the merged model. It is made once for each store."""
        adapter = self.find_adapter()
        if adapter is None:
            return self
        whole = self.model_copy(update={"adapter": None, "adapter_revision": None})

        def build(folder: Path) -> None:
            needed = self.shape().parameters * (4 if self.saved_dtype() == "float32" else 2)
            if needed > free_bytes(folder):
                raise UserError(
                    f"Merging {self.adapter} needs about {human_size(needed)} of disk in {store}. "
                    "Free some space, or set store=DIR elsewhere."
                )
            note(f"Merging {self.adapter} into {self.path}.")
            from specflow.target.merging import merge

            merge(whole, adapter, folder)

        folder = claims.enter_context(build_once(store, "merged", self._sources(), build))
        return whole.model_copy(update={"path": str(folder), "revision": None})

    def _sources(self) -> str | list[str]:
        model, adapter = self.repository().identity(), self.find_adapter()
        return [model, adapter.repository.identity()] if adapter else model

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": self._sources()}

    def loading_options(self) -> dict[str, Any]:
        """Keyword arguments that Transformers and vLLM both take."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def on_gpu(self) -> bool:
        return self.device == "cuda" or (self.device == "auto" and bool(gpus()))

    def compute_dtype(self) -> str:
        """`auto` is the checkpoint's own on a GPU, and float32 on a CPU, where that is fastest."""
        return self.dtype if self.dtype != "auto" or self.on_gpu() else "float32"

    def bytes_per_value(self) -> int:
        """The size of one weight, or one value of a hidden state, while it computes."""
        dtype = self.compute_dtype()
        if dtype == "auto":
            dtype = self.saved_dtype()
        return 4 if dtype == "float32" else 2

    def saved_dtype(self) -> str:
        """The checkpoint's dtype, in which engines run it unless they are told otherwise."""
        config = self.read_file("config.json")
        config = config.get("text_config", {}) | config
        return str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")

    def read_file(self, name: str) -> dict[str, Any]:
        """One of the target's JSON files; empty if it has no such file."""
        return self.repository().read(name)

    def quantisation(self) -> str | None:
        """The method that its weights are quantised with, such as fp8 or awq, if any."""
        quantisation = read_quantisation(self.repository())
        return quantisation.method if quantisation else None

    def runs_in_transformers(self) -> bool:
        """Whether specflow can load it with Transformers, dequantised if need be."""
        quantisation = read_quantisation(self.repository())
        return not (quantisation and quantisation.unsupported())

    def check_transformers(self, alternative: str) -> None:
        """Refuse a target that cannot be dequantised, and suggest `alternative`."""
        quantisation = read_quantisation(self.repository())
        if method := quantisation and quantisation.unsupported():
            raise UserError(
                f"{self.path} is quantised ({method}), which specflow does not run "
                f"in Transformers. Use {alternative} on a GPU, or the unquantised target."
            )

    def cautions_in_transformers(self) -> list[str]:
        """Warnings for a stage that runs the target in Transformers."""
        quantisation = read_quantisation(self.repository())
        if not (quantisation and quantisation.rounds_activations()):
            return []
        return [
            f"Transformers runs {self.path} with dequantised weights and without rounding its "
            "activations, so vLLM's hidden states differ slightly. Measure with engine=vllm."
        ]

    def check_rollback(self, alternative: str) -> None:
        """Refuse a target that the built-in decoder cannot run, and suggest `alternative`."""
        if reason := why_it_needs_own_cache(self):
            raise rollback_error(self, reason, alternative)

    def shape(self) -> TargetShape:
        """Its sizes. Raises `UserError` if it is not a kind of model that specflow can run."""
        return read_shape(self)

    def full_config(self) -> Any:
        """Transformers' config of the whole model, with every default filled in."""
        from transformers import AutoConfig

        config = self.read_file("config.json")
        if family_of(config.get("model_type")).runs_as:
            return transformers_config(config)
        try:
            return AutoConfig.from_pretrained(self.path, **self.loading_options())
        except ValueError as error:
            raise UserError(
                f"Transformers cannot read {self.path}'s config: {first_line(error)} "
                "Update Transformers, or set target.trust_remote_code=true if it has its own code."
            ) from None

    def text_config(self) -> Any:
        """Transformers' config of the text model. Where layers differ, it has the usual value."""
        config = self.full_config().get_text_config()
        if config.is_heterogeneous:
            config.allow_global_per_layer_attribute_access = True
        return config

    def problems(self) -> list[str]:
        """The reasons why this machine cannot run the target, each with its fix."""
        if is_another_machine():
            return []
        parameters = self.shape().parameters
        problems = [self._device_problem(parameters), self._weights_problem(parameters)]
        return [problem for problem in problems if problem]

    def check_weights(self) -> None:
        """Refuse weights that are not finite, which an engine would run without a word."""
        if self.runs_in_transformers():  # other quantisations may pack integers into floats
            check_files(self.repository())

    def _device_problem(self, parameters: float) -> str | None:
        if self.device == "cuda" and not gpus():
            return "target.device=cuda, but no GPU is visible. Use target.device=auto."
        if self.device == "auto" and not gpus() and parameters > MAX_CPU_PARAMETERS:
            return (
                f"{self.path} has about {parameters // 1e9:.0f}B parameters and no GPU is visible. "
                "Run it on a GPU machine, or insist with target.device=cpu."
            )
        return None

    def _weights_problem(self, parameters: float) -> str | None:
        """A folder has to hold sound weights, and a hub model needs the disk to download them."""
        repository = self.repository()
        if not repository.commit:
            if not any(Path(repository.name).glob("*.safetensors")):
                return f"{self.path} has no .safetensors weights. Save the target with them."
            self.check_weights()
            return None

        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE)
        snapshot = (repository.file("config.json") or cache).parent
        needed, free = 2 * parameters, free_bytes(cache)  # at 16 bits per weight
        if needed <= free or any(snapshot.glob("*.safetensors")):
            return None
        return (
            f"{self.path} needs about {human_size(needed)} of disk, and {cache} has "
            f"{human_size(free)} free. Free some space, or move it with HF_HOME."
        )


def transformers_config(values: dict[str, Any]) -> Any:
    """Transformers' config for the values of a `config.json`, by its family's `runs_as`."""
    from transformers import AutoConfig

    model_type = family_of(values["model_type"]).runs_as or values["model_type"]
    options = {key: value for key, value in values.items() if key not in ("model_type", "auto_map")}
    return AutoConfig.for_model(model_type, **deepcopy(options))


def refuse(problems: list[str]) -> None:
    """Raise `UserError` if there are any problems, and point to the demo that runs anywhere."""
    if problems:
        raise UserError("\n".join([*problems, DEMO_HINT]))
