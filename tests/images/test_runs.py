"""Whole runs on rows with images, from the rows to vLLM."""

import pytest
import torch
from safetensors.torch import load_file

from tests.images import targets
from tests.support import cli, in_process

BOTH_GROUPS = {"prompts with images", "prompts without images"}


def overrides_for(family, folder):
    target = getattr(targets, family)(folder / family)
    rows = targets.write_rows(folder / "rows.jsonl", 120)
    return [
        *("+experiment=debug", "logger=csv", f"store={folder / 'store'}", "eval.repeats=1"),
        *(f"target.path={target}", f"data.path={rows}", "eval.concurrency=12"),
    ]


def assert_served_as_predicted(run, floor=1.5):
    metrics = run.metrics("evaluate")
    assert metrics["comparable"]
    assert metrics["acceptance_length"] == pytest.approx(metrics["predicted_acceptance_length"])
    assert metrics["identical_outputs"] == 1
    assert metrics["acceptance_by_images"].keys() == BOTH_GROUPS
    assert metrics["acceptance_by_images"]["prompts with images"]["acceptance_length"] > floor


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Its overrides, and its run in the built-in decoder."""
    folder = tmp_path_factory.mktemp("llava")
    overrides = overrides_for("llava", folder)
    return overrides, in_process(folder, *overrides).ok()


@pytest.mark.pipeline
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_a_draft_is_served_in_vllm_as_predicted(family, tmp_path):
    overrides = overrides_for(family, tmp_path)
    run = cli(tmp_path, *overrides, "engine=vllm", env=targets.TORCHVISION_ENV).ok()
    assert run.metrics("prepare")["image_rows"] == 96
    assert_served_as_predicted(run)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_vllm_gives_the_same_replies_and_states_and_serves_a_block_draft(family, tmp_path):
    """Layer 2 has Qwen3-VL's DeepStack features."""
    overrides = [*overrides_for(family, tmp_path), "draft=dflash", "draft.layer_ids=[2,5,7]"]
    runs = [
        cli(tmp_path, *overrides, *more, env=targets.TORCHVISION_ENV).ok()
        for more in (["engine=torch"], ["engine=vllm", "generate.backend=vllm"])
    ]
    files = sorted(runs[0].path("generate").glob("*/*.safetensors"))
    assert {file.parent.name for file in files} == {"tokens", "states"}
    for file in files:
        from_vllm = load_file(runs[1].path("generate") / file.parent.name / file.name)
        torch.testing.assert_close(from_vllm, load_file(file), atol=1e-3, rtol=1e-3)
    for run in runs:
        assert_served_as_predicted(run, floor=1.1)


@pytest.mark.pipeline
def test_the_built_in_decoder_serves_as_predicted(llava):
    assert_served_as_predicted(llava[1])


@pytest.mark.pipeline
@pytest.mark.parametrize(
    "mode",
    [
        ["generate.mode=online"],
        pytest.param(["generate.mode=hybrid"], marks=pytest.mark.full),
        pytest.param(["generate.mode=hybrid", "generate.backend=vllm"], marks=pytest.mark.full),
    ],
    ids=" ".join,
)
def test_every_mode_trains_on_the_same_states(llava, mode, tmp_path):
    overrides, stored = llava
    if mode == ["generate.mode=online"]:
        run = in_process(tmp_path, *overrides, *mode, "until=train").ok()
    else:
        run = cli(tmp_path, *overrides, *mode, "until=train", env=targets.TORCHVISION_ENV).ok()
    assert run.curve("train/loss")[:3] == pytest.approx(stored.curve("train/loss")[:3], rel=1e-3)


@pytest.mark.pipeline
def test_a_refresh_is_gated_apart_on_prompts_with_images(llava, tmp_path):
    overrides, trained = llava
    rows = targets.write_rows(tmp_path / "new.jsonl", 360)
    refresh = ["pipeline=refresh", f"draft.path={trained.path('convert') / 'speculators'}"]
    refresh += [f"data.path={rows}", "data.held_out=40", f"publish.path={tmp_path / 'draft'}"]
    refresh += [f"refresh.earlier={trained.store.parent / 'rows.jsonl'}", "until=gate"]
    runs = [
        in_process(tmp_path, *overrides, *refresh, f"gate.by={by}")
        for by in ("prediction", "engine")
    ]
    assert runs[0].metrics("mix")["image_rows"] > runs[0].metrics("prepare")["image_rows"]
    gates = [run.metrics("gate") for run in runs]
    assert gates[0]["by_category"].keys() >= BOTH_GROUPS
    for name in ("acceptance_length", "baseline_acceptance_length"):
        assert gates[0][name] == pytest.approx(gates[1][name])


@pytest.mark.pipeline
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("engine=openvino", "engine=openvino takes no images"),
        ("convert.formats=[sglang]", "training on images"),
        ("generate.server.url=http://127.0.0.1:9", "cannot hold an image"),
        ("engine=vllm +target.vllm_args.mm_processor_kwargs.do_resize=false", "image_options"),
    ],
)
def test_what_would_not_see_the_images_is_refused_before_any_stage(
    llava, override, words, tmp_path
):
    store = tmp_path / "other"
    in_process(tmp_path, *llava[0], *override.split(), f"store={store}").refused(words)
    assert not list(store.glob("prepare/*"))
