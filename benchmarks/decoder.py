"""Ways of drafting in the built-in decoder, one request at a time, on the demo's held-out prompts.

    python benchmarks/decoder.py --store outputs/store

It first makes, or finds in the store, the drafts of smollm2_chat.
"""

import argparse

from common import (
    DECODER_COLUMNS,
    SMALL,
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
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.peagle.config import PEagle
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="outputs/store")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--eagle3-only", action="store_true", help="train no other draft")
    options = parser.parse_args()
    run_as_stages_do()
    experiment = ("+experiment=smollm2_chat", f"store={options.store}", "until=convert")
    demo = stage_paths(*experiment)
    target = Target(path=SMALL).resolve()
    template, runner = ChatTemplate(target), TargetRunner(target)
    requests = [
        Request(template.prompt(first_request(chat)), options.tokens, template.stop_ids)
        for chat in list(read_split(demo["prepare"], "held_out"))[: options.prompts]
    ]
    draft = Eagle3().proposer(demo["convert"] / "speculators", runner)
    at_once = {}
    for method in [] if options.eagle3_only else [PEagle(), DFlash()]:
        folder = stage_paths(*experiment, f"draft={method.name}")["convert"] / "speculators"
        at_once[f"draft={method.name}"] = (Drafting(3), method.proposer(folder, runner))
    settings = {
        "plain": (None, None),
        "lookup": (Drafting(3, lookup=(2, 4)), None),
        "chain": (Drafting(3), draft),
        "chain, min_lead=2": (Drafting(3, min_lead=2), draft),
        "chain, lookup=3": (Drafting(3, lookup=(3, 4)), draft),
        "tree_width=4": (Drafting(3, tree_width=4), draft),
        **at_once,
    }
    decoders = {name: Decoder(runner, 1, *own).decode for name, own in settings.items()}
    print_table(DECODER_COLUMNS, compare(decoders, requests))


if __name__ == "__main__":
    main()
