"""Algorithms whose configs extend DFlash's. Read as DFlash, they would lose their own heads."""

from typing import Any

from specflow.base.errors import UserError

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


def refuse_variants(config: dict[str, Any], name: str) -> None:
    nested = config.get("dflash_config")
    values = config | (nested if isinstance(nested, dict) else {})
    naming_keys = ("architectures", "speculators_model_type", "projector_type")
    names = " ".join(str(values.get(key) or "") for key in naming_keys).lower()
    found = [
        variant
        for variant, key in _VARIANTS.items()
        if variant.lower() in names or (key and values.get(key))
    ]
    if variant := next(iter(found), values.get("projector_type")):
        raise UserError(
            f"{name} is a {variant} draft, which adds a head of its own to DFlash, and which "
            "specflow does not run. Use a plain DFlash or an EAGLE-3 draft."
        )
