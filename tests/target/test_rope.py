"""Configs that specflow writes give the same RoPE through the keys that Transformers 4 reads."""

from copy import deepcopy

import pytest
from transformers import AutoConfig

from specflow.target.config_json import for_transformers_4
from tests.target.families import LLAMA3, YARN

LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("model_type", "rope"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 1e6}),
        ("llama", LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 64}),
        ("qwen2", YARN | {"rope_theta": 1e6}),
        ("qwen3_next", {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}),
        (
            "gemma3_text",
            {
                "full_attention": LINEAR | {"rope_theta": 2e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
            },
        ),
    ],
)
def test_the_older_keys_alone_give_the_same_rope(model_type, rope):
    nested = for_transformers_4(
        {"text_config": {"model_type": model_type, "rope_parameters": deepcopy(rope)}}
    )
    written = nested["text_config"]
    older = {key: value for key, value in written.items() if key != "rope_parameters"}
    for values in (written, older):
        assert AutoConfig.for_model(**deepcopy(values)).rope_parameters == rope


def test_a_config_from_transformers_4_stays_as_it_is():
    config = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LINEAR}
    assert for_transformers_4(config) == config
