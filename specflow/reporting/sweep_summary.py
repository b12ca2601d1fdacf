"""End a sweep by printing its ranking and its winner, and writing its report."""

from pathlib import Path

from specflow.base.files import write_json
from specflow.reporting.ranking import rank
from specflow.reporting.report import write_sweep_report
from specflow.reporting.terminal import print_table, say


def close_sweep(folder: Path, invocation: str) -> bool:
    """Summarise the sweep in `folder`. Returns whether every job that started succeeded."""
    ranking = rank(folder, invocation)
    if not ranking.entries:
        return True
    print_table(*ranking.table())
    for entry in ranking.failed:
        reason = (entry.results.error or "").partition("\n")[0]
        say(f"Job {entry.job} failed: {reason}", "red", stderr=True)
    winner = ranking.winner
    if winner and (command := winner.results.serve_command()):
        say(f"\nServe the winner, job {winner.job}: {command}")
    write_json(folder / "ranking.json", ranking.as_json())
    say(f"Report: {write_sweep_report(folder, ranking)}")
    return not ranking.failed
