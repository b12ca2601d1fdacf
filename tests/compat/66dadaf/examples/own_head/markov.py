"""The settings of DFlash with a Markov head. Planning imports this file, so torch is in another.

From this folder: specflow --config-dir conf +experiment=debug draft=markov
"""

from specflow import DFlash, DFlashArchitecture


class MarkovArchitecture(DFlashArchitecture):
    rank: int


class MarkovDFlash(DFlash):
    name = "markov"
    shape = MarkovArchitecture  # what its checkpoints record
    served_format = "specflow"  # vLLM does not know this head, so it must not get the draft

    rank: int = 32  # of the bias
    confidence_weight: float = 1.0  # of the extra loss

    def options(self, target_config):
        return super().options(target_config) | {"rank": self.rank}

    def build(self, architecture):
        from markov_model import MarkovDraft

        return MarkovDraft(MarkovArchitecture(**architecture), self)
