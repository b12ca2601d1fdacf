"""`eval.suite`: reading a copy, the authors' settings, the mean, and that a suite only judges."""

import json
import random
import shutil
import threading
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest

from specflow.base.errors import UserError
from specflow.base.settings import parse
from specflow.chat.template import ChatTemplate
from specflow.cli.job import _resolve
from specflow.evaluation.config import Evaluation
from specflow.evaluation.suites import SUITES
from specflow.flow.results import Results
from specflow.reporting.figures import serve_command
from tests.evaluation.suite_copies import COPIES, DEEPSPEC, REDHAT, SPEC_BENCH, question
from tests.flow.planning import keys_of
from tests.hub_server import Hub
from tests.support import chat, cli, compose, in_process, questions, read_lines, write_lines

NGRAM = ["+experiment=debug", "pipeline=evaluate", "draft=ngram", "eval.repeats=1"]


def chats_of(suite, path):
    return Evaluation(suite=suite, prompts=str(path)).suite_chats()


def settings_of(*overrides):
    return parse(Evaluation, _resolve(compose(*overrides))["eval"])


@pytest.fixture
def small(monkeypatch, tmp_path):
    """Shrink a suite to two rows a category and short replies. Gives the overrides that use it."""

    def shrink(name):
        suite = SUITES[name]
        settings = suite.settings | {"max_new_tokens": 12}
        smaller = replace(suite, sizes=dict.fromkeys(suite.sizes, 2), settings=settings)
        monkeypatch.setitem(SUITES, name, smaller)
        return [f"eval.suite={name}", f"eval.prompts={COPIES[name](tmp_path / name, 2)}"]

    return shrink


def test_spec_bench_has_six_tasks_which_take_turns(tmp_path):
    file = COPIES["spec_bench"](tmp_path / "Spec-Bench" / "data" / "spec_bench", 80)
    write_lines(file.parent / "answers.jsonl", [{"choices": []}])
    chats = chats_of("spec_bench", file)
    assert [chat.category for chat in chats] == ["mt_bench", *SPEC_BENCH] * 80
    assert chats_of("spec_bench", tmp_path / "Spec-Bench") == chats
    assert chats_of("spec_bench", shutil.copy(file, tmp_path / "renamed.jsonl")) == chats


def test_red_hats_rows_give_only_their_prompt_as_it_is_written(tmp_path):
    folder = COPIES["redhat"](tmp_path / "copy", 210)
    code = '\n\ndef f():\n    """Add.\n    """\n'
    write_lines(folder / "HumanEval.jsonl", [{"prompt": code, "input": "No.", "tools": [{}]}])
    first, *chats = chats_of("redhat", folder)
    assert (first.messages, first.tools) == ([{"role": "user", "content": code}], None)
    calls = [chat.messages for chat in chats if chat.category == "tool_call"]
    assert calls == [chat(question("tool_call", number))["messages"] for number in range(200)]
    assert {chat.category for chat in chats} == set(REDHAT[1:])


def test_deepspecs_larger_sets_are_cut_after_its_shuffle(tmp_path):
    chats = chats_of("deepspec", COPIES["deepspec"](tmp_path / "copy", 500))
    counts = Counter(chat.category for chat in chats)
    assert (list(counts), counts.total()) == (DEEPSPEC, 3030)
    shuffled = list(range(500))
    random.Random(980406).shuffle(shuffled)
    for name, numbers in [("mbpp", shuffled[:256]), ("math500", range(500))]:
        asked = [chat.messages[0]["content"] for chat in chats if chat.category == name]
        assert asked == [question(name, number) for number in numbers]


def test_a_faulty_copy_is_refused(tmp_path):
    def refused(suite, path, message):
        with pytest.raises(UserError, match=message):
            chats_of(suite, path)

    folder = COPIES["deepspec"](tmp_path / "deepspec", 2)
    refused("deepspec", folder / "gsm8k.jsonl", "lacks math500.jsonl, aime25.jsonl")
    refused("redhat", folder, "lacks math_reasoning.jsonl")
    shutil.copytree(folder, tmp_path / "again")
    refused("deepspec", tmp_path, "holds both")
    with (folder / "mbpp.jsonl").open("a") as file:
        file.write('{"turns": ["Cut o')
    refused("deepspec", folder, "mbpp.jsonl:3 is not a row of DeepSpec's suite")
    write_lines(folder / "mbpp.jsonl", [{"prompt": "Why?"}])
    refused("deepspec", folder, "lacks the column turns")

    file = COPIES["spec_bench"](tmp_path / "spec_bench", 2)
    rows = read_lines(file)
    refused("spec_bench", write_lines(file, rows[:-2]), "it lacks rag")
    refused("spec_bench", write_lines(file, [*rows, rows[0] | {"category": "law"}]), "is ⟪'law'⟫")


def test_mt_bench_alone_is_not_spec_bench(shared_data):
    with pytest.raises(UserError, match="lacks translation, summarization, qa"):
        chats_of("spec_bench", shared_data / "prompts" / "mt_bench.jsonl")


def test_a_suite_sets_the_defaults_and_no_other_run_changes():
    assert settings_of().model_dump_json() == Evaluation().model_dump_json()
    for name, suite in SUITES.items():
        assert suite.settings.items() <= dict(settings_of(f"eval.suite={name}")).items()
    assert settings_of("eval.suite=deepspec", "eval.temperature=0").temperature == 0


def test_a_suite_changes_only_the_measurements_key(tmp_path):
    folder = COPIES["deepspec"](tmp_path / "copy", 2)

    def keys(path):
        return keys_of(tmp_path, "eval.suite=deepspec", f"eval.prompts={path}")

    plain, first = keys_of(tmp_path), keys(folder)
    assert [name for name in plain if plain[name] != first[name]] == ["evaluate"]
    write_lines(folder / "perfectblend.jsonl", [{"turns": ["Not in the suite."]}])
    assert keys(shutil.copytree(folder, tmp_path / "moved")) == first
    write_lines(folder / "mbpp.jsonl", [{"turns": ["Another."]}])
    assert keys(folder) != first


@pytest.mark.pipeline
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.prompts=null", "Clone https://github.com/hemingkx/Spec-Bench"),
        ("eval.prompts=null eval.suite=redhat", "hf download RedHatAI/speculator_benchmarks"),
        ("eval.suite=specbench", "'spec_bench', 'redhat' or 'deepspec'"),
        ("eval.url=http://127.0.0.1:1", "Remove eval.url"),
        ("pipeline=tune", "tune would choose by eval.suite=spec_bench"),
        ("pipeline=gate draft=ngram gate.baseline=ngram", "A gate would choose"),
        ("objective=evaluate.speedup", "objective=evaluate.speedup would choose"),
        ("pipeline=benchmark compare.published=./nothing", "compare.published: './nothing'"),
    ],
)
def test_a_mistake_stops_the_run_before_any_stage(small, tmp_path, overrides, message):
    run = in_process(tmp_path, "+experiment=debug", *small("spec_bench"), *overrides.split())
    assert run.refused(message).ran == []


@pytest.mark.pipeline
def test_spec_bench_goes_on_from_the_targets_replies_and_has_a_plain_mean(small, tmp_path, capsys):
    run = in_process(tmp_path, *NGRAM, *small("spec_bench")).ok()
    metrics, rows = run.metrics("evaluate"), read_lines(run.path("evaluate") / "outputs.jsonl")
    first_turn, second_turn = (row["messages"] for row in rows[:2])
    assert second_turn[:3] == [*first_turn, {"role": "user", "content": "Again."}]

    steps = {name: [] for name in ["mt_bench", *SPEC_BENCH]}
    for row in rows:
        steps[row["category"]] += row["accepted"]
    mean = fmean(1 + fmean(accepted) for accepted in steps.values())
    assert (metrics["prompts"], metrics["suite_departures"]) == (14, [])
    assert metrics["suite_acceptance_length"] == pytest.approx(mean)
    assert metrics["acceptance_length"] != pytest.approx(mean)
    low, high = metrics["category_mean_interval"]
    assert low < mean < high
    for text in (capsys.readouterr().out, (run.folder / "report.html").read_text()):
        assert f"mean of spec_bench: {mean:.3f}" in text and "in rag" in text
    assert "evaluate/suite_acceptance_length" in (run.folder / "metrics.csv").read_text()
    assert run.results["objective"] is None


@pytest.mark.pipeline
def test_other_settings_and_a_short_copy_are_marked(tmp_path, capsys):
    copy = COPIES["redhat"](tmp_path / "copy", 1)
    options = [*NGRAM, "eval.suite=redhat", f"eval.prompts={copy}", "eval.max_new_tokens=4"]
    run = in_process(tmp_path, *options, "eval.temperature=0").ok()
    metrics = run.metrics("evaluate")
    assert metrics["suite_acceptance_length"] is None and metrics["category_mean"] >= 1
    *settings, rows = metrics["suite_departures"]
    assert settings == ["eval.temperature=0.0", "eval.max_new_tokens=4"]
    assert rows.startswith("9 of its 924 rows")
    assert "will not be those of Red Hat's suite" in run.results["warnings"][-1]
    printed = capsys.readouterr().out
    assert "not redhat's" in printed and "mean of redhat" not in printed

    metrics = in_process(tmp_path, *options, "eval.max_prompts=8").ok().metrics("evaluate")
    assert metrics["category_mean"] is None and "eval.max_prompts=8" in metrics["suite_departures"]


@pytest.mark.full
@pytest.mark.pipeline
def test_a_context_too_short_for_the_suite_is_marked(small, tiny, tmp_path):
    options = [*NGRAM, *small("redhat")]
    rows = read_lines(in_process(tmp_path, *options).ok().path("evaluate") / "outputs.jsonl")
    target = shutil.copytree(tiny.path, tmp_path / "target")
    config = json.loads((target / "config.json").read_text())
    config["max_position_embeddings"] = max(row["prompt_tokens"] for row in rows)
    (target / "config.json").write_text(json.dumps(config))
    metrics = in_process(tmp_path, *options, f"target.path={target}").ok().metrics("evaluate")
    assert metrics["suite_acceptance_length"] is None
    for words in ("of its 18 rows", "skipped prompts", "context cut short"):
        assert words in " ".join(metrics["suite_departures"])


@pytest.mark.pipeline
def test_deepspec_turns_thinking_off(small, tiny, tmp_path):
    target = shutil.copytree(tiny.path, tmp_path / "target")
    thinks = "{% if enable_thinking is not false %}Think.{% endif %}"
    (target / "chat_template.jinja").write_text(thinks + ChatTemplate(tiny).tokenizer.chat_template)
    options = [*NGRAM, *small("deepspec"), f"target.path={target}", "eval.max_prompts=1"]
    in_process(tmp_path, *options).refused("set eval.draft_sample_method=greedy")
    options.append("eval.draft_sample_method=greedy")
    default, asked = (
        in_process(tmp_path, *options, *more).ok()
        for more in ([], ["+target.template_options.enable_thinking=true"])
    )
    lengths = [
        read_lines(run.path("evaluate") / "outputs.jsonl")[0]["prompt_tokens"]
        for run in (default, asked)
    ]
    assert lengths[1] - lengths[0] == len("Think.")
    marked = "target.template_options.enable_thinking=true"
    assert marked in asked.metrics("evaluate")["suite_departures"]
    assert marked not in default.metrics("evaluate")["suite_departures"]


@pytest.fixture
def contaminated(tmp_path):
    """Overrides for a short training on data with two of the suite's prompts, one in capitals."""
    leaks = [chat(question("gsm8k", 0).upper()), chat(question("mbpp", 1))]
    data = write_lines(tmp_path / "data.jsonl", questions(20) + leaks)
    options = [f"data.path={data}", "data.held_out=1", "data.validation=1", "train.max_steps=2"]
    return ["+experiment=debug", *options, "eval.repeats=1", "eval.concurrency=18"]


@pytest.mark.pipeline
def test_a_prompt_that_was_trained_on_is_not_measured(small, contaminated, tmp_path):
    draft = in_process(tmp_path, *contaminated, "until=train").ok().path("train") / "draft"
    options = ["pipeline=evaluate", f"draft.path={draft}", *small("deepspec")]
    metrics = in_process(tmp_path, *contaminated, *options).ok().metrics("evaluate")
    assert (metrics["prompts"], metrics["trained_prompts"]) == (16, 2)
    assert metrics["suite_acceptance_length"] is None
    assert "16 of its 18 rows (too few in gsm8k, mbpp)" in metrics["suite_departures"]


@pytest.mark.pipeline
def test_a_benchmark_withholds_the_suite_and_measures_a_published_draft_too(
    small, contaminated, debug_run, tmp_path, capsys
):
    published = debug_run.path("convert") / "speculators"
    options = [*contaminated, *small("deepspec"), "pipeline=benchmark"]
    run = in_process(tmp_path, *options, f"compare.published={published}").ok()
    assert run.metrics("prepare")["withheld_rows"] == 2
    learned = "".join(file.read_text() for file in run.path("generate").glob("chats/*.jsonl"))
    assert "What is" in learned and "times: ab" not in learned.lower()

    ours, theirs = run.metrics("evaluate"), run.metrics("evaluate_published")
    for metrics in (ours, theirs):
        assert (metrics["prompts"], metrics["suite_departures"]) == (18, [])
        assert (metrics["temperature"], metrics["draft_sample_method"]) == (1, "probabilistic")
        assert not [warning for warning in metrics["warnings"] if "template options" in warning]
    (mean_row,) = [line for line in capsys.readouterr().out.splitlines() if line[:6] == "mean  "]
    for metrics in (ours, theirs):
        assert f"{metrics['suite_acceptance_length']:.3f}" in mean_row
    assert "by its protocol" in (run.folder / "report.html").read_text()
    assert str(run.path("convert")) in serve_command(Results.load(run.folder))

    other = in_process(tmp_path, *options, "eval.temperature=0", "dry_run=true").ok()
    plan = json.loads((other.folder / "plan.json").read_text())["stages"]
    assert (plan["train"]["action"], plan["evaluate"]["action"]) == ("cached", "run")


@pytest.mark.pipeline
def test_data_that_is_only_the_suite_is_not_trained_on(small, tmp_path):
    options = ["+experiment=debug", "pipeline=benchmark", *small("deepspec")]
    run = in_process(tmp_path, *options, f"data.path={tmp_path / 'deepspec' / 'mbpp.jsonl'}")
    assert run.refused("No row is left to train on").ran == []


@pytest.mark.full
@pytest.mark.pipeline
def test_red_hats_suite_comes_from_the_hub_and_then_from_its_cache(tmp_path):
    files = {file.name: file.read_bytes() for file in COPIES["redhat"](tmp_path / "c", 2).iterdir()}
    options = [*NGRAM, "logger=csv", "eval.suite=redhat", "eval.max_new_tokens=4"]
    with Hub() as hub:
        hub.sets = {"RedHatAI/speculator_benchmarks": {"main": files | {"README.md": b"# Card"}}}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
        run = cli(tmp_path, *options, env=env).ok()
        hub.shutdown()
    assert list(run.metrics("evaluate")["acceptance_by_category"]) == REDHAT
    assert cli(tmp_path, *options, env=env | {"HF_HUB_OFFLINE": "1"}).ok().ran == []
