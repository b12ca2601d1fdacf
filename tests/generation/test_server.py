import json
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file

from specflow.base.decode_requests import Request
from specflow.base.errors import UserError
from specflow.chat.template import ChatTemplate
from specflow.engines.builtin import Torch
from specflow.engines.endpoint import ServerSettings, bypasses_proxy
from specflow.engines.engine import EngineLoad
from specflow.generation.server import ServerWriter
from tests.support import (
    Started,
    VllmServer,
    chat,
    cli,
    copy_with,
    free_port,
    questions,
    read_lines,
    serve_locally,
    write_lines,
)


@pytest.mark.full
def test_a_real_server_that_dies_midway(tiny, run, store, tmp_path):
    rows = [chat(f"Question {i}?", "old", "And then?") for i in range(30)]
    data = write_lines(tmp_path / "chats.jsonl", rows)
    common = [f"data.path={data}", "data.max_length=512", "generate.shard_rows=4", "until=generate"]
    reference = run(*common).ok().path("generate")
    before = set(store.glob("replies/*/tokens/*.safetensors"))
    serve = serve_locally(["vllm", "serve", tiny.path, "--dtype", "float32"])
    with VllmServer(serve, tmp_path / "server.log") as server:
        remote = [f"generate.server.url={server.url}", "generate.server.retries=1", "logger=csv"]
        command = ["+experiment=debug", f"store={store}", *common, *remote]
        started = Started(tmp_path, *command)
        started.wait_for(
            lambda: len(set(store.glob("replies/*/tokens/*.safetensors")) - before) > 2
        )
    started.wait().refused(server.url, "finished work is kept")
    kept = {
        f: f.stat().st_mtime_ns for f in set(store.glob("replies/*/tokens/*.safetensors")) - before
    }
    assert 2 < len(kept) < len(list(reference.glob("shards/*")))

    with VllmServer(serve, tmp_path / "server.log"):
        finished = cli(tmp_path, *command).ok().path("generate")
        writer = ServerWriter(ServerSettings(url=server.url), tiny)
        requests = [Request([1, 50, 60], 20, [2], 1.5, seed=seed) for seed in (1, 1, 2)]
        first, same, other = writer.write(requests, lambda: None)
        assert first == same != other
    assert {file: file.stat().st_mtime_ns for file in kept} == kept
    for file in reference.glob("chats/*"):
        assert read_lines(finished / "chats" / file.name) == read_lines(file)
    assert len(read_lines(finished / "chats" / "train-000000.jsonl")[0]["messages"]) == 4


@contextmanager
def scripted(answer, model=None):
    """A server for what a real one does not do on demand. `answer` gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "served", **(model or {})}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply(*answer(body, self.headers))

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write(tiny, url, count=1, **settings):
    requests = [Request([index], 9, [2]) for index in range(count)]
    return ServerWriter(ServerSettings(url=url, **settings), tiny).write(requests, lambda: None)


def test_requests_are_bounded_retried_and_kept_in_order(tiny):
    open_now, most, refused = [], [], set()

    def answer(body, headers):
        (index,) = body["prompt"]
        open_now.append(index)
        most.append(len(open_now))
        time.sleep(0.05)
        open_now.remove(index)
        if index % 5 == 1 and index not in refused:
            refused.add(index)
            return 429, {}
        return 200, {"choices": [{"text": f"n{index}", "finish_reason": "stop"}]}

    with scripted(answer) as url:
        replies = write(tiny, url, 12, concurrency=3)
    decode = ChatTemplate(tiny).decode
    assert [decode(reply.tokens) for reply in replies] == [f"n{i}<|im_end|>" for i in range(12)]
    assert (max(most), len(most)) == (3, 15)


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, {}, "SPECFLOW_API_KEY"),
        (400, {"error": "too long, Bearer hush"}, r"too long, Bearer \*\*\*"),
        (200, {"choices": []}, "no completion"),
        (200, {"choices": [{"token_ids": [99999]}]}, "lacks"),
    ],
)
def test_answers_that_retrying_cannot_mend(tiny, monkeypatch, status, body, words):
    monkeypatch.setenv("SPECFLOW_API_KEY", "hush")
    keys = []

    def answer(_, headers):
        keys.append(headers["Authorization"])
        return status, body

    with scripted(answer) as url, pytest.raises(UserError, match=words):
        write(tiny, url)
    assert keys == ["Bearer hush"] * (2 if status == 400 else 1)


def test_a_server_that_is_down_or_serves_another_model_is_named_first(run):
    run(f"generate.server.url=http://127.0.0.1:{free_port()}/v1").refused("refused")
    with scripted(None) as url:
        result = run(f"generate.server.url={url}", "generate.server.model=other")
    assert result.refused("['served']", "generate.server.model").ran == []


COMPLETION = (200, {"choices": [{"text": "Yes.", "finish_reason": "stop"}]})


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_comes_no_sooner_than_the_server_asks(tiny, as_date):
    asked_at = []

    def answer(body, headers):
        asked_at.append(time.time())
        after = formatdate(time.time() + 3, usegmt=True) if as_date else "2"
        return COMPLETION if len(asked_at) > 1 else (429, {}, {"Retry-After": after})

    with scripted(answer) as url:
        write(tiny, url)
    assert asked_at[1] - asked_at[0] >= 2


def test_a_gateways_52x_is_retried_and_its_308_followed_without_the_key(tiny, monkeypatch):
    monkeypatch.setenv("SPECFLOW_API_KEY", "hush")
    received = []
    with scripted(lambda body, headers: received.append((body, headers)) or COMPLETION) as moved:
        answers = [(524, {}), (308, {}, {"Location": f"{moved}/v1/completions"})]
        with scripted(lambda *_: answers.pop(0)) as url:
            assert write(tiny, url)[0].tokens
    ((body, headers),) = received
    assert body["prompt"] == [0] and "Authorization" not in headers


def test_a_proxy_gets_no_loopback_request_and_no_key(tiny, monkeypatch):
    with scripted(None) as proxy, scripted(lambda *_: COMPLETION) as url:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert write(tiny, url, retries=0)[0].tokens
    for local in ("http://localhost:8000", "http://127.0.1.1", "https://[::1]/v1"):
        assert bypasses_proxy(local, key="")
    assert bypasses_proxy("http://gateway.invalid", key="hush")
    assert not bypasses_proxy("http://gateway.invalid", key="")
    assert not bypasses_proxy("https://gateway.invalid", key="hush")  # the tunnel is encrypted


@contextmanager
def replies_of(target):
    """An `answer` for `scripted` that the model really writes."""
    lock = threading.Lock()
    with Torch().open(target, None, EngineLoad(1, 1024)) as session:

        def answer(body, headers):
            request = Request(body["prompt"], body["max_tokens"], body["stop_token_ids"])
            with lock:
                return 200, {"choices": [{"token_ids": session.generate([request])[0].tokens}]}

        yield answer


def test_a_row_that_the_server_refuses_is_skipped_and_counted(run, tiny, tmp_path):
    long_rows = [chat("Why? " * 60), chat("Hello", "Hi.", "Why? " * 60)]
    data = write_lines(tmp_path / "chats.jsonl", [*questions(20), *long_rows])
    options = [f"data.path={data}", "data.max_length=1024", "until=generate"]
    options += ["generate.max_new_tokens=3", "generate.held_out_tokens=2"]
    limit = [20]

    def answer(body, headers):
        is_short = len(body["prompt"]) < limit[0]
        return own(body, headers) if is_short else (400, {"error": "too long"})

    with replies_of(tiny) as own, scripted(answer) as url:
        run(*options, f"generate.server.url={url}").refused("refused", "requests", "too long")
        limit[0] = 300
        done = run(*options, f"generate.server.url={url}").ok()
    skipped = read_lines(done.path("generate") / "skipped.jsonl")
    assert skipped and all("too long" in row["reason"] for row in skipped)
    metrics = done.metrics("generate")
    assert (
        metrics["skipped_rows"] == len(skipped) == 22 - metrics["rows"] == 22 - metrics["samples"]
    )


def few_rows(tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", questions(8))
    return [f"data.path={rows}", "generate.max_new_tokens=8", "until=generate"]


@pytest.mark.parametrize("mode", ["stored", "online", "hybrid"])
def test_another_model_stops_the_run_before_any_shard(run, store, tiny, tmp_path, mode):
    shards = set(store.rglob("tokens/*"))
    with scripted(lambda body, headers: COMPLETION, {"root": tiny.path}) as url:
        done = run(*few_rows(tmp_path), f"generate.server.url={url}", f"generate.mode={mode}")
    done.refused("serves another model")
    assert set(store.rglob("tokens/*")) == shards


def test_another_model_writes_no_prompts_either(run):
    with scripted(lambda body, headers: COMPLETION) as url:
        done = run(f"generate.server.url={url}", "until=prepare").refused("serves another model")
    assert done.statuses["prepare"] == "failed"


@pytest.mark.full
def test_the_replies_tell_the_target_from_a_fine_tune_and_names_do_not(run, tiny, tmp_path):
    head = load_file(f"{tiny.path}/model.safetensors")["lm_head.weight"]
    noise = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    changed = {"lm_head.weight": head + 0.5 * head.std() * noise}
    tuned = copy_with(tiny.path, tmp_path / "tuned", tensors=changed)
    options = [*few_rows(tmp_path), "generate.mode=online"]
    other = tiny.model_copy(update={"path": str(tuned)})
    with replies_of(other) as answer, scripted(answer, {"root": tiny.path}) as url:
        print(run(*options, f"generate.server.url={url}").refused("serves another model").output)
    with replies_of(tiny) as answer, scripted(answer, {"root": "/models/renamed"}) as url:
        done = run(*options, f"generate.server.url={url}").ok()
    assert not done.results["warnings"] and not done.metrics("generate")["warnings"]
    assert run(*options, f"generate.server.url={url}").ok().ran == []  # with the server gone


def test_a_request_overrides_every_penalty_that_a_server_may_default_to(tiny):
    bodies = []
    with scripted(lambda body, headers: bodies.append(body) or COMPLETION) as url:
        write(tiny, url)
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}
    assert neutral.items() <= bodies[0].items()
