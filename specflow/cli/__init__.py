"""The command line: the Hydra application and the subcommands."""

from specflow.cli.application import main
from specflow.cli.callbacks import BeforeSaving

__all__ = ["BeforeSaving", "main"]
