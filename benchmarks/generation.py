"""Writing replies with their hidden states, against Transformers' `generate` and a forward pass.

python benchmarks/generation.py prompts.jsonl
"""

import argparse
from itertools import islice
from os.path import commonprefix

import torch
from common import SMALL, matmul_peak, prompts, run_as_stages_do, time_shares, timed
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Request
from specflow.decoding.loop import Decoder
from specflow.drafts.eagle3.config import Eagle3
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target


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
    """Say where the time goes in a few steps, a quarter of the way through the first replies."""
    tokens, batch = decoder.steps(requests), decoder.batch_size
    list(islice(tokens, batch * requests[0].max_new_tokens // 4))
    shares = time_shares(lambda: list(islice(tokens, 8 * batch)))
    tokens.close()
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--target", default=SMALL)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    run_as_stages_do()
    target = Target(path=options.target).resolve()
    requests, layers = (
        prompts(options.prompts, target, options.rows, options.tokens),
        Eagle3().layers(target),
    )
    runner = TargetRunner(target, layers)
    model = AutoModelForCausalLM.from_pretrained(target.path, dtype=runner.embedding.dtype)
    model.to(runner.device)

    ours, theirs = [], []
    decoder = Decoder(runner, options.batch, keep_states=True)
    our_seconds = timed(lambda: ours.extend(reply.tokens for reply in decoder.decode(requests)))
    ordered = sorted(requests, key=lambda request: len(request.prompt))  # for less padding
    their_seconds = sum(
        timed(
            lambda at=at: theirs.extend(
                with_transformers(model, ordered[at : at + options.batch], layers)
            )
        )
        for at in range(0, len(ordered), options.batch)
    )
    speeds = sum(map(len, ours)) / our_seconds, sum(map(len, theirs)) / their_seconds
    same = len(set(map(tuple, ours)) & set(map(tuple, theirs)))
    print(f"{speeds[0]:.0f} against {speeds[1]:.0f} tokens/s: {speeds[0] / speeds[1]:.2f}x")
    print(f"{same} of {len(set(map(tuple, ours)))} distinct replies are identical")

    # What the linear layers have to do at the least: the shared prefix once, no head for prompts.
    inner = sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    shared = len(commonprefix([request.prompt for request in requests]))
    written = sum(map(len, ours))
    read = shared + sum(len(request.prompt) - shared - 1 for request in requests) + written
    work = 2 * (read * inner + written * model.lm_head.weight.numel())
    peak = matmul_peak(runner.embedding)
    print(f"{work / our_seconds / peak:.0%} of the matmul peak of {peak / 1e9:.0f} GFLOPS")
    if runner.device.type == "cpu":
        print(f"A step's time: {profile_steps(decoder, requests)}")


if __name__ == "__main__":
    main()
