"""Publishing to a folder, and to a stand-in for the hub."""

import json
import shlex
import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from specflow.publishing.folder import move_into_place, staging_folder, write_file_list
from tests.evaluation.test_gate import damage
from tests.hub_server import Hub
from tests.support import (
    ROOT,
    chat,
    cli,
    copy_with,
    in_process,
    served_by_vllm,
    steps_of,
    write_lines,
)

FILES = ["README.md", "config.json", "model.safetensors", "published.json", "specflow.json"]


def files_of(folder):
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


@pytest.fixture
def exported(debug_run):
    return debug_run.path("convert") / "speculators"


@pytest.fixture
def publish(run, exported):
    return lambda *more, draft=exported: run("pipeline=convert", f"draft.path={draft}", *more)


def test_the_folder_has_a_card_and_nothing_private(run, tiny, tmp_path):
    target = copy_with(tiny.path, tmp_path / "my-model")
    (target / "README.md").write_text("---\nlicense: mit\n---\n")
    rows = [chat(f"SECRET {index}", category=f"SECRET{index % 2}") for index in range(20)]
    grammar = tmp_path / "reply.gbnf"
    grammar.write_text('root ::= "SECRET" [a-z]+')
    folder = tmp_path / "drafts" / "first"
    done = run(
        f"target.path={target}",
        f"data.path={write_lines(tmp_path / 'SECRET.jsonl', rows)}",
        f"generate.grammar={grammar}",
        f"+target.vllm_args.download_dir={tmp_path}/downloads",
        "generate.max_new_tokens=8",
        "train.max_steps=1",
        f"publish.path={folder}",
    ).ok()

    assert [path.name for path in folder.parent.iterdir()] == ["first"]
    assert list(files_of(folder)) == FILES
    for name, content in files_of(folder).items():
        for private in ("SECRET", str(tmp_path.parent), str(ROOT), "/store"):
            assert private.encode() not in content, (name, private)
    weights = done.path("convert") / "speculators/model.safetensors"
    assert files_of(folder)["model.safetensors"] == weights.read_bytes()

    card, measured = ModelCard.load(folder / "README.md"), done.metrics("evaluate")
    assert (card.data.base_model, card.data.license) == ("my-model", "mit")
    assert f"{done.metrics('prepare')['train_rows']} samples" in card.text
    assert "prompts from private files, replies from the target" in card.text
    assert f"torch {measured['engine_version']}" in card.text
    assert f"acceptance length: {measured['acceptance_length']:.3f} (95%" in card.text
    (line,) = [line for line in card.text.splitlines() if "vllm serve" in line]
    commands = {".": line, str(folder): done.metrics("publish")["serve_command"]}
    for place, command in commands.items():
        assert json.loads(shlex.split(command)[4])["model"] == place


@pytest.mark.full
def test_vllm_serves_the_folder_as_its_card_says_without_a_store(
    publish, debug_run, store, tiny, tmp_path, monkeypatch
):
    publish(f"publish.path={tmp_path / 'draft'}").ok()
    shutil.rmtree(store)
    monkeypatch.chdir(tmp_path / "draft")
    replies = served_by_vllm(debug_run, tiny, folder=Path())
    assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(debug_run)


def test_it_keeps_the_draft_that_it_replaces(publish, exported, tmp_path):
    folder = tmp_path / "out/draft"
    other = damage(exported, tmp_path / "other")
    publish(f"publish.path={folder}").ok()
    first = files_of(folder)
    for _ in range(2):  # the same draft again does not push the first one out
        publish(f"publish.path={folder}", draft=other).ok()
        assert files_of(tmp_path / "out/draft.previous") == first != files_of(folder)
    assert len(list(folder.parent.iterdir())) == 2


def test_a_failure_midway_leaves_the_old_folder_whole(tmp_path, monkeypatch):
    def write(folder, content):
        (folder / "model.safetensors").write_text(content)
        write_file_list(folder)

    folder, rename = tmp_path / "draft", Path.rename
    folder.mkdir()
    write(folder, "old")
    before = files_of(folder)
    with pytest.raises(OSError), staging_folder(tmp_path) as staged:
        write(staged, "new")
        missing = tmp_path / "missing/draft"
        monkeypatch.setattr(
            Path, "rename", lambda path, to: rename(path, missing if path == staged else to)
        )
        move_into_place(staged, folder)
    assert files_of(folder) == before
    assert list(tmp_path.iterdir()) == [folder]


def test_mistakes_are_named_before_any_work(run, store, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    elsewhere = f"publish.path={tmp_path / 'out'}"
    for overrides, words in [
        ([f"publish.path={tmp_path / 'mine'}"], "did not publish"),
        ([f"publish.path={tmp_path / 'mine/notes.txt'}"], "did not publish"),
        ([f"publish.path={tmp_path / 'mine/notes.txt/draft'}"], "nothing can be written"),
        ([f"publish.path={store / 'draft'}"], "in the store"),
        (["publish.repo=draft"], "OWNER/NAME"),
        (["publish.repo=org/draft"], "hf auth login"),
        ([elsewhere, "draft=ngram"], "no weights"),
        ([elsewhere, "convert.formats=[]", "engine=openvino"], "convert.formats"),
    ]:
        assert run(*overrides).refused(words).ran == []
    assert (tmp_path / "mine/notes.txt").read_text() == "mine"


@pytest.mark.pipeline
def test_a_sweep_may_not_publish_every_job_to_one_place(tmp_path):
    sweep = ["-m", "+experiment=debug", "train.lr=1e-3,1e-2", "publish.path=out"]
    cli(tmp_path, *sweep).refused("winner")


def test_a_failing_stage_of_the_users_own_stops_it(debug_run, tmp_path):
    options = [f"store={debug_run.store}", f"pipeline={ROOT}/examples/own_stage/gated.yaml"]
    options += ["+extra.floor=9", f"publish.path={tmp_path / 'out'}"]
    done = in_process(tmp_path, "+experiment=debug", *options).refused()
    assert (done.statuses["package"], done.statuses["publish"]) == ("failed", "skipped")


def test_an_upload_is_private_and_one_commit(exported, store, tmp_path):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
        options = ["+experiment=debug", "pipeline=convert", f"draft.path={exported}", "logger=csv"]
        options += [f"store={store}", "publish.base_model=org/target", "publish.license=mit"]

        def upload(*more):
            return cli(tmp_path, *options, *more, env=env | {"HF_TOKEN": "hf_test"})

        upload("publish.repo=org/draft").ok()
        hub.sets["org/public"] = {"main": {}}
        upload("publish.repo=org/public").refused("is public", "publish.private=false")
        hub.shutdown()
    assert hub.private == {"org/draft"}
    assert hub.sets["org/public"] == {"main": {}}
    assert sum("/commit/" in path for path in hub.requests) == 1
    files = hub.sets["org/draft"]["main"]
    assert sorted(files) == FILES
    assert files["model.safetensors"] == (exported / "model.safetensors").read_bytes()
    assert b"vllm serve org/target --speculative-config" in files["README.md"]
    assert b'"model": "org/draft"' in files["README.md"]
