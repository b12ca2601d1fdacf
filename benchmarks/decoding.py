"""Decoding by the clock, one request at a time, with a draft that an experiment makes.

    python benchmarks/decoding.py mt_bench.jsonl data.path=prompts.jsonl
    python benchmarks/decoding.py mt_bench.jsonl data.path=prompts.jsonl --size 1.7B --parts torch

It makes that draft with the given overrides, or finds it in the store. The part `assisted` needs
none: there, SmolLM2-135M drafts for SmolLM2-360M.
"""

import argparse
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import torch
from common import (
    LARGE,
    SMALL,
    TOY,
    compare,
    memory_bandwidth,
    prompts,
    run_as_stages_do,
    stage_paths,
)
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Drafting, Reply, Request
from specflow.decoding.loop import Decoder
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.engines.builtin import Torch
from specflow.engines.engine import Engine, EngineLoad, Speculation
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target

ENGINES = {engine.name: engine for engine in (Torch(), OpenVino(), Vllm())}
EXPERIMENTS = {"135M": "smollm2_eagle3_hour", "1.7B": "smollm2_large_eagle3"}
DRAFT_TOKENS = 2
# With its root, this tree has six tokens: the most that the CPU's kernel multiplies in one sweep.
TREE = Drafting(tokens=2, tree_width=3, tree_tokens=5)


def speculations(folder: Path) -> dict[str, Speculation]:
    return {
        "eagle3": Speculation(Eagle3(), folder, Drafting(DRAFT_TOKENS)),
        "tree": Speculation(Eagle3(), folder, TREE),
        "135M": Speculation(Model(path=SMALL).resolve(), None, Drafting(tokens=4)),
    }


def in_engine(
    engine: Engine, target: Target, converted: Path, drafters: list[str], requests: list[Request]
) -> None:
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    load = EngineLoad(1, longest, store=converted.parent.parent)
    by_name = {"plain": None} | speculations(converted / engine.format)
    with ExitStack() as stack:
        sessions = {
            f"{engine.name}, {name}": stack.enter_context(engine.open(target, by_name[name], load))
            for name in ["plain", *drafters]
        }
        plain_speed = compare({name: each.generate for name, each in sessions.items()}, requests)

    bandwidth = memory_bandwidth(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    share = plain_speed * 2 * target.shape().parameters / bandwidth
    print(f"With 16-bit weights, plain decoding reads {share:.0%} of {bandwidth / 1e9:.0f} GB/s")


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


def against_transformers(target_path: str, converted: Path, requests: list[Request]) -> None:
    runner, model = load(target_path)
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
    parser.add_argument("--size", choices=EXPERIMENTS, default="135M", help="of the target")
    parser.add_argument(
        "--drafters",
        nargs="+",
        choices=["eagle3", "tree", "135M"],
        default=["eagle3"],
        help="what an engine drafts with: the draft's chain, its tree, or SmolLM2-135M",
    )
    parser.add_argument("--every", type=int, default=1, help="take one prompt in so many")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    run_as_stages_do()
    made = ("until=convert", "convert.formats=[speculators,openvino]", *options.overrides)
    draft = cache(lambda: stage_paths(f"+experiment={EXPERIMENTS[options.size]}", *made)["convert"])
    target_path = SMALL if TOY else f"HuggingFaceTB/SmolLM2-{options.size}-Instruct"
    target = Target(path=target_path).resolve()
    requests = prompts(options.prompts, target, None, options.tokens)
    requests = requests[:: options.every]
    for part in options.parts:
        if part == "assisted":
            assisted(requests)
        elif part == "transformers":
            against_transformers(target_path, draft(), requests)
        else:
            in_engine(ENGINES[part], target, draft(), options.drafters, requests)


if __name__ == "__main__":
    main()
