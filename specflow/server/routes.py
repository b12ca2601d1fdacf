"""The plug-in's routes, and how its parts are joined to an API server."""

import asyncio
import os
import secrets
import tempfile
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, Header, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from specflow.base.errors import UserError
from specflow.engines.vllm.plugin_client import TOKEN_HEADER, Status
from specflow.server.freshness import Observed, Watch
from specflow.server.recorder import Recorder
from specflow.server.settings import read_settings
from specflow.server.status import read_status
from specflow.server.swapping import Swapper
from specflow.server.tap import Middleware, Served, Tap

_GAUGE_SECONDS = 15  # between two updates of the gauges


class SwapBody(BaseModel):
    draft: str  # a folder, as the server sees it
    id: str | None = None  # its `weights_id`, if the caller knows it
    only_check: bool = False


class RollbackBody(BaseModel):
    id: str  # of the draft to take out of service


class Plugin:
    """An endpoint plug-in of vLLM, which calls `attach_router` and then `init_state`."""

    name = "specflow"
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._settings = read_settings()
        self._watch = Watch()
        self._recorder: Recorder | None = None
        self._tasks: set[asyncio.Future[Any]] = set()  # the event loop holds them only weakly

    def attach_router(self, app: Any) -> None:
        """vLLM checks its API key outside what is added here, for all paths under /v1."""
        if self._settings.token or self._settings.record:
            app.add_middleware(Middleware, keeps_bodies=bool(self._settings.record))
        if self._settings.token:
            router = APIRouter(prefix="/v1/specflow", dependencies=[Depends(self._check_token)])
            router.add_api_route("/status", self._get_status, methods=["GET"])
            router.add_api_route("/swap", self._swap, methods=["POST"])
            router.add_api_route("/rollback", self._roll_back, methods=["POST"])
            app.include_router(router)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._config = engine_client.vllm_config
        self._models = list(args.served_model_name or [args.model])
        if self._settings.record:
            self._recorder = Recorder(self._settings, args.default_chat_template_kwargs or {})
        if self._settings.token or self._settings.record:
            hides_counts = args.per_request_spec_decode_metrics == "none"
            Tap(engine_client, self._on_served, hides_counts)
        if self._settings.token:
            lock_file = Path(tempfile.gettempdir()) / f"specflow-{os.getuid()}-{args.port}.lock"
            self._swapper = Swapper(engine_client, lock_file)
            self._in_background(self._update_gauges())

    def _on_served(self, served: Served) -> None:
        lengths = len(served.prompt), len(served.reply)
        observed = Observed(served.started, served.counts, *lengths, served.load)
        self._watch.add(hash(tuple(served.prompt)), observed)
        if self._recorder:
            self._recorder.add(served)

    async def _check_token(self, token: str = Header("", alias=TOKEN_HEADER)) -> None:
        if not secrets.compare_digest(token.encode(), str(self._settings.token).encode()):
            raise HTTPException(403, f"{TOKEN_HEADER} is missing or wrong.")

    async def _get_status(self) -> JSONResponse:
        return await self._answer(self._status())

    async def _swap(self, body: SwapBody) -> JSONResponse:
        return await self._answer(self._swapper.swap(body.draft, body.id, body.only_check))

    async def _roll_back(self, body: RollbackBody) -> JSONResponse:
        return await self._answer(self._swapper.roll_back(body.id))

    async def _answer(self, work: Awaitable[Any]) -> JSONResponse:
        """The work goes on to its end if the caller hangs up, so the engine always resumes."""
        try:
            result = await asyncio.shield(self._in_background(work))
        except UserError as error:  # vLLM would blank the paths in an HTTPException
            return JSONResponse({"error": str(error)}, status_code=422)
        return JSONResponse(result.model_dump() if isinstance(result, Status) else {"id": result})

    def _in_background(self, work: Awaitable[Any]) -> asyncio.Future[Any]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _status(self) -> Status:
        records = dict(self._recorder.counts) if self._recorder else None
        drafts = await self._swapper.drafts()
        return await read_status(self._config, self._models, drafts, self._watch, records)

    async def _update_gauges(self) -> None:
        with suppress(UserError):  # the server has no draft to watch
            while True:
                await self._status()
                await asyncio.sleep(_GAUGE_SECONDS)
