"""The one command that `tune` ends in. Speeds are dictated here, and all else is real."""

import json
import re
import shlex
from urllib.request import Request, urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow.engines.vllm.serve import SCHEDULE_KEY
from specflow.engines.vllm.versions import Installation
from specflow.evaluation import tuning
from specflow.evaluation.tuning import describe_command, draft_schedule
from tests.support import VllmServer, held_out_requests, in_process, serve_locally

# By concurrency, the speeds with 0, 1 and 3 draft tokens.
FALLING = {1: (10, 13, 16), 2: (20, 26, 22), 4: (40, 38, 30)}


def schedule_of(best):
    return draft_schedule([{"concurrency": c, "draft_tokens": n} for c, n in sorted(best.items())])


@pytest.mark.parametrize(
    ("best", "expected"),
    [
        ({1: 5, 4: 3, 16: 0}, [(1, 1, 5), (2, 4, 3), (5, 16, 0)]),
        ({4: 3, 8: 3, 16: 3}, [(1, 16, 3)]),
        ({1: 0, 4: 2, 5: 3, 9: 0}, [(1, 3, 0), (4, 4, 2), (5, 5, 3), (6, 9, 0)]),
    ],
)
def test_a_load_between_two_measured_ones_gets_the_shorter_length(best, expected):
    assert schedule_of(best) == expected


@given(st.dictionaries(st.integers(1, 12), st.integers(0, 3), min_size=1))
def test_a_schedule_has_each_load_once_and_keeps_what_was_measured(best):
    by_load = [(load, n) for first, last, n in schedule_of(best) for load in range(first, last + 1)]
    assert [load for load, _ in by_load] == list(range(1, max(best) + 1))
    assert best.items() <= set(by_load)


def test_a_draft_that_still_pays_at_the_highest_load_is_said_to_be_unmeasured_beyond():
    text = describe_command(schedule_of({1: 3, 16: 3}), obstacle=None)
    assert "3 draft tokens at every load. No load above 16 was measured" in text
    assert "No load above" not in describe_command(schedule_of({1: 3, 16: 0}), obstacle=None)


def test_which_vllm_follows_a_schedule():
    assert Installation("0.32.0", True).schedule_obstacle({"data_parallel_size": 1}) is None
    assert "0.32 and later" in Installation("0.20.1", True).schedule_obstacle({})
    assert "parallel" in Installation("0.35.0", True).schedule_obstacle({"data_parallel_size": 2})


@pytest.fixture
def tuned(debug_run, store, tmp_path, monkeypatch):
    def run(speeds, *overrides):
        def grid(measured, acceptance_lengths):
            dictated = {(load, n): [speeds[load][[0, 1, 3].index(n)]] * 2 for load, n in measured}
            return real_grid(dictated, acceptance_lengths)

        monkeypatch.setattr(tuning, "speedup_grid", grid)
        options = ["+experiment=debug", "pipeline=tune", f"store={store}", "tune.repeats=2"]
        options += ["tune.draft_tokens=[1,3]", f"tune.concurrency={list(speeds)}", "tune.prompts=1"]
        options += [f"draft.path={debug_run.path('convert') / 'speculators'}"]
        return in_process(tmp_path, *options, "eval.max_new_tokens=2", *overrides).ok()

    real_grid = tuning.speedup_grid
    return run


def speculative_config(run):
    words = shlex.split(run.metrics("tune")["serve_command"])
    return json.loads(words[words.index("--speculative-config") + 1])


def test_one_command_serves_all_loads(tuned):
    run = tuned(FALLING)
    config, metrics = speculative_config(run), run.metrics("tune")
    assert config[SCHEDULE_KEY] == metrics["schedule"] == [[1, 1, 3], [2, 2, 1], [3, 4, 0]]
    assert config["num_speculative_tokens"] == 3
    assert "1 draft token at concurrency 2, no draft at concurrency 3 or more" in metrics["advice"]


def test_an_engine_without_schedules_gets_the_lowest_paying_load_and_instructions(tuned):
    run = tuned({1: (10, 13, 12), 2: (20, 22, 26)}, "+target.vllm_args.data_parallel_size=2")
    config = speculative_config(run)
    assert SCHEDULE_KEY not in config and config["num_speculative_tokens"] == 1
    advice = run.metrics("tune")["advice"]
    assert "always uses 1 draft token. Set that for your usual load" in advice


def drafted_tokens_per_draft(server, model, prompts):
    """Decode the prompts as one batch. Returns the number of drafts, and of their tokens."""

    def counters():
        with urlopen(f"{server.url}/metrics") as response:
            text = response.read().decode()
        pattern = r"^vllm:spec_decode_num_{}_total\S* (\S+)$"
        found = (re.search(pattern.format(name), text, re.M) for name in ("drafts", "draft_tokens"))
        return [float(match[1]) for match in found]

    before = counters()
    body = {"model": model, "prompt": prompts, "max_tokens": 24, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    with urlopen(
        Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    ) as reply:
        texts = [choice["token_ids"] for choice in json.load(reply)["choices"]]
    return texts, *(now - then for now, then in zip(counters(), before, strict=True))


@pytest.mark.full
def test_vllm_serves_the_command_and_stops_drafting_at_the_stated_load(
    tuned, debug_run, tiny, tmp_path
):
    command = shlex.split(tuned(FALLING).metrics("tune")["serve_command"])
    prompt = held_out_requests(debug_run, tiny)[0].prompt
    with VllmServer(serve_locally(command), tmp_path / "log") as server:
        seen = {
            load: drafted_tokens_per_draft(server, tiny.path, [prompt] * load) for load in (6, 2, 1)
        }
    assert len({tuple(reply) for replies, _, _ in seen.values() for reply in replies}) == 1
    assert seen[1][2] == 3 * seen[1][1] > 0
    # The requests of a batch may start and end a step apart, and the load is lower meanwhile.
    assert 1 <= seen[2][2] / seen[2][1] < 1.5
    assert seen[6][1] < seen[1][1], seen
