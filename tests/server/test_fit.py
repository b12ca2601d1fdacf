"""Which drafts a server takes in the place of its own."""

import json

import pytest

from specflow.base.errors import UserError
from specflow.server.swapping import check_fit
from tests.support import ROOT

CONFIG = json.loads(
    (ROOT / "tests/compat/081a037/drafts/eagle3-speculators/config.json").read_text()
)
FILES = ["model.safetensors", "published.json", "README.md", "trained_prompts.bin"]


def drafts(config=CONFIG):
    blank = {"config": config, "shapes": {}, "files": FILES}
    return {role: blank | {"name": role} for role in ("served", "staged")} | {"shared": []}


@pytest.mark.parametrize("role", ["served", "staged"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"files": ["model.safetensors", "mask_embedding.pt"]}, "mask_embedding.pt"),
        ({"files": ["model.safetensors", "scales.npz"]}, "scales.npz"),
        ({"config": CONFIG | {"fancy_gate": True}}, "fancy_gate"),
    ],
)
def test_what_a_swap_would_not_carry_is_refused_by_name(role, change, words):
    both = drafts()
    check_fit(both, target_layers=8)
    both[role] |= change
    with pytest.raises(UserError, match=f"^{role}.*{words}"):
        check_fit(both, target_layers=8)


@pytest.mark.parametrize("role", ["served", "staged"])
def test_an_option_that_only_one_of_the_drafts_has_is_refused(role):
    plain = dict(CONFIG["transformer_layer_config"])
    plain |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "block_size": 4}
    plain["dflash_config"] = {"target_layer_ids": [1, 3], "mask_token_id": 5}
    both = drafts(plain)
    both[role]["config"] = plain | {"is_neox_style": False}
    with pytest.raises(UserError, match=r"does not fit.*is_neox_style"):
        check_fit(both, target_layers=8)
