"""Swaps the draft of all of a server's workers, or of none.

The new draft may differ from the one in service in nothing but the values of its weights.
"""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import AsyncFileLock

from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.base.hub import FILE_LIST, Repository
from specflow.base.settings import flatten_keys, parse
from specflow.drafts.builtin import identify_draft
from specflow.drafts.config import Method
from specflow.engines.vllm.versions import BLOCK_SWAP_ADDED, installed_version, release_of
from specflow.formats import read_header
from specflow.formats.block_options import MASK_FILE
from specflow.formats.checkpoint import ABOUT_FILE, WEIGHTS_FILE, DraftHeader
from specflow.formats.layers import engine_default_layers

_MAX_DIFFERENCES_SHOWN = 4

Summary = dict[str, Any]  # of a checkpoint, as the server's workers give it


class Swapper:
    """Runs in an API server, and tells the workers which of `worker.py`'s steps to take."""

    def __init__(self, engine: Any, lock_file: Path) -> None:
        """All the API servers of one vLLM have the same `lock_file`."""
        self._engine = engine
        self._turn = asyncio.Lock()
        self._shared_turn = AsyncFileLock(lock_file, mode=0o600, thread_local=False)

    async def drafts(self) -> dict[str, Any]:
        """Describe the "served" draft and any "previous" one, and say "since" when it serves."""
        return (await self._on_all_workers("describe"))[0]

    async def swap(self, folder: str, expected_id: str | None, only_check: bool) -> str:
        """Put the draft in `folder` into service, and return its id."""
        async with self._turn, self._shared_turn:
            try:
                described = await self._on_all_workers("stage", folder)
                drafts = described[0]
                ids = {each["staged"]["id"] for each in described}
                if ids != {expected_id or drafts["staged"]["id"]}:
                    raise UserError(f"It has another draft at {folder}. Copy this one there.")
                layers = self._engine.model_config.get_total_num_hidden_layers()
                await asyncio.to_thread(check_fit, drafts, layers)
                if not only_check and drafts["staged"]["id"] != drafts["served"]["id"]:
                    await self._put_into_service("staged")
            finally:
                await self._on_all_workers("discard")
        return str(drafts["staged"]["id"])

    async def roll_back(self, from_id: str) -> None:
        """Go back to the previous draft, if this one is in service. So a retry changes nothing."""
        async with self._turn, self._shared_turn:
            drafts = await self.drafts()
            if drafts["served"]["id"] != from_id:
                return
            if "previous" not in drafts:
                raise UserError("It has had no other draft since it started. Use --draft FOLDER.")
            await self._put_into_service("previous")

    async def _put_into_service(self, role: str) -> None:
        """Requests wait, and none fails. The KV cache, with the old draft's keys, is dropped."""
        method = self._engine.vllm_config.speculative_config.method
        if method != "eagle3" and release_of(str(installed_version())) < BLOCK_SWAP_ADDED:
            raise UserError(f"A swap of {method} needs vLLM 0.35 or later.")
        if await self._engine.is_paused():
            raise UserError("Something else has paused it. Resume it first.")
        try:
            await self._engine.pause_generation(mode="keep", clear_cache=True)
            try:
                await self._on_all_workers("load", role)
            except UserError as error:
                await self._on_all_workers("load", "served")
                raise UserError(f"{error} Every worker keeps the draft that it had.") from None
            await self._on_all_workers("commit", role, time.time())
        finally:
            await self._engine.resume_generation()

    async def _on_all_workers(self, step: str, *arguments: Any) -> list[dict[str, Any]]:
        """vLLM's public `collective_rpc` would return only the first engine's results."""
        by_engine = await self._engine.engine_core.call_utility_all_async(
            "collective_rpc", "specflow", None, (step, *arguments), None
        )
        results = [result for engine_results in by_engine for result in engine_results]
        for result in results:
            if "error" in result:
                raise UserError(result["error"])
        return results


def check_fit(drafts: dict[str, Any], target_layers: int) -> None:
    """Refuse a staged draft whose options or tensor shapes are not those of the served one."""
    served, staged = (
        _architecture(drafts[role], target_layers) | _shapes(drafts[role], drafts["shared"])
        for role in ("served", "staged")
    )
    differences = [
        f"{name} is {staged.get(name, 'missing')}, and not {served.get(name, 'absent')}"
        for name in served | staged
        if served.get(name) != staged.get(name)
    ]
    if differences:
        raise UserError(
            f"{drafts['staged']['name']} does not fit the draft in service: "
            f"{'; '.join(differences[:_MAX_DIFFERENCES_SHOWN])}. Only weights can be swapped, so "
            "restart the server with this draft."
        )


def _shapes(summary: Summary, shared: list[str]) -> dict[str, list[int]]:
    """The shapes of the tensors that vLLM loads, under the same names in every layout."""
    return {
        name.replace("midlayer.", "layers.0."): shape
        for name, shape in summary["shapes"].items()
        if name not in (*shared, "t2d") and not name.startswith("verifier_")
    }


def _architecture(summary: Summary, target_layers: int) -> dict[str, Any]:
    """Read a config as specflow does, so that two tools' spellings of one network compare equal."""
    method, header = read_summary(summary)
    saved, shape = header.architecture, method.trained().shape
    saved["layer_ids"] = saved.get("layer_ids") or engine_default_layers(target_layers)
    fields = parse(shape, {name: saved[name] for name in shape.model_fields if name in saved})
    architecture = fields.model_dump(exclude={"max_position_embeddings"})
    # An import folds some options into the weights, and the server takes the weights as they are.
    return {"the algorithm": method.name} | header.folded | flatten_keys(architecture)


def read_summary(summary: Summary) -> tuple[Method, DraftHeader]:
    """Import a draft's config beside empty files with the names of its own.

    So a swap refuses every key and file that an import does.
    """
    name, config = summary["name"], summary["config"]
    if MASK_FILE in summary["files"]:
        raise UserError(
            f"{name} has {MASK_FILE}, which a swap does not carry. Restart the server with the "
            "new draft."
        )
    # vLLM has read its first draft from all the shards, whose tensors are compared too.
    is_sharded = WEIGHTS_FILE not in summary["files"]
    files = [
        file for file in summary["files"] if not (is_sharded and file.endswith(".safetensors"))
    ]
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
