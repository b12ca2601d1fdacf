import html
import json
import shlex
import threading

import pytest

from specflow.evaluation.counters import Counters
from specflow.evaluation.tuning import Tuning, recommend, speedup_grid
from tests.generation.test_server import scripted
from tests.hub_server import Hub
from tests.support import (
    VllmServer,
    chat,
    cli,
    free_port,
    in_process,
    read_lines,
    write_lines,
)

KEY = "hush-hush-key"
SMALL = ["tune.draft_tokens=[1,3]", "tune.concurrency=[1,2]", "tune.repeats=2", "tune.prompts=3"]


def advice(speeds):
    return recommend(speedup_grid(speeds, dict.fromkeys(speeds, 2.0)))


def test_each_repeat_times_everything_from_another_start():
    assert Tuning(draft_tokens=[3, 1], repeats=3).rounds() == [[0, 1, 3], [1, 3, 0], [3, 0, 1]]


def test_advice_needs_a_gain_in_every_repeat():
    choices, text = advice(
        {
            (1, 0): [10, 20, 10],  # a machine whose speed drifts
            (1, 2): [13, 26, 12],
            (1, 5): [20, 19, 20],
            (4, 0): [40, 40, 40],
            (4, 2): [60, 39, 50],
            (16, 0): [90, 90, 90],
            (16, 2): [92, 91, 93],
        }
    )
    assert [choice["draft_tokens"] for choice in choices] == [2, 0, 0]
    assert "At concurrency 1, use 2 draft tokens (1.30x, from 1.20 to 1.30)." in text
    assert "At concurrency 4, the repeats disagree" in text
    assert "At concurrency 16, speculation does not pay" in text


def test_no_gain_is_said_plainly():
    assert "does not pay on this hardware" in advice({(1, 0): [10, 10], (1, 3): [9, 8]})[1]


def test_tune_measures_the_grid_and_gives_a_command(debug_run, tmp_path):
    overrides = ["+experiment=debug", f"store={debug_run.store}", "pipeline=tune"]
    run = in_process(tmp_path, *overrides, *SMALL).ok()
    assert run.statuses["train"] == "cached"
    metrics = run.metrics("tune")
    cells = {(cell["concurrency"], cell["draft_tokens"]): cell for cell in metrics["grid"]}
    assert list(cells) == [(1, 1), (1, 3), (2, 1), (2, 3)]
    assert 1 < cells[1, 1]["acceptance_length"] <= 2 < cells[1, 3]["acceptance_length"]
    assert all(
        cell["speedup_min"] < cell["speedup"] < cell["speedup_max"] for cell in cells.values()
    )
    assert ("--speculative-config" in metrics["serve_command"]) == metrics["pays"]
    assert metrics["advice"] in html.unescape((run.folder / "report.html").read_text())


@pytest.fixture(scope="module")
def server(debug_run, tmp_path_factory):
    """The printed command, word for word, with arguments of every type."""
    folder = tmp_path_factory.mktemp("server")
    arguments = {
        "max_model_len": 1024,
        "max_num_seqs": 16,
        "enforce_eager": "true",
        "enable_prefix_caching": "false",
        "disable_log_stats": "false",
        "quantization": "null",
        "served_model_name": "[tiny]",
        "ignore_patterns": "[original,'onnx/*']",
        "hf_overrides": "{use_cache:true}",
        "kv_cache_memory_bytes": 64 << 20,
        "host": "127.0.0.1",
        "port": free_port(),
    }
    overrides = [f"+target.vllm_args.{name}={value}" for name, value in arguments.items()]
    store = f"store={debug_run.store}"
    run = in_process(folder, "+experiment=debug", store, "until=convert", *overrides).ok()
    command = shlex.split(run.metrics("convert")["serve_command"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        started = VllmServer(command, folder / "server.log")
    with started:
        yield started


@pytest.mark.full
def test_a_running_server_is_measured_and_never_cached(server, debug_run, tmp_path):
    expected, key = debug_run.metrics("evaluate"), KEY
    common = ["logger=csv", f"store={debug_run.store}", f"eval.url={server.url}"]
    common += ["eval.max_new_tokens=24", "eval.concurrency=12"]
    cli(tmp_path, "+experiment=debug", *common).refused("SPECFLOW_API_KEY")
    dead_proxy = f"http://127.0.0.1:{free_port()}"
    env = {"SPECFLOW_API_KEY": key, "http_proxy": dead_proxy, "no_proxy": None, "NO_PROXY": None}
    first = cli(tmp_path, "+experiment=debug", *common, env=env).ok()
    planned = cli(tmp_path, "+experiment=debug", *common, "dry_run=true", env=env).ok()
    assert (
        planned.results["stages"]["evaluate"]["key"] != first.results["stages"]["evaluate"]["key"]
    )
    metrics = first.metrics("evaluate")
    assert first.ran == ["evaluate"]
    assert (metrics["prompts"], metrics["warnings"], metrics["speedup"]) == (12, [], None)
    by_position = pytest.approx(expected["acceptance_by_position"], abs=0.01)
    assert metrics["acceptance_by_position"] == by_position
    for name in ("time_to_first_token_ms", "inter_token_latency_ms"):
        assert 0 < metrics[name]["median"] <= metrics[name]["p99"]
    assert "time to first token" in first.output
    assert not any(key in file.read_text() for file in first.path("evaluate").iterdir())


@pytest.mark.full
def test_a_running_server_gets_tools_grammars_and_sampling_settings(server, tmp_path):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    rows = [chat("Add them.", tools=[tool]), chat("Spell it.", grammar="root ::= [a-c]{6}")]
    prompts = write_lines(tmp_path / "prompts.jsonl", rows)
    (tmp_path / "digits.gbnf").write_text("root ::= [0-9]{6}")
    options = [f"eval.url={server.url}", f"eval.prompts={prompts}", "eval.grammar=digits.gbnf"]
    options += ["eval.temperature=0.7", "eval.top_k=5", "eval.top_p=0.9", "logger=csv"]
    # With prompts of one's own, neither a target nor a draft has to be named.
    run = cli(tmp_path, "pipeline=evaluate", *options, env={"SPECFLOW_API_KEY": KEY}).ok()
    metrics = run.metrics("evaluate")
    assert (metrics["prompts"], metrics["constrained_prompts"]) == (2, 2)
    report = json.loads((run.path("evaluate") / "guidellm.json").read_text())
    first = report["benchmarks"][0]["requests"]["successful"][0]
    body = json.loads(first["request_args"])["body"]
    assert (body["tools"], body["top_k"], body["top_p"]) == ([tool], 5, 0.9)
    assert first["output"].isdigit()


def test_a_server_without_a_draft_is_refused(run):
    with scripted(answer=None) as url:  # its /metrics has no counters of drafts
        run(f"eval.url={url}/v1").refused("--speculative-config")


def test_a_server_that_is_down_is_named(run):
    run(f"eval.url=http://127.0.0.1:{free_port()}").refused("Connection refused")


def test_named_prompt_sets_come_from_the_hub(debug_run, tmp_path):
    def lines(*rows):
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    configs = [
        {"config_name": n, "data_files": [{"split": "test", "path": f"{n}/*"}]}
        for n in ("main", "socratic")
    ]
    sets = {
        "HuggingFaceH4/mt_bench_prompts": {
            "train.jsonl": lines(
                {"prompt": ["Write", "Rewrite"], "category": "writing", "prompt_id": 1}
            )
        },
        "openai/openai_humaneval": {
            "test.jsonl": lines({"task_id": "0", "prompt": "def f():", "canonical_solution": "1"})
        },
        "openai/gsm8k": {
            "README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode(),
            "main/test.jsonl": lines({"question": "1 + 1?", "answer": "2"}),
            "socratic/test.jsonl": lines({"question": "Why?", "answer": "2"}),
        },
    }
    with Hub() as hub:
        hub.sets = {name: {"main": files} for name, files in sets.items()}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        overrides = [
            f"store={debug_run.store}",
            "eval.prompts=[MT-Bench,humaneval,gsm8k]",
            "logger=csv",
        ]
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        run = cli(tmp_path, "+experiment=debug", *overrides, env=env).ok()
        hub.shutdown()
    outputs = read_lines(run.path("evaluate") / "outputs.jsonl")
    assert {row["messages"][0]["content"] for row in outputs} == {"Write", "def f():", "1 + 1?"}


def test_steps_without_a_draft_are_counted():
    # Two replies of 11 tokens: 2 from prefills, 4 steps that accept 2 each, and 8 with no draft.
    counted = Counters(requests=2, steps=4, accepted=8, by_position=[4, 4], tokens=22)
    assert counted.with_draftless_steps().acceptance_length == pytest.approx(20 / 12)
    cut_at_the_limit = Counters(requests=2, steps=4, accepted=8, by_position=[4, 4], tokens=12)
    assert cut_at_the_limit.with_draftless_steps() == cut_at_the_limit
