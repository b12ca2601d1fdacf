import json
import shutil
import subprocess
import sys

import pytest

import specflow
from tests.support import ROOT, read_lines, sample_of, steps_of


def test_lookup_needs_no_training(run):
    done = run("draft=ngram", "draft.min_size=1", "eval.max_new_tokens=60").ok()
    assert done.ran == ["evaluate"]
    assert [done.statuses[name] for name in ("generate", "train", "convert")] == ["skipped"] * 3
    metrics = done.metrics("evaluate")
    assert metrics["acceptance_length"] > 1.1 and metrics["identical_outputs"] == 1
    assert '"method": "ngram"' in metrics["serve_command"]
    assert run("draft=ngram", "draft.min_size=2", "eval.max_new_tokens=60").ran == ["evaluate"]
    run("draft=ngram", "until=train").refused("nothing to train")


def test_a_baseline_is_measured_on_the_replies_that_a_trained_draft_would_be(run):
    metrics = run("draft=ngram").ok().metrics("evaluate")
    assert (metrics["max_new_tokens"], metrics["constrained_prompts"]) == (24, 0)
    overrides = ["generate.held_out_tokens=9", "generate.grammar={type:object}"]
    metrics = run("draft=ngram", *overrides).ok().metrics("evaluate")
    assert (metrics["max_new_tokens"], metrics["constrained_prompts"]) == (9, 12)


@pytest.mark.parametrize("draft", sample_of(["ngram", "model"], in_full=["model"]))
def test_untrained_drafts_accept_the_same_in_vllm(run, tiny, tmp_path, draft):
    from transformers import AutoModelForCausalLM

    options = [f"draft={draft}", "eval.max_new_tokens=60", "eval.concurrency=12", "eval.repeats=1"]
    if draft == "model":
        folder = shutil.copytree(tiny.path, tmp_path / "draft")
        AutoModelForCausalLM.from_pretrained(tiny.path, num_hidden_layers=6).save_pretrained(folder)
        options.append(f"draft.path={folder}")
    built_in, served = (run(*options, f"engine={engine}").ok() for engine in ("torch", "vllm"))
    assert served.metrics("evaluate")["identical_outputs"] == 1
    assert served.metrics("evaluate")["acceptance_length"] > 1.1
    assert steps_of(served) == steps_of(built_in)


def test_a_smaller_model_drafts_if_its_tokenizer_fits(run, smaller, tmp_path):
    options = ["draft=model", "eval.max_new_tokens=20"]
    done = run(*options, f"draft.path={smaller}").ok()
    assert done.metrics("evaluate")["acceptance_length"] > 1.3
    run(*options).refused("draft.path")
    run(*options, f"draft.path={smaller}", "engine=vllm").refused("288", "engine=torch")
    other = shutil.copytree(smaller, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    run(*options, f"draft.path={other}").refused("different tokenizers", "'a'")


@pytest.mark.parametrize("option", ["tree_width=2", "min_lead=2", "lookup=2"])
def test_vllm_refuses_what_only_the_built_in_decoder_has(run, option):
    assert run("engine=vllm", f"eval.{option}").refused(option[:-2], "engine=torch").ran == []


@pytest.mark.parametrize("name", ["Mamba2", "Jamba", "Qwen3Next", "RecurrentGemma", "FalconH1"])
def test_recurrent_targets_are_refused_by_name(tmp_path, name):
    import transformers

    getattr(transformers, f"{name}Config")().save_pretrained(tmp_path)
    with pytest.raises(specflow.UserError, match="cannot roll back"):
        specflow.load(tmp_path, "ngram")


def test_the_api_equals_evaluate(debug_run, smaller):
    row = read_lines(debug_run.path("evaluate") / "outputs.jsonl")[0]
    model = specflow.load(draft=debug_run.path("convert") / "speculators")
    done = model.generate(row["messages"][:-1], max_new_tokens=24)
    assert (done.tokens, done.text) == (row["tokens"], row["messages"][-1]["content"])
    assert done.acceptance_length == 1 + sum(row["accepted"]) / len(row["accepted"]) > 1
    for draft in (None, "ngram", smaller):
        other = specflow.load("builtin:tiny", draft, tree_width=2)
        assert other.generate(row["messages"][0]["content"], max_new_tokens=24).text == done.text


def test_streams_are_independent_and_keep_characters_whole(debug_run):
    model = specflow.load(draft=debug_run.path("convert") / "speculators")
    options = [{"grammar": {"const": "größe €"}}, {"max_new_tokens": 30, "temperature": 1.0}]
    streams = [model.stream("Hello", **kwargs) for kwargs in options]
    firsts = [next(stream) for stream in streams]
    for stream, first, kwargs in zip(streams, firsts, options, strict=True):
        pieces = [first, *stream]
        assert "".join(piece.text for piece in pieces) == model.generate("Hello", **kwargs).text
        assert {piece.drafted for piece in pieces} == {False, True}
    assert json.loads(streams[0].completion.text) == "größe €"
    with pytest.raises(specflow.UserError, match="top_p"):
        model.stream("Hello", top_p=2)


def test_the_manuals_example_runs(capsys):
    exec((ROOT / "docs/decoder.md").read_text().split("```python")[1].split("```")[0])
    assert capsys.readouterr().out.endswith(('"yes"', '"no"'))


def test_the_stream_command_colours_accepted_tokens(debug_run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    draft = debug_run.path("convert") / "speculators"
    command = [sys.executable, "-m", "specflow", "stream", "--draft", draft, "[bold]Hi"]
    done = subprocess.run([*command, "--max-new-tokens=20"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\x1b[32m" in done.stdout
    assert "20 tokens" in done.stderr and "tokens/s, acceptance length" in done.stderr
    done = subprocess.run([*command, "--grammar=none.gbnf"], capture_output=True, text=True)
    assert done.returncode == 1 and "not a file" in done.stderr and "Traceback" not in done.stderr
