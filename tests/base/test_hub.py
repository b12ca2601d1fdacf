"""Targets, drafts and data from a stand-in hub, which changes and goes down."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from specflow.base.revisions import is_documentation
from tests.hub_server import Handler, Hub, commit
from tests.support import ROOT, cli, free_port, questions


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


@pytest.fixture
def hub(tiny):
    rows = "".join(json.dumps(row) + "\n" for row in questions(20)).encode()
    card = {"README.md": b"# Old"}
    with Hub() as server:
        server.sets = {
            "org/target": {"main": files_of(tiny.path) | card | {"trainer_state.json": b"{}"}},
            "org/chats": {"main": {"train.jsonl": rows} | card},
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def push(hub, name, files):
    branches = hub.sets[name]
    branches[f"before-{len(branches)}"] = branches["main"]
    branches["main"] = branches["main"] | files


def environment(tmp_path, url, offline=False):
    return {
        "HF_ENDPOINT": url,
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_HOME": str(tmp_path / "hf"),
    }


@pytest.mark.full
@pytest.mark.pipeline
def test_an_adapter_and_its_base_may_both_be_on_the_hub(hub, tiny, tmp_path):
    from tests.target.quantised import edit_config
    from tests.target.test_adapters import ATTENTION, make_adapter

    folder = tmp_path / "adapter"
    make_adapter(tiny.path, folder, **ATTENTION)
    edit_config(folder, "adapter_config.json", base_model_name_or_path="org/target")
    hub.sets["org/adapter"] = {
        "main": files_of(folder) | {"chat_template.jinja": b"{{ messages }}"}
    }
    options = ["+experiment=debug", "logger=csv", "target.path=org/adapter", "until=prepare"]
    options += ["data.path=org/chats"]

    cli(tmp_path, *options, "dry_run=true", env=environment(tmp_path, hub.url)).ok()
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
    run = cli(tmp_path, *options, env=environment(tmp_path, hub.url)).ok()
    (merged,) = run.store.glob("merged/*/model")
    assert (merged / "chat_template.jinja").read_text() == "{{ messages }}"
    assert cli(tmp_path, *options, env=environment(tmp_path, hub.url, offline=True)).ok().ran == []


@pytest.mark.pipeline
def test_a_commit_changes_keys_only_if_it_changes_what_is_read(hub, tmp_path):
    def run(*overrides, url=hub.url, home="here"):
        options = ["+experiment=debug", "logger=csv", "target.path=org/target", "until=prepare"]
        options += ["data.path=org/chats", *overrides]
        return cli(tmp_path, *options, env=environment(tmp_path / home, url)).ok()

    def key(*overrides):
        return run("dry_run=true", *overrides).results["stages"]["prepare"]["key"]

    first, first_commit = run(), commit(hub.sets["org/target"]["main"])
    first_key = first.results["stages"]["prepare"]["key"]
    push(hub, "org/target", {"README.md": b"# New", "banner.png": b"."})
    push(hub, "org/chats", {"README.md": b"---\nlicense: mit\n---\n# New"})
    assert run().statuses["prepare"] == "cached"
    assert run(home="another machine").statuses["prepare"] == "cached"
    assert run(url=f"http://127.0.0.1:{free_port()}").statuses["prepare"] == "cached"

    push(hub, "org/target", {"generation_config.json": b'{"eos_token_id": 1}'})
    changed = run("dry_run=true")
    assert changed.results["stages"]["prepare"]["key"] != first_key
    assert f"target.revision changed from {first_commit}" in changed.output
    assert key(f"target.revision={first_commit}") == first_key

    card = b"---\nconfigs:\n- {config_name: default, data_files: train.jsonl}\n---"
    push(hub, "org/chats", {"README.md": card})
    assert key(f"target.revision={first_commit}") != first_key


def test_data_files_are_not_taken_for_documentation():
    data = ["data/notice-00000-of-00001.parquet", "license_qa.jsonl", "NOTICE.csv", "texts/a.md"]
    others = ["README.md", "LICENSE", "LICENSE-MODEL.txt", ".gitattributes", "banner.png"]
    assert list(filter(is_documentation, data + others)) == others


DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download

for name in sys.argv[2:]:
    hf_hub_download(sys.argv[1], name)
"""
FOLDER = """
from specflow.target.config import Target

print(Target(path="org/target").resolve().repository().folder())
"""


@pytest.mark.parametrize("offline", [False], ids=["down"])
@pytest.mark.full
def test_what_another_tool_downloaded_works_without_the_hub(
    hub, debug_run, tiny, tmp_path, offline
):
    def python(code, *arguments, env):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.check_output(command, env=os.environ | env, cwd=ROOT, text=True)

    draft = files_of(debug_run.path("convert") / "speculators")
    hub.sets["org/draft"] = {"main": draft}
    online = environment(tmp_path, hub.url)
    python(DOWNLOAD, "org/target", *files_of(tiny.path), env=online)
    python(DOWNLOAD, "org/draft", "config.json", "model.safetensors", env=online)

    without = environment(tmp_path, f"http://127.0.0.1:{free_port()}", offline)
    options = ["pipeline=convert", "target.path=org/target", "draft.path=org/draft", "logger=csv"]
    run = cli(tmp_path, *options, env=without).ok()
    revision = commit(hub.sets["org/target"]["main"])
    assert f"--revision {revision}" in run.metrics("convert")["serve_command"]
    # What MTP's stitching and llama.cpp's converter are given.
    assert files_of(python(FOLDER, env=without).strip()) == files_of(tiny.path)
    missing = cli(tmp_path, *options, "draft.path=org/other", env=without)
    missing.refused("org/other", "could not be fetched")


@pytest.fixture
def plan(hub, debug_run, tmp_path, monkeypatch):
    """Plan a run while the hub, which has the draft org/draft, answers everything with `status`."""
    hub.sets["org/draft"] = {"main": files_of(debug_run.path("convert") / "speculators")}

    def plan(*overrides, status=None, offline=False):
        options = ["+experiment=debug", "logger=csv", "until=prepare", "dry_run=true", *overrides]
        with monkeypatch.context() as patch:
            if status:
                patch.setattr(Handler, "do_GET", lambda request: request.refuse(status, "Other"))
            return cli(tmp_path, *options, env=environment(tmp_path, hub.url, offline))

    return plan


def test_a_gate_never_takes_a_baseline_that_the_hub_does_not_confirm(plan, debug_run):
    folder = debug_run.path("convert") / "speculators"
    gate = ["pipeline=gate", f"draft.path={folder}", "gate.baseline=org/draft"]
    plan(*gate).ok()
    plan(*gate, status=401).refused("org/draft", "the hub refuses it (HTTP 401)")
    plan(*gate, status=503).refused("does not confirm", "HF_HUB_OFFLINE=1")


@pytest.mark.full
def test_what_was_last_seen_is_used_only_while_the_hub_is_down(plan, hub):
    refresh, data = ["pipeline=refresh", "draft.path=org/draft"], "data.path=org/chats"
    seen = commit(hub.sets["org/draft"]["main"])
    plan(*refresh, data).ok()
    plan(*refresh, status=429).refused("does not confirm", seen)
    plan(*refresh, f"draft.revision={seen}", status=503).ok()
    assert plan(*refresh, offline=True).ok().results["warnings"] == []
    plan(data, status=403).refused("org/chats", "the hub refuses it (HTTP 403)")
    (warning,) = plan(data, status=503).refused("Cannot read").results["warnings"]
    assert "The hub is down" in warning


@pytest.mark.pipeline
def test_the_weights_are_downloaded_while_an_earlier_stage_runs(hub, tmp_path):
    (tmp_path / "waiting.py").write_text(
        "import sys, time\n"
        "from pathlib import Path\n"
        "def read(row):\n"
        "    is_stage = sys.argv[0].endswith('child.py')\n"
        "    for _ in range(600 * is_stage):\n"
        "        if list(Path('hf').rglob('snapshots/*/model.safetensors')):\n"
        "            raise SystemExit('The weights are here.')\n"
        "        time.sleep(0.1)\n"
        "    return row\n"
    )
    options = ["+experiment=debug", "logger=csv", "target.path=org/target", "data.path=org/chats"]
    env = environment(tmp_path, hub.url)
    cli(tmp_path, *options, "until=prepare", env=env).ok()
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
    run = cli(tmp_path, *options, "data.format=waiting.read", env=env)
    assert run.statuses["prepare"] == "failed" and "The weights are here." in run.output
