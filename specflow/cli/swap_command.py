"""`specflow swap` replaces the draft in a running vLLM server, and checks the result."""

import argparse
import sys
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.files import file_digest
from specflow.base.settings import parse
from specflow.engines.vllm.plugin_client import HOW_TO_START, DraftServer
from specflow.evaluation.confirming import Confirming, Swap
from specflow.evaluation.counters import watch
from specflow.flow.results import REJECTED_STATUS
from specflow.formats.checkpoint import WEIGHTS_FILE
from specflow.reporting.terminal import say


def main(arguments: list[str]) -> None:
    description = f"Replace the draft in a running vLLM server, without a restart. {HOW_TO_START}"
    parser = argparse.ArgumentParser("specflow swap", description=description)
    parser.add_argument("--url", required=True, help="the server, as http://HOST:8000")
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
