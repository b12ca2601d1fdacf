"""`specflow swap` against a stand-in server, for the faults that a real one has not on demand."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specflow.base.errors import Interrupted, UserError
from specflow.base.processes import interrupt, on_stop_signal
from specflow.cli.server_commands import swap_draft
from specflow.engines.vllm.plugin_client import Status
from specflow.evaluation import counters

SWAP, ROLLBACK = "/v1/specflow/swap", "/v1/specflow/rollback"
STATUS = dict.fromkeys(Status.model_fields) | {"since": 0, "target": "model", "models": ["model"]}
STATUS |= {"num_draft_tokens": 3, "prompts": 0, "stale": False}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with self.server.lock:
            status, answer = self.server.answer(self.path.partition("?")[0], body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """The draft "old" is in service, and "new" can be swapped in. Each accepts `rate` a step."""

    request_queue_size = 16

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.old, self.new = ({"id": name, "name": name, "rate": 2} for name in ("old", "new"))
        self.served, self.lock = self.old, threading.Lock()
        self.steps = self.accepted = self.loads = 0
        self.probe_steps = 20
        self.traffic_stops = False  # otherwise it has none
        self.once_swapped = lambda path: None  # may return another answer

    def decode(self, steps, rate):
        self.steps += steps
        self.accepted += steps * rate

    def answer(self, path, body):
        if self.served is self.new and (fault := self.once_swapped(path)):
            return fault
        if path == "/metrics":
            if self.traffic_stops and not self.loads:
                self.decode(500, rate=3)  # it is easier than the probe prompts
            counters = {"drafts": self.steps, "accepted_tokens": self.accepted}
            lines = [f"vllm:spec_decode_num_{name}_total {n}" for name, n in counters.items()]
            return 200, "\n".join(lines)
        if path == "/v1/chat/completions":
            self.decode(self.probe_steps, self.served["rate"])
        if path == SWAP and not body["only_check"]:
            self.served, self.loads = self.new, self.loads + 1
        if path == ROLLBACK and self.served["id"] == body["id"]:
            self.served, self.loads = self.old, self.loads + 1
        if path == "/v1/specflow/status":
            return 200, STATUS | {"draft": self.served}
        return 200, {"data": [{"id": "model"}], "id": "new"}

    def swap(self):
        arguments = ["--url", f"http://127.0.0.1:{self.server_port}", "--draft", "new"]
        with on_stop_signal(interrupt):  # as the command line does
            swap_draft([*arguments, "--steps", "200", "--seconds", "0.1"])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.02)
    monkeypatch.setenv("SPECFLOW_TOKEN", "hush")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("traffic_stops", [False, True])
def test_a_draft_stays_only_if_it_does_as_well_on_the_same_prompts(server, traffic_stops):
    server.traffic_stops, server.new["rate"] = traffic_stops, 1
    with pytest.raises(SystemExit, match="3"):
        server.swap()
    assert server.served is server.old
    server.loads, server.new["rate"] = 0, 2
    server.swap()
    assert server.served is server.new


@pytest.mark.parametrize("failing", ["/metrics", "/v1/chat/completions"])
def test_an_error_after_the_swap_rolls_it_back(server, failing):
    server.once_swapped = lambda path: (500, {}) if path == failing else None
    with pytest.raises(UserError, match="HTTP 500"):
        server.swap()
    assert server.served is server.old and server.loads == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("paths", [["/metrics"], ["/metrics", ROLLBACK]])
def test_stop_signals_roll_it_back_even_during_the_rollback(server, number, paths):
    server.once_swapped = lambda path: os.kill(os.getpid(), number) if path in paths else None
    with pytest.raises(Interrupted):
        server.swap()
    assert server.served is server.old and server.loads == 2


def test_a_rollback_that_fails_says_so_without_the_token(server):
    server.once_swapped = lambda path: (400, "hush")
    with pytest.raises(UserError, match="rollback failed") as failure:
        server.swap()
    assert "hush" not in str(failure.value)


def test_a_swap_that_could_not_be_confirmed_is_not_begun(server):
    server.probe_steps = 0
    with pytest.raises(UserError, match="no draft"):
        server.swap()
    assert not server.loads
