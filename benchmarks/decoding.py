"""Decoding by the clock, one request at a time, with the draft of smollm2_eagle3_hour.

    python benchmarks/decoding.py mt_bench.jsonl data.path=prompts.jsonl

It makes that draft with the given overrides, or finds it in the store. The part `assisted` needs
none: there, SmolLM2-135M drafts for SmolLM2-360M.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import torch
from common import LARGE, SMALL, allocate_as_stages_do, compare, prompts, stage_paths
from transformers import AutoModelForCausalLM

from specflow.base.requests import Drafting, Reply, Request
from specflow.decoding.loop import Decoder
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target

ENGINES = {engine.name: engine for engine in (Torch(), OpenVino(), Vllm())}
DRAFT_TOKENS = 2


def in_engine(name: str, converted: Path, requests: list[Request]) -> None:
    engine, target = ENGINES[name], Target(path=SMALL).resolve()
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    load = EngineLoad(1, longest, store=converted.parent.parent)
    speculation = Speculation(Eagle3(), converted / engine.format, Drafting(DRAFT_TOKENS))
    with (
        engine.open(target, None, load) as plain,
        engine.open(target, speculation, load) as drafted,
    ):
        compare({f"{name}, plain": plain.generate, f"{name}, eagle3": drafted.generate}, requests)


def generate(model, requests: list[Request], **options) -> list[Reply]:
    (request,) = requests
    ids, stops = torch.tensor([request.prompt], device=model.device), list(request.stop_ids)
    options |= {"max_new_tokens": request.max_new_tokens, "eos_token_id": stops, "do_sample": False}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return [Reply(output[0, ids.shape[1] :].tolist())]


def load(name: str) -> tuple[TargetRunner, torch.nn.Module]:
    runner = TargetRunner(Target(path=name).resolve())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=runner.embedding.dtype)
    return runner, model.to(runner.device)


def against_transformers(converted: Path, requests: list[Request]) -> None:
    runner, model = load(SMALL)
    draft = Eagle3().proposer(converted / "speculators", runner)
    lookup = {"prompt_lookup_num_tokens": DRAFT_TOKENS, "max_matching_ngram_size": 4}
    decoders = {
        "Transformers": partial(generate, model),
        "Transformers, prompt lookup": partial(generate, model, **lookup),
        "plain": Decoder(runner).decode,
        "ngram": Decoder(runner, 1, Drafting(DRAFT_TOKENS, lookup=(2, 4))).decode,
        "eagle3": Decoder(runner, 1, Drafting(DRAFT_TOKENS), draft).decode,
    }
    compare(decoders, requests)


def assisted(requests: list[Request]) -> None:
    runner, larger = load(LARGE)
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=larger.dtype).to(runner.device)
    smaller = Model(path=SMALL).resolve().proposer(None, runner)
    decoders = {
        "Transformers, 360M": partial(generate, larger),
        "Transformers, assisted by 135M": partial(generate, larger, assistant_model=model),
        "plain, 360M": Decoder(runner).decode,
        "135M drafts": Decoder(runner, 1, Drafting(DRAFT_TOKENS), smaller).decode,
    }
    compare(decoders, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("overrides", nargs="*")
    parts = [*ENGINES, "transformers", "assisted"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--every", type=int, default=1, help="take one prompt in so many")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    allocate_as_stages_do()
    made = ("until=convert", "convert.formats=[speculators,openvino]", *options.overrides)
    draft = cache(lambda: stage_paths("+experiment=smollm2_eagle3_hour", *made)["convert"])
    requests = prompts(options.prompts, Target(path=SMALL).resolve(), None, options.tokens)
    requests = requests[:: options.every]
    for part in options.parts:
        if part == "assisted":
            assisted(requests)
        elif part == "transformers":
            against_transformers(draft(), requests)
        else:
            in_engine(part, draft(), requests)


if __name__ == "__main__":
    main()
