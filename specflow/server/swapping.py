"""Swaps the draft of all of a server's workers, or of none."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock

from specflow.base.errors import UserError
from specflow.engines.vllm.versions import BLOCK_SWAP_ADDED, installed_version, release_of
from specflow.server.fit import check_fit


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
        async with self._taking_turn():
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
        async with self._taking_turn():
            drafts = await self.drafts()
            if drafts["served"]["id"] != from_id:
                return
            if "previous" not in drafts:
                raise UserError("It has had no other draft since it started. Use --draft FOLDER.")
            await self._put_into_service("previous")

    @asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[None]:
        async with self._turn, self._shared_turn:
            yield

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
