"""The command line: the Hydra application and the subcommands."""

from specflow.cli.application import main
from specflow.cli.callbacks import BeforeSaving, QuietFailures
from specflow.cli.maintain_stage import Maintain

__all__ = ["BeforeSaving", "Maintain", "QuietFailures", "main"]
