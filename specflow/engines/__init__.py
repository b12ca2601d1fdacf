"""The engines that a draft is measured in. Each implements the interface in `engine.py`."""
