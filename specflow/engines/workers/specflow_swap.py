"""vLLM's workers load this module, so that `specflow swap` can replace their draft's weights.

It needs only vLLM: copy the file into an image that lacks specflow. Each worker keeps the draft in
service, and the one before it, in host memory. So a rollback needs no file, and cannot find one
that has changed.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

BACKEND = "specflow"
# vLLM may give a draft the target's own module for these. Loading them would change the target.
_SHAREABLE = {"embed_tokens.weight": "model.embed_tokens", "lm_head.weight": "lm_head"}


@dataclass
class Checkpoint:
    """A draft's files, in host memory."""

    id: str  # the same in every worker, and never the same for two readings of a folder
    name: str
    files: list[str]  # all that its folder had
    config: dict[str, Any]
    about: dict[str, Any] | None  # the content of specflow.json
    tensors: dict[str, torch.Tensor]

    def summary(self) -> dict[str, Any]:
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        fields = {name: value for name, value in vars(self).items() if name != "tensors"}
        return fields | {"shapes": shapes}


class MemoryTransfer(base.WeightTransferEngine):
    """A backend of vLLM's weight updates that loads the tensors in `incoming`."""

    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = base.WeightTransferUpdateInfo
    incoming: dict[str, torch.Tensor]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """vLLM calls this right after loading, when the draft's files are still those it read."""
        super().__init__(*arguments, **options)
        self.drafts: dict[str, Checkpoint] = {}  # by role: served, previous or staged
        speculation = self.vllm_config.speculative_config
        draft = speculation and speculation.draft_model_config
        if (
            not draft
            or draft.model == self.model_config.model
            or speculation.method == "draft_model"
        ):
            return
        loader = get_model_loader(get_draft_load_config(self.vllm_config))
        config_file = try_get_local_file(draft.model, "config.json", draft.revision)
        self.drafts["served"] = Checkpoint(
            id="first",
            name=draft.model,
            files=_file_names(config_file.parent),
            config=get_hf_file_to_dict("config.json", draft.model, draft.revision),
            about=None,
            tensors=_in_host_memory(loader.get_all_weights(draft, torch.nn.Module())),
        )

    def init_transfer_engine(self, init_info: Any) -> None:
        """There is no trainer to connect to."""

    def shutdown(self) -> None:
        """Nor is there one to disconnect from."""

    def start_weight_update(self) -> None:
        reload.initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: Any) -> None:
        # DFlash's loader looks for further files in its first draft's folder, and fails if that
        # is gone. So it is shown an empty one.
        first_folder = self.model_config.model
        with TemporaryDirectory() as empty_folder:
            self.model_config.model = empty_folder
            try:
                self.model.load_weights(self.incoming.items())
            finally:
                self.model_config.model = first_folder

    def finish_weight_update(self) -> None:
        reload.finalize_layerwise_reload(self.model, self.model_config)


WeightTransferEngineFactory.register_engine(BACKEND, MemoryTransfer)


def _file_names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def _in_host_memory(tensors: Any) -> dict[str, torch.Tensor]:
    """Copy them, since they may be mapped from a file that is later overwritten."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors}


class DraftSwap:
    """Methods that vLLM adds to each worker, and that `/collective_rpc` calls.

    They return {"error": reason} for a user's mistake, since the server would hide an exception.
    """

    def specflow_drafts(self: Any) -> dict[str, Any]:
        """Describe the drafts that this worker holds."""
        transfer = self.weight_transfer_engine
        if not isinstance(transfer, MemoryTransfer):
            return {"error": f'It needs --weight-transfer-config \'{{"backend": "{BACKEND}"}}\'.'}
        if "served" not in transfer.drafts:
            return {"error": "It has no trained draft in a folder of its own to replace."}
        return {
            "target_layers": self.vllm_config.model_config.get_total_num_hidden_layers(),
            "shared": _shared_with_target(self),
            **{role: draft.summary() for role, draft in transfer.drafts.items()},
        }

    def specflow_stage(self: Any, folder: str, draft_id: str) -> dict[str, Any]:
        """Read a draft into host memory. The one in service stays as it is."""
        drafts, path = self.weight_transfer_engine.drafts, Path(folder)
        drafts.pop("staged", None)
        try:
            about = path / "specflow.json"
            staged = Checkpoint(
                id=draft_id,
                name=folder,
                files=_file_names(path),
                config=json.loads((path / "config.json").read_bytes()),
                about=json.loads(about.read_bytes()) if about.exists() else None,
                tensors=_in_host_memory(load_file(path / "model.safetensors").items()),
            )
        except (OSError, ValueError, SafetensorError) as error:
            return {"error": f"It cannot read {folder} ({error}). Give the path that it sees."}
        if broken := [name for name, tensor in staged.tensors.items() if not _is_finite(tensor)]:
            return {"error": f"{folder}'s {broken[0]} is not finite. Export the draft again."}
        head, served_head = (
            draft.tensors.get("lm_head.weight") for draft in (staged, drafts["served"])
        )
        shares_head = "lm_head.weight" in _shared_with_target(self)
        if (
            shares_head
            and head is not None
            and served_head is not None
            and not head.equal(served_head)
        ):
            return {"error": "Its draft shares the target's head, and this one has another."}
        drafts["staged"] = staged
        return dict(self.specflow_drafts())

    def specflow_load(self: Any, draft_id: str) -> dict[str, Any]:
        """Put the staged or the previous draft into service, unless it is there already.

        vLLM's three steps are one call here, because a draft has no weights in between them.
        """
        drafts = self.weight_transfer_engine.drafts
        role = next((role for role, draft in drafts.items() if draft.id == draft_id), None)
        if role is None:
            return {"error": "It has restarted, or another swap has taken this one's place."}
        if role == "served":
            return {}
        try:
            _load(self, drafts[role])
        except Exception as error:
            _load(self, drafts["served"])
            return {
                "error": f"It could not load {drafts[role].name} ({error!r}), and kept its own."
            }
        drafts["served"], drafts["previous"] = drafts.pop(role), drafts["served"]
        return {}


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.sum(dtype=torch.float32).isfinite())


def _shared_with_target(worker: Any) -> list[str]:
    """The names of the checkpoint's tensors for which the draft uses the target's."""
    draft_modules = dict(worker.get_draft_model().named_modules(remove_duplicate=False))
    target_modules = set(worker.model_runner.get_model().modules())
    return [name for name, path in _SHAREABLE.items() if draft_modules.get(path) in target_modules]


def _load(worker: Any, draft: Checkpoint) -> None:
    shared = _shared_with_target(worker)
    own = {name: tensor for name, tensor in draft.tensors.items() if name not in shared}
    worker.weight_transfer_engine.incoming = own
    worker.start_draft_weight_update()
    worker.update_weights({})
    worker.finish_weight_update()
