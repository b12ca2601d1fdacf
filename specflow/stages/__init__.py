"""The built-in stages. Importing them imports no torch: each does that when it runs."""

from specflow.stages.convert import Convert
from specflow.stages.evaluate import Evaluate
from specflow.stages.gate import Gate
from specflow.stages.generate import Generate
from specflow.stages.mix import Mix
from specflow.stages.prepare import Prepare
from specflow.stages.train import Train
from specflow.stages.tune import Tune

__all__ = ["Convert", "Evaluate", "Gate", "Generate", "Mix", "Prepare", "Train", "Tune"]
