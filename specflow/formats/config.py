"""The `convert` settings."""

from typing import Literal

from specflow.base.settings import Settings

OpenVinoWeights = Literal["fp16", "int8"]


class Conversion(Settings):
    formats: list[str] = ["speculators"]
    openvino_weights: OpenVinoWeights = "fp16"
