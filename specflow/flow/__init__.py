"""Run a graph of stages, and cache each stage's result. Nothing here knows of models or torch.

A job passes through the modules in this order:

    graph.py          reads a pipeline file into stages (stage.py) and the edges between them
    plan.py           gives each stage a key (keys.py), and looks it up in the store (store.py)
    runner.py         runs the stages that are missing, and publishes what they wrote
    node_group.py     starts a stage on every machine that it needs (nodes.py) ...
    stage_process.py  ... each time in a child process (child.py)
    results.py        records the outcome in results.json
"""
