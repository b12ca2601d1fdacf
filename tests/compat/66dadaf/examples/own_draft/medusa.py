"""Medusa's settings. Planning imports this file, so the network is in another."""

from specflow import Algorithm, Architecture


class MedusaArchitecture(Architecture):
    heads: int


class Medusa(Algorithm):
    name = "medusa"
    shape = MedusaArchitecture  # what its checkpoints record

    heads: int = 3

    def options(self, target_config):
        return {"heads": self.heads}

    def build(self, architecture):
        from medusa_model import MedusaDraft

        return MedusaDraft(architecture)
