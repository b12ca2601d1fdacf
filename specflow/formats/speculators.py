"""The speculators format, which vLLM serves. Its layer ids and tensor names are also ours."""

from pathlib import Path
from typing import Any

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.drafts.weights import draft_vocabulary_mask, save_weights
from specflow.formats.about import read_about, write_about
from specflow.formats.format import Export, Format
from specflow.formats.layers import layer_config, read_layers, width_config
from specflow.formats.sglang import older_eagle


class SpeculatorsFormat(Format, CheckpointReader):
    name = "speculators"

    def recognises(self, config: dict[str, Any]) -> bool:
        return "speculators_model_type" in config

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        if config["speculators_model_type"] == "eagle":
            raise older_eagle(repository)
        if config["speculators_model_type"] == "mtp":
            raise UserError(
                f"{repository.name} is an MTP head outside its target. Stitch it in with speculators, "
                "and give that folder."
            )
        width = {"target_hidden_size": config.get("target_hidden_size")}
        shape = config | {"model_type": "llama"}
        shape |= read_layers(config["transformer_layer_config"] | width, repository.name)
        shape["draft_vocab_size"] = config.get("draft_vocab_size") or shape["vocab_size"]
        ids = [value for key, value in config.items() if key.endswith("aux_hidden_state_layer_ids")]
        shape["layer_ids"] = next(filter(None, ids), None)
        verifier = config["speculators_config"]["verifier"]
        about = {
            "target": verifier["name_or_path"],
            "architectures": verifier.get("architectures", []),
        }
        return DraftHeader(config["speculators_model_type"], shape, about | read_about(repository))

    def write(self, folder: Path, export: Export) -> None:
        from specflow.target.head import load_embedding

        header, shape = export.header, export.header.architecture
        # vLLM would share the target's, but speculators would leave its own uninitialised.
        tensors = dict(export.weights)
        has_own = "embedding" in tensors
        tensors["embed_tokens.weight"] = (
            tensors.pop("embedding") if has_own else load_embedding(export.target)
        )
        offsets = tensors.pop("d2t")
        if (
            shape["draft_vocab_size"] < shape["vocab_size"]
        ):  # vLLM refuses a map that it has no use for
            tensors |= {"d2t": offsets, "t2d": draft_vocabulary_mask(offsets, shape["vocab_size"])}
        save_weights(folder, tensors)
        layer = layer_config(shape) | {"num_aux_hidden_states": len(shape["layer_ids"])}
        config = {
            **export.algorithm.speculators_config(shape),
            "speculators_model_type": header.algorithm,
            "draft_vocab_size": shape["draft_vocab_size"],
            **width_config(shape),
            "tie_word_embeddings": False,
            "transformer_layer_config": layer,
            "speculators_config": {
                "algorithm": header.algorithm,
                "default_proposal_method": "greedy",
                "proposal_methods": [
                    {"proposal_type": "greedy", "speculative_tokens": DRAFT_TOKENS}
                ],
                "verifier": {
                    "name_or_path": header.about["target"],
                    "architectures": header.about["architectures"],
                },
            },
        }
        write_json(folder / "config.json", config)
        write_about(folder, header.about)
