"""`specflow swap` replaces the draft in a running vLLM server, and checks the result."""

import argparse
import sys

from specflow.base.errors import UserError
from specflow.base.settings import parse
from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.engines.vllm.swapping import SERVER_FLAGS, DraftServer
from specflow.evaluation.watching import probe, watch
from specflow.flow.results import REJECTED_STATUS
from specflow.reporting.terminal import say

_DESCRIPTION = f"""\
Replace the draft in a running vLLM server, without a restart. Start the server with

  VLLM_SERVER_DEV_MODE=1 vllm serve ... {SERVER_FLAGS}

That opens vLLM's development endpoints. They let any client pause the server or change its
weights, even without the API key, so they must never face untrusted clients."""


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "specflow swap", description=_DESCRIPTION, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--url", required=True, help="the server, as http://HOST:8000")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--draft", metavar="FOLDER", help="a draft that the server can read")
    action.add_argument("--rollback", action="store_true", help="go back to the draft before")
    watching = "to watch before and after (default: %(default)s)"
    parser.add_argument("--steps", type=int, default=2000, help=f"verification steps {watching}")
    parser.add_argument("--seconds", type=float, default=30, help=f"the longest time {watching}")
    parser.add_argument(
        "--max-drop",
        type=float,
        default=0.15,
        help="roll back if the acceptance length falls by this share (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    if not (options.steps > 0 and options.seconds >= 0 and 0 <= options.max_drop <= 1):
        parser.error("--steps must be above 0, --seconds at least 0, and --max-drop from 0 to 1")
    return options


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    if not options.url:
        raise UserError("--url is empty. Give the server, as http://HOST:8000.")
    endpoint = Endpoint(parse(ServerSettings, {"url": options.url}), follow_redirects=False)
    server = DraftServer(endpoint)
    say(
        "This uses vLLM's development endpoints, which must never face untrusted clients.", "yellow"
    )
    if options.rollback:
        _roll_back(server)
        say(f"Acceptance length: {watch(endpoint, options.steps, options.seconds)}.")
    elif not _swap(server, options):
        sys.exit(REJECTED_STATUS)


def _roll_back(server: DraftServer) -> None:
    if "previous" not in server.drafts:
        raise UserError("The server has had no other draft since it started. Use --draft FOLDER.")
    server.load("previous")
    say(f"Rolled back to the draft that was read from {server.drafts['served']['name']}.")


def _swap(server: DraftServer, options: argparse.Namespace) -> bool:
    """Return whether the new draft has stayed in service."""
    endpoint = server.endpoint
    server.stage(options.draft)
    before = watch(endpoint, options.steps, options.seconds)
    say(f"Acceptance length before: {before}.")
    server.load("staged")
    say(f"The server now drafts with {server.drafts['served']['name']}.")
    after = probe(endpoint) if before.is_probe else watch(endpoint, options.steps, options.seconds)
    say(f"Acceptance length after: {after}.")

    accepts_nothing = before.counted.accepted and not after.counted.accepted
    is_comparable = before.is_probe == after.is_probe
    floor = (1 - options.max_drop) * before.acceptance_length
    if (accepts_nothing and options.max_drop < 1) or (
        is_comparable and after.acceptance_length < floor
    ):
        say("The new draft accepts less than --max-drop allows.", "red", stderr=True)
        _roll_back(server)
        return False
    if not is_comparable:
        say("Warning: the traffic stopped, so these two figures cannot be compared.", "yellow")
    say(f"To undo it: specflow swap --url {endpoint.root} --rollback")
    return True
