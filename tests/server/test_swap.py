"""`specflow swap`, against a real vLLM server that is under steady requests."""

import shlex
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from specflow.engines.vllm.plugin_client import DraftServer
from tests.server.support import TOKEN, Traffic, command, status, swap, use_plugin
from tests.support import (
    ROOT,
    VllmServer,
    copy_with,
    free_port,
    held_out_requests,
    read_lines,
    sample_of,
    serve_locally,
)


def edited(source, destination, config=None, tensors=None):
    """A copy that is changed on purpose, and so has no list of hashes."""
    folder = copy_with(source, destination, config, tensors)
    (folder / "published.json").unlink(missing_ok=True)
    return folder


def test_an_empty_address_and_a_silent_one_are_refused(monkeypatch):
    assert "Set SPECFLOW_TOKEN" in swap("http://127.0.0.1:1", "--rollback").output
    use_plugin(monkeypatch)
    assert "address is empty" in swap("", "--rollback").output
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

    use_plugin(monkeypatch)
    serve = shlex.split(untrained.metrics("publish")["serve_command"])
    with VllmServer(serve_locally(serve), tmp_path / "server.log") as server:
        shutil.rmtree(weak)  # a rollback needs no file
        traffic = Traffic(server.url, requests)
        at_first = traffic.acceptance_length()
        assert "no other draft" in swap(server.url, "--rollback").output

        # The server shares the target's embedding with the draft, and must not load this one.
        other_embedding = {"embed_tokens.weight": torch.ones(320, 64)}
        new = edited(good, tmp_path / "new", tensors=other_embedding)
        with traffic.steady():
            assert swap(server.url, "--draft", new, "--steps", 150).code == 0
        swapped = traffic.acceptance_length()
        print(f"From {at_first:.3f} to {swapped:.3f}, with {predicted:.3f} predicted.")
        assert swapped == pytest.approx(predicted, abs=0.01)
        assert swapped > at_first + 0.2

        assert swap(server.url, "--rollback", "--seconds", 0).code == 0
        assert traffic.acceptance_length() == pytest.approx(at_first, abs=0.01)
        assert swap(server.url, "--rollback", "--seconds", 0).code == 0  # and forth again

        masked = edited(good, tmp_path / "masked")
        torch.save(torch.ones(64), masked / "mask_embedding.pt")
        narrow = {"norm.weight": torch.ones(32)}
        for folder, words in [
            (edited(good, tmp_path / "narrow", tensors=narrow), "norm.weight is [32]"),
            (
                edited(
                    good, tmp_path / "nan", tensors={"norm.weight": torch.full([64], torch.nan)}
                ),
                "not finite",
            ),
            (
                edited(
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
        damaged = edited(good, tmp_path / "damaged", tensors=inverted)
        with traffic.steady():
            assert swap(server.url, "--draft", damaged, "--steps", 150).code == 3
            with subprocess.Popen(
                command("swap", server.url, "--draft", damaged, "--steps", 10**6, "--seconds", 10),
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


@pytest.mark.full
def test_two_engines_swap_together_or_not_at_all(run, tiny, debug_run, tmp_path, monkeypatch):
    good = debug_run.path("convert") / "speculators"
    weak = run("train.max_steps=1", "until=convert").ok().path("convert") / "speculators"
    norm = load_file(good / "model.safetensors")["norm.weight"]
    refused, twin = (
        edited(good, tmp_path / name, tensors={"norm.weight": scale * norm})
        for name, scale in [("refused", 2), ("twin", 4)]
    )
    use_plugin(monkeypatch, VLLM_CPU_SIM_MULTI_NUMA=1, VLLM_CPU_NUM_OF_RESERVED_CPU=0)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")  # each engine needs a core of its own
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    serve = shlex.split(debug_run.metrics("convert")["serve_command"].replace(str(good), str(weak)))
    serve += ["--data-parallel-size", "2"]
    serve += ["--worker-extension-cls", "tests.server.second_engine_refuses.Extension"]
    predicted = debug_run.metrics("train")["acceptance_length"]
    with VllmServer(serve_locally(serve), tmp_path / "server.log") as server:
        traffic = Traffic(server.url, held_out_requests(debug_run, tiny))
        at_first = traffic.acceptance_length()
        swap(server.url, "--draft", refused, "--seconds", 0).refused("out of memory", "keeps")
        assert status(server.url)["previous"] is None
        assert traffic.acceptance_length() == pytest.approx(at_first, abs=0.01)

        with ThreadPoolExecutor() as pool:  # they may reach either API server
            ids = list(
                pool.map(lambda folder: DraftServer(server.url).swap(folder, None), [good, twin])
            )
        now = status(server.url)
        assert {now["draft"]["id"], now["previous"]["id"]} == set(ids)
        assert traffic.acceptance_length() == pytest.approx(predicted, abs=0.01)

        body = f'{{"draft": "{weak}"}}'
        head = f"X-Specflow-Token: {TOKEN}\r\nContent-Length: {len(body)}\r\nHost: here"
        with socket.create_connection(("127.0.0.1", server.port)) as hangs_up:
            start = "POST /v1/specflow/swap HTTP/1.1\r\nContent-Type: application/json"
            hangs_up.sendall(f"{start}\r\n{head}\r\n\r\n{body}".encode())
            time.sleep(0.05)
        deadline = time.monotonic() + 60
        while DraftServer(server.url).status().draft.name != str(weak):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert traffic.acceptance_length() == pytest.approx(at_first, abs=0.01)
    assert all(len(set(map(tuple, replies))) == 1 for replies in traffic.replies)
