"""What a grammar-aware drafter gains, in the built-in decoder, one request at a time.

    python benchmarks/grammars.py --store outputs/store [--schemas FOLDER]

It first makes, or finds in the store, the drafts of smollm2_chat and smollm2_json. The prompts
are the latter's held-out ones, under its schema; or, with --schemas, one for each schema there.
The settings take turns on each prompt, so that a drift in the machine's speed favours none.
"""

import argparse
import json
from pathlib import Path

from common import (
    DECODER_COLUMNS,
    compare,
    first_request,
    print_table,
    run_as_stages_do,
    stage_paths,
)

from specflow.base.decode_requests import Drafting, Request
from specflow.chat.template import ChatTemplate
from specflow.data.split import read_split
from specflow.decoding.loop import Decoder
from specflow.drafts.eagle3.config import Eagle3
from specflow.grammars.source import grammar_error, read_grammar
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="outputs/store")
    parser.add_argument("--schemas", type=Path)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    run_as_stages_do()
    demo, tuned = (
        stage_paths(f"+experiment={name}", f"store={options.store}", "until=convert")
        for name in ("smollm2_chat", "smollm2_json")
    )
    about = json.loads((tuned["convert"] / "about.json").read_text())
    target = Target(path=about["target"]).resolve()
    template, runner = ChatTemplate(target), TargetRunner(target)
    rows = [
        (first_request(chat), about["grammar"]) for chat in read_split(tuned["prepare"], "held_out")
    ]
    if options.schemas:
        rows = []
        for file in sorted(options.schemas.glob("*.json")):
            if not grammar_error(schema := read_grammar(str(file), "--schemas") or ""):
                text = f"Write an example {file.stem} file in JSON."
                rows.append(([{"role": "user", "content": text}], schema))
    requests = [
        Request(template.prompt(messages), options.tokens, template.stop_ids, grammar=grammar)
        for messages, grammar in rows[: options.prompts]
    ]
    free, constrained = (
        Eagle3().proposer(paths["convert"] / "speculators", runner) for paths in (demo, tuned)
    )
    settings = {
        "plain": (None, None),
        "forced tokens, no draft": (Drafting(3), None),
        "demo draft, blind": (Drafting(3, mask=False, force=False), free),
        "demo draft, masked": (Drafting(3, force=False), free),
        "demo draft, forced tokens": (Drafting(3, mask=False), free),
        "demo draft, aware (both)": (Drafting(3), free),
        "JSON draft, blind": (Drafting(3, mask=False, force=False), constrained),
        "JSON draft, aware": (Drafting(3), constrained),
    }
    decoders = {name: Decoder(runner, 1, *own).decode for name, own in settings.items()}
    print_table(DECODER_COLUMNS, compare(decoders, requests))


if __name__ == "__main__":
    main()
