"""The layout of z-lab's DFlash checkpoints, which is only read. Its tensor names are also ours."""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader
from specflow.formats.layers import read_layers


class ZlabReader(CheckpointReader):
    def recognises(self, config: dict[str, Any]) -> bool:
        return "dflash_config" in config or config.get("architectures") == ["DFlashDraftModel"]

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        own = config.get("dflash_config") or {}
        values = config | own  # some writers keep these keys at the top level
        overrides = {"use_swa": own, "swa_window_size": own, "causal": own, "is_causal": config}
        if found := [key for key, where in overrides.items() if where.get(key)]:
            raise UserError(
                f"{repository.name} sets {found[0]}, which specflow does not run. Use another draft."
            )
        shape = read_layers(config, repository.name) | {
            "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
            "layer_ids": [index + 1 for index in values["target_layer_ids"]],  # it counts outputs
            "block_size": own.get("block_size") or config["block_size"],
            "mask_token_id": values["mask_token_id"],
            "sliding_window_non_causal": False in (own.get("causal"), config.get("is_causal")),
            "sample_from_anchor": values.get("sample_from_anchor", False),
        }
        return DraftHeader("dflash", shape)
