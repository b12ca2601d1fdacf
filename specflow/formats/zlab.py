"""Reads z-lab's DFlash checkpoints, whose tensors have the same names as specflow's."""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.formats.layers import read_layers


class ZlabReader(CheckpointReader):
    def recognises(self, config: dict[str, Any]) -> bool:
        return "dflash_config" in config or config.get("architectures") == ["DFlashDraftModel"]

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        dflash_config = config.get("dflash_config") or {}
        values = config | dflash_config  # some writers keep these keys at the top level
        attention_overrides = {
            "use_swa": dflash_config.get("use_swa"),
            "swa_window_size": dflash_config.get("swa_window_size"),
            "causal": dflash_config.get("causal"),
            "is_causal": config.get("is_causal"),
        }
        for key, value in attention_overrides.items():
            if value:
                raise UserError(
                    f"{repository.name} sets {key}, which specflow does not run. Use another draft."
                )
        says_non_causal = False in (dflash_config.get("causal"), config.get("is_causal"))
        architecture = read_layers(config, repository.name) | {
            "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
            # z-lab names a state by the layer whose output it is.
            "layer_ids": [output_id + 1 for output_id in values["target_layer_ids"]],
            "block_size": dflash_config.get("block_size") or config["block_size"],
            "mask_token_id": values["mask_token_id"],
            "sliding_window_non_causal": says_non_causal,
            "sample_from_anchor": values.get("sample_from_anchor", False),
        }
        return DraftHeader("dflash", architecture)
