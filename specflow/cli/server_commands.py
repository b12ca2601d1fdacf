"""`specflow status` and `specflow swap`, which show and replace a running vLLM server's draft."""

import argparse
import sys
from datetime import UTC, datetime
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.files import file_digest
from specflow.base.settings import parse
from specflow.engines.vllm.plugin_client import HOW_TO_START, DraftServer, Status
from specflow.evaluation.confirming import Confirming, Swap
from specflow.evaluation.counters import watch
from specflow.flow.metrics import Facts
from specflow.flow.results import REJECTED_STATUS
from specflow.formats.checkpoint import WEIGHTS_FILE
from specflow.reporting.terminal import say


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    description += f" {HOW_TO_START}"
    parser = argparse.ArgumentParser(f"specflow {command}", description=description)
    parser.add_argument("--url", required=True, help="the server, as http://HOST:8000")
    return parser


def show_status(arguments: list[str]) -> None:
    parser = _parser("status", "Show a server's draft, and exit with 3 if that is stale.")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    options = parser.parse_args(arguments)
    status = DraftServer(options.url).status()
    if options.json:
        print(status.model_dump_json(indent=2))
    else:
        for label, text in _facts(status):
            say(f"{label:<19}{text}")
    if status.stale:
        sys.exit(REJECTED_STATUS)


def _facts(status: Status) -> Facts:
    since = datetime.fromtimestamp(status.since, UTC)
    state = f"stale: it is clearly below {status.stale_against}" if status.stale else "fresh"
    facts = [("draft", status.draft.name), ("in service since", f"{since:%Y-%m-%d %H:%M:%S} UTC")]
    now = "no request yet"
    if status.acceptance_length:
        now = f"{status.acceptance_length:.2f}, on the latest {status.prompts} prompts"
    facts.append(("acceptance length", now))
    if status.published_acceptance_length:
        facts.append(("published with", f"{status.published_acceptance_length:.2f}"))
    if status.speedup and status.speedup_range:
        speedup = "{:.1f}x ({:.1f}-{:.1f})".format(status.speedup, *status.speedup_range)
        facts.append(
            ("drafting", f"{status.verdict}: {speedup} forecast at a load of {status.load:.0f}")
        )
    if status.records:
        facts.append(("records", "{written} written, {dropped} dropped".format(**status.records)))
    return [*facts, ("state", state)]


def swap_draft(arguments: list[str]) -> None:
    parser = _parser("swap", "Replace the draft in a running vLLM server, without a restart.")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--draft", metavar="FOLDER", help="a draft that the server can read")
    action.add_argument("--rollback", action="store_true", help="go back to the draft before")
    watching = "to watch before and after (default: %(default)s)"
    parser.add_argument("--steps", type=int, help=f"verification steps {watching}")
    parser.add_argument("--seconds", type=float, help=f"the longest time {watching}")
    parser.add_argument(
        "--max-drop",
        type=float,
        help="roll back if the acceptance length falls by this share (default: %(default)s)",
    )
    parser.set_defaults(**dict(Confirming()))
    options = parser.parse_args(arguments)
    settings = parse(Confirming, {name: getattr(options, name) for name in Confirming.model_fields})
    server = DraftServer(options.url)
    swap = Swap(server, settings, say)
    if options.rollback:
        status = server.status()
        if not status.previous:
            raise UserError(
                "The server has had no other draft since it started. Use --draft FOLDER."
            )
        swap.roll_back(status.draft.id)
        say(f"Acceptance length: {watch(server.endpoint, settings.steps, settings.seconds)}.")
        return
    local = Path(options.draft).expanduser().absolute()
    draft_id = file_digest(local / WEIGHTS_FILE) if (local / WEIGHTS_FILE).is_file() else None
    if not swap.run(str(local) if local.exists() else options.draft, draft_id):
        sys.exit(REJECTED_STATUS)
    say(f"To undo it: specflow swap --url {server.endpoint.root} --rollback")
