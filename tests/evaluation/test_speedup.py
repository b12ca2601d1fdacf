"""The order of the timings, on a clock that the test controls."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from specflow.base.decode_requests import Reply, Request
from specflow.engines.engine import Session
from specflow.evaluation import speedup
from specflow.evaluation.speedup import compare_speed


class SlowingMachine(Session):
    """Each token takes 0.05% longer than the last, and half as long with the draft."""

    def __init__(self):
        self.now, self.tokens, self.starts, self.is_open = 0.0, 0, [], False

    @contextmanager
    def open(self, has_draft):
        assert not self.is_open, "a GPU holds only one engine"
        self.starts.append(has_draft)
        self.is_open = True
        yield self
        self.is_open = False

    def generate(self, requests, on_reply=lambda: None, concurrency=None):
        for request in requests:
            self.tokens += request.max_new_tokens
            slowness = (1 + 0.0005 * self.tokens) / (2 if self.starts[-1] else 1)
            self.now += request.max_new_tokens * slowness
        return [Reply(request.prompt * request.max_new_tokens) for request in requests]

    def logit_margin(self, tokens):
        raise NotImplementedError


@pytest.fixture
def timed(monkeypatch):
    def timed(request_count, repeats):
        machine = SlowingMachine()
        monkeypatch.setattr(speedup, "time", SimpleNamespace(perf_counter=lambda: machine.now))
        requests = [Request([index], 40) for index in range(request_count)]
        with compare_speed(machine.open, requests, 1, repeats, lambda *_: None) as speed:
            assert machine.is_open and not machine.starts[-1]
            for side in (speed.replies, speed.baseline_replies):
                assert [reply.tokens[0] for reply in side] == list(range(request_count))
        return machine, speed.metrics

    return timed


@pytest.mark.parametrize("request_count", [5, 25])  # too few to share out, and enough
def test_taking_turns_cancels_a_drift_and_the_range_shows_it(timed, request_count):
    machine, metrics = timed(request_count, repeats=3)
    low, high = metrics["speedup_range"]
    assert low < 2 < high
    assert metrics["speedup"] == pytest.approx(2, rel=0.05)
    assert machine.starts == [True, False, True, False]


def test_one_timing_is_fooled_and_has_no_range(timed):
    _, metrics = timed(25, repeats=1)
    assert metrics["speedup"] > 2.5
    assert metrics["speedup_range"] is None
