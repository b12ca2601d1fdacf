"""Estimate a run's time, GPU memory and disk before it starts. Imports no torch."""
