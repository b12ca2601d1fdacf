"""Publishing to a folder, and to a stand-in for the hub."""

import json
import shlex
import threading
from contextlib import nullcontext
from hashlib import sha256

import hydra
import pytest
from huggingface_hub import ModelCard, constants
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from safetensors.torch import load_file

from specflow.base import checksums
from specflow.cli.callbacks import BeforeSaving
from specflow.cli.config import packaged_folder, register_defaults
from specflow.cli.graph import with_publish_stage
from specflow.flow.graph import build_graph, read_pipeline
from specflow.publishing.config import Publishing
from specflow.publishing.contents import file_list
from specflow.publishing.measurements import reason_to_reject
from tests.evaluation.test_gate import damage
from tests.hub_server import Hub
from tests.support import (
    ROOT,
    chat,
    compose,
    copy_with,
    in_process,
    write_lines,
)

UPLOADED = ["README.md", "config.json", "model.safetensors", "published.json", "specflow.json"]
FILES = [*UPLOADED, "trained_prompts.bin"]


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
    (target / "README.md").write_text("---\nlicense: mit\nlicense_link: LICENSE\n---\n")
    (target / "LICENSE").write_text("The terms.")
    rows = [chat(f"SECRET {index}", category=f"SECRET{index % 2}") for index in range(20)]
    grammar = tmp_path / "reply.gbnf"
    grammar.write_text('root ::= "SECRET" [a-z]+')
    folder = tmp_path / "drafts" / "first"
    done = run(
        f"target.path={target}",
        f"data.path={write_lines(tmp_path / 'SECRET.jsonl', rows)}",
        f"generate.grammar={grammar}",
        f"+target.vllm_args.download_dir={tmp_path}/downloads",
        "+target.vllm_args.chat_template=./SECRET/t.jinja",
        "+target.vllm_args.served_model_name=SECRET",
        "+target.vllm_args.lora_modules=['sql=/srv/SECRET/lora']",
        "+target.vllm_args.compilation_config={mode:0,cache_dir:SECRET}",
        "+target.vllm_args.max_num_seqs=4",
        "+target.template_options.enable_thinking=false",
        "generate.max_new_tokens=8",
        "train.epochs=6",
        "publish.allow_slower=true",
        f"publish.path={folder}",
    ).ok()

    assert [path.name for path in folder.parent.iterdir()] == ["first"]
    assert list(files_of(folder)) == ["LICENSE", *FILES]
    for name, content in files_of(folder).items():
        for private in ("SECRET", str(tmp_path.parent), str(ROOT), "/store"):
            assert private.encode() not in content, (name, private)
    weights = done.path("convert") / "speculators/model.safetensors"
    assert files_of(folder)["model.safetensors"] == weights.read_bytes()

    card, measured = ModelCard.load(folder / "README.md"), done.metrics("evaluate")
    assert (card.data.base_model, card.data.license) == ("my-model", "mit")
    assert card.data.license_link == "LICENSE"
    assert f"{done.metrics('prepare')['train_rows']} samples" in card.text
    assert "prompts from private files, replies from the target" in card.text
    assert f"torch {measured['engine_version']}" in card.text
    assert f"acceptance length: {measured['acceptance_length']:.3f} (95%" in card.text
    (line,) = [line for line in card.text.splitlines() if "vllm serve" in line]
    commands = {".": line, str(folder): done.metrics("publish")["serve_command"]}
    for place, command in commands.items():
        assert json.loads(shlex.split(command)[4])["model"] == place
    for words in (
        "--generation-config vllm",
        """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        """--compilation-config '{"mode": 0}'""",
        "--max-num-seqs 4",
    ):
        assert words in line
    assert "`--chat-template`" in card.text and "SECRET" in commands[str(folder)]


def test_it_keeps_the_draft_that_it_replaces(publish, exported, tmp_path):
    folder = tmp_path / "out/draft"
    other = damage(exported, tmp_path / "other")
    publish(f"publish.path={folder}").ok()
    first = files_of(folder)
    for _ in range(2):  # the same draft again does not push the first one out
        publish(f"publish.path={folder}", draft=other).ok()
        assert files_of(tmp_path / "out/draft.previous") == first != files_of(folder)
    assert len(list(folder.parent.iterdir())) == 2


def test_mistakes_are_named_before_any_work(run, store, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "mine")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    elsewhere = f"publish.path={tmp_path / 'out'}"
    for overrides, words in [
        ([f"publish.path={tmp_path / 'mine'}"], "did not publish"),
        ([f"publish.path={tmp_path / 'mine/notes.txt'}"], "did not publish"),
        ([f"publish.path={tmp_path / 'mine/notes.txt/draft'}"], "nothing can be written"),
        ([f"publish.path={store / 'draft'}"], "in the store"),
        ([f"publish.path={tmp_path / 'link'}"], "is a link"),
        ([f"publish.path={tmp_path / 'loop'}"], "is a link"),
        ([f"publish.path={tmp_path / 'loop/draft'}"], "nothing can be written"),
        ([f"publish.path={tmp_path / ('x' * 250)}"], "cannot be written"),
        (["publish.path='~nobody-at-all/draft'"], "home"),
        ([elsewhere, "+target.template_options.notes=/home/me/notes"], "holds a path"),
        (["publish.repo=draft"], "OWNER/NAME"),
        (["publish.repo=org/draft"], "hf auth login"),
        ([elsewhere, "draft=ngram"], "no weights"),
        ([elsewhere, "convert.formats=[]", "engine=openvino"], "convert.formats"),
    ]:
        assert run(*overrides).refused(words).ran == []
    assert (tmp_path / "mine/notes.txt").read_text() == "mine"


def test_a_failing_stage_of_the_users_own_stops_it(debug_run, tmp_path):
    options = [f"store={debug_run.store}", f"pipeline={ROOT}/examples/own_stage/gated.yaml"]
    options += ["+extra.floor=9", f"publish.path={tmp_path / 'out'}"]
    done = in_process(tmp_path, "+experiment=debug", *options).refused()
    assert (done.statuses["package"], done.statuses["publish"]) == ("failed", "skipped")


@pytest.mark.parametrize(
    ("overrides", "collides"),
    [
        (["train.lr=1e-3,1e-2", "publish.path=out"], True),
        (["train.lr=1e-3,1e-2", "publish.path=a,b"], True),
        (["train.lr=1e-3,1e-2", "publish.repo=org/draft", "publish.path=out/${train.lr}"], True),
        (["train.lr=1e-3,1e-2", "seed=range(2)", "publish.path=out/${train.lr}"], True),
        (["publish.path=a,b,./a"], True),
        (["publish.path=a,a.previous"], True),
        (["publish.path=a,b"], False),
        (["train.lr=1e-3,1e-2", "publish.path=out/${train.lr}"], False),
        (["train.lr=1e-3,1e-2", "publish.path=out/${hydra:job.num}"], False),
        (["train.lr=1e-3,1e-2", "publish.path=${hydra:runtime.output_dir}/draft"], False),
    ],
)
def test_the_jobs_of_a_sweep_may_not_share_a_destination(overrides, collides, monkeypatch):
    register_defaults()
    monkeypatch.setattr(BeforeSaving, "sweep_folder", None)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    with hydra.initialize_config_dir(str(packaged_folder("conf")), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        config = loader.load_configuration("config", overrides, RunMode.MULTIRUN)
        with pytest.raises(SystemExit, match="winner") if collides else nullcontext():
            BeforeSaving().on_multirun_start(config)


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({"acceptance_length": 1.004, "speedup": 1.2}, "next to nothing"),
        ({"acceptance_length": 1.0, "verdict": "same"}, "next to nothing"),
        ({"grid": [{"acceptance_length": 1.01, "speedup": 1.0}] * 2}, "next to nothing"),
        ({"acceptance_length": 2, "speedup": 0.8, "speedup_range": [0.7, 0.99]}, "allow_slower"),
        ({"acceptance_length": 2, "speedup": 0.8, "speedup_range": None}, "allow_slower"),
        ({"grid": [{"acceptance_length": 2, "speedup": 0.8, "speedup_max": 0.9}]}, "allow_slower"),
        ({"acceptance_length": 2, "speedup": 0.9, "speedup_range": [0.8, 1.1]}, None),
        ({"grid": [{"acceptance_length": 2, "speedup": ratio} for ratio in (0.5, 1.5)]}, None),
        ({"acceptance_length": 2, "verdict": "same"}, None),
    ],
)
def test_only_a_slow_draft_can_be_let_through(metrics, words):
    reason = reason_to_reject("stage", metrics, allow_slower=False)
    assert words in reason if words else reason is None
    assert bool(reason_to_reject("stage", metrics, True)) == (words == "next to nothing")


def test_a_draft_that_accepts_nothing_leaves_the_one_in_service(run, publish, exported, tmp_path):
    folder = tmp_path / "live"
    publish(f"publish.path={folder}").ok()
    before = files_of(folder)
    head = load_file(exported / "model.safetensors")["lm_head.weight"]
    broken = copy_with(exported, tmp_path / "broken", tensors={"lm_head.weight": -head})
    (broken / "specflow.json").unlink()  # so nothing predicts that it should accept
    options = ["pipeline=evaluate", f"draft.path={broken}", "eval.repeats=1", "eval.max_prompts=4"]
    options += ["eval.max_new_tokens=12", "publish.allow_slower=true", f"publish.path={folder}"]
    for status in ("ran", "cached"):
        done = run(*options).refused("next to nothing")
        assert (done.statuses["evaluate"], done.results["rejected"]) == (status, True)
    assert files_of(folder) == before


@pytest.mark.parametrize(
    ("overrides", "stages"),
    [
        (["pipeline=compare", "compare.engines=[torch,openvino]"], {"torch", "openvino"}),
        (
            ["pipeline=benchmark", "eval.prompts=bench.jsonl", "compare.published={draft}"],
            {"evaluate"},
        ),
        (["pipeline=tune"], {"tune"}),
        (["eval.url=http://127.0.0.1:1"], set()),
    ],
)
def test_only_measurements_of_this_draft_count(overrides, stages, exported):
    overrides = [override.format(draft=exported) for override in overrides]
    config, pipelines = compose("+experiment=debug", *overrides), packaged_folder("pipelines")
    graph = build_graph(read_pipeline(pipelines / f"{config.pipeline}.yaml", pipelines), config)
    stage = with_publish_stage(graph, Publishing(path="out"))["publish"].stage
    assert {name.removeprefix("evaluate_") for name in stage.measurements} == stages


def test_damage_deep_in_a_huge_artifact_is_not_published(publish, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MAX_FOLDER_BYTES", 1000)
    weights = publish().ok().path("convert") / "speculators/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-7] + b"damaged")
    publish(f"publish.path={tmp_path / 'out'}").refused("model.safetensors")
    assert not (tmp_path / "out").exists()


def test_an_upload_touches_only_what_specflow_published(publish, exported, tmp_path, monkeypatch):
    def upload(repo, *more):
        return publish(f"publish.repo={repo}", "publish.base_model=org/target", *more)

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        # The client derives both from HF_ENDPOINT when it is imported.
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        upload("org/draft", f"publish.path={tmp_path / 'out'}").ok()
        assert hub.private == {"org/draft"}
        assert sum("/commit/" in path for path in hub.requests) == 1
        files = hub.sets["org/draft"]["main"]
        assert (sorted(files), list(files_of(tmp_path / "out"))) == (UPLOADED, FILES)
        assert files["model.safetensors"] == (exported / "model.safetensors").read_bytes()
        assert b"vllm serve org/target --speculative-config" in files["README.md"]
        assert b'"model": "org/draft"' in files["README.md"]
        listed = json.loads(files["published.json"])["sha256"]
        assert sorted([*listed, "published.json"]) == UPLOADED

        for name, content, words in [
            ("org/public", {}, "publish.private=false"),
            ("org/llm", {"config.json": b"mine"}, "config.json, which specflow did not publish"),
            ("org/added", files | {"notes/a.txt": b"mine"}, "notes/a.txt"),
            ("org/card", files | {"README.md": b"mine"}, "README.md has changed"),
            ("org/weights", files | {"model.safetensors": b"mine"}, "safetensors has changed"),
            ("org/read-only", files, "may write"),
        ]:
            hub.sets[name] = {"main": dict(content)}
            hub.private |= {name} - {"org/public"}
            hub.read_only = {"org/read-only"}
            done = upload(name).refused(words)
            assert set(done.statuses.values()) == {"skipped"}
            assert hub.sets[name]["main"] == content

        files |= {".gitattributes": b"", "dropped.json": b"{}"}
        files["published.json"] = file_list(listed | {"dropped.json": sha256(b"{}").hexdigest()})
        upload("org/draft").ok()
        assert sorted(files) == [".gitattributes", *UPLOADED]
        hub.shutdown()
