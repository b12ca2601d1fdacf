"""The target's settings, and what its config files say. Imports no torch."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from specflow.base.errors import DEMO_HINT, UserError
from specflow.base.files import free_bytes, human_size
from specflow.base.hardware import gpus, is_another_machine
from specflow.base.hub import Repository, find_repository
from specflow.base.settings import Settings
from specflow.target.families import Family, family_of

TINY = "builtin:tiny"
MAX_CPU_PARAMETERS = 3e9
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

# Keys of the Mamba, RWKV, Griffin and gated-delta families and their hybrids.
_RECURRENT = {"state_size", "mamba_d_state", "ssm_state_size", "rescale_every", "lru_width"}
_RECURRENT |= {"linear_conv_kernel_dim", "conv_L_cache"}


@dataclass(frozen=True)
class TargetShape:
    """The text model's sizes, from `config.json`."""

    architecture: str
    model_type: str
    layers: int
    hidden_size: int
    vocab_size: int
    intermediate_size: int  # of a dense MLP
    heads: int
    kv_heads: int
    head_dim: int
    parameters: float  # an estimate
    active_parameters: float  # those in the layers that one token is multiplied by

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def recurrent(self) -> bool:
        return self.family.recurrent


class Target(Settings):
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
        if self.path is None:
            raise UserError(f"Name a target with target.path=HUB_NAME_OR_FOLDER.\n{DEMO_HINT}")
        if self.path == TINY:
            from specflow.target.tiny import tiny_target

            return Repository(str(tiny_target()))
        return find_repository(self.path, self.revision, "target.path")

    def resolve(self) -> Self:
        found = self.repository()
        return self.model_copy(update={"path": found.name, "revision": found.commit})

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
        """Of its weights and hidden states, as it computes."""
        dtype = self.compute_dtype()
        return 4 if (self.saved_dtype() if dtype == "auto" else dtype) == "float32" else 2

    def saved_dtype(self) -> str:
        """That of its checkpoint, in which engines run it unless they are told otherwise."""
        whole = self.read_file("config.json")
        config = whole.get("text_config", {}) | whole
        return str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")

    def read_file(self, name: str) -> dict[str, Any]:
        """One of the target's JSON files; empty if it has no such file."""
        return self.repository().read(name)

    def quantisation(self) -> str | None:
        """The name of the method, such as fp8 or awq."""
        whole = self.read_file("config.json")
        config = whole.get("quantization_config") or whole.get("text_config", {}).get(
            "quantization_config"
        )
        return str(config.get("quant_method", "an unnamed method")) if config else None

    def runs_in_transformers(self) -> bool:
        return self.quantisation() in (None, "mxfp4")

    def check_transformers(self, alternative: str) -> None:
        if not self.runs_in_transformers():
            raise UserError(
                f"{self.path} is quantised ({self.quantisation()}), which specflow does not run "
                f"in Transformers. Use {alternative} on a GPU, or the unquantised target."
            )

    def check_rollback(self, alternative: str) -> None:
        """For the built-in decoder."""
        if (shape := self.shape()).recurrent:
            raise UserError(
                f"{self.path} ({shape.model_type}) has a recurrent state, which the built-in "
                f"decoder cannot roll back. Use {alternative}."
            )

    def shape(self) -> TargetShape:
        whole = self.read_file("config.json")
        config = whole.get("text_config") or whole
        hybrid = family_of(config.get("model_type")).recurrent
        if _RECURRENT & config.keys() and not hybrid:
            raise UserError(
                f"target.path: '{self.path}' ({whole.get('model_type')}) has a recurrent state, "
                "which cannot roll back. docs/targets.md lists the families that work."
            )
        if not {"num_hidden_layers", "hidden_size"} <= config.keys():
            raise UserError(
                f"target.path: '{self.path}' ({whole.get('model_type')}) is not a Llama-style "
                "decoder. docs/targets.md lists the families that work."
            )
        if (other := set(config.get("layer_types") or []) - _ATTENTION_LAYERS) and not hybrid:
            raise UserError(
                f"target.path: '{self.path}' has {', '.join(sorted(other))} layers, whose state "
                "cannot roll back. docs/targets.md lists the families that work."
            )
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        vocab = config.get("vocab_size") or self._default_vocab_size()
        heads = config.get("num_attention_heads") or max(hidden // 128, 1)
        kv_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or hidden // heads
        intermediate = config.get("intermediate_size") or 4 * hidden
        experts = config.get("num_experts") or config.get("num_local_experts") or 1
        attention = 2 * hidden * head_dim * (heads + kv_heads)
        expert = 3 * hidden * (config.get("moe_intermediate_size") or intermediate)
        tables = vocab * hidden * (1 if whole.get("tie_word_embeddings", True) else 2)
        experts_per_token = min(config.get("num_experts_per_tok") or 1, experts)
        return TargetShape(
            architecture=(whole.get("architectures") or [""])[0],
            model_type=config.get("model_type", ""),
            layers=layers,
            hidden_size=hidden,
            vocab_size=vocab,
            intermediate_size=intermediate,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            parameters=layers * (attention + experts * expert) + tables,
            active_parameters=layers * (attention + experts_per_token * expert),
        )

    def _default_vocab_size(self) -> int:
        """Some configs (Gemma 3's) leave it to the config class, at the cost of a slow import."""
        return int(self.text_config().vocab_size)

    def text_config(self) -> Any:
        """Transformers' config of the text model, with every default filled in."""
        from transformers import AutoConfig

        config = self.read_file("config.json")
        if family_of(config.get("model_type")).runs_as:
            return transformers_config(config)
        return AutoConfig.from_pretrained(self.path, **self.loading_options()).get_text_config()

    def problems(self) -> list[str]:
        """Why this machine cannot run the target."""
        if is_another_machine():
            return []
        found = []
        parameters = self.shape().parameters
        if self.device == "cuda" and not gpus():
            found.append("target.device=cuda, but no GPU is visible. Use target.device=auto.")
        if self.device == "auto" and not gpus() and parameters > MAX_CPU_PARAMETERS:
            found.append(
                f"{self.path} has about {parameters / 1e9:.0f}B parameters and no GPU is visible. "
                "Run it on a GPU machine, or insist with target.device=cpu."
            )
        if self.repository().commit:
            from huggingface_hub import constants

            cache = Path(constants.HF_HUB_CACHE)
            snapshot = (self.repository().file("config.json") or cache).parent
            need, free = 2 * parameters, free_bytes(cache)
            if need > free and not any(snapshot.glob("*.safetensors")):
                found.append(
                    f"{self.path} needs about {human_size(need)} of disk, and {cache} has "
                    f"{human_size(free)} free. Free some space, or move it with HF_HOME."
                )
        elif not any(Path(self.repository().name).glob("*.safetensors")):
            found.append(f"{self.path} has no .safetensors weights. Save the target with them.")
        return found


def transformers_config(values: dict[str, Any]) -> Any:
    """A config of the class that runs this family, which may be another family's."""
    from transformers import AutoConfig

    own = {key: value for key, value in values.items() if key not in ("model_type", "auto_map")}
    kind = family_of(values["model_type"]).runs_as or values["model_type"]
    return AutoConfig.for_model(kind, **deepcopy(own))


def refuse(problems: list[str]) -> None:
    """Stop if this machine cannot do the job, and name one that it can do."""
    if problems:
        raise UserError("\n".join([*problems, DEMO_HINT]))
