"""Train a draft with Lightning. `fit.py` puts the parts together, and is the place to start."""
