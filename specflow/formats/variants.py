"""Tells the algorithms that extend DFlash apart, and refuses those that specflow does not run.

Their configs look like DFlash's, and read as DFlash they would silently lose their own heads.
"""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import CheckpointReader, DraftHeader

# Each variant, with a key that only its configs have. That identifies one that does not name it.
_VARIANTS = {
    "DSpine": "transition_top_k",
    "LiLiCorr": "lilicorr_candidate_topk",
    "Domino": None,
    "DFly": None,
    "XPress": None,
    # These come last, as the others may have their keys too.
    "DSpark": "markov_rank",
    "DFlash2": "selector_rank",
}


RUNNABLE = {None: "dflash", "DSpark": "dspark", "DFlash2": "dflash2"}  # to `draft.name`


def variant_of(config: dict[str, Any]) -> str | None:
    """The name of the variant that this config is of, if it is of one."""
    dflash_config = config.get("dflash_config")
    values = config | (dflash_config if isinstance(dflash_config, dict) else {})
    naming_keys = ("architectures", "speculators_model_type", "projector_type")
    names = " ".join(str(values.get(key) or "") for key in naming_keys).lower()
    projector = values.get("projector_type")
    if projector and not any(variant.lower() in str(projector).lower() for variant in _VARIANTS):
        return str(projector)
    for variant, telltale_key in _VARIANTS.items():
        if variant.lower() in names or (telltale_key and values.get(telltale_key)):
            return variant
    return None


class DFlashVariants(CheckpointReader):
    """Recognises the other variants before another reader does, only to refuse them by name."""

    def recognises(self, config: dict[str, Any]) -> bool:
        return variant_of(config) not in RUNNABLE

    def read_header(self, config: dict[str, Any], repository: Repository) -> DraftHeader:
        raise UserError(
            f"{repository.name} is a {variant_of(config)} draft, which adds a head of its own to "
            "DFlash, and which specflow does not run. Use a DFlash, DFlash2 or DSpark draft."
        )
