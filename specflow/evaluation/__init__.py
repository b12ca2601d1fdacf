"""Measuring a draft in an engine: the prompts, the figures, tuning and comparing."""
