"""Algorithms whose configs extend DFlash's. Read as DFlash, they would lose their own heads."""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader

# Each with the key that only it has, for a config that does not name it.
_VARIANTS = {
    "DSpark": "markov_rank",
    "DFlash2": "selector_rank",
    "DSpine": "transition_top_k",
    "LiLiCorr": "lilicorr_candidate_topk",
    "Domino": None,
    "DFly": None,
    "XPress": None,
}


def _variant(config: dict[str, Any]) -> str | None:
    nested = config.get("dflash_config")
    values = config | (nested if isinstance(nested, dict) else {})
    naming_keys = ("architectures", "speculators_model_type", "projector_type")
    names = " ".join(str(values.get(key) or "") for key in naming_keys).lower()
    found = [
        variant
        for variant, key in _VARIANTS.items()
        if variant.lower() in names or (key and values.get(key))
    ]
    return next(iter(found), values.get("projector_type"))


class DFlashVariants(CheckpointReader):
    """Recognises them, only to refuse them by name."""

    def recognises(self, config: dict[str, Any]) -> bool:
        return bool(_variant(config))

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        raise UserError(
            f"{repository.name} is a {_variant(config)} draft, which adds a head of its own to "
            "DFlash, and which specflow does not run. Use a plain DFlash or an EAGLE-3 draft."
        )
