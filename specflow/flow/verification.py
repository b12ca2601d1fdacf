"""Check a finished artifact before a run relies on it."""

from collections.abc import Callable

from specflow.base.errors import UserError
from specflow.flow.manifest import MANIFEST, restore_manifest
from specflow.flow.relocation import relocate_command
from specflow.flow.stage import HISTORY, Metrics, Stage
from specflow.flow.store import Artifact


def verified_metrics(
    name: str,
    stage: Stage,
    artifact: Artifact,
    is_fresh: bool,
    warn: Callable[[str], None],
    is_read: bool,
) -> Metrics:
    """Return a finished artifact's metrics. A damaged one raises, and the next run rebuilds it.

    `is_fresh` says that this run has just made it. `warn` is told of damage that spoils no result.
    `is_read` says that a stage is about to read it, so that even a huge folder is checked in full.
    """
    if not is_fresh:
        _check_files(stage, artifact, warn, quick=not is_read)
    manifest = artifact.manifest()
    if manifest is None:
        raise UserError(f"Another process removed {artifact.path}. Run the same command again.")
    metrics = dict(manifest["metrics"])
    if isinstance(metrics.get("serve_command"), str):
        command, missing = relocate_command(metrics["serve_command"], artifact.store)
        metrics["serve_command"] = None if missing else command
        if missing:
            warn(
                f"The serve command of {name} is left out, because {missing[0]} is gone. "
                f"Remake it with force=[{name}]."
            )
    return metrics


def _check_files(
    stage: Stage, artifact: Artifact, warn: Callable[[str], None], quick: bool
) -> None:
    if restore_manifest(artifact.path):
        warn(f"{artifact.path / MANIFEST} was damaged or missing, so its spare copy is used.")
    damaged = artifact.damaged_files(stage.disposable_entries, quick)
    if damaged == [HISTORY]:  # curves are not worth training again for
        warn(f"{artifact.path / HISTORY} is damaged or missing, so its curves are left out.")
    elif damaged:
        with artifact.lock():  # and look again: another process may have been replacing it
            if damaged := artifact.damaged_files(skip=[*stage.disposable_entries, HISTORY]):
                artifact.reopen(stage.disposable_entries)
                raise UserError(
                    f"{artifact.path / damaged[0]} is truncated, changed or missing "
                    f"({len(damaged)} damaged in all). Run the same command again to rebuild it."
                )
