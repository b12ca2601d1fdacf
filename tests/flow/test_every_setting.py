"""Change each setting of the debug experiment in turn: no result may change under the same key.

The settings and their other values come from the settings' classes, so a new one is covered.
"""

import random
import shutil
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
from tests.support import compose, in_process, questions, read_lines, write_lines

# Replies are sampled, so that anything which reaches a seed shows.
BASE = ["generate.temperature=1", "generate.max_new_tokens=8", "train.epochs=2", "logger=csv"]
RESULT_METRICS = ("rows", "skipped_rows", "samples", "tokens", "steps", "acceptance_length")


def leaves(settings, prefix=""):
    """Each setting in a group, as its dotted name, its type and its value."""
    for name, value in settings:
        if isinstance(value, Settings):
            yield from leaves(value, f"{prefix}{name}.")
        elif prefix or name == "seed":  # the others say what to run, and where
            yield f"{prefix}{name}", type(settings).model_fields[name].annotation, value


def values_of(annotation, value, rng):
    """Values that a type may allow. Those that the settings refuse are dropped later."""
    origin = get_origin(annotation) or annotation
    if origin is Literal:
        return list(get_args(annotation))
    if origin is bool:
        return [True, False]
    if origin is int:
        return [value + rng.randint(1, 3), value // 2] if type(value) is int else [1, 2]
    if origin is float:
        return [value * rng.uniform(0.3, 0.9), 0.5] if value else [0.5]
    if origin is str:
        return ["other"]
    if origin is list:
        return [f"[{item}]" for item in values_of(get_args(annotation)[0], None, rng)]
    if origin is dict:
        return ["{other:1}"]
    return [other for part in get_args(annotation) for other in values_of(part, value, rng)]


def all_changes():
    config = parse(Config, _resolve(compose("+experiment=debug", *BASE)))
    rng = random.Random(0)
    return {
        name: [f"++{name}={other}" for other in values_of(annotation, value, rng) if other != value]
        for name, annotation, value in leaves(config)
    }


CHANGES = all_changes()


@pytest.fixture(scope="module")
def base(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("settings")
    options = [*BASE, f"data.path={write_lines(folder / 'rows.jsonl', questions(30))}"]
    # A path has no other value that works, but the same files may lie elsewhere.
    moved = {
        "data.path": shutil.copy(folder / "rows.jsonl", folder / "moved.jsonl"),
        "target.path": shutil.copytree(tiny.path, folder / "moved"),
    }
    return options, moved, in_process(folder, "+experiment=debug", *options).ok()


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


def check_change(base, folder, change):
    """Compute again each stage that sees the change and keeps its key, and compare the results."""
    options, _, run = base
    before = plan_of(folder, *options)
    try:
        after = plan_of(folder, *options, change)
    except UserError:
        return
    same_key = [
        name
        for name, step in after.items()
        if step.artifact and step.artifact.key == before[name].artifact.key
    ]
    exposed = [name for name in same_key if after[name].stage != before[name].stage]
    if not exposed:
        return
    other = in_process(folder, "+experiment=debug", *options, change, f"until={exposed[-1]}")
    for name in other.ran:  # a change that this machine refuses gives no result
        if name in same_key:
            assert_same_result(run, other, name)


def check_setting(base, tmp_path, name):
    moved = base[1]
    changes = [f"{name}={moved[name]}"] if name in moved else CHANGES[name]
    assert changes, f"values_of knows no other value for {name}"
    for number, change in enumerate(changes):
        check_change(base, tmp_path / str(number), change)


SAMPLE = random.Random(0).sample(sorted(CHANGES), 6)


@pytest.mark.pipeline
@pytest.mark.parametrize(
    "name",
    [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.full) for name in CHANGES],
)
def test_a_result_changes_only_with_its_key(base, tmp_path, name):
    check_setting(base, tmp_path, name)


@pytest.mark.pipeline
def test_a_setting_that_is_wrongly_unkeyed_is_caught(base, tmp_path):
    unkeyed = Generation.unkeyed | {"max_new_tokens"}
    with (
        mock.patch.object(Generation, "unkeyed", unkeyed),
        pytest.raises(AssertionError, match="tokens"),
    ):
        check_change(base, tmp_path, "generate.max_new_tokens=4")
