"""The `convert` settings, which say what to write a trained draft as."""

from typing import Literal

from specflow.base.settings import Settings

OpenVinoWeights = Literal["fp16", "int8"]


class Conversion(Settings):
    formats: list[str] = ["speculators"]  # built-in names, or `module.Class` for the user's own
    openvino_weights: OpenVinoWeights = "fp16"
