"""The command line: the Hydra application and the subcommands."""

from specflow.cli.application import main
from specflow.cli.callbacks import BeforeSaving, QuietFailures

__all__ = ["BeforeSaving", "QuietFailures", "main"]
