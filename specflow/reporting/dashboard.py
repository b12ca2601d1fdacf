"""`specflow dashboard` creates a W&B workspace with panels for what specflow logs."""

import argparse
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.reporting.terminal import say
from specflow.reporting.wandb import Wandb, chosen_mode, logged_in


def workspace(entity: str, project: str) -> Any:
    """Build the workspace. Nothing connects to W&B until it is saved."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as views
    except ImportError:
        raise UserError("The dashboard needs wandb-workspaces: specflow's 'sweep' extra.") from None

    def curve(title: str, name: str) -> Any:
        return panels.LinePlot(title=title, x="train/step", y=[f"train/{name}"])

    served = panels.SummaryMetric("evaluate/acceptance_length")
    predicted = panels.SummaryMetric("evaluate/predicted_acceptance_length")
    swept_settings = map(panels.Config, ("train.lr", "train.epochs", "draft.vocab_size"))
    axes: list[Any] = [*swept_settings, served]
    sections = {
        "Which draft to ship": [
            panels.BarPlot(title="Acceptance length in the engine", metrics=[served.name]),
            panels.BarPlot(title="Speed-up", metrics=["evaluate/speedup"]),
            panels.ScatterPlot(title="Predicted against served", x=predicted, y=served),
            panels.ParallelCoordinatesPlot(
                title="Settings", columns=list(map(panels.ParallelCoordinatesPlotColumn, axes))
            ),
        ],
        "Training": [
            curve("Predicted acceptance length, on validation rows", "val_acceptance_length"),
            curve("Loss", "loss"),
            curve("Validation loss", "val_loss"),
            curve("First-token accuracy", "accuracy"),
            curve("Gradient norm", "grad_norm"),
            curve("Learning rate", "lr"),
            curve("Supervised tokens per second", "tokens_per_second"),
            curve("Seconds a step waits for hidden states", "states_wait_seconds"),
            curve("Peak memory, GB", "peak_memory_gb"),
            curve("Seconds left", "seconds_left"),
        ],
        "Serving": [
            *(
                panels.WeavePanelSummaryTable(table_name=f"evaluate/by_{name}")
                for name in ("position", "category", "prompt_length")
            ),
            panels.BarPlot(title="Repeated 4-grams", metrics=["evaluate/repeated_ngrams"]),
            panels.BarPlot(title="Identical outputs", metrics=["evaluate/identical_outputs"]),
        ],
    }
    return views.Workspace(
        entity=entity,
        project=project,
        name="specflow",
        sections=[
            views.Section(name, section_panels, is_open=True)
            for name, section_panels in sections.items()
        ],
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("specflow dashboard", description="Create a W&B workspace.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default=Wandb().project)
    parser.add_argument("--dry-run", action="store_true", help="list the panels, and save nothing")
    options = parser.parse_args(arguments)
    view = workspace(options.entity, options.project)
    if options.dry_run:
        for section in view.sections:
            titles = [getattr(panel, "title", None) or panel.table_name for panel in section.panels]
            say(f"{section.name}: {'; '.join(titles)}")
    elif (mode := chosen_mode()) != "online":
        raise UserError(
            f"W&B is {mode} here, so the dashboard was not saved. Run `wandb online`, and unset "
            "WANDB_MODE."
        )
    elif not logged_in():
        raise UserError("Nobody is logged in to W&B. Run `wandb login` first.")
    else:
        try:
            say(f"Dashboard: {view.save().url}")
        except Exception as error:
            raise UserError(
                f"W&B did not save the dashboard: {first_line(error)}\nCheck that "
                f"{options.entity}/{options.project} exists; a first online run creates it."
            ) from None
