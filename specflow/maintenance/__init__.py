"""The parts of `pipeline=maintain`, whose stage is in cli/maintain_stage.py."""
