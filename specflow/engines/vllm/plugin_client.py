"""A client of the routes that specflow's plug-in adds to a vLLM server."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from specflow.base.errors import Interrupted, UserError
from specflow.base.processes import on_stop_signal
from specflow.base.settings import parse
from specflow.engines.endpoint import Endpoint, ServerFailed, ServerSettings

TOKEN_HEADER = "X-Specflow-Token"
HOW_TO_START = (
    "Install specflow beside vLLM, and start it with VLLM_PLUGINS=specflow and SPECFLOW_TOKEN."
)
_ROLLBACK_RETRIES = 5


class DraftInfo(BaseModel):
    name: str  # the folder or hub repository that the server read it from
    id: str  # its `weights_id`


class Status(BaseModel):
    """What a server drafts with, and how well. docs/plugin.md defines the fields."""

    draft: DraftInfo
    previous: DraftInfo | None
    since: float
    target: str
    target_revision: str | None
    models: list[str]
    num_draft_tokens: int
    published_acceptance_length: float | None
    acceptance_length: float | None
    prompts: int
    stale: bool
    stale_against: str | None
    records: dict[str, int] | None
    load: float | None = None
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    verdict: str | None = None


class DraftServer:
    """One server. Its token comes from SPECFLOW_TOKEN, and any API key from SPECFLOW_API_KEY."""

    def __init__(self, url: str) -> None:
        if not url:
            raise UserError("The server's address is empty. Give it as http://HOST:8000.")
        token = os.environ.get("SPECFLOW_TOKEN", "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise UserError("Set SPECFLOW_TOKEN to the server's own, in printable ASCII.")
        settings = parse(ServerSettings, {"url": url})
        self.endpoint = Endpoint(settings, follow_redirects=False, secrets={TOKEN_HEADER: token})

    def status(self) -> Status:
        try:
            return Status.model_validate(self._ask("status", None))
        except ValidationError:
            raise UserError(
                f"{self.endpoint.root} answers with a status of another form. Install the same "
                "release of specflow there and here."
            ) from None

    def swap(self, folder: Path | str, draft_id: str | None, only_check: bool = False) -> str:
        """Have the server read a draft, check it and put it into service. Return its id.

        `folder` is as the server sees it. With `draft_id`, it refuses any other draft there.
        """
        body = {"draft": str(folder), "id": draft_id, "only_check": only_check}
        return str(self._ask("swap", body)["id"])

    def roll_back(self, from_id: str) -> None:
        """Go back to the previous draft, if this one is in service. A stop signal has to wait."""
        signals: list[None] = []
        with on_stop_signal(lambda: signals.append(None)):
            self._ask("rollback", {"id": from_id}, _ROLLBACK_RETRIES)
        if signals:
            raise Interrupted

    def _ask(self, route: str, body: dict[str, Any] | None, retries: int = 0) -> Any:
        root = self.endpoint.root
        try:
            return self.endpoint.ask(f"specflow/{route}", body, retries)
        except ServerFailed as failure:
            if failure.status == 403:
                raise UserError(f"{root} has another SPECFLOW_TOKEN. Set the same here.") from None
            if failure.status == 404:
                raise UserError(f"{root} does not run specflow's plug-in. {HOW_TO_START}") from None
            if failure.status == 422 and failure.answer.startswith('{"error":"'):
                reason = json.loads(failure.answer)["error"]
                raise UserError(f"The server at {root} refuses. {reason}") from None
            raise
