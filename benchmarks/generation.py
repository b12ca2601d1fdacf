"""Writing replies with their hidden states, against Transformers' `generate` and a forward pass.

python benchmarks/generation.py prompts.jsonl
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import islice
from os.path import commonprefix
from typing import NamedTuple

import torch
from common import SMALL, matmul_peak, print_table, prompts, run_as_stages_do, time_shares, timed
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Request
from specflow.decoding.loop import Decoder
from specflow.drafts.eagle3.config import Eagle3
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target


class Measured(NamedTuple):
    name: str
    batch: int
    replies: list[list[int]]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(map(len, self.replies))

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@torch.inference_mode()
def with_transformers(model, requests: list[Request], layers: list[int]) -> list[list[int]]:
    """One batch. The second pass is over each sequence alone, so it pays for no padding or head."""
    width, stops = max(len(request.prompt) for request in requests), list(requests[0].stop_ids)
    rows = [[-1] * (width - len(request.prompt)) + request.prompt for request in requests]
    ids = torch.tensor(rows, device=model.device)
    output = model.generate(
        ids.clamp(min=0),
        attention_mask=ids >= 0,
        max_new_tokens=requests[0].max_new_tokens,
        do_sample=False,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    replies = []
    for request, row in zip(requests, output[:, width:].tolist(), strict=True):
        replies.append(row[: next((n + 1 for n, t in enumerate(row) if t in stops), len(row))])
        whole = ids.new_tensor([request.prompt + replies[-1][:-1]])
        states = model.model(whole, output_hidden_states=True, use_cache=False).hidden_states
        torch.stack([states[layer][0] for layer in [*layers, -1]], dim=1).cpu()
    return replies


def profile_steps(decoder: Decoder, requests: list[Request]) -> str:
    """Say where the time goes in a few steps, after the first replies have begun."""
    tokens, batch = decoder.steps(requests), decoder.batch_size
    list(islice(tokens, 2 * batch))
    shares = time_shares(lambda: list(islice(tokens, 8 * batch)))
    tokens.close()
    return shares


def least_flops(model, requests: list[Request], written: int) -> int:
    """What the linear layers have to do: the shared prefix once, and no head for prompts."""
    inner = sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    shared = len(commonprefix([request.prompt for request in requests]))
    read = shared + sum(len(request.prompt) - shared - 1 for request in requests) + written
    return 2 * (read * inner + written * model.lm_head.weight.numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--target", default=SMALL)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    run_as_stages_do()
    target = Target(path=options.target).resolve()
    requests = prompts(options.prompts, target, options.rows, options.tokens)
    layers = Eagle3().layers(target)
    runner = TargetRunner(target, layers)
    model = AutoModelForCausalLM.from_pretrained(target.path, dtype=runner.embedding.dtype)
    model.to(runner.device)
    peak = matmul_peak(runner.embedding)

    def measure(name: str, batch: int, write: Callable[[], list[list[int]]]) -> Measured:
        replies: list[list[int]] = []
        seconds = timed(lambda: replies.extend(write()))
        return Measured(name, batch, replies, seconds)

    def theirs(batch: int) -> list[list[int]]:
        ordered = sorted(requests, key=lambda request: len(request.prompt))  # for less padding
        batches = [ordered[at : at + batch] for at in range(0, len(ordered), batch)]
        return [reply for each in batches for reply in with_transformers(model, each, layers)]

    def ours(batch: int) -> list[list[int]]:
        replies = Decoder(runner, batch, keep_states=True).decode(requests)
        return [reply.tokens for reply in replies]

    largest = max(options.batches)
    found = [measure("Transformers", largest, partial(theirs, largest))]
    found += [measure("specflow", batch, partial(ours, batch)) for batch in options.batches]
    rows, baseline = [], found[0]
    for each in found:
        flops = least_flops(model, requests, each.tokens)
        same = sum(reply in baseline.replies for reply in each.replies)
        speed = f"{each.speed:.0f}, {each.speed / baseline.speed:.2f}x"
        is_profiled = each is not baseline and runner.device.type == "cpu"
        shares = profile_steps(Decoder(runner, each.batch), requests) if is_profiled else ""
        rows.append(
            [each.name, each.batch, speed, f"{flops / each.seconds / peak:.0%}", same, shares]
        )
    share_of_peak = f"Share of the matmul peak ({peak / 1e9:.0f} GFLOP/s)"
    columns = ["Writer", "Batch", "Tokens/s", share_of_peak, "Identical replies", "A step's time"]
    print_table(columns, rows)


if __name__ == "__main__":
    main()
