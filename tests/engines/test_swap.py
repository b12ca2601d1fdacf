"""`specflow swap`, against a real vLLM server that is under steady requests."""

import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.engines.vllm.swapping import SERVER_FLAGS
from specflow.evaluation.counters import read_counters
from tests.support import (
    Run,
    VllmServer,
    copy_with,
    free_port,
    held_out_requests,
    read_lines,
    sample_of,
    serve_locally,
)


def swap_command(url, *flags):
    return [sys.executable, "-m", "specflow", "swap", "--url", url, *map(str, flags)]


def swap(url, *flags):
    done = subprocess.run(swap_command(url, *flags), capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr)
    return Run(done.returncode, done.stdout + done.stderr, folder=None)


class Traffic:
    """Sends greedy requests, and keeps every reply by its request."""

    def __init__(self, url, requests):
        self.endpoint, self.requests = Endpoint(ServerSettings(url=url)), requests
        self.model = self.endpoint.model("model", retries=0)
        self.replies = [[] for _ in requests]

    def send(self, index):
        request = self.requests[index]
        body = {"model": self.model, "prompt": request.prompt, "temperature": 0}
        body |= {"max_tokens": request.max_new_tokens, "return_token_ids": True}
        answer = self.endpoint.ask("completions", body, retries=0)
        self.replies[index].append(answer["choices"][0]["token_ids"])

    def acceptance_length(self):
        """Send each request once, and read the server's counters."""
        before = read_counters(self.endpoint)
        with ThreadPoolExecutor(len(self.requests)) as pool:
            list(pool.map(self.send, range(len(self.requests))))
        counted = read_counters(self.endpoint).since(before)
        return 1 + counted.accepted / counted.steps

    @contextmanager
    def steady(self):
        """Keep every request in flight. One that fails raises at the end."""
        stop = threading.Event()

        def repeat(index):
            while not stop.is_set():
                self.send(index)

        with ThreadPoolExecutor(len(self.requests)) as pool:
            senders = pool.map(repeat, range(len(self.requests)))
            try:
                yield
            finally:
                stop.set()
            list(senders)


def test_an_empty_address_and_a_silent_one_are_refused():
    assert "--url is empty" in swap("", "--rollback").output
    assert "failed" in swap(f"http://127.0.0.1:{free_port()}", "--rollback").output


@pytest.mark.parametrize("algorithm", sample_of(["eagle3", "dflash", "dspark"], in_full=["eagle3"]))
def test_a_swap_under_load(run, tiny, tmp_path, monkeypatch, algorithm):
    good, weak = tmp_path / "good", tmp_path / "weak"
    options = [f"draft={algorithm}", "draft.vocab_size=48"]
    # A target this small is often faster without a draft.
    trained = run(*options, f"publish.path={good}", "publish.allow_slower=true").ok()
    # It was trained on other tokens, so a swap has to replace the vocabulary too.
    briefly = ["train.max_steps=1", "data.own_prompts=20", "generate.max_new_tokens=4"]
    started = run(*options, *briefly, "until=train").ok().path("train") / "draft"
    # Measured, it would not be published.
    weakly = ["pipeline=convert", f"draft.path={started}", f"publish.path={weak}"]
    untrained = run(f"draft={algorithm}", *weakly).ok()
    assert not load_file(good / "model.safetensors")["d2t"].equal(
        load_file(weak / "model.safetensors")["d2t"]
    )
    requests = held_out_requests(trained, tiny)
    expected = [row["tokens"] for row in read_lines(trained.path("evaluate") / "outputs.jsonl")]
    predicted = trained.metrics("train")["acceptance_length"]
    shutil.rmtree(tmp_path / "store")

    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    command = shlex.split(f"{untrained.metrics('publish')['serve_command']} {SERVER_FLAGS}")
    with VllmServer(serve_locally(command), tmp_path / "server.log") as server:
        shutil.rmtree(weak)  # a rollback needs no file
        traffic = Traffic(server.url, requests)
        at_first = traffic.acceptance_length()
        assert "no other draft" in swap(server.url, "--rollback").output

        # The server shares the target's embedding with the draft, and must not load this one.
        other_embedding = {"embed_tokens.weight": torch.ones(320, 64)}
        new = copy_with(good, tmp_path / "new", tensors=other_embedding)
        with traffic.steady():
            assert swap(server.url, "--draft", new, "--steps", 150).code == 0
        swapped = traffic.acceptance_length()
        print(f"From {at_first:.3f} to {swapped:.3f}, with {predicted:.3f} predicted.")
        assert swapped == pytest.approx(predicted, abs=0.01)
        assert swapped > at_first + 0.2

        assert swap(server.url, "--rollback", "--seconds", 0).code == 0
        assert traffic.acceptance_length() == pytest.approx(at_first, abs=0.01)
        assert swap(server.url, "--rollback", "--seconds", 0).code == 0  # and forth again

        masked = copy_with(good, tmp_path / "masked")
        torch.save(torch.ones(64), masked / "mask_embedding.pt")
        narrow = {"norm.weight": torch.ones(32)}
        for folder, words in [
            (copy_with(good, tmp_path / "narrow", tensors=narrow), "norm.weight is [32]"),
            (
                copy_with(
                    good, tmp_path / "nan", tensors={"norm.weight": torch.full([64], torch.nan)}
                ),
                "not finite",
            ),
            (
                copy_with(
                    good,
                    tmp_path / "layers",
                    {
                        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
                        "aux_hidden_state_layer_ids": [0, 1, 2],
                    },
                ),
                "layer_ids is [0, 1, 2]",
            ),
            (tmp_path / "absent", "cannot read"),
            (masked, "mask_embedding.pt"),
        ]:
            swap(server.url, "--draft", folder).refused(words)
        # Noise in the layers would not do, as DSpark's Markov head alone suits the tiny target.
        inverted = {"norm.weight": -100 * load_file(good / "model.safetensors")["norm.weight"]}
        damaged = copy_with(good, tmp_path / "damaged", tensors=inverted)
        with traffic.steady():
            assert swap(server.url, "--draft", damaged, "--steps", 150).code == 3
            with subprocess.Popen(
                swap_command(server.url, "--draft", damaged, "--steps", 10**6, "--seconds", 10),
                stdout=subprocess.PIPE,
                text=True,
            ) as stopped:
                assert any("now drafts with" in line for line in stopped.stdout)
                stopped.terminate()
                assert "Rolled back" in stopped.stdout.read() and stopped.wait() == 130
        assert traffic.acceptance_length() == pytest.approx(predicted, abs=0.01)

    assert min(map(len, traffic.replies)) > 5
    for replies, tokens in zip(traffic.replies, expected, strict=True):
        assert all(reply == tokens for reply in replies)
