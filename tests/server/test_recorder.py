"""The recorder, and training on what it wrote."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import pytest

from specflow.base.errors import UserError
from specflow.base.intervals import Counts
from specflow.chat.template import ChatTemplate
from specflow.generation.transformers_backend import TransformersBackend
from specflow.server import recorder as recorder_module
from specflow.server.recorder import Recorder
from specflow.server.settings import PluginSettings, read_settings
from specflow.server.tap import Served
from specflow.states.corpus import Corpus
from tests.data.support import assistant, read, user
from tests.server.support import TOKEN, words
from tests.support import VllmServer, read_lines, serve_locally

SAMPLING = SimpleNamespace(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0)
SAMPLING.presence_penalty = SAMPLING.frequency_penalty = 0.0


def served(messages=None, prompt=(1, 2), reply=(3, 4), **body):
    body = json.dumps({"model": "m", "messages": messages or [user("Hi")], **body}).encode()
    return Served(
        time.time(), 1, [body[:9], body[9:]], SAMPLING, list(prompt), list(reply), Counts(1, 1)
    )


def settle(recorder, requests):
    deadline = time.monotonic() + 30
    while sum(recorder.counts.values()) < requests:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return recorder.counts


def record(folder, requests, defaults=None, **settings):
    recorder = Recorder(PluginSettings(record=folder, **settings), defaults or {})
    for request in requests:
        recorder.add(request)
    settle(recorder, len(requests))
    return recorder


def test_a_record_is_the_request_as_served_and_no_more(tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "object"}}}
    private = {"user": "SECRET", "api_key": "SECRET", "metadata": {"a": "SECRET"}}
    options = {"chat_template_kwargs": {"style": "own"}}
    request = served(tools=tools, response_format=schema, **options, **private)
    record(tmp_path / "logs", [request], defaults={"enable_thinking": False, "style": "default"})
    (file,) = (tmp_path / "logs").iterdir()
    assert "SECRET" not in file.read_text()
    assert [oct(path.stat().st_mode)[-3:] for path in (file.parent, file)] == ["700", "600"]
    (chat,) = read(tmp_path / "logs")
    assert (chat.messages, chat.model, chat.recorded["tokens"]) == ([user("Hi")], "m", [3, 4])
    assert (chat.tools[0]["function"]["name"], json.loads(chat.grammar)) == (
        "f",
        {"type": "object"},
    )
    assert chat.template_options == {"enable_thinking": False, "style": "own"}
    assert (chat.sampling["temperature"], chat.time) == (0, pytest.approx(request.started))


def test_a_full_disk_drops_records_until_it_has_room(tmp_path):
    recorder = record(tmp_path, [])
    recorder._file.symlink_to("/dev/full")
    recorder.add(served())
    assert settle(recorder, 1) == {"written": 0, "dropped": 1}
    recorder._file.unlink()
    recorder.add(served())
    assert settle(recorder, 2) == {"written": 1, "dropped": 1}


def test_a_disk_that_hangs_delays_no_request(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "_MAX_WAITING_BYTES", 2000)
    recorder = record(tmp_path, [])
    os.mkfifo(recorder._file)  # which cannot be opened until someone reads it
    for _ in range(100):
        recorder.add(served())
    assert recorder.counts["written"] == 0
    assert 85 < recorder.counts["dropped"] < 100


def test_files_rotate_within_their_size_and_age(tmp_path):
    old, foreign = tmp_path / "requests-20200101T000000000000-1.jsonl", tmp_path / "mine.jsonl"
    for file in (old, foreign):
        file.write_text("{}\n")
        os.utime(file, (0, 0))
    record(tmp_path, [served([user(f"{number}")]) for number in range(300)], record_gb=32e-6)
    assert foreign.exists() and not old.exists()
    files = sorted(tmp_path.glob("requests-*"))
    assert len(files) > 8
    assert 24_000 < sum(file.stat().st_size for file in files) <= 32_000
    assert read_lines(files[-1])[-1]["request"]["messages"] == [user("299")]


def test_a_share_is_sampled(tmp_path, monkeypatch):
    draws = iter([0.1, 0.9] * 5)
    monkeypatch.setattr(recorder_module, "random", SimpleNamespace(random=lambda: next(draws)))
    recorder = Recorder(PluginSettings(record=tmp_path, record_share=0.5), {})
    for number in range(10):
        recorder.add(served([user(f"{number}")]))
    settle(recorder, 5)
    assert [chat.messages[0]["content"] for chat in read(tmp_path)] == list("02468")
    monkeypatch.setenv("SPECFLOW_RECORD_SHARE", "50")
    with pytest.raises(UserError, match="SPECFLOW_RECORD_SHARE"):
        read_settings()


def test_training_takes_the_recorded_tokens_and_writes_none(run, tiny, tmp_path, monkeypatch):
    template = ChatTemplate(tiny)
    reply = template.encode("as served")
    chats = [[user(word), assistant("earlier"), user("more")] for word in words(0, 20)]
    requests = [served(chat, template.prompt(chat), reply) for chat in chats]
    # Here the server read other tokens, as with another template.
    requests += [served([user(word)], [5, 6], reply) for word in words(1, 10)]
    record(tmp_path / "logs", requests)
    written, write = [], TransformersBackend.write

    def counting(backend, requests, on_reply):
        written.extend(requests)
        return write(backend, requests, on_reply)

    monkeypatch.setattr(TransformersBackend, "write", counting)
    made = run(f"data.path={tmp_path / 'logs'}", "until=generate").ok()
    unused = made.metrics("generate")["rows_with_unused_records"]
    set_aside = 30 - made.metrics("prepare")["train_rows"]
    assert len(written) == unused + set_aside and 0 < unused <= 10
    corpus = Corpus(made.path("generate"), "train")
    learned = [
        template.decode(tokens[mask].tolist())
        for tokens, mask in map(corpus.sample, range(len(corpus)))
    ]
    assert learned.count("earlier<|im_end|>as served") == 30 - set_aside - unused


def imported_by(code, **env):
    script = f"{code}; import sys; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_it_imports_nothing_heavy_and_unnamed_nothing_at_all():
    heavy = {
        "datasets",
        "hydra",
        "lightning",
        "matplotlib",
        "scipy",
        "torch",
        "transformers",
        "wandb",
    }
    assert not heavy & imported_by("import specflow.server.routes")
    unnamed = imported_by(
        "import specflow.server as s; s.register()", SPECFLOW_TOKEN=TOKEN, VLLM_PLUGINS="other"
    )
    assert {name for name in unnamed if name.startswith(("specflow", "vllm"))} == {
        "specflow",
        "specflow.server",
    }


@pytest.mark.full
def test_clients_get_the_same_bytes(debug_run, tmp_path, monkeypatch):
    chat = {"messages": [user("Hello")], "max_tokens": 6, "request_id": "fixed"}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    sampled = {"n": 2, "temperature": 1, "seed": 0}
    asked = [("chat/completions", chat | more) for more in ({}, streamed, sampled, {"top_p": 9})]
    asked.append(("completions", {"prompt": "Hello", "max_tokens": 6, "request_id": "fixed"}))
    serve, answers = shlex.split(debug_run.metrics("convert")["serve_command"]), []
    for variables in [{}, {"VLLM_PLUGINS": "specflow", "SPECFLOW_RECORD": str(tmp_path / "logs")}]:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with (
            VllmServer(serve_locally(serve), tmp_path / "server.log") as server,
            httpx.Client(base_url=f"{server.url}/v1", trust_env=False, timeout=99) as client,
        ):
            replies = [client.post(path, json=body) for path, body in asked]
            answers.append([re.sub(rb'"created":\d+', b"", reply.content) for reply in replies])
            # Without a token, there are no routes.
            assert (
                client.get("specflow/status", headers={"X-Specflow-Token": ""}).status_code == 404
            )
    assert answers[0] == answers[1]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 400, 200]
    whole, in_pieces, first_of_two = (chat.recorded["tokens"] for chat in read(tmp_path / "logs"))
    assert whole == in_pieces and len(whole) == len(first_of_two) == 6
