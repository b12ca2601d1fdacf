"""Modules that also run where specflow is not installed, such as in an engine's own environment.

Each uses the standard library of Python 3.10 alone, and imports no other module of this folder. The
scripts in `engines/workers` put this folder on `sys.path` and import them as top-level modules,
which is why their names start with `specflow_`. The folder above must never go there: its modules
would hide the libraries of the same names.
"""
