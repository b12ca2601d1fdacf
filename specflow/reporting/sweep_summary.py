"""End a sweep by printing its ranking and its winner, and writing its report."""

from pathlib import Path

from specflow.base.files import write_json
from specflow.flow.results import REJECTED_STATUS
from specflow.reporting.ranking import rank
from specflow.reporting.report import write_sweep_report
from specflow.reporting.terminal import print_table, say


def close_sweep(folder: Path, invocation: str) -> int:
    """Summarise the sweep in `folder`, and return the exit status that its jobs call for."""
    ranking = rank(folder, invocation)
    if not ranking.entries:
        return 0
    print_table(*ranking.table())
    for note in ranking.notes():
        say(note)
    for entry in ranking.failed:
        reason = (entry.results.error or "").partition("\n")[0]
        say(f"Job {entry.job} failed: {reason}", "red", stderr=True)
    winner = ranking.winner
    if winner and (command := winner.results.serve_command()):
        say(f"\nServe the winner, job {winner.job}: {command}")
    write_json(folder / "ranking.json", ranking.as_json())
    say(f"Report: {write_sweep_report(folder, ranking)}")
    if not ranking.failed:
        return 0
    return REJECTED_STATUS if all(entry.results.rejected for entry in ranking.failed) else 1
