"""The whole loop, with a real vLLM server: record, refresh, swap and watch."""

import shlex
import stat
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from specflow.base.files import read_json
from specflow.formats.checkpoint import weights_id
from specflow.publishing.folder import check_unedited
from tests.server.support import TOKEN, Traffic, ask_all, status, swap, use_plugin, words
from tests.support import (
    ROOT,
    Started,
    VllmServer,
    cli,
    copy_with,
    held_out_requests,
    in_process,
    read_lines,
    serve_locally,
)

KEY = "a-key-for-tests"


@dataclass
class Site:
    """A barely trained draft, the command that serves it, and the place of its logs."""

    folder: Path
    serve: list[str]

    def start(self):
        return VllmServer(serve_locally(self.serve), self.folder / "server.log")

    def overrides(self, url, *more):
        places = [f"data.path={self.folder / 'logs'}", f"publish.path={self.folder / 'draft'}"]
        server = [f"maintain.url={url}", "maintain.seconds=1", f"store={self.folder / 'own-store'}"]
        return ["+experiment=debug", "pipeline=maintain", "logger=csv", *places, *server, *more]

    def maintain(self, url, *more):
        return in_process(self.folder, *self.overrides(url, *more)).ok().metrics("maintain")

    def records(self, count):
        """Wait for the recorder's thread."""
        for _ in range(100):
            rows = [row for file in (self.folder / "logs").iterdir() for row in read_lines(file)]
            if len(rows) >= count:
                break
            time.sleep(0.1)
        return rows


@pytest.fixture
def site(run, tmp_path, monkeypatch):
    started = run("train.max_steps=1", "until=train").ok().path("train") / "draft"
    publish = ["pipeline=convert", f"draft.path={started}", f"publish.path={tmp_path / 'draft'}"]
    serve = shlex.split(run(*publish).ok().metrics("publish")["serve_command"])
    keys = {"VLLM_API_KEY": KEY, "SPECFLOW_API_KEY": KEY}
    use_plugin(monkeypatch, SPECFLOW_RECORD=tmp_path / "logs", **keys)
    return Site(tmp_path, serve)


def check_guards(url, monkeypatch):
    key, token = {"Authorization": f"Bearer {KEY}"}, {"X-Specflow-Token": TOKEN}
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.post("/collective_rpc", headers=key, json={}).status_code == 404
        for method, route in [("GET", "status"), ("POST", "swap"), ("POST", "rollback")]:
            for headers, code in [
                (token, 401),
                (key, 403),
                (key | {"X-Specflow-Token": "é".encode()}, 403),
            ]:
                body = {"draft": "anything", "id": "any"}
                answer = client.request(method, f"/v1/specflow/{route}", headers=headers, json=body)
                assert answer.status_code == code
    with monkeypatch.context() as wrong:
        wrong.setenv("SPECFLOW_TOKEN", "wrong")
        swap(url, "--rollback").refused("another SPECFLOW_TOKEN")


def test_a_barely_trained_draft_is_replaced_once(site, tmp_path, monkeypatch):
    first_id, prompts = weights_id(tmp_path / "draft"), words(seed=0, count=400)
    with site.start() as server:
        check_guards(server.url, monkeypatch)
        assert site.maintain(server.url)["action"] == "none"  # no request yet
        replies = ask_all(server.url, prompts, max_tokens=5)
        records = site.records(400)
        recorded = {
            row["request"]["messages"][0]["content"]: row["reply_tokens"] for row in records
        }
        assert recorded == dict(zip(prompts, replies, strict=True))
        assert {row["request"]["temperature"] for row in records} == {0}  # the server's default
        for file in (tmp_path / "logs").iterdir():
            assert stat.S_IMODE(file.stat().st_mode) == 0o600
            assert KEY not in file.read_text()
        before = status(server.url)
        assert (before["draft"]["id"], before["prompts"]) == (first_id, 128)
        assert before["records"] == {"written": 400, "dropped": 0}

        # As cron would run it, and twice at once.
        overrides = site.overrides(server.url, "maintain.memory_share=0.2")
        both = [Started(tmp_path, *overrides) for _ in range(2)]
        actions = [each.wait().ok().metrics("maintain")["action"] for each in both]
        assert sorted(actions) == ["none", "swapped"]
        assert site.maintain(server.url)["action"] == "none"

        assert ask_all(server.url, prompts[:40], max_tokens=5) == replies[:40]
        after = status(server.url)
        assert after["draft"]["id"] == weights_id(tmp_path / "draft") != first_id
        assert (after["prompts"], after["stale"]) == (40, False)
        about = read_json(tmp_path / "draft" / "specflow.json")["about"]
        assert after["published_acceptance_length"] == about["acceptance_length"]
        assert before["published_acceptance_length"] < about["acceptance_length"]
        assert after["since"] > before["since"]
        assert after["acceptance_length"] > before["acceptance_length"] + 0.5
        assert after["speedup_range"][0] < after["speedup"] > before["speedup"]
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
        assert f"specflow:acceptance_length {after['acceptance_length']}" in metrics
        assert 'specflow:records_total{outcome="written"} 440' in metrics

        damaged = copy_with(tmp_path / "draft", tmp_path / "damaged")
        weights = (damaged / "model.safetensors").read_bytes()
        (damaged / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
        swap(server.url, "--draft", damaged).refused("is damaged")

        # Traffic that is made to spoil the draft.
        ask_all(server.url, ["the same again"] * 30, max_tokens=5)
        ask_all(server.url, words(seed=1, count=30), max_tokens=1)
        site.records(500)
        spoiled = site.maintain(server.url, "maintain.min_requests=20")
        assert (spoiled["action"], spoiled["new_prompts"]) == ("none", 1)
        assert status(server.url)["draft"] == after["draft"]
    assert not list((tmp_path / "own-store" / "maintaining").iterdir())


@pytest.mark.full
def test_a_kill_at_each_step_and_what_follows(site, tiny, debug_run, tmp_path, monkeypatch):
    link, first_id = tmp_path / "draft", weights_id(tmp_path / "draft")
    copy_with(link, tmp_path / "first")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    few = ["maintain.min_requests=100", "maintain.keep=1"]
    with site.start() as server:
        ask_all(server.url, words(seed=0, count=160), max_tokens=12)
        site.records(160)
        for step in [
            "specflow.cli.maintain_stage:take_snapshot",
            "specflow.maintenance.history:History.begin",
            "specflow.flow.store:Artifact.publish",  # the refresh's first stage
            "specflow.publishing.contents:write_file_list",
            "specflow.cli.maintain_stage:_Maintainer._refresh",
            "specflow.evaluation.confirming:Swap._try",
            "specflow.maintenance.history:History._take_in_users_draft",
            "specflow.maintenance.history:write_json",
            "specflow.maintenance.history:exchange",
        ]:
            program = [sys.executable, "-m", "tests.server.killed", step]
            killed = cli(tmp_path, *site.overrides(server.url, *few), program=program)
            assert killed.code == -9, f"{step}: {killed.output}"
            check_unedited(link)
            assert (weights_id(link) == first_id) != step.endswith("exchange")
        assert site.maintain(server.url, *few)["action"] == "none"
        second_id = status(server.url)["draft"]["id"]
        assert weights_id(link) == second_id != first_id
        assert len(list(tmp_path.glob("draft.history/*/model.safetensors"))) == 2
        assert not list(tmp_path.glob("draft.history/.2*"))

        # Many prompts that differ only in a number, with requests going on during any swap.
        usual = Traffic(server.url, held_out_requests(debug_run, tiny))
        on_usual = usual.acceptance_length()
        ask_all(server.url, [f"{number} ~~~~~~~~" for number in range(120)], max_tokens=12)
        site.records(280)
        with usual.steady():
            action = site.maintain(server.url, *few, "maintain.seconds=5")["action"]
        print(f"After the flood: {action}, from {on_usual:.3f} to {usual.acceptance_length():.3f}.")
        assert usual.acceptance_length() >= 0.95 * on_usual
        assert site.maintain(server.url, *few)["action"] == "none"
        assert len(list(tmp_path.glob("draft.history/*/model.safetensors"))) == 2
        newest_id = weights_id(link)

    site.serve = [word.replace(str(link), str(tmp_path / "first")) for word in site.serve]
    with site.start() as server:
        assert site.maintain(server.url, *few)["action"] == "swapped"
        assert status(server.url)["draft"]["id"] == newest_id
