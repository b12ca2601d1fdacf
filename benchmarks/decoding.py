"""Decoding by the clock, one request at a time, against the same engine without a draft.

    python benchmarks/decoding.py mt_bench.jsonl

It makes the demo's draft with any further overrides, or finds it in the store. In the part `large`,
SmolLM2-135M itself drafts for SmolLM2-1.7B.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from common import (
    DECODER_COLUMNS,
    SMALL,
    TOY,
    compare,
    print_table,
    prompts,
    run_as_stages_do,
    stage_paths,
)

from specflow.base.decode_requests import Drafting, Request
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.engines.builtin import Torch
from specflow.engines.engine import Engine, EngineLoad, Speculation
from specflow.engines.openvino import OpenVino
from specflow.target.config import Target

LARGE = SMALL if TOY else "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def in_engine(
    engine: Engine,
    target: Target,
    by_name: dict[str, Speculation | None],
    requests: list[Request],
    store: Path,
) -> Iterator[list[str]]:
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    load = EngineLoad(1, longest, store=store)
    with ExitStack() as stack:
        decoders = {
            name: stack.enter_context(engine.open(target, speculation, load)).generate
            for name, speculation in by_name.items()
        }
        yield from compare(decoders, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("overrides", nargs="*")
    parts = ["torch", "openvino", "large"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--every", type=int, default=8, help="take one prompt in so many")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    run_as_stages_do()
    made = ("until=convert", "convert.formats=[speculators,openvino]", *options.overrides)
    converted = stage_paths("+experiment=smollm2_eagle3", *made)["convert"]
    store, small = converted.parent.parent, Target(path=SMALL).resolve()
    requests = prompts(options.prompts, small, None, options.tokens)[:: options.every]

    def measure(part: str) -> Iterator[list[str]]:
        if part == "large":
            drafted = Speculation(Model(path=SMALL).resolve(), None, Drafting(tokens=4))
            by_name = {"`torch`, SmolLM2-1.7B": None, "The same, with SmolLM2-135M": drafted}
            return in_engine(Torch(), Target(path=LARGE).resolve(), by_name, requests[::2], store)
        engine = Torch() if part == "torch" else OpenVino()
        drafted = Speculation(Eagle3(), converted / engine.format, Drafting(tokens=2))
        by_name = {f"`{part}`": None, "The same, with the demo's draft": drafted}
        return in_engine(engine, small, by_name, requests, store)

    print_table(DECODER_COLUMNS, chain.from_iterable(map(measure, options.parts)))


if __name__ == "__main__":
    main()
