"""Kernels that make decoding faster on a CPU."""
