import json
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specflow.base.errors import UserError
from specflow.base.http import bypasses_proxy
from specflow.base.requests import Request
from specflow.data.template import ChatTemplate
from specflow.engines.endpoint import ServerSettings
from specflow.generation.served_model import doubt_about_server
from specflow.generation.server import ServerWriter
from tests.support import (
    Started,
    VllmServer,
    chat,
    cli,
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


def test_a_row_that_the_server_refuses_is_skipped_and_counted(run, tmp_path):
    long_rows = [chat("Why? " * 60), chat("Hello", "Hi.", "Why? " * 60)]
    data = write_lines(tmp_path / "chats.jsonl", [*questions(20), *long_rows])
    options = [f"data.path={data}", "data.max_length=1024", "until=generate"]
    limit = [20]

    def answer(body, headers):
        return COMPLETION if len(body["prompt"]) < limit[0] else (400, {"error": "too long"})

    with scripted(answer) as url:
        run(*options, f"generate.server.url={url}").refused("refused", "requests", "too long")
        limit[0] = 300
        done = run(*options, f"generate.server.url={url}").ok()
    skipped = read_lines(done.path("generate") / "skipped.jsonl")
    assert skipped and all("too long" in row["reason"] for row in skipped)
    metrics = done.metrics("generate")
    assert (
        metrics["skipped_rows"] == len(skipped) == 22 - metrics["rows"] == 22 - metrics["samples"]
    )


@pytest.mark.pipeline
def test_replies_of_another_model_are_keyed_apart_and_doubted(run, tiny, tmp_path):
    options = [f"data.path={write_lines(tmp_path / 'rows.jsonl', questions(12))}", "until=generate"]
    model = {"root": "/models/other"}
    with scripted(lambda body, headers: COMPLETION, model) as url:
        options.append(f"generate.server.url={url}")
        other = run(*options).ok()
        assert "serves /models/other" in str(other.results["warnings"])
        assert "probably serves another model" in str(other.metrics("generate")["warnings"])
        model["root"] = tiny.path
        named_like_target = run(*options).ok()
        assert named_like_target.ran == ["generate"] and not named_like_target.results["warnings"]
        model["root"] = "/models/other"
        assert run(*options).ok().path("generate") == other.path("generate")
    assert run(*options).ok().path("generate") == other.path("generate")  # with the server gone


def test_the_targets_own_replies_are_not_doubted(debug_run, tiny):
    assert doubt_about_server(tiny, debug_run.path("generate")) is None
