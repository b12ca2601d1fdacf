"""`specflow swap` against a stand-in server, for the faults that a real one has not on demand."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specflow.base.errors import Interrupted, UserError
from specflow.base.processes import interrupt, on_stop_signal
from specflow.cli import swap_command
from specflow.evaluation import counters
from tests.support import ROOT

CONFIG = json.loads(
    (ROOT / "tests/compat/081a037/drafts/eagle3-speculators/config.json").read_text()
)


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
    """The draft "old" is in service, and "new" can be staged. Each accepts `rate` tokens a step."""

    request_queue_size = 16

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        files = ["model.safetensors", "published.json", "README.md", "trained_prompts.bin"]
        blank = {"config": CONFIG, "about": None, "shapes": {}, "files": files}
        self.old, self.new = (blank | {"id": n, "name": n, "rate": 2} for n in ("old", "new"))
        self.served, self.lock, self.paused = self.old, threading.Lock(), False
        self.steps = self.accepted = self.loads = 0
        self.engines, self.probe_steps = 1, 20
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
            by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
            lines += [f'{by_position}{{engine="{i}",position="0"}} 0' for i in range(self.engines)]
            return 200, "\n".join(lines)
        if path == "/v1/chat/completions":
            self.decode(self.probe_steps, self.served["rate"])
        if path in ("/pause", "/resume"):
            self.paused = path == "/pause"
        if body.get("method") == "specflow_load":
            self.served = {"old": self.old, "new": self.new}[body["args"][0]]
            self.loads += 1
        drafts = {"served": self.served, "staged": self.new, "target_layers": 8, "shared": []}
        status = {"version": "0.36.0", "is_paused": self.paused}
        return 200, {"data": [{"id": "model"}], "results": [drafts], **status}

    def swap(self):
        arguments = ["--url", f"http://127.0.0.1:{self.server_port}", "--draft", "new"]
        with on_stop_signal(interrupt):  # as the command line does
            swap_command.main([*arguments, "--steps", "200", "--seconds", "0.1"])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.02)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    assert not server.paused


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
@pytest.mark.parametrize("paths", [["/resume"], ["/metrics"], ["/metrics", "/pause"]])
def test_stop_signals_roll_it_back_even_during_the_rollback(server, number, paths):
    server.once_swapped = lambda path: os.kill(os.getpid(), number) if path in paths else None
    with pytest.raises(Interrupted):
        server.swap()
    assert server.served is server.old and server.loads == 2


def test_a_rollback_that_fails_says_so(server):
    server.once_swapped = lambda path: (404, {}) if path != "/resume" else None
    with pytest.raises(UserError, match="rollback to old failed"):
        server.swap()


@pytest.mark.parametrize(
    ("state", "words"), [({"engines": 2}, "data-parallel"), ({"probe_steps": 0}, "no draft")]
)
def test_a_swap_that_could_not_be_confirmed_is_not_begun(server, state, words):
    vars(server).update(state)
    with pytest.raises(UserError, match=words):
        server.swap()
    assert not server.loads


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"files": ["model.safetensors", "mask_embedding.pt"]}, "mask_embedding.pt"),
        ({"files": ["model.safetensors", "scales.npz"]}, "scales.npz"),
        ({"config": CONFIG | {"fancy_gate": True}}, "fancy_gate"),
    ],
)
def test_what_a_swap_would_not_carry_is_refused_by_name(server, side, change, words):
    getattr(server, side).update(change)
    with pytest.raises(UserError, match=f"^{side}.*{words}"):
        server.swap()
    assert not server.loads


@pytest.mark.parametrize("side", ["old", "new"])
def test_an_option_that_only_one_of_the_drafts_has_is_refused(server, side):
    plain = dict(CONFIG["transformer_layer_config"])
    plain |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "block_size": 4}
    plain["dflash_config"] = {"target_layer_ids": [1, 3], "mask_token_id": 5}
    server.old["config"] = server.new["config"] = plain
    getattr(server, side)["config"] = plain | {"is_neox_style": False}
    with pytest.raises(UserError, match=r"does not fit.*is_neox_style"):
        server.swap()
