"""The drafting methods, and the parts that they share.

Each method has a folder with the same file names:

    config.py   its settings, a subclass of `config.Method`. Planning imports it, so it has no torch
    model.py    its network, if it has one, and how the built-in decoder runs it

A trained method's settings derive from `config.Algorithm`, and its network from `draft.Draft`.
`unrolled.py` serves drafts that take a step for each guess, `parallel.py` those that make all their
guesses in one pass, and `nn/` has the layers. `fitting.py` has what first weights are computed
with, and `builtin.py` lists the methods by name.
"""
