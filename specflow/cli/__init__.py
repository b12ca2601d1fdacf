"""The Hydra application and the subcommands."""

from specflow.cli.application import BeforeSaving, main

__all__ = ["BeforeSaving", "main"]
