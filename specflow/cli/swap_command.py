"""`specflow swap` replaces the draft in a running vLLM server, and checks the result."""

import argparse
import sys

from specflow.base.errors import UserError
from specflow.base.settings import parse
from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.engines.vllm.swapping import SERVER_FLAGS, DraftServer, Summary
from specflow.evaluation.counters import Observation, probe, read_counters, watch
from specflow.flow.results import REJECTED_STATUS
from specflow.reporting.terminal import say

_DESCRIPTION = f"""\
Replace the draft in a running vLLM server, without a restart. Start the server with

  VLLM_SERVER_DEV_MODE=1 vllm serve ... {SERVER_FLAGS}

That opens vLLM's development endpoints. They let any client pause the server or change its
weights, even without the API key, so they must never face untrusted clients."""


def main(arguments: list[str]) -> None:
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
    if not options.url:
        raise UserError("--url is empty. Give the server, as http://HOST:8000.")

    endpoint = Endpoint(parse(ServerSettings, {"url": options.url}), follow_redirects=False)
    server = DraftServer(endpoint)
    if read_counters(endpoint).engines > 1:
        raise UserError(
            f"{endpoint.root} has data-parallel engines, and vLLM passes on only the first one's "
            "answers, so a swap cannot be confirmed. Restart the server with the new draft."
        )
    if options.rollback:
        if "previous" not in server.drafts:
            raise UserError(
                "The server has had no other draft since it started. Use --draft FOLDER."
            )
        server.check_running()
        _roll_back(server, server.drafts["previous"])
        say(f"Acceptance length: {watch(endpoint, options.steps, options.seconds)}.")
    elif not _swap(server, options):
        sys.exit(REJECTED_STATUS)


def _roll_back(server: DraftServer, draft: Summary) -> None:
    try:
        server.load(draft)
    except UserError as error:
        raise UserError(
            f"The rollback to {draft['name']} failed, so the other draft may be in service. "
            f"Restart the server with the one that you want.\n{error}"
        ) from None
    say(f"Rolled back to the draft that was read from {draft['name']}.")


def _swap(server: DraftServer, options: argparse.Namespace) -> bool:
    """Return whether the new draft has stayed in service. It does only if it is confirmed."""
    server.stage(options.draft)
    before = _with_steps(watch(server.endpoint, options.steps, options.seconds))
    say(f"Acceptance length before: {before}.")
    server.check_running()
    is_confirmed = False
    try:
        is_confirmed = _try_staged(server, before, options)
    finally:  # after an error, Ctrl-C or SIGTERM too
        if not is_confirmed:
            _roll_back(server, server.drafts["served"])
    if is_confirmed:
        say(f"To undo it: specflow swap --url {server.endpoint.root} --rollback")
    return is_confirmed


def _try_staged(server: DraftServer, before: Observation, options: argparse.Namespace) -> bool:
    """Put the staged draft into service, and return whether it accepts enough."""
    endpoint, old, new = server.endpoint, server.drafts["served"], server.drafts["staged"]
    server.load(new)
    say(f"The server now drafts with {new['name']}.")
    after = probe(endpoint) if before.is_probe else watch(endpoint, options.steps, options.seconds)
    say(f"Acceptance length after: {_with_steps(after)}.")
    if after.is_probe and not before.is_probe:
        # A probe before the swap would have been counted together with the traffic.
        say("The traffic has stopped, so the old draft gets the probe prompts too.")
        server.load(old)
        before = _with_steps(probe(endpoint))
        say(f"Acceptance length of the old draft: {before}.")
        server.load(new)

    accepts_nothing = not after.counted.accepted and options.max_drop < 1
    floor = (1 - options.max_drop) * before.acceptance_length
    if accepts_nothing or after.acceptance_length < floor:
        say("The new draft accepts less than --max-drop allows.", "red", stderr=True)
        return False
    return True


def _with_steps(observation: Observation) -> Observation:
    if not observation.counted.steps:
        raise UserError(
            "The server verified no draft for the probe prompts, so a swap cannot be confirmed. "
            "Run this while it has traffic that it drafts for."
        )
    return observation
