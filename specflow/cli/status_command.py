"""`specflow status` says what a running vLLM server drafts with, and how well."""

import argparse
import sys
from datetime import UTC, datetime

from specflow.engines.vllm.plugin_client import HOW_TO_START, DraftServer, Status
from specflow.flow.metrics import Facts
from specflow.flow.results import REJECTED_STATUS
from specflow.reporting.terminal import say


def main(arguments: list[str]) -> None:
    description = f"Show a server's draft, and exit with 3 if that is stale. {HOW_TO_START}"
    parser = argparse.ArgumentParser("specflow status", description=description)
    parser.add_argument("--url", required=True, help="the server, as http://HOST:8000")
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
