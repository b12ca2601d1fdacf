"""What the `sglang` export holds, by the rules of SGLang 1.0's source."""

import json

import pytest
import torch
from safetensors.torch import load_file

from specflow.drafts.eagle3.config import Eagle3
from specflow.formats import FORMATS, Export
from specflow.target.config import Target

SGLANG = FORMATS["sglang"]


@pytest.fixture
def exported(tiny, tmp_path, monkeypatch):
    """Export a random draft as if for another family. Return its obstacles if it has any."""

    def export(model_type, **settings):
        shape = tiny.shape()
        shape.model_type = model_type
        monkeypatch.setattr(Target, "shape", lambda self: shape)
        algorithm = Eagle3(**settings)
        header = algorithm.header(tiny)
        if obstacles := SGLANG.obstacles(header, tiny):
            return obstacles
        draft = algorithm.build(header.architecture)
        for weight in draft.parameters():
            torch.nn.init.normal_(weight)
        weights = draft.export(draft.state_dict())
        SGLANG.write(tmp_path, Export(algorithm, header, weights, tiny))
        again, weights_again = Eagle3(path=str(tmp_path)).read(tiny)
        assert again.architecture == header.architecture
        torch.testing.assert_close(weights_again, weights, rtol=0, atol=0)
        return json.loads((tmp_path / "config.json").read_text())

    return export


@pytest.mark.parametrize(
    ("model_type", "layer_ids", "saved"),
    [
        ("llama", [1, 5, 7], [0, 4, 6]),
        ("llama", [3, 5, 6], [2, 4, 5]),
        ("gpt_oss", [3, 6, 8], [2, 5, 7]),
        ("deepseek_v3", [2, 5, 7], [1, 4, 6]),  # it adds 1 only to ids that start with 1
        ("glm4_moe_lite", [3, 5, 7], [3, 5, 7]),
    ],
)
def test_each_engine_gets_the_layer_ids_in_its_own_numbers(exported, model_type, layer_ids, saved):
    config, key = exported(model_type, layer_ids=layer_ids), "eagle_aux_hidden_state_layer_ids"
    assert (config["eagle_config"][key], config[key]) == (saved, layer_ids)


@pytest.mark.parametrize(
    ("model_type", "layer_ids"),
    [("deepseek_v3", [1, 5, 7]), ("llama", [0, 5, 7]), ("llama", [1, 5, 8]), ("llama", [5])],
)
def test_layers_that_sglang_cannot_capture_are_refused(exported, model_type, layer_ids):
    (obstacle,) = exported(model_type, layer_ids=layer_ids)
    assert "draft.layer_ids" in obstacle


def test_it_holds_several_layers_more_states_and_a_norm_before_fc(exported, tmp_path):
    config = exported("llama", layer_ids=[1, 2, 5, 7], num_layers=2, norm_before_fc=True)
    assert config["norm_before_fc"] and config["num_hidden_layers"] == 2
    weights = load_file(tmp_path / "model.safetensors")
    assert weights["layers.1.hidden_norm.weight"].equal(weights["layers.1.input_layernorm.weight"])
