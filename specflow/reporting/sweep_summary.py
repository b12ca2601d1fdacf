"""The end of a sweep: the ranked table, the winner, and the report."""

from pathlib import Path

from specflow.base.files import write_json
from specflow.reporting.ranking import rank
from specflow.reporting.report import write_sweep_report
from specflow.reporting.terminal import print_table, say


def close_sweep(folder: Path, invocation: str) -> bool:
    """Whether every job that started succeeded."""
    ranking = rank(folder, invocation)
    if not ranking.entries:
        return True
    print_table(*ranking.table())
    for entry in ranking.failed:
        reason = (entry.results.error or "").partition("\n")[0]
        say(f"Job {entry.job} failed: {reason}", "red", stderr=True)
    if ranking.winner and (command := ranking.winner.results.serve_command()):
        say(f"\nServe the winner, job {ranking.winner.job}: {command}")
    write_json(folder / "ranking.json", ranking.as_json())
    say(f"Report: {write_sweep_report(folder, ranking)}")
    return not ranking.failed
