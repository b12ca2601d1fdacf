"""What each of vLLM's workers does in a swap.

A worker keeps the draft in service, and the one before it, in host memory. So a rollback needs no
file, and cannot find one that has changed.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_tensors
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.hub import FILE_LIST, Repository
from specflow.formats.checkpoint import ABOUT_FILE, WEIGHTS_FILE, weights_id

BACKEND = "specflow"
# vLLM may give a draft the target's own module for these. Loading them would change the target.
_SHAREABLE = {"embed_tokens.weight": "model.embed_tokens", "lm_head.weight": "lm_head"}


@dataclass
class Checkpoint:
    """A draft's files, in host memory."""

    id: str  # its `weights_id`
    name: str
    files: list[str]  # all that its folder had
    config: dict[str, Any]
    about: dict[str, Any]  # what specflow.json says of its training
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
        self.since = time.time()  # when the served one came into service
        speculation = self.vllm_config.speculative_config
        draft = speculation and speculation.draft_model_config
        if (
            not draft
            or draft.model == self.model_config.model
            or speculation.method == "draft_model"
        ):
            return
        loader = get_model_loader(get_draft_load_config(self.vllm_config))
        folder = try_get_local_file(draft.model, "config.json", draft.revision).parent
        repository = Repository(str(folder))
        self.drafts["served"] = Checkpoint(
            id=weights_id(folder),
            name=str(folder.absolute()) if Path(draft.model).is_dir() else draft.model,
            files=repository.file_names(),
            config=get_hf_file_to_dict("config.json", draft.model, draft.revision),
            about=repository.read(ABOUT_FILE).get("about", {}),
            # They are copied, since they may be mapped from a file that is later overwritten.
            tensors={
                name: tensor.to("cpu", copy=True)
                for name, tensor in loader.get_all_weights(draft, torch.nn.Module())
            },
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


def call(worker: Any, step: str, *arguments: Any) -> dict[str, Any]:
    """Take one of the `_STEPS`. A failure is returned as {"error": reason}, since vLLM hides it."""
    transfer = worker.weight_transfer_engine
    if not isinstance(transfer, MemoryTransfer):
        return {"error": "It has a --weight-transfer-config of its own. Start it without that."}
    if "served" not in transfer.drafts:
        return {"error": "It has no trained draft in a folder of its own to replace."}
    try:
        return _STEPS[step](worker, *arguments) or {}
    except UserError as error:
        return {"error": str(error)}
    except Exception as error:  # whatever vLLM's loaders raise
        return {"error": f"It failed to {step} a draft: {first_line(error)}"}


def _describe(worker: Any) -> dict[str, Any]:
    transfer = worker.weight_transfer_engine
    return {
        "since": transfer.since,
        "shared": _shared_with_target(worker),
        **{role: draft.summary() for role, draft in transfer.drafts.items()},
    }


def _stage(worker: Any, folder: str) -> dict[str, Any]:
    """Read a draft into host memory. The one in service stays as it is."""
    drafts, repository = worker.weight_transfer_engine.drafts, Repository(folder)
    try:
        weights = Path(folder, WEIGHTS_FILE).read_bytes()
        staged = Checkpoint(
            id=hashlib.sha256(weights).hexdigest(),
            name=folder,
            files=repository.file_names(),
            config=dict(read_json(Path(folder, "config.json"))),
            about=repository.read(ABOUT_FILE).get("about", {}),
            tensors=load_tensors(weights),
        )
        published = repository.read(FILE_LIST).get("sha256", {})
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(
            f"It cannot read {folder} ({error}). Give a whole draft, by the path that it sees."
        ) from None
    if published.get(WEIGHTS_FILE, staged.id) != staged.id:
        raise UserError(
            f"{folder} is damaged: {WEIGHTS_FILE} differs from its hash in {FILE_LIST}. Copy or "
            f"publish it again or, if you changed it on purpose, delete {FILE_LIST}."
        )
    if broken := [name for name, tensor in staged.tensors.items() if not _is_finite(tensor)]:
        raise UserError(f"{folder}'s {broken[0]} is not finite. Export the draft again.")
    head, served_head = (each.tensors.get("lm_head.weight") for each in (staged, drafts["served"]))
    differs = head is not None and served_head is not None and not head.equal(served_head)
    if differs and "lm_head.weight" in _shared_with_target(worker):
        raise UserError("Its draft shares the target's head, and this one has another.")
    drafts["staged"] = staged
    return _describe(worker)


def _load(worker: Any, role: str) -> None:
    """Give the network a draft's weights. The roles change only once every worker has done so.

    vLLM's three steps are one call here, because a draft has no weights in between them.
    """
    transfer, shared = worker.weight_transfer_engine, _shared_with_target(worker)
    tensors = transfer.drafts[role].tensors
    transfer.incoming = {name: tensor for name, tensor in tensors.items() if name not in shared}
    worker.start_draft_weight_update()
    worker.update_weights({})
    worker.finish_weight_update()


def _commit(worker: Any, role: str, since: float) -> None:
    transfer = worker.weight_transfer_engine
    drafts, transfer.since = transfer.drafts, since
    drafts["served"], drafts["previous"] = drafts.pop(role), drafts["served"]


def _discard(worker: Any) -> None:
    worker.weight_transfer_engine.drafts.pop("staged", None)


_STEPS: dict[str, Callable[..., dict[str, Any] | None]] = {
    "describe": _describe,
    "stage": _stage,
    "load": _load,
    "commit": _commit,
    "discard": _discard,
}


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.sum(dtype=torch.float32).isfinite())


def _shared_with_target(worker: Any) -> list[str]:
    """The names of the checkpoint's tensors for which the draft uses the target's."""
    draft_modules = dict(worker.get_draft_model().named_modules(remove_duplicate=False))
    target_modules = set(worker.model_runner.get_model().modules())
    return [name for name, path in _SHAREABLE.items() if draft_modules.get(path) in target_modules]
