"""Works out the settings of the refresh that `maintain` runs, from the user's and the server's."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from specflow.base.acceptance import PREDICTED_DEPTH
from specflow.base.files import write_json
from specflow.engines.vllm.plugin_client import Status
from specflow.maintenance.history import Refresh
from specflow.maintenance.traffic import EARLIER, NEW, OLDER_PROMPTS, long_reply_tokens

_PIPELINE = "refresh.yaml"
# The snapshot's rows have been chosen and read already.
_SNAPSHOT_DATA: dict[str, Any] = {
    "format": "specflow.data.readers.rows.stored_chat",
    "columns": {},
    "encoding": "utf-8",
    **dict.fromkeys(["model", "since", "until", "max_samples", "image_folder"]),
}


def refresh_config(
    users_values: dict[str, Any], status: Status, refresh: Refresh, work: Path, destination: Path
) -> dict[str, Any]:
    """`work` has the snapshot, and gets the pipeline and store. `destination` gets the draft."""
    values = deepcopy(users_values)
    prepare = {"settings": {"trained": [str(work / OLDER_PROMPTS)]}}  # which it never sets aside
    write_json(work / _PIPELINE, {"extends": "refresh", "stages": {"prepare": prepare}})
    values |= {"pipeline": str(work / _PIPELINE), "store": str(work / "store")}
    values["logger"] = {"_target_": "specflow.reporting.logger.Csv"}  # the user's has the outer run
    values["data"] |= _SNAPSHOT_DATA | {"path": str(work / NEW)}
    values["refresh"]["earlier"] = str(work / EARLIER) if (work / EARLIER).exists() else None
    values["draft"] |= {"path": refresh.baseline_folder, "revision": None}
    values["publish"]["path"] = str(destination)
    values["eval"]["num_draft_tokens"] = status.num_draft_tokens
    if not values["target"]["path"]:
        values["target"] |= {"path": status.target, "revision": status.target_revision}
    if values["gate"]["by"] == "auto":  # the server itself confirms the draft, so no engine starts
        values["gate"]["by"] = "prediction"
    if share := values["maintain"]["memory_share"]:
        values["target"]["vllm_args"]["gpu_memory_utilization"] = share
    # Replies accept more as they go on, so the published figure is for those of the traffic.
    if reply_tokens := long_reply_tokens(work):
        generate, least = values["generate"], status.num_draft_tokens + PREDICTED_DEPTH
        generate["held_out_tokens"] = max(min(reply_tokens, generate["max_new_tokens"]), least)
    return values
