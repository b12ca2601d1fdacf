"""Measures a draft in an engine: picks the prompts, times the replies and judges the figures."""
