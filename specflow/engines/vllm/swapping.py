"""Replaces the draft in a running vLLM server, which has loaded `workers/specflow_swap.py`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from specflow.base.errors import UserError
from specflow.base.files import read_json, write_json
from specflow.base.hub import Repository
from specflow.base.settings import flatten_keys, parse
from specflow.drafts.checkpoints import read_header
from specflow.drafts.config import engine_default_layers
from specflow.drafts.identification import identify_draft
from specflow.engines.endpoint import Endpoint
from specflow.engines.vllm.versions import DRAFT_SWAP_ADDED, release_of
from specflow.formats.about import ABOUT_FILE

SERVER_FLAGS = (
    "--worker-extension-cls specflow.engines.workers.specflow_swap.DraftSwap "
    """--weight-transfer-config '{"backend": "specflow"}'"""
)
_RESUME_RETRIES = 5
_MAX_DIFFERENCES_SHOWN = 4

Summary = dict[str, Any]  # of a checkpoint, as the server's workers give it


class DraftServer:
    """The drafts of one server: the one in service, the one before it, and one that is staged."""

    def __init__(self, endpoint: Endpoint) -> None:
        """Check that the server can take another draft."""
        self.endpoint = endpoint
        endpoint.ask("models", None, retries=0)  # reports an unreachable server as such
        if release_of(version := endpoint.version()) < DRAFT_SWAP_ADDED:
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

    def stage(self, folder: str) -> None:
        """Have the server read a draft, and refuse one that does not fit the draft in service."""
        local = Path(folder).expanduser().absolute()
        self.drafts = self._call("specflow_stage", str(local) if local.exists() else folder)
        staged = self.drafts["staged"]
        for name, key in (("config.json", "config"), (ABOUT_FILE, "about")):
            if (local / name).is_file() and read_json(local / name) != staged[key]:
                raise UserError(f"The server has another draft at {local}. Copy this one there.")
        if differences := _differences(self.drafts):
            raise UserError(
                f"{folder} does not fit the draft in service: "
                f"{'; '.join(differences[:_MAX_DIFFERENCES_SHOWN])}. Only weights can be swapped, "
                "so restart the server with this draft."
            )

    def load(self, role: Literal["staged", "previous"]) -> None:
        """Put that draft into service."""
        with self._paused():
            self._call("specflow_load", role)
        self.drafts = self._call("specflow_drafts")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Requests wait, and none fails. The KV cache, with the old draft's keys, is dropped."""
        was_paused = json.loads(self.endpoint.fetch(f"{self.endpoint.root}/is_paused"))["is_paused"]
        if was_paused:
            raise UserError(
                "The server is paused, perhaps for another swap. Wait, or POST /resume."
            )
        try:
            self._post("pause?mode=keep&clear_cache=true", {})
            yield
        finally:
            self._post("resume", {}, _RESUME_RETRIES)

    def _call(self, method: str, *arguments: str) -> dict[str, Any]:
        return self._first_of(self._post("collective_rpc", {"method": method, "args": arguments}))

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
    with TemporaryDirectory() as folder:
        write_json(Path(folder) / "config.json", summary["config"])
        method, _ = identify_draft(folder, "--draft")
        if not method.is_trained or "specflow_format" in summary["config"]:
            raise UserError(
                f"{summary['name']} is no draft that vLLM loads. Give a published folder, or the "
                "speculators folder of a convert stage."
            )
        saved = read_header(Repository(folder)).architecture
    saved["layer_ids"] = saved.get("layer_ids") or engine_default_layers(target_layers)
    shape = method.trained().shape
    fields = parse(shape, {name: saved[name] for name in shape.model_fields if name in saved})
    architecture = fields.model_dump(exclude={"max_position_embeddings"})
    return {"the algorithm": method.name} | flatten_keys(architecture)
