"""Scripts that hold an engine in a process of its own.

They do not import the `specflow` package, so an environment that has only the engine can run them.
The exception is `specflow_connector`, which vLLM loads in specflow's own environment.
"""
