"""Kernels that make decoding and training faster on a CPU."""
