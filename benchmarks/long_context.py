"""A draft's acceptance in each engine, when unrelated text comes before the question.

    python benchmarks/long_context.py DRAFT mt_bench.jsonl unrelated.txt --engines torch vllm

Every question follows the same first tokens of the text, in one user message, so that the built-in
decoder and vLLM read them only once. Replies are greedy. A reply's last step is left out, because
engines cut it at the limit in different ways. "Kept" compares the accepted draft tokens per step
with those at the first length, and "Same replies" counts those that equal the first engine's.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from common import SMALL, first_request, run_as_stages_do, stage_paths

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.decode_requests import Drafting, Reply, Request
from specflow.base.hub import Repository
from specflow.chat.template import ChatTemplate
from specflow.data.config import sources_of
from specflow.data.readers import read_chats
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.options import DecodingOptions
from specflow.engines.vllm import Vllm
from specflow.evaluation.measurement import acceptance_length
from specflow.formats import read_header
from specflow.target.config import Target

VLLM = Vllm(args={"enable_prefix_caching": True})
ENGINES = {engine.name: engine for engine in (Torch(), VLLM, OpenVino(), LlamaCpp())}
ALGORITHMS = {algorithm.name: algorithm for algorithm in (Eagle3(), DFlash())}


def make_requests(options: argparse.Namespace, target: Target) -> dict[int, list[Request]]:
    """The questions, by the number of unrelated tokens before them."""
    template = ChatTemplate(target)
    chats = list(read_chats(sources_of(options.questions, "questions"), 0))[:: options.every]
    questions = [first_request(chat)[-1]["content"] for chat in chats]
    text = Path(options.text).read_text(encoding="utf-8")
    unrelated = template.tokenizer.encode(text, add_special_tokens=False)
    if len(unrelated) < max(options.lengths):
        raise SystemExit(f"{options.text} has only {len(unrelated)} tokens. Give a longer text.")

    def request(length: int, question: str) -> Request:
        content = f"{template.tokenizer.decode(unrelated[:length])}\n\n" * bool(length) + question
        prompt = template.prompt([{"role": "user", "content": content}])
        return Request(prompt, options.tokens, template.stop_ids)

    return {length: [request(length, text) for text in questions] for length in options.lengths}


def print_row(name: str, length: int, replies: dict[tuple[str, int], list[Reply]]) -> None:
    first_name, first_length = next(iter(replies))
    accepted = acceptance_length(replies[name, length]) - 1
    at_first = acceptance_length(replies[name, first_length]) - 1
    kept = f"{accepted / at_first:.2f}x" if at_first else ""
    pairs = list(zip(replies[name, length], replies[first_name, length], strict=True))
    same = f"{sum(ours.tokens == theirs.tokens for ours, theirs in pairs)} of {len(pairs)}"
    steps = sum(len(reply.accepted) for reply in replies[name, length])
    print(f"| {name} | {length} | {steps} | {1 + accepted:.3f} | {kept} | {same} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draft", help="an EAGLE-3 or DFlash checkpoint, as for draft.path")
    parser.add_argument("questions", help="a file of chat prompts")
    parser.add_argument("text", help="a text file that has nothing to do with them")
    parser.add_argument("--target", default=SMALL)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["torch"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[0, 3000, 7000])
    parser.add_argument("--every", type=int, default=1, help="take one question in so many")
    parser.add_argument("--tokens", type=int, default=128, help="of each reply, at most")
    parser.add_argument("--concurrency", type=int, default=1)
    options = parser.parse_args()
    run_as_stages_do()

    target = Target(path=options.target).resolve()
    requests = make_requests(options, target)
    algorithm = ALGORITHMS[read_header(Repository(options.draft)).algorithm]
    engines = [ENGINES[name] for name in options.engines]
    for engine in engines:
        engine.check(target, algorithm, DecodingOptions())
    converted = stage_paths(
        *("pipeline=convert", "engine=torch", f"target.path={options.target}"),
        *(f"draft={algorithm.name}", f"draft.path={options.draft}"),
        f"convert.formats=[{','.join(sorted({engine.format for engine in engines}))}]",
    )["convert"]
    longest = max(len(request.prompt) for request in requests[max(requests)]) + options.tokens
    load = EngineLoad(options.concurrency, longest, store=converted.parent.parent)

    print("| Engine | Unrelated tokens | Steps | Acceptance length | Kept | Same replies |")
    print("|---|---|---|---|---|---|")
    replies: dict[tuple[str, int], list[Reply]] = {}
    for engine in engines:
        speculation = Speculation(algorithm, converted / engine.format, Drafting(DRAFT_TOKENS))
        with engine.open(target, speculation, load) as session:
            for length, batch in requests.items():
                whole = session.complete_replies(batch, session.generate(batch))
                replies[engine.name, length] = [
                    replace(reply, accepted=reply.accepted[:-1]) for reply in whole
                ]
                print_row(engine.name, length, replies)


if __name__ == "__main__":
    main()
