"""The layout of the original EAGLE-3 code, which SpecForge writes and SGLang serves.

Its layer is called `midlayer`, and it names a state by the layer whose output it is.
"""

from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.drafts.weights import Weights, draft_vocabulary_mask, load_weights, save_weights
from specflow.formats.about import read_about, write_about
from specflow.formats.format import Export, Format
from specflow.formats.layers import (
    beyond_plain_eagle3,
    first_layer_read,
    layer_config,
    read_layers,
    width_config,
)
from specflow.target.config import Target

_IDS = "eagle_aux_hidden_state_layer_ids"


def older_eagle(repository: Repository) -> UserError:
    return UserError(
        f"{repository.name} is an EAGLE-1 or EAGLE-2 checkpoint, and specflow reads EAGLE-3. "
        "Use an EAGLE-3 draft for this target, or train one."
    )


def _is_eagle3(config: dict[str, Any]) -> bool:
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


class SglangFormat(Format, CheckpointReader):
    name = "sglang"

    def recognises(self, config: dict[str, Any]) -> bool:
        return _is_eagle3(config) or config.get("num_hidden_layers") == 1

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        nested = config.get("eagle_config") or {}
        if not _is_eagle3(config):
            raise older_eagle(repository)
        shape = read_layers(config, repository.name) | {"model_type": "llama"}
        shape["draft_vocab_size"] = config.get("draft_vocab_size") or config["vocab_size"]
        # At the top of the config, the key is vLLM's, which counts as we do.
        shape["layer_ids"] = (
            config.get(_IDS) or [index + 1 for index in nested.get(_IDS) or []] or None
        )
        for flag in ("norm_before_residual", "norm_before_fc", "fc_norm"):
            shape[flag] = (config | nested).get(flag, False)
        shape["norm_output"] = bool(config.get("norm_output"))
        is_vllms_class = config.get("architectures") == ["Eagle3LlamaForCausalLM"]
        if config.get("norm_output") is False and not is_vllms_class:
            raise UserError(
                f"{repository.name} has SpecForge's norm_output=false, a head without a norm before "
                "it, which neither specflow nor an engine runs. If another tool trained it, remove "
                "that key from its config.json."
            )
        return DraftHeader(
            "eagle3",
            shape,
            read_about(repository),
            reads_final_state=nested.get("use_aux_hidden_state") is False,
            norm_output_is_ambiguous=bool(shape["norm_output"]) and not is_vllms_class,
        )

    def read_weights(self, repository: Repository) -> Weights:
        weights = {}
        for name, tensor in load_weights(repository).items():
            for wrapper in ("module.", "draft_model.", "model."):
                name = name.removeprefix(wrapper)
            weights[name.replace("midlayer.", "layers.0.")] = tensor
        return weights

    def obstacles(self, header: DraftHeader, target: Target) -> list[str]:
        return beyond_plain_eagle3(header, "fc_norm", "target_hidden_size") + first_layer_read(
            header
        )

    def write(self, folder: Path, export: Export) -> None:
        shape, weights = export.header.architecture, export.weights
        tensors = {name.replace("layers.0.", "midlayer."): own for name, own in weights.items()}
        if "embedding" in tensors:
            tensors["embed_tokens.weight"] = tensors.pop("embedding")
        save_weights(
            folder, tensors | {"t2d": draft_vocabulary_mask(weights["d2t"], shape["vocab_size"])}
        )
        dtype = (
            export.target.saved_dtype() if export.target.dtype == "auto" else export.target.dtype
        )
        outputs = [index - 1 for index in shape["layer_ids"]]
        config = layer_config(shape) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": shape["draft_vocab_size"],
            "fc_norm": shape["fc_norm"],
            "eagle_config": {_IDS: outputs, "use_aux_hidden_state": True},
            # SGLang would load a draft that names none in float16. Transformers 4 has the second key.
            "dtype": dtype,
            "torch_dtype": dtype,
            **width_config(shape),
        }
        config.setdefault("rope_scaling", None)
        del config["rope_parameters"]  # the original code reads RoPE as Transformers 4 had it
        write_json(folder / "config.json", config)
        write_about(folder, export.header.about)
