"""The target's settings, and access to its files. Imports no torch."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from specflow.base.errors import DEMO_HINT, UserError, first_line
from specflow.base.hardware import gpus
from specflow.base.hub import Repository, find_repository
from specflow.base.settings import Settings
from specflow.target.adapters import ADAPTER_CONFIG, Adapter
from specflow.target.config_json import text_section, transformers_config
from specflow.target.families import family_of
from specflow.target.quantisation import read_quantisation
from specflow.target.shape import TargetShape

TINY = "builtin:tiny"  # the `target.path` of the debug experiment's model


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
    # Those of `template_options` that are only a server's defaults, so that a row's own value wins.
    default_options: list[str] | None = None
    image_options: dict[str, Any] | None = None  # for its image processor, such as a smaller size
    vllm_args: dict[str, Any] = {}  # for every vLLM engine that loads this target
    trust_remote_code: bool = False
    openvino_path: str | None = None  # its IR, if it has been exported already

    unkeyed = {"path", "revision", "device", "device_map", "vllm_args", "trust_remote_code"}
    unkeyed |= {"openvino_path", "adapter", "adapter_revision"}

    @model_validator(mode="after")
    def _defaults_have_values(self) -> Self:
        for name in self.default_options or []:
            if name not in self.template_options:
                raise ValueError(
                    f"target.default_options names {name}, which has no value. Add "
                    f"+target.template_options.{name}=VALUE."
                )
        return self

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
        if repository.has(ADAPTER_CONFIG):
            return self.model_copy(update=Adapter(repository).base_settings(self)).resolve()
        pinned = {"path": repository.name, "revision": repository.commit}
        adapter = self.find_adapter()
        if adapter:
            adapter.check()
            method = self.quantisation()
            if method:
                raise UserError(
                    f"An adapter cannot be merged into {self.path}, which is quantised ({method}). "
                    f"Set target.path=UNQUANTISED_BASE target.adapter={self.adapter}."
                )
            pinned |= adapter.settings()
        return self.model_copy(update=pinned)

    def materialise(self, store: Path, claims: ExitStack, note: Callable[[str], None]) -> Self:
        """With an adapter, return the merged model, which `claims` keeps from being pruned."""
        adapter = self.find_adapter()
        if adapter is None:
            return self
        base = self.model_copy(update={"adapter": None, "adapter_revision": None})
        folder = claims.enter_context(adapter.merged_into(base, store, note))
        return base.model_copy(update={"path": str(folder), "revision": None})

    def identity(self) -> dict[str, Any]:
        model, adapter = self.repository().identity(), self.find_adapter()
        sources = [model, adapter.repository.identity()] if adapter else model
        return super().identity() | {"model": sources}

    def forced_options(self) -> dict[str, Any]:
        """The template options that hold for every row, whatever the row itself says."""
        defaults = self.default_options or []
        return {
            name: value for name, value in self.template_options.items() if name not in defaults
        }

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
        config = text_section(config) | config
        return str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")

    def read_file(self, name: str) -> dict[str, Any]:
        """One of the target's JSON files; empty if it has no such file."""
        return self.repository().read(name)

    def quantisation(self) -> str | None:
        """The method that its weights are quantised with, such as fp8 or awq, if any."""
        quantisation = read_quantisation(self.repository())
        return quantisation.method if quantisation else None

    def shape(self) -> TargetShape:
        """Its sizes. Raises `UserError` if it is not a kind of model that specflow can run."""
        return TargetShape(self)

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
