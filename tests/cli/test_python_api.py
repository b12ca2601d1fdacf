"""`specflow.run` and `specflow.read_run`, as a script or a notebook uses them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

import specflow
from specflow.base import revisions


@pytest.fixture
def overrides(debug_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["+experiment=debug", f"store={debug_run.store}", "logger=csv"]


def test_several_runs_in_one_process(overrides, debug_run, tmp_path):
    first = specflow.run(overrides)
    assert first.status == "ok"
    assert first.folder.parent == tmp_path / "outputs" / "runs"
    assert first.stages["train"].metrics == debug_run.metrics("train")
    with pytest.raises(specflow.UserError, match="layer_ids"):
        specflow.run([*overrides, "draft.layer_ids=[99]"])

    async def in_a_notebooks_cell():  # which runs within an event loop
        return specflow.run([*overrides, "eval.num_draft_tokens=1", "eval.repeats=1"])

    second = asyncio.run(in_a_notebooks_cell())
    assert second.stages["evaluate"].status == "ran"
    assert 1 < second.stages["evaluate"].metrics["acceptance_length"] <= 2
    assert [specflow.read_run(str(run.folder)) for run in (first, second)] == [first, second]
    assert (second.folder / ".hydra" / "overrides.yaml").is_file()
    assert specflow.read_run(debug_run.folder).stages["train"].key == first.stages["train"].key


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("trian.lr=1", "Did you mean 'train.lr'"),
        ("train.lr=fast", "train.lr"),
        ("draft=eagle", "Did you mean 'eagle3'"),
        ("train.lr=1,2", "Ambiguous"),
        ("hydra.mode=MULTIRUN", "one job"),
        ("+extra.api_key=abcdef", "secret"),
        ("data.path=missing.jsonl", "missing.jsonl"),
    ],
)
def test_a_mistake_is_an_exception(overrides, mistake, words, tmp_path):
    with pytest.raises(specflow.UserError, match=words):
        specflow.run([*overrides, mistake])
    assert not any("abcdef" in file.read_text() for file in tmp_path.rglob("*.yaml"))


def test_what_is_no_list_or_no_run_is_refused(tmp_path):
    with pytest.raises(specflow.UserError, match="list of strings"):
        specflow.run("+experiment=debug")
    with pytest.raises(specflow.UserError, match=r"results\.json"):
        specflow.read_run(tmp_path)


def test_it_runs_in_a_thread_and_within_the_users_own_hydra(overrides, tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with (
        hydra.initialize_config_dir(str(tmp_path), version_base="1.3"),
        ThreadPoolExecutor() as pool,
    ):
        assert pool.submit(specflow.run, overrides).result().status == "ok"
        assert hydra.compose("mine").answer == 42
    assert not GlobalHydra.instance().is_initialized()


def test_each_run_asks_the_hub_afresh(overrides):
    assert revisions.hub_error("org/name", None, "model")  # the tests are offline
    specflow.run(overrides)
    assert revisions._ask_hub.cache_info().currsize == 0
