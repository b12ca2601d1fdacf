"""`pipeline=refresh`: on new traffic, and for a target that was fine-tuned."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specflow.drafts.vocabulary import head_rows_for, refreshed_vocabulary
from specflow.formats.checkpoint import target_ids
from specflow.stages import Gate
from tests.publishing.test_targets import card_command
from tests.support import chat, copy_with, in_process, read_lines, write_lines
from tests.target.test_adapters import make_adapter


def test_frequent_newcomers_replace_the_highest_unused_tokens():
    vocabulary = torch.tensor([0, 1, 4, 6, 8, 9])
    counts = torch.tensor([5, 0, 2, 1, 0, 7, 0, 3, 1, 0])

    def refreshed(most_changes):
        return refreshed_vocabulary(vocabulary, counts, most_changes, protected=[9]).tolist()

    assert refreshed(0) == vocabulary.tolist()
    assert refreshed(2) == [0, 1, 5, 7, 8, 9]
    assert refreshed(6) == [0, 2, 5, 7, 8, 9]  # token 3 was seen only once


@pytest.mark.parametrize("width", [8, 5])
def test_new_head_rows_follow_a_head_that_has_drifted(width):
    torch.manual_seed(0)
    target_head, drift = torch.randn(100, 8), torch.randn(8, width)
    known, new = torch.arange(80), torch.arange(80, 100)
    rows = head_rows_for(new, target_head[known] @ drift, known, target_head)
    torch.testing.assert_close(rows, target_head[new] @ drift, atol=0.01, rtol=0)
    assert head_rows_for(new, target_head[known], known, target_head).equal(target_head[new])


def test_the_rate_falls_with_what_the_draft_has_seen(run, debug_run, tmp_path):
    def rate(draft):
        done = run(f"draft.path={draft}", "train.lr=auto", "train.max_steps=1", "until=train")
        return done.ok().metrics("train")["lr"]

    exported = debug_run.path("convert") / "speculators"
    seen_before = debug_run.metrics("train")["tokens_seen"]
    assert rate(exported) == pytest.approx(8e-3 * (1024 / (1024 + seen_before)) ** 0.5)
    foreign = shutil.copytree(exported, tmp_path / "foreign")
    (foreign / "specflow.json").unlink()
    assert rate(foreign) == pytest.approx(8e-3 / 20)


def head_by_token(folder):
    weights = load_file(folder / "model.safetensors")
    return dict(zip(target_ids(weights["d2t"]).tolist(), weights["lm_head.weight"], strict=True))


def test_a_refresh_takes_in_new_tokens_and_earlier_rows(run, tmp_path):
    def rows(text):
        return [chat(f"Say it, number {index}.", text) for index in range(40)]

    # The two logs overlap: the earlier one has all the new prompts too.
    others = [chat(f"Earlier {index}.", "abc abc abc") for index in range(120)]
    earlier = write_lines(tmp_path / "earlier.jsonl", rows("abc abc abc") + others)
    new = write_lines(tmp_path / "new.jsonl", rows("XYZ XYZ XYZ"))
    small = ["generate.replies=data", "generate.max_new_tokens=8", "train.max_steps=1"]
    first = run(*small, f"data.path={earlier}", "draft.vocab_size=40", "until=train").ok()
    old = first.path("train") / "draft"
    done = run(
        *small,
        "pipeline=refresh",
        f"draft.path={old}",
        f"data.path={new}",
        f"refresh.earlier={earlier}",
        "refresh.earlier_share=0.9",
        "train.lr=1e-9",
    ).refused("inconclusive")

    before, after = head_by_token(old), head_by_token(done.path("train") / "draft")
    assert len(after) == len(before)
    assert len(after.keys() - before.keys()) == done.metrics("train")["replaced_tokens"] == 3
    assert all(after[token].equal(before[token]) for token in before.keys() & after.keys())

    def prompts(stage, split):
        rows = read_lines(done.path(stage) / f"{split}.jsonl")
        return [row["messages"][0]["content"] for row in rows]

    assert prompts("mix", "held_out") == prompts("prepare", "held_out")
    assert not set(prompts("prepare_earlier", "train")) & set(prompts("mix", "held_out"))
    assert not set(prompts("prepare_earlier", "held_out")) & set(prompts("mix", "train"))
    assert not set(prompts("mix", "train")) & set(prompts("mix", "held_out"))
    assert any(prompt.startswith("Earlier") for prompt in prompts("mix", "train"))
    assert done.metrics("gate")["prompts"] == len(prompts("prepare", "held_out")) == 6  # are new
    assert (
        done.metrics("forgetting")["prompts"] == len(prompts("prepare_earlier", "held_out")) == 12
    )


def fully_fine_tuned(base, folder):
    torch.manual_seed(0)
    weights = load_file(Path(base) / "model.safetensors")
    moved = {name: w + 0.2 * w.std() * torch.randn_like(w) for name, w in weights.items()}
    return copy_with(base, folder, tensors=moved)


@pytest.mark.parametrize("kind", ["full", pytest.param("lora", marks=pytest.mark.full)])
def test_a_published_draft_is_refreshed_for_a_fine_tuned_target(
    run, debug_run, tiny, tmp_path, kind
):
    published, target = tmp_path / "published", tmp_path / "fine-tuned"
    exported = debug_run.path("convert") / "speculators"
    run("pipeline=convert", f"draft.path={exported}", f"publish.path={published}").ok()
    shutil.rmtree(tmp_path / "store")
    if kind == "full":
        fully_fine_tuned(tiny.path, target)
    else:
        make_adapter(tiny.path, target, target_modules=["q_proj", "v_proj", "down_proj"])

    options = ["pipeline=refresh", f"draft.path={published}", f"target.path={target}"]
    done = in_process(tmp_path, "+experiment=debug", *options, f"publish.path={published}").ok()
    assert done.metrics("gate")["verdict"] == "better"
    assert done.metrics("gate")["acceptance_length"] == pytest.approx(
        done.metrics("train")["acceptance_length"]
    )
    assert (tmp_path / "published.previous/config.json").exists()
    for file in filter(Path.is_file, published.rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    if kind == "lora":  # whose merged model is published too
        assert (published / card_command(published)[2]).samefile(published / "target")
    else:
        assert card_command(published)[2] == "fine-tuned"
        assert "embedding differs by 20%" in done.results["warnings"][0]
        embedding = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
        assert load_file(published / "model.safetensors")["embed_tokens.weight"].equal(embedding)


def test_the_retry_of_a_refresh_in_place_changes_nothing(run, debug_run, tmp_path):
    live = tmp_path / "live"
    exported = debug_run.path("convert") / "speculators"
    run("pipeline=convert", f"draft.path={exported}", f"publish.path={live}").ok()
    options = ["pipeline=refresh", f"draft.path={live}", f"publish.path={live}"]
    options += ["train.max_steps=1", "train.lr=1e-5"]
    run(*options).ok()
    before = {file: file.read_bytes() for file in tmp_path.glob("live*/model.safetensors")}
    run(*options).refused("already been refreshed on these rows")
    assert {file: file.read_bytes() for file in before} == before and len(before) == 2


@pytest.mark.parametrize(("interval", "stops"), [([-0.3, -0.11], True), ([-0.3, -0.09], False)])
def test_only_a_clear_loss_on_the_earlier_data_stops_a_refresh(interval, stops):
    forgetting = Gate.model_construct(on_earlier_data=True)
    lengths = {"acceptance_length": 1.8, "baseline_acceptance_length": 2.0}
    assert bool(forgetting.rejection(lengths | {"interval": interval, "verdict": "worse"})) == stops
