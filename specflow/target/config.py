"""The target's settings, and what its config files say. Imports no torch."""

from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, Self

from specflow.base.errors import DEMO_HINT, UserError
from specflow.base.files import free_bytes, human_size
from specflow.base.hardware import gpus, is_another_machine
from specflow.base.hub import Repository, find_repository
from specflow.base.settings import Settings
from specflow.target.families import family_of
from specflow.target.shape import TargetShape, read_shape

TINY = "builtin:tiny"  # the `target.path` of the debug experiment's model
MAX_CPU_PARAMETERS = 3e9  # a larger target runs on a CPU only with `target.device=cpu`


class Target(Settings):
    """The `target` settings: which LLM to draft for, and how to load it."""

    path: str | None = None  # a hub name or a folder
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    device_map: str | dict[str, int | str] | None = None  # for Transformers, such as auto
    template_options: dict[str, Any] = {}  # for the chat template, such as enable_thinking
    vllm_args: dict[str, Any] = {}  # for every vLLM engine that loads this target
    trust_remote_code: bool = False
    openvino_path: str | None = None  # its IR, if it has been exported already

    unkeyed = {"path", "revision", "device", "device_map", "vllm_args", "trust_remote_code"}
    unkeyed |= {"openvino_path"}

    def repository(self) -> Repository:
        """Where its files are: a folder, or a commit on the hub."""
        if self.path is None:
            raise UserError(f"Name a target with target.path=HUB_NAME_OR_FOLDER.\n{DEMO_HINT}")
        if self.path == TINY:
            from specflow.target.tiny import tiny_target

            return Repository(str(tiny_target()))
        return find_repository(self.path, self.revision, "target.path")

    def resolve(self) -> Self:
        repository = self.repository()
        return self.model_copy(update={"path": repository.name, "revision": repository.commit})

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": self.repository().identity()}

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
        config = self.read_file("config.json")
        text_config = config.get("text_config", {})
        settings = config.get("quantization_config") or text_config.get("quantization_config")
        return str(settings.get("quant_method", "an unnamed method")) if settings else None

    def runs_in_transformers(self) -> bool:
        """Whether specflow can load it with Transformers, which dequantises mxfp4."""
        return self.quantisation() in (None, "mxfp4")

    def check_transformers(self, alternative: str) -> None:
        """Refuse a target that is too quantised for Transformers, and suggest `alternative`."""
        if not self.runs_in_transformers():
            raise UserError(
                f"{self.path} is quantised ({self.quantisation()}), which specflow does not run "
                f"in Transformers. Use {alternative} on a GPU, or the unquantised target."
            )

    def check_rollback(self, alternative: str) -> None:
        """Refuse a target that the built-in decoder cannot run, and suggest `alternative`."""
        shape = self.shape()
        if shape.recurrent:
            raise UserError(
                f"{self.path} ({shape.model_type}) has a recurrent state, which the built-in "
                f"decoder cannot roll back. Use {alternative}."
            )

    def shape(self) -> TargetShape:
        """Its sizes. Raises `UserError` if it is not a kind of model that specflow can run."""
        return read_shape(self)

    def text_config(self) -> Any:
        """Transformers' config of the text model, with every default filled in."""
        from transformers import AutoConfig

        config = self.read_file("config.json")
        if family_of(config.get("model_type")).runs_as:
            return transformers_config(config)
        return AutoConfig.from_pretrained(self.path, **self.loading_options()).get_text_config()

    def problems(self) -> list[str]:
        """The reasons why this machine cannot run the target, each with its fix."""
        if is_another_machine():
            return []
        parameters = self.shape().parameters
        problems = [self._device_problem(parameters), self._weights_problem(parameters)]
        return [problem for problem in problems if problem]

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
        """A folder has to hold the weights, and a hub model needs the disk to download them."""
        repository = self.repository()
        if not repository.commit:
            if any(Path(repository.name).glob("*.safetensors")):
                return None
            return f"{self.path} has no .safetensors weights. Save the target with them."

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
