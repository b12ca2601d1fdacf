"""Ties and cached timings in a sweep's ranking."""

from specflow.base.intervals import Counts, acceptance_interval, length_of, write_counts
from specflow.flow.results import Results
from specflow.flow.runner import StageResult
from specflow.reporting.ranking import rank
from tests.evaluation.results import gate_result

# Prompts differ far more than the jobs do, so the jobs' own intervals all overlap.
ACCEPTED = [10, 90, 30, 70, 20, 80, 40, 60] * 3


def save_job(
    sweep, job, changes, status="ran", key=None, objective=None, speedups=(1.4, 1.6), draft_tokens=3
):
    prompt_counts = {str(i): Counts(count + changes[i % 2], 50) for i, count in enumerate(ACCEPTED)}
    write_counts(sweep / job, prompt_counts)
    metrics = {
        "acceptance_length": length_of(prompt_counts),
        "acceptance_interval": acceptance_interval(prompt_counts, 3),
        "num_draft_tokens": draft_tokens,
        "speedup": sum(speedups) / 2,
        "speedup_range": speedups,
    }
    stage = StageResult(status, key or job, str(sweep / job), metrics=metrics)
    results = Results(status="ok", overrides=[f"job={job}"], stages={"evaluate": stage})
    results.set_objective(objective, "maximize", ["evaluate.acceptance_length"])
    results.save(sweep / job)


def test_jobs_tie_unless_they_differ_prompt_by_prompt(tmp_path):
    save_job(tmp_path, "best", (4, 3))
    save_job(tmp_path, "noisy", (10, -4))
    save_job(tmp_path, "steadily_lower", (1, 1))
    ranking = rank(tmp_path, "")
    _, rows = ranking.table()
    assert [row[:2] for row in rows] == [["1=", "best"], ["1=", "noisy"], ["3", "steadily_lower"]]
    assert [job["tied"] for job in ranking.as_json()["jobs"]] == [True, True, False]
    assert rows[0][3].startswith("2.070 (95%: 1.8")


def test_speedups_tie_if_their_ranges_overlap_and_older_ones_are_marked(tmp_path):
    by_speed = {"changes": (0, 0), "objective": "evaluate.speedup"}
    save_job(tmp_path, "fresh", speedups=(1.8, 2.0), **by_speed)
    save_job(tmp_path, "same_timing", status="cached", key="fresh", speedups=(1.8, 2.0), **by_speed)
    save_job(tmp_path, "yesterday", status="cached", speedups=(1.5, 1.7), **by_speed)
    ranking = rank(tmp_path, "")
    _, rows = ranking.table()
    assert [(row[0], row[3]) for row in rows] == [
        ("1=", "1.9x (1.8 to 2.0)"),
        ("1=", "1.9x (1.8 to 2.0)"),
        ("3", "1.6x (1.5 to 1.7)*"),
    ]
    assert "another run" in ranking.notes()[1]


def test_acceptance_at_different_draft_lengths_is_pointed_out(tmp_path):
    save_job(tmp_path, "eagle3", (0, 0))
    save_job(tmp_path, "dspark", (9, 9))
    assert rank(tmp_path, "").notes() == []
    save_job(tmp_path, "dflash", (20, 20), draft_tokens=7)
    (note,) = rank(tmp_path, "").notes()
    assert "different numbers of tokens" in note


def test_an_inconclusive_gate_is_told_from_a_worse_one(tmp_path):
    by_verdict = {
        verdict: gate_result(verdict=verdict, more_prompts=more_prompts)
        for verdict, more_prompts in [("inconclusive", 40), ("worse", None)]
    }
    for verdict, gate in by_verdict.items():
        stages = {"gate": StageResult("ran", metrics=gate.metrics(), kind=gate.kind)}
        Results(rejected=True, stages=stages).save(tmp_path / verdict)
    ranking = rank(tmp_path, "")
    assert ranking.winner is None
    assert [row[1:] for row in ranking.table()[1]] == [["worse", "rejected"], ["inconclusive"] * 2]
    assert by_verdict["inconclusive"].facts()[-2:] == [
        ("verdict", "inconclusive"),
        ("to decide it", "about 40 more prompts"),
    ]
    assert by_verdict["worse"].facts()[-1] == ("verdict", "worse")
