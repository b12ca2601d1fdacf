"""Replaces the draft in a running vLLM server, which has loaded `workers/specflow_swap.py`."""

import json
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specflow.base.errors import Interrupted, UserError
from specflow.base.files import read_json, write_json
from specflow.base.hub import FILE_LIST, Repository
from specflow.base.processes import on_stop_signal
from specflow.base.settings import flatten_keys, parse
from specflow.drafts.builtin import identify_draft
from specflow.drafts.config import Method
from specflow.engines.endpoint import Endpoint
from specflow.engines.vllm.versions import DRAFT_SWAP_ADDED, release_of
from specflow.formats import read_header
from specflow.formats.block_options import MASK_FILE
from specflow.formats.checkpoint import ABOUT_FILE, WEIGHTS_FILE, DraftHeader
from specflow.formats.layers import engine_default_layers

SERVER_FLAGS = (
    "--host 127.0.0.1 --worker-extension-cls specflow.engines.workers.specflow_swap.DraftSwap "
    """--weight-transfer-config '{"backend": "specflow"}'"""
)
_RETRIES = 5  # of the calls that do no harm when they are repeated
_MAX_DIFFERENCES_SHOWN = 4

Summary = dict[str, Any]  # of a checkpoint, as the server's workers give it


class DraftServer:
    """One server, and what its workers say of their drafts.

    `drafts` has those that were "served", "previous" and "staged" before any `load`.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        """Check that the server can take another draft."""
        self.endpoint = endpoint
        endpoint.ask("models", None, retries=0)  # reports an unreachable server as such
        version = endpoint.version()
        if release_of(version) < DRAFT_SWAP_ADDED:
            raise UserError(f"A swap needs vLLM 0.35 or later, and this server has {version}.")
        try:
            results = self._post("collective_rpc", {"method": "specflow_drafts"})
        except UserError:
            raise UserError(
                f"{endpoint.root} was not started for swaps. Start it with VLLM_SERVER_DEV_MODE=1 "
                f"and {SERVER_FLAGS}. That opens vLLM's development endpoints, which must never "
                "face untrusted clients."
            ) from None
        self.drafts = self._first_of(results)
        if "id" not in self.drafts["served"]:
            raise UserError(
                f"{endpoint.root} runs an older specflow_swap.py. Restart it with this release's."
            )

    def stage(self, folder: str) -> None:
        """Have the server read a draft, and refuse one that does not fit the draft in service."""
        local = Path(folder).expanduser().absolute()
        path = str(local) if local.exists() else folder
        self.drafts = self._call("specflow_stage", path, uuid.uuid4().hex)
        staged = self.drafts["staged"]
        for name, key in (("config.json", "config"), (ABOUT_FILE, "about")):
            if (local / name).is_file() and read_json(local / name) != staged[key]:
                raise UserError(f"The server has another draft at {local}. Copy this one there.")
        differences = _differences(self.drafts)
        if differences:
            raise UserError(
                f"{folder} does not fit the draft in service: "
                f"{'; '.join(differences[:_MAX_DIFFERENCES_SHOWN])}. Only weights can be swapped, "
                "so restart the server with this draft."
            )

    def check_running(self) -> None:
        if json.loads(self.endpoint.fetch(f"{self.endpoint.root}/is_paused"))["is_paused"]:
            raise UserError(
                "The server is paused, perhaps for another swap. Wait, or POST /resume."
            )

    def load(self, draft: Summary) -> None:
        """Put one of the server's drafts into service. A stop signal waits until that is done.

        Requests wait, and none fails. The KV cache, with the old draft's keys, is dropped.
        """
        signals: list[None] = []
        with on_stop_signal(lambda: signals.append(None)):
            try:
                self._post("pause?mode=keep&clear_cache=true", {}, _RETRIES)
                self._call("specflow_load", draft["id"], retries=_RETRIES)
            finally:
                self._post("resume", {}, _RETRIES)
        if signals:
            raise Interrupted

    def _call(self, method: str, *arguments: str, retries: int = 0) -> dict[str, Any]:
        body = {"method": method, "args": arguments}
        return self._first_of(self._post("collective_rpc", body, retries))

    def _first_of(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Return the first worker's result, unless any of them has an error."""
        for result in answer["results"]:
            if "error" in result:
                raise UserError(f"The server at {self.endpoint.root} refuses. {result['error']}")
        return dict(answer["results"][0])

    def _post(self, path: str, body: dict[str, Any], retries: int = 0) -> Any:
        return json.loads(self.endpoint.fetch(f"{self.endpoint.root}/{path}", body, retries))


def _differences(drafts: dict[str, Any]) -> list[str]:
    """List the options and tensor shapes in which the staged draft differs from the served."""
    served, staged = (
        _architecture(drafts[role], drafts["target_layers"])
        | _shapes(drafts[role], drafts["shared"])
        for role in ("served", "staged")
    )
    return [
        f"{name} is {staged.get(name, 'missing')}, and not {served.get(name, 'absent')}"
        for name in served | staged
        if served.get(name) != staged.get(name)
    ]


def _shapes(summary: Summary, shared: list[str]) -> dict[str, list[int]]:
    """The shapes of the tensors that vLLM loads, under the same names in every layout."""
    return {
        name.replace("midlayer.", "layers.0."): shape
        for name, shape in summary["shapes"].items()
        if name not in (*shared, "t2d") and not name.startswith("verifier_")
    }


def _architecture(summary: Summary, target_layers: int) -> dict[str, Any]:
    """Read a config as specflow does, so that two tools' spellings of one network compare equal."""
    method, header = _read(summary)
    saved, shape = header.architecture, method.trained().shape
    saved["layer_ids"] = saved.get("layer_ids") or engine_default_layers(target_layers)
    fields = parse(shape, {name: saved[name] for name in shape.model_fields if name in saved})
    architecture = fields.model_dump(exclude={"max_position_embeddings"})
    # An import folds some options into the weights, and the server takes the weights as they are.
    return {"the algorithm": method.name} | header.folded | flatten_keys(architecture)


def _read(summary: Summary) -> tuple[Method, DraftHeader]:
    """Import a draft's config beside empty files with the names of its own.

    So a swap refuses every key and file that an import does.
    """
    name, config = summary["name"], summary["config"]
    if MASK_FILE in summary["files"]:
        raise UserError(
            f"{name} has {MASK_FILE}, which a swap does not carry. Restart the server with the "
            "new draft."
        )
    # vLLM has read the first draft from all its shards, whose tensors are compared too.
    is_first = summary["id"] == "first"
    files = [file for file in summary["files"] if not (is_first and file.endswith(".safetensors"))]
    with TemporaryDirectory() as folder:
        for file in {*files, WEIGHTS_FILE} - {ABOUT_FILE, FILE_LIST}:  # which would be read
            Path(folder, Path(file).name).touch()
        write_json(Path(folder) / "config.json", config)
        try:
            method, _ = identify_draft(folder, "--draft")
        except UserError as error:
            raise UserError(str(error).replace(folder, name)) from None
        if not method.is_trained or "specflow_format" in config:
            raise UserError(
                f"{name} is no draft that vLLM loads. Give a published folder, or the "
                "speculators folder of a convert stage."
            )
        return method, read_header(Repository(folder))
