"""No result may change under the same key.

`UNKEYED` lists each setting that a stage is given and leaves out of its key. One test changes them,
and compares the results. Another finds them from the settings' classes, so a new one is noticed.
"""

import shutil
from contextlib import suppress
from typing import Literal, get_args, get_origin
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from specflow.base.errors import UserError
from specflow.base.settings import Settings, parse
from specflow.cli.config import Config
from specflow.cli.job import _resolve
from specflow.generation.config import Generation
from tests.flow.planning import plan_of
from tests.support import STAGES, compose, in_process, questions, read_lines, write_lines

# Replies are sampled, so that anything which reaches a seed shows.
BASE = ["generate.temperature=1", "generate.max_new_tokens=8", "train.epochs=2", "logger=csv"]
RESULT_METRICS = ("rows", "skipped_rows", "samples", "tokens", "steps", "acceptance_length")

# Changes that are made together, after the last stage that is given them and keeps its key.
UNKEYED = [
    ("prepare", "generate.replies=data generate.max_turns=1 generate.backend=vllm"),
    (
        "prepare",
        "generate.max_new_tokens=4 generate.held_out_tokens=5 generate.temperature=0.5 "
        "generate.top_k=2 generate.top_p=0.5 generate.grammar={type:object} generate.mode=online "
        "generate.storage=fp8 generate.shard_rows=7",
    ),
    (
        "generate",
        "draft.vocab_size=64 draft.num_layers=2 draft.intermediate_size=32 draft.sliding_window=8 "
        "draft.scale_inputs=false draft.init_from_target=false draft.norm_before_residual=true "
        "draft.fc_norm=true draft.norm_output=true draft.ttt_steps=5 draft.step_decay=0.5 "
        "draft.depth_share=0.5",
    ),
    ("generate", "draft.norm_before_fc=true draft.copy_range=5000"),
    ("evaluate", "draft.trained_vocab_size=64"),  # as the debug experiment sets `vocab_size`
    (
        "evaluate",
        "data.path={moved}/rows.jsonl data.config=other data.split=other data.revision=other "
        "data.streaming=false data.own_prompts=60 data.own_documents=0.5 data.max_skipped=0.5 "
        "data.image_folder=other data.own_images=0.5 data.own_openings=[Why]",
    ),
    (
        "train",
        "target.path={moved}/target target.vllm_args={max_num_seqs:7} "
        "trainer.strategy=ddp trainer.accelerator=cpu "
        "trainer.devices=1 trainer.accumulate=2 trainer.compile=false trainer.checkpoint_steps=1 "
        "trainer.checkpoint_minutes=0.5 trainer.log_every=3 trainer.validate_minutes=9",
    ),
    (
        "convert",
        "target.device_map=cpu convert.openvino_weights=int8 engine.args={other:1}",
    ),
    (
        "evaluate",
        "target.device=cpu target.trust_remote_code=true eval.prompts_model=other "
        "target.adapter_revision=other target.openvino_path=other draft.revision=other "
        "generate.batch_size=3 generate.cache_gb=0.5 generate.devices=1 generate.online_devices=1 "
        "generate.timeout=99 generate.server.model=other generate.server.api_key_env=OTHER "
        "generate.server.concurrency=2 generate.server.retries=1 generate.server.timeout=99",
    ),
]
# For the settings whose type does not tell which values are valid.
OTHER_VALUES = {
    "data.encoding": "cp1252",
    "convert.formats": "[sglang]",
    "data.columns": "{messages:chat}",
    "data.format": "sharegpt",
    "data.path": "{moved}/rows.jsonl",
    "data.since": "2026-01-01",
    "data.until": "2026-01-01",
    "draft.copy_range": 5000,
    "eval.min_lead": 2,
    "eval.prompts": "{moved}/rows.jsonl",
    "generate.server.api_key_env": "OTHER",
    "target.path": "{moved}/target",
    "train.loss": "ce",
}
# These need a model, a server or a suite. Their own tests check their keys.
NOT_TRIED = ["draft.path", "eval.suite", "generate.server.url", "target.adapter"]
NOT_TRIED += ["target.default_options"]  # which needs template options
OTHER_PIPELINES = ("plan.", "tune.", "gate.", "refresh.", "publish.", "compare.", "maintain.")


def leaves(settings, prefix=""):
    """Each setting in a group, as its dotted name, its type and its value."""
    for name, value in settings:
        if isinstance(value, Settings):
            yield from leaves(value, f"{prefix}{name}.")
        elif prefix or name == "seed":  # the others say what to run, and where
            yield f"{prefix}{name}", type(settings).model_fields[name].annotation, value


def values_of(annotation, value):
    """Values that a type may allow. Those that the settings refuse are dropped later."""
    origin = get_origin(annotation) or annotation
    if origin is Literal:
        return list(get_args(annotation))
    if origin is bool:
        return [True, False]
    if origin is int:
        return [value + 1, value // 2] if type(value) is int else [1, 2]
    if origin is float:
        return [value / 2] if value else [0.5]
    if origin is str:
        return ["other"]
    if origin is list:
        return [f"[{item}]" for item in values_of(get_args(annotation)[0], None)]
    if origin is dict:
        return ["{other:1}"]
    return [other for part in get_args(annotation) for other in values_of(part, value)]


def changes_by_setting():
    config = parse(Config, _resolve(compose("+experiment=debug", *BASE)))
    changes = {}
    for name, annotation, value in leaves(config):
        others = [OTHER_VALUES[name]] if name in OTHER_VALUES else values_of(annotation, value)
        if name not in NOT_TRIED and not name.startswith(OTHER_PIPELINES):
            changes[name] = [f"{name}={other}" for other in others if other != value]
    return changes


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    """It has the data, and in `moved` the same data and target under other paths."""
    folder = tmp_path_factory.mktemp("settings")
    shutil.copytree(tiny.path, folder / "moved/target")
    for parent in (folder, folder / "moved"):
        write_lines(parent / "rows.jsonl", questions(30))
    return folder


def overrides_for(folder, *changes):
    filled = [change.replace("{moved}", str(folder / "moved")) for change in changes]
    return [*BASE, f"data.path={folder / 'rows.jsonl'}", *(f"++{change}" for change in filled)]


@pytest.fixture(scope="module")
def base(folder):
    return in_process(folder, "+experiment=debug", *overrides_for(folder)).ok()


def assert_same_result(run, other, stage):
    for name in RESULT_METRICS:
        assert other.metrics(stage).get(name) == pytest.approx(run.metrics(stage).get(name)), name
    for path in run.path(stage).rglob("*"):
        other_path = other.path(stage) / path.relative_to(run.path(stage))
        if path.suffix == ".safetensors" and "checkpoints" not in path.parts:
            # Another batch size or device rounds differently.
            torch.testing.assert_close(load_file(other_path), load_file(path), atol=2e-3, rtol=1e-2)
        elif stage == "prepare" and path.suffix == ".jsonl":
            rows, other_rows = read_lines(path), read_lines(other_path)
            assert [row["messages"] for row in other_rows] == [row["messages"] for row in rows]


def assert_same_keys_and_results(base, folder, tmp_path, last_stage, changes):
    overrides = overrides_for(folder, *changes)
    other = in_process(tmp_path, "+experiment=debug", *overrides, f"until={last_stage}").ok()
    assert other.ran == STAGES[: STAGES.index(last_stage) + 1]
    for stage in other.ran:
        assert other.results["stages"][stage]["key"] == base.results["stages"][stage]["key"], stage
        assert_same_result(base, other, stage)


@pytest.mark.pipeline
@pytest.mark.parametrize(("last_stage", "changes"), UNKEYED, ids=[stage for stage, _ in UNKEYED])
def test_unkeyed_settings_change_no_result(base, folder, tmp_path, last_stage, changes):
    assert_same_keys_and_results(base, folder, tmp_path, last_stage, changes.split())


@pytest.mark.pipeline
def test_a_setting_that_is_wrongly_unkeyed_is_caught(folder, tmp_path):
    with mock.patch.object(Generation, "unkeyed", Generation.unkeyed | {"max_new_tokens"}):
        base = in_process(tmp_path, "+experiment=debug", *overrides_for(folder), "until=generate")
        with pytest.raises(AssertionError, match="tokens"):
            changes = ["generate.max_new_tokens=4"]
            assert_same_keys_and_results(base.ok(), folder, tmp_path / "other", "generate", changes)


def first_valid_plan(folder, name, changes):
    for change in changes:
        with suppress(UserError):
            return plan_of(folder, *overrides_for(folder, change))
    raise AssertionError(f"None of {changes} is valid. Add {name} to OTHER_VALUES.")


@pytest.mark.full
def test_every_unkeyed_setting_is_listed(folder):
    before, found = plan_of(folder, *overrides_for(folder)), {}
    for name, changes in changes_by_setting().items():
        after = first_valid_plan(folder, name, changes)
        for stage in STAGES:
            new, old = after[stage], before[stage]
            if new.artifact and new.artifact.key == old.artifact.key and new.stage != old.stage:
                found[name] = stage
    listed = {
        change.partition("=")[0]: stage for stage, changes in UNKEYED for change in changes.split()
    }
    assert found == listed
